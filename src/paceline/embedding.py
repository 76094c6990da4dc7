"""Embedding layers whose rows live on the servers, and take memory only once they are touched."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from paceline.errors import UsageError
from paceline.jagged import Jagged, as_bags, as_jagged, assembled, is_jagged, like
from paceline.tensors.row_sums import bags
from paceline.tensors.tables.rows import Spec
from paceline.tensors.tables.table import Table
from paceline.timer import positive


class _Layer(Table):
    """What `Embedding` and `EmbeddingBag` share: their arguments, checked, and the table that those describe."""

    def __init__(
        self, num_embeddings: int | None, embedding_dim: int, padding_idx: int | None, init_std: float,
        admit_after: int, ttl_steps: int | None, max_rows: int | None,
    ) -> None:  # fmt: skip
        rows, width, padding_idx = _whole(num_embeddings), _whole(embedding_dim), _whole(padding_idx)
        admit_after = 1 if admit_after is None else admit_after
        limits = {"admit_after": _whole(admit_after), "ttl_steps": _whole(ttl_steps), "max_rows": _whole(max_rows)}
        for name, value in {"num_embeddings": rows, "embedding_dim": width or 0, **limits}.items():
            positive(name, value)
        if rows and rows * width >= 2**61:
            raise UsageError(f"A table of {rows} x {width} has more than 2**61 elements. For any id, use None.")
        if rows and list(limits.values()) != [1, None, None]:
            raise UsageError("admit_after, ttl_steps and max_rows are for open ids. Make num_embeddings None.")
        if padding_idx is not None:
            if not (isinstance(padding_idx, int) and -(rows or 2**63) <= padding_idx < (rows or 2**64)):
                raise UsageError(
                    f"padding_idx is {padding_idx!r}. Use one of the table's {rows or 2**64} ids, or None."
                )
            padding_idx = padding_idx % rows if rows else (padding_idx + 2**63) % 2**64 - 2**63
        if not (isinstance(init_std, int | float) and 0 <= init_std < math.inf):
            raise UsageError(f"init_std is {init_std!r}. Use a number from 0.")
        self.num_embeddings = rows
        self.embedding_dim = width
        self.padding_idx = padding_idx
        super().__init__(Spec(rows or 0, width, float(init_std), padding_idx, **limits))

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


class Embedding(_Layer):
    """As `nn.Embedding(sparse=True)`, for a table of any size. With None it takes any id. See docs/embeddings.md."""

    def __init__(
        self, num_embeddings: int | None, embedding_dim: int, *, padding_idx: int | None = None, init_std: float = 1.0,
        admit_after: int = 1, ttl_steps: int | None = None, max_rows: int | None = None,
    ) -> None:  # fmt: skip
        super().__init__(num_embeddings, embedding_dim, padding_idx, init_std, admit_after, ttl_steps, max_rows)

    def forward(self, input: Any) -> Any:
        """The row of each id in `input`. For a jagged input they are jagged too."""
        if is_jagged(input):
            given = as_jagged(input)
            rows, positions, padding = self.look_up(given.values, given.row_splits)
            found = assembled(F.embedding(positions, rows, padding), given.row_splits, given.weights)
            return like(input, found, [] if isinstance(input, Jagged) else [input.offsets()])
        rows, positions, padding = self.look_up(input)
        return F.embedding(positions, rows, padding)


class EmbeddingBag(_Layer):
    """As `nn.EmbeddingBag(sparse=True)`, for a table of any size."""

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        *,
        mode: str = "mean",
        padding_idx: int | None = None,
        init_std: float = 1.0,
        include_last_offset: bool = False,
        admit_after: int = 1,
        ttl_steps: int | None = None,
        max_rows: int | None = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx, init_std, admit_after, ttl_steps, max_rows)
        self.mode = str(mode).strip().lower()
        self.include_last_offset = include_last_offset
        if self.mode not in ("sum", "mean"):
            raise UsageError(f'mode is {mode!r}. Use "sum" or "mean".')

    def forward(
        self, input: Tensor | Jagged, offsets: Tensor | None = None, per_sample_weights: Tensor | Jagged | None = None
    ) -> Tensor:
        """The sum or the mean of each bag's rows. A jagged input has its own offsets."""
        if isinstance(input, Jagged) or isinstance(per_sample_weights, Jagged) or is_jagged(input):
            given = as_bags(input, offsets, per_sample_weights, self._like.dtype)
            return self._pooled(given.values, given.row_splits, given.weights, has_last=True)
        return self._pooled(input, offsets, per_sample_weights, self.include_last_offset)

    def _pooled(self, input: Tensor, offsets: Tensor | None, weights: Tensor | None, has_last: bool) -> Tensor:
        if weights is not None and self.mode != "sum":
            raise UsageError(f'The table {self.name} got weights, which need EmbeddingBag(mode="sum").')
        rows, positions, padding = self.look_up(input, offsets)
        pooled: Tensor = bags(
            positions,
            rows,
            None if offsets is None else offsets.long(),
            mode=self.mode,
            per_sample_weights=weights,
            include_last_offset=has_last,
            padding_idx=padding,
        )
        return pooled


def _whole(value: Any) -> Any:
    """A NumPy or PyTorch integer as a Python one, since a table's size is often `ids.max() + 1`."""
    return value.item() if hasattr(value, "item") else value
