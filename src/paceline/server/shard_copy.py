"""A shard's dense state at one record of the log: as a message, or as its part of a checkpoint."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from paceline.checkpoint.piece_files import SMALL
from paceline.checkpoint.pieces import Part, Piece, apart
from paceline.server.messages import OWN_STATE, Install, ShardLayout
from paceline.tensors import codec
from paceline.tensors.own_state import OWN
from paceline.tensors.replica import SharedState
from paceline.tensors.tables.rows import Lineage, Spec

Shapes = list[tuple[str, tuple[int, ...]]]
"""The present name and the shape of each of the model's tensors, by index."""


@dataclass
class ShardCopy:
    """Later commits leave it alone. `Shard.export` makes it, and `ShardStore` keeps it for its reader."""

    layout: ShardLayout
    state: Any
    """As in `Install`, unpacked."""
    rates: bytes
    tables: list[tuple[Spec, int, int]]
    lineages: list[Lineage] = field(default_factory=list)

    def message(self, state: Any = None) -> tuple[Install, list[memoryview]]:
        """With all of its state, or with `state` in its place."""
        packed, frames = codec.pack(self.state if state is None else state)
        return Install(self.layout, packed, self.rates, self.tables, self.lineages), frames

    def apart(self, wholes: Shapes) -> tuple[Any, Part]:
        """The outline and the pieces. Small buffers and late ones are in the outline."""
        values, states, late, _ = self.state
        own: list[dict[Any, Any]] = [{OWN: state[OWN_STATE]} if OWN_STATE in state else {} for state in states]
        shared = SharedState({}, own)
        for position, (part, value) in enumerate(zip(self.layout.pieces, values, strict=True)):
            name, shape = wholes[part.index]
            box = (slice(*part.rows),) if part.rows else ()
            weight = Piece(value, shape, box)
            shared.weights[name] = weight if part.entry.kind == "parameter" or part.entry.nbytes > SMALL else value
            for by_name, state in zip(shared.optimizers, states, strict=True):
                if position in state:
                    by_name[name] = {key: _as_piece(item, weight) for key, item in state[position].items()}
        shared.weights |= late
        return apart(shared)


def _as_piece(state: Any, weight: Piece) -> Any:
    """State of another shape than its weight's is the same on every shard of a weight that is cut."""
    if not isinstance(state, Tensor):
        return state
    if state.shape == weight.values.shape:
        return Piece(state, weight.shape, weight.box)
    return state if weight.box or state.is_sparse or state.nbytes <= SMALL else Piece(state, state.shape)
