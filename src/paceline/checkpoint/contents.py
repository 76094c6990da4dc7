"""What one checkpoint holds, in memory."""

from dataclasses import dataclass
from typing import Any

MAY_HAVE_PIECES = ("optimizers", "strategy")
"""The entries of `Contents.state` whose tensors may be in pieces."""


@dataclass
class Contents:
    """A step's weights and all its other state: what `write` takes and `read` returns."""

    step: int
    weights: dict[str, Any]
    """Under the names of the user's state dict. Tied names map to one tensor, which is stored once.

    A table is `Rows`. A tensor that others write is a `PiecedTensor`.
    """
    state: dict[str, Any]
    """Anything that `paceline.tensors.tree` takes."""
    frozen: frozenset[str] = frozenset()
    """The weights that are not expected to change. It decides how they are stored, and never what is read."""
