"""Cuts a job's state into the messages that fill empty servers."""

from collections.abc import Iterator
from typing import Any

import torch

from paceline.server import messages as s
from paceline.tensors import codec, optimizers, placement, tree
from paceline.tensors.entry import Entry
from paceline.tensors.own_state import OWN
from paceline.tensors.replica import Replica, SharedState
from paceline.tensors.tables.rows import Rows


def rows_of_tables(replica: Replica, state: SharedState) -> list[Rows]:
    """Each table's rows in `state`, or else the replica's own."""
    return [table.as_own(state.weights.get(table.name, table.rows)) for table in replica.inventory.tables]


def installs(
    replica: Replica, state: SharedState, shards: list[list[placement.TensorPart]], by_row: bool,
    table_entries: list[Entry], tables: list[Rows],
) -> Iterator[tuple[s.Install, list[memoryview]]]:  # fmt: skip
    """Each shard's message and frames. The rows of `tables` are not among them."""
    inventory = replica.inventory
    entries = inventory.entries
    given = [state.weights.get(entry.name) for entry in entries]
    whole: list[Any] = [  # A buffer that is late or gone keeps its place.
        value if entry.fits(value) else torch.zeros(entry.shape, dtype=entry.torch_dtype)
        for entry, value in zip(entries, given, strict=True)
    ]
    recipes = [optimizers.recipe_of(optimizer) for optimizer in replica.optimizers]
    for shard, pieces in enumerate(shards):
        values = [piece.of(whole[piece.index]) for piece in pieces]
        states = [_state_of_pieces(of, pieces, entries) for of in state.optimizers]
        named = (inventory.late_among(state.weights), inventory.unsaved()) if shard == 0 else ({}, {})
        packed, frames = codec.pack(tree.detach((values, states, *named)))
        layout = s.ShardLayout(pieces, recipes, by_row, table_entries)
        yield s.Install(layout, packed, replica.rates(), [(rows.spec, rows.steps, 0) for rows in tables]), frames


def _state_of_pieces(state: dict[Any, Any], pieces: list[placement.TensorPart], entries: list[Entry]) -> dict[int, Any]:
    """An optimizer's state by position in a shard, from that by name."""
    wholes = [(at, piece, entries[piece.index]) for at, piece in enumerate(pieces)]
    own = {s.OWN_STATE: state[OWN]} if OWN in state else {}
    return own | {at: piece.of_state(state[whole.name], whole) for at, piece, whole in wholes if whole.name in state}
