"""Reads the snapshot that the servers took for a worker. It has connections of its own, so any one thread may."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from torch import Tensor

from paceline.checkpoint.pieces import PieceWriters, is_reference, joined
from paceline.server import messages as s
from paceline.server.rows import ServerRows, Source
from paceline.server.shard_copy import Shapes
from paceline.tensors import codec, own_state, placement
from paceline.tensors.replica import SharedState
from paceline.tensors.tables.rows import Lineage


def read_snapshot(
    sources: list[Source], rows: list[Source] | None, reader: str, index: int, on_coordinator: Callable[[str], str],
    names: list[str],
) -> SharedState | None:  # fmt: skip
    """None if a server was lost meanwhile. Tables stay on the servers, to be read through `rows`.

    `names` are the tensors' present ones, by index.
    """
    values: dict[str, list[tuple[placement.TensorPart, Tensor]]] = {}
    states: dict[int, dict[str, list[tuple[placement.TensorPart, Any]]]] = {}
    own_states: dict[int, list[dict[str, Any]]] = {}
    late: dict[str, Tensor] = {}
    shards: list[s.Install] = []
    with ExitStack() as stack:
        connections = [stack.enter_context(closing(connect())) for connect, _ in sources]
        for connection in connections:
            connection.send(s.Read(), index=index)
        for connection, (_, is_there) in zip(connections, sources, strict=True):
            if not isinstance(shard := connection.wait(is_there), s.Install):
                return None
            shards.append(shard)
            tensors, by_optimizer, its_late, _ = codec.unpack(shard.state, connection.channel.receive_rest())
            late |= its_late
            connection.send(s.Release())
            connection.wait(is_there)
            for piece, tensor in zip(shard.layout.pieces, tensors, strict=True):
                values.setdefault(names[piece.index], []).append((piece, tensor))
            for number, state in enumerate(by_optimizer):
                by_name = states.setdefault(number, {})
                if s.OWN_STATE in state:
                    own_states.setdefault(number, []).append(state.pop(s.OWN_STATE))
                for position, value in state.items():
                    piece = shard.layout.pieces[position]
                    by_name.setdefault(names[piece.index], []).append((piece, value))
    weights: dict[str, Any] = {name: placement.join(parts) for name, parts in values.items()} | late
    weights |= _tables(shards, rows, reader, index, on_coordinator) if rows else {}
    optimizers: list[dict[Any, Any]] = [
        {name: placement.join_state(parts) for name, parts in named.items()} for named in states.values()
    ]
    for number, saved in own_states.items():
        optimizers[number][own_state.OWN] = own_state.joined(saved)
    return SharedState(weights, optimizers)


def read_outlines(
    sources: list[Source], rows: list[Source], reader: str, index: int, on_coordinator: Callable[[str], str],
    wholes: Shapes, writers: PieceWriters,
) -> SharedState | None:  # fmt: skip
    """As `read_snapshot`, but the weights and their state stay on the servers too, for `writers` to save."""
    shards: list[s.Install] = []
    outlines = []
    with ExitStack() as stack:
        connections = [stack.enter_context(closing(connect())) for connect, _ in sources]
        for connection in connections:
            connection.send(s.ReadOutline(index, wholes), index=index)
        for connection, (_, is_there) in zip(connections, sources, strict=True):
            if not isinstance(shard := connection.wait(is_there), s.Install):
                return None
            shards.append(shard)
            outlines.append(codec.unpack(shard.state, connection.channel.receive_rest()))
    for weights, _ in outlines[1:]:  # A buffer that was resized keeps its place, but the first shard has its value.
        for name in [name for name, value in outlines[0][0].items() if not is_reference(value)]:
            weights.pop(name, None)
    by_optimizer = zip(*(optimizers for _, optimizers in outlines), strict=True)
    own_states = [[each.pop(own_state.OWN) for each in states if own_state.OWN in each] for states in by_optimizer]
    state = joined(outlines, writers)
    state.weights |= _tables(shards, rows, reader, index, on_coordinator)
    for states, saved in zip(state.optimizers, own_states, strict=True):
        states |= {own_state.OWN: own_state.joined(saved)} if saved else {}
    return state


def _tables(
    shards: list[s.Install], rows: list[Source], reader: str, index: int, on_coordinator: Callable[[str], str]
) -> dict[str, ServerRows]:
    tables = {}
    for number, (spec, steps, _) in enumerate(shards[0].tables):
        which = s.Snapshotted(reader, index, number)
        touched = sum(shard.tables[number][2] for shard in shards)
        table = ServerRows(spec, steps, touched, which, rows, on_coordinator)
        each = [shard.lineages[number] for shard in shards]
        table.lineage = Lineage(sum((one.stores for one in each), ()), max(one.since for one in each))
        tables[shards[0].layout.tables[number].name] = table
    return tables
