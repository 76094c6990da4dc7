"""Knows where a cut model's state is at any time: with the chief, in pieces, or whole again on every worker."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from paceline.data import batch
from paceline.errors import PacelineError, RestartRequired, UsageError
from paceline.hybrid import limits, transfer
from paceline.hybrid.cuts import Cuts, cut
from paceline.hybrid.layout import Layout, Ownership
from paceline.hybrid.local_shards import LocalShards
from paceline.hybrid.meta_init import MetaInit, assign, blank
from paceline.hybrid.probe import ModelTrace, probe
from paceline.hybrid.replica_group import Callers, Handlers, ReplicaGroup
from paceline.protocol.exceptions import Unavailable
from paceline.protocol.step import RunCollective
from paceline.tensors import tree
from paceline.tensors.replica import Replica, SharedState


class ShardedState:
    """Turns the chief's state into the workers' `LocalShards`, and holds this worker's."""

    def __init__(self, group: ReplicaGroup, layout: Layout, replica: Replica, meta_init: MetaInit) -> None:
        self._group = group
        self._world = group.world
        self._layout = layout
        self._replica = replica
        self._meta_init = meta_init
        self.shards: LocalShards | None = None
        self.is_whole = False
        """The session has ended, and the model is as the user built it."""
        self._start: SharedState | None = None
        """On the chief, which is the first rank, until the pieces have been distributed permanently."""
        self.is_permanent = False
        self._keepers: list[list[int]] = []
        self.handlers: Handlers = {
            "distribute": self._on_distribute,
            "weights": self._on_layer,
            "layer": self._on_layer,
        }

    def initialize(self, state: SharedState) -> None:
        """On the chief: distributes `state`. A pipeline waits for its first batch, which shows where to cut."""
        self._start = state
        self.load_buffers(state)
        if self._layout.grid.stages == 1:
            self._group.call("distribute", self.handlers)

    def needs_sample(self, trains: bool) -> bool:
        """Whether stages are still to be chosen. Training may call other blocks than an evaluation, so it cuts anew."""
        return self.shards is None or (trains and not self.is_permanent)

    @contextmanager
    def editable(self) -> Iterator[bool]:
        """Says whether the parameters are this worker's pieces for good. Until then, distributing overwrites them."""
        if self.shards:
            self.shards.copies.note_edit()
        with self.shards.guards.disabled() if self.shards else nullcontext():
            yield self.shards is not None and self.is_permanent

    def distribute_stages(self, run: Callable[[], Any], trains: bool) -> None:
        """Traces `run`, cuts the model into stages and sends each worker its pieces. All workers call it."""
        layout, inventory = self._layout, self._replica.inventory
        self.release()
        self._adopt_unsaved()
        try:
            trace = self.trace(run)
        except PacelineError:
            raise
        except Exception as error:
            raise UsageError(
                f"The model failed on two examples and made-up weights, which is how its stages are found: {error!r}. "
                "Check the batch; if it is sound, use `shard` or `split` for this model."
            ) from error
        self._distribute(
            cut(trace, layout.blocks, inventory.parameters, layout.stages), trains or not self._replica.optimizers
        )

    def trace(self, run: Callable[[], Any]) -> ModelTrace:
        """After `release`: runs the model on made-up weights."""
        layout = self._layout
        return probe(layout.model, layout.blocks, self._group.device, run, self._world.codec.describe)

    def ownerships(self, cuts: Cuts | None) -> list[Ownership]:
        """For each parameter."""
        inventory = self._replica.inventory
        pairs = zip(inventory.parameters, inventory.entries, strict=False)
        return [self._layout.ownership(parameter, entry.shape, cuts) for parameter, entry in pairs]

    def adopt(self, pieces: SharedState, cuts: Cuts | None, is_permanent: bool = True) -> None:
        """Takes this worker's pieces, with all buffers. If it had some, the script may be in a pass on those."""
        if self.shards is None:
            self.shards = LocalShards(self._world, self._layout, self._replica, self.ownerships(cuts), cuts)
            self.shards.install(pieces.weights, self._together)
        else:
            self.shards.guards.disable()
            self.shards.replace(pieces.weights)
        self.is_permanent = is_permanent
        self._start = None if is_permanent else self._start
        self.load_buffers(pieces)
        self._replica.load_optimizers(pieces.optimizers)
        self.shards.guards.enable()

    def arrange(self, keepers: list[list[int]]) -> None:
        """All ranks call it, once they have connected anew."""
        self._keepers = keepers
        if self.shards:
            self.shards.connect(keepers if self.is_permanent else [])

    def pieces(self, with_optimizers: bool) -> SharedState:
        """This worker's own, live."""
        with self.shards.guards.disabled() if self.shards else nullcontext():
            return self._replica.export(with_optimizers, copy=False)

    def held(self, with_optimizers: bool) -> SharedState | None:
        """This worker's pieces; or until there are any, on the chief the whole."""
        return self.pieces(with_optimizers) if self.shards else self._start

    def size_of_whole(self) -> int:
        """This worker's share of the bytes of the whole weights and optimizer state, over its replica group."""
        held, shards, rank = self.held(with_optimizers=True), self.shards, self._world.rank
        if held is None:
            return 0
        entries, group = self._replica.inventory.entries, self._layout.grid.group_of(rank)
        own = (
            [e for e, o in zip(entries, shards.ownerships, strict=False) if rank in o.boxes(group)]
            if shards
            else entries
        )
        items = ((held.weights[e.name], tuple(states.get(e.name) for states in held.optimizers)) for e in own)
        return sum(tensor.numel() * tensor.dtype.itemsize for item in items for tensor in batch.tensors(item))

    def initial_item(self, name: str) -> transfer.Item:
        """On the chief, until it has distributed them."""
        assert self._start is not None
        inventory = self._replica.inventory
        weight, states = transfer.item_of(self._start, name)
        if inventory.names[name] in inventory.buffers:  # The script may have edited it since.
            return inventory.tensor(inventory.names[name]), states
        return self._meta_init.completed(name, weight), states

    def add_common(self, own: SharedState, whole: SharedState | None) -> None:
        """Gives every worker the first rank's optimizer state that belongs to no parameter."""
        world = self._world
        data = tree.dumps(limits.beside_parameters(whole)) if whole and world.rank == world.members[0] else None
        common = tree.loads(world.broadcast(data, world.members[0], world.members))
        for states, others in zip(own.optimizers, common, strict=False):
            states.update(others)

    def load_buffers(self, state: SharedState) -> None:
        """As the values that all workers have in common."""
        inventory = self._replica.inventory
        for index in inventory.buffers:
            inventory.tensor(index).data.copy_(state.weights[inventory.entries[index].name])
        self._replica.buffers.remember()

    def check_optimizers(self) -> None:
        """Inside an operation: raises unless a checkpoint can hold all of the optimizers' state."""
        if self.shards and self._replica.has_other_optimizers:
            limits.check_optimizers_agree(self._world, self._replica.optimizers, self.pieces(True))

    def release(self) -> None:
        """Frees this worker's pieces and optimizer state, and leaves blanks."""
        if self.shards:
            self.shards.remove()
        inventory = self._replica.inventory
        for parameter, entry in zip(inventory.parameters, inventory.entries, strict=False):
            assign(parameter, blank(entry.shape, entry.torch_dtype, self._group.device))
        for optimizer in self._replica.optimizers:
            optimizer.state.clear()

    def end(self) -> None:
        """After `release`, for good: the caller puts the whole state into the model."""
        self.is_whole = True

    def close(self) -> None:
        """Undoes the changes to the model's modules."""
        if self.shards:
            self.shards.remove()
        self._start = None

    def _together(self, name: str, layer: str, work: Callable[[], Any]) -> Any:
        """The script may call a layer or read a weight by itself. Then the others have to be brought in first."""
        if self._group.is_in_operation:
            return work()
        if name == "layer":
            self._group.begin_update()
        try:
            return self._group.call(name, self.handlers, layer, work, trains=name == "layer")
        except Unavailable:
            raise UsageError("The other workers have closed this Session, so the model cannot run.") from None

    def _on_layer(self, order: RunCollective, callers: Callers, work: Callable[[], Any] | None) -> Any:
        assert self.shards is not None
        if order.job == "layer" and self._group.is_void:  # Its peers may be one exchange ahead of it, or behind.
            raise RestartRequired(
                "A worker was lost while the script was calling split layers by itself, which cannot be repeated. "
                "Start every worker again, as `paceline run` does; the job resumes."
            )
        if order.job == "layer" and len(callers) < len(self._world.members):
            raise UsageError(
                f"Only worker {min(callers)}{' and some others' * (len(callers) > 1)} called a cut layer or read a cut "
                f"weight, {callers[min(callers)]}, which is split and so needs every worker. Do that on all, and give "
                "each a slice of every batch (drop_last=True); or call the whole model or its state_dict(), with "
                "which the others help."
            )
        result = work() if work else None
        self.shards.rendezvous.finish()
        return result

    def _on_distribute(self, order: RunCollective, callers: Callers, own: None) -> None:
        self.release()
        self._adopt_unsaved()
        self._distribute(None, is_permanent=True)

    def _distribute(self, cuts: Cuts | None, is_permanent: bool) -> None:
        world, inventory = self._world, self._replica.inventory
        boxes = [ownership.boxes(world.members, once=False) for ownership in self.ownerships(cuts)]
        boxes += [dict.fromkeys(world.members, ()) for _ in inventory.entries[len(boxes) :]]
        pieces = transfer.scatter(world, world.members[0], inventory.entries, boxes, self.initial_item)
        self.add_common(pieces, self._start)
        self.shards = None
        self.adopt(pieces, cuts, is_permanent)
        self.arrange(self._keepers)
        if is_permanent:
            self._group.collectives.announce_pieces()

    def _adopt_unsaved(self) -> None:
        world, inventory = self._world, self._replica.inventory
        own = inventory.unsaved() if world.rank == world.members[0] else None
        inventory.adopt_unsaved(world.broadcast(own, world.members[0], world.members))
