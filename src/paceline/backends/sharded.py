"""The backend of a model that is cut across workers, each of which updates its own pieces."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

from msgspec import structs
from torch import Tensor, nn

from paceline import fault_points
from paceline.backends.base import Backend, Context, ModelState
from paceline.collective.combining import encode_message, merged_in_order
from paceline.errors import UsageError
from paceline.hybrid.limits import FixedModel
from paceline.hybrid.modules import Overrides, is_called
from paceline.hybrid.regrouping import Regrouping
from paceline.hybrid.replica_group import ReplicaGroup
from paceline.hybrid.runner import Runner
from paceline.hybrid.saving import PieceSaving
from paceline.hybrid.sharded_state import ShardedState
from paceline.hybrid.whole_state import WholeState
from paceline.protocol.exceptions import GroupBroken, Unavailable
from paceline.protocol.peers import Arrival, PeerMessage
from paceline.protocol.step import Decision, Group, Ready, Reduce, RunCollective, Vote
from paceline.tensors import merging, rules, tree
from paceline.tensors.groups import decode_rates
from paceline.tensors.naming import own_name
from paceline.tensors.replica import SharedState


class CutModelState(ModelState):
    """The state of a cut model, for the session. No worker has all of it, so reading it is a collective operation."""

    def __init__(
        self,
        context: Context,
        group: ReplicaGroup,
        sharded: ShardedState,
        whole: WholeState,
        saving: PieceSaving | None,
    ) -> None:
        super().__init__(context)
        self._group = group
        self._sharded = sharded
        self._whole = whole
        self._saving = saving

    @property
    def is_final(self) -> bool:
        return self._sharded.is_whole

    def editable(self) -> AbstractContextManager[bool]:
        return self._sharded.editable()

    def initialize(self, state: SharedState | None) -> None:
        self._sharded.initialize(state or self.replica.export(with_optimizers=True, copy=False))

    def replicated(self) -> Mapping[str, Sequence[int]]:
        shards = self._sharded.shards
        return shards.replicated if shards and not self.is_final else {}

    def pull(self) -> None:
        self._group.end_update()

    def load(self, state: SharedState) -> None:
        self._whole.load(state)

    def make_whole(self) -> bool:
        return self._whole.make_whole()

    def expect_snapshot(self) -> None:
        if self._saving:
            self._saving.expect()

    def snapshot_for_checkpoint(self, step: int, is_final: bool) -> Callable[[], SharedState]:
        if self._saving and self._sharded.is_permanent:
            return self._saving.begin(step)
        return self.snapshot(with_optimizers=True)  # A pipeline has no pieces until it has trained.

    def snapshot(self, with_optimizers: bool) -> Callable[[], SharedState]:
        state = self._whole.gather(with_optimizers, "job")
        return lambda: state

    def weights(self) -> SharedState:
        with suppress(Unavailable):  # The session has closed without this worker, whose model is now whole.
            return self._whole.gather(False, "script")
        return super().weights()

    def digest(self) -> str | None:
        return None if self.is_final else self._whole.digest()

    def finalize(self, state: SharedState) -> None:
        self._whole.reassemble()

    def locations(self) -> dict[str, list[str]]:
        inventory = self.replica.inventory
        shards = self._sharded.shards
        names = [entry.name for entry in inventory.entries[: len(inventory.parameters)]]
        if shards is None:
            return {name: ["worker 0, until the first batch"] for name in names}
        return {name: each.locations(self._ranks) for name, each in zip(names, shards.ownerships, strict=True)}

    def drawing(self) -> str:
        assert self.context.plan is not None
        return self.context.plan.layout.draw(self._sharded.shards.cuts if self._sharded.shards else None, self._ranks)

    @property
    def _ranks(self) -> Sequence[int]:
        return self._group.world.members or range(self.context.cluster.num_workers)


class ShardedBackend(Backend):
    """The backend of `Hybrid`. It holds the replica group, the sharded state and the runner.

    Each piece is summed over the workers that have it. None steps before a vote has shown that all have their
    sums, and all keepers those for their copies. In a steady job they vote among themselves.
    """

    runner: Runner
    fixed_model: FixedModel
    hides_gradient = "Hybrid"

    def __init__(self, context: Context) -> None:
        plan = context.plan
        replica = context.replica
        assert plan is not None
        self._layout = plan.layout
        self._group = ReplicaGroup(
            context.job, context.collectives, context.cluster, context.settings, context.device, context.session
        )
        self._sharded = ShardedState(self._group, plan.layout, replica, plan.meta_init)
        whole = WholeState(self._group, self._sharded, plan.layout, replica)
        writer = context.pieces
        saving = PieceSaving(self._group, self._sharded, replica, context.job, writer) if writer else None
        super().__init__(context, CutModelState(context, self._group, self._sharded, whole, saving))
        self.runner = Runner(self._group, self._sharded, plan.layout, replica, context.forward_and_loss)
        parts = self._sharded, whole, self.runner, Regrouping(self._group, self._sharded, self.runner, replica), saving
        self._handlers = {name: handler for part in parts if part for name, handler in part.handlers.items()}
        self._overrides = Overrides()
        if is_called(model := plan.layout.model):
            self._overrides.wrap(model, self.runner.call)
        self._hooks = [model.register_state_dict_post_hook(lambda *given: self._whole_state_dict(*given))]
        self._hooks += [each.register_state_dict_pre_hook(self._refuse_pieces) for each in replica.optimizers]
        self.fixed_model = FixedModel(model)
        self._writes: merging.Writes = {}
        self._reduced: tuple[Reduce, dict[int, Tensor], dict[int, list[rules.BufferTerm]]] | None = None
        """The order, the summed gradients and the changed buffers, until the decision."""
        self._squares = 0.0
        self._own_norm = (0, 0.0)
        """The number of a gradient, and the norm of what this worker has computed of it."""
        self._ranks: Group | None = None
        """Of the latest order."""

    def stage(self, ready: Ready) -> Ready:
        group, shards = self._group, self._sharded.shards
        if self._own_norm[0] != ready.gradient and shards and ready.weight and ready.check:
            self._own_norm = ready.gradient, math.sqrt(shards.own_squares()) * self.runner.unit / ready.weight
        if self._own_norm[0] == ready.gradient:
            ready = structs.replace(ready, own_norm=self._own_norm[1])
        if self.runner.take_have_all_finished() and self.context.job.view.sums_early and self._ranks:
            self._drop_sum()
            met = None if group.is_void else self.combine(Arrival(ready.optimizers, ready.weight, self._ranks.rank))
            if isinstance(met, Arrival) and met.weight:
                order = Reduce(0, self._ranks, ready.weight / met.weight, ready.optimizers, b"", met.weight)
                if (squares := self.reduce(order).squares) is not None:
                    ready = structs.replace(ready, squares=squares, summed_in=self._ranks.number)
        is_void = group.is_void or bool(group.broken_number)
        return structs.replace(
            ready, sent=group.sent, unpacked=group.sent, is_void=is_void, broken_group=group.broken_number
        )

    def combine(self, own: PeerMessage) -> PeerMessage | None:
        with fault_points.around(own), suppress(GroupBroken), self._group.operation(is_early=True):
            return merged_in_order(self._group.world.groups.gather(encode_message(own)))
        return None

    def reduce(self, order: Reduce) -> Vote:
        self._ranks, sent = order.group, self._group.sent
        try:
            if self._reduced is None:  # An early sum has used the gradients up, and is the same sum.
                self._sum(order)
        except GroupBroken as broken:
            return Vote(order.round, None, sent, sent, str(broken))
        return Vote(order.round, self._squares, self._group.sent, self._group.sent)

    def _sum(self, order: Reduce) -> None:
        shards = self._sharded.shards
        assert shards is not None
        with self._group.operation():
            self.fixed_model.check_buffers()
            if self.context.job.view.step.bit_count() == 1:  # Long before a checkpoint needs it.
                self._sharded.check_optimizers()
            self._writes = merging.joined(list(self._group.world.all_gather(_plain(shards.writes.take())).values()))
            with shards.guards.disabled():
                gradients, self._squares = shards.sum_gradients(order.optimizers, self.runner.unit / order.weight)
                shards.copies.exchange(gradients)
            buffers = self._changed_buffers(order.share)
        self._reduced = order, gradients, buffers
        self.runner.note_reduced(order.weight)

    def apply(self, decision: Decision) -> Decision:
        replica = self.replica
        shards = self._sharded.shards
        if self._reduced and shards and not decision.reason:
            (order, gradients, buffers), self._reduced = self._reduced, None
            with shards.guards.disabled():
                if decision.rates is not None:
                    replica.set_groups(decode_rates(decision.rates), add_missing=not order.share)
                shards.apply_writes(self._writes)
                shards.copies.apply(order.optimizers, decision.scale)
                replica.apply(order.optimizers, gradients, decision.scale)
                replica.clear_gradients()
                if buffers:
                    replica.merge_buffers(buffers)
                replica.buffers.remember()
        self.abort()
        return decision

    def abort(self) -> None:
        self._drop_sum()
        self._group.end_update()

    def run_collective(self, order: RunCollective) -> None:
        self._group.run(order, self._handlers, None)

    def close(self) -> None:
        self._group.disconnect()

    def end(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._sharded.close()
        self._overrides.undo()
        self._group.close()

    def _drop_sum(self) -> None:
        if self._reduced:
            self._reduced = None
            self.replica.buffers.restore()

    def _changed_buffers(self, share: float) -> dict[int, list[rules.BufferTerm]]:
        """All workers' changed buffers, each weighted by the share of the examples that its pipeline had."""
        if not self.replica.inventory.buffers:
            return {}
        buffers, grid = self.replica.buffers, self._layout.grid
        edits = buffers.changed() if self.runner.has_stages else {}
        self.runner.pipeline_buffers.finish()
        own = buffers.changed()
        passed = [index for index in {*own, *edits} if not tree.same(own.get(index), edits.get(index))]
        heard = self._group.world.all_gather((share, own, passed))
        shares, changes, written = ({rank: row[column] for rank, row in heard.items()} for column in range(3))
        stages: dict[int, list[tuple[int, float]]] = {}
        for line in grid.lines(heard, "stage"):
            for stage, rank in enumerate(line if (weight := sum(shares[other] for other in line)) else ()):
                stages.setdefault(stage, []).append((rank, weight))
        terms: dict[int, list[rules.BufferTerm]] = {}
        for index in dict.fromkeys(index for some in stages.values() for rank, _ in some for index in changes[rank]):
            # The script's edit is on every stage, and must not dilute what one stage's passes have made of it.
            writers = [some for some in stages.values() if any(index in written[rank] for rank, _ in some)]
            chosen = writers or [some for some in stages.values() if any(index in changes[rank] for rank, _ in some)]
            terms[index] = [(changes[rank].get(index), weight) for some in chosen for rank, weight in some]
        return terms

    @property
    def _script_sees_pieces(self) -> bool:
        return self.context.job.view.history > 0 and not self.state.is_final and not self._group.is_in_operation

    def _refuse_pieces(self, optimizer: object) -> None:
        shards = self._sharded.shards
        if self._script_sees_pieces and (shards is None or shards.guards.are_on):
            raise UsageError(
                "The optimizer has only this worker's pieces of its state while the Session is open. Use "
                "session.save(), or call state_dict() after the Session has closed."
            )

    def _whole_state_dict(self, module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
        """Puts the whole weights into the model's `state_dict()`, in place of this worker's pieces."""
        if module is self._layout.model and self._script_sees_pieces:
            inventory = self.replica.inventory
            whole = self.state.weights().weights
            for key, value in state.items():
                if isinstance(value, Tensor) and (name := own_name(key.removeprefix(prefix))) in inventory.names:
                    state[key] = whole[inventory.entries[inventory.names[name]].name]


def _plain(writes: merging.Writes) -> dict[str, list[tuple[Any, ...]]]:
    return {name: [tuple(write) for write in some] for name, some in writes.items()}
