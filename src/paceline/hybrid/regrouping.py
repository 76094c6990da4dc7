"""The operation in which a cut model's workers connect anew, and those without pieces get them from their peers."""

from dataclasses import fields, replace
from typing import Any

from paceline import fault_points
from paceline.hybrid import limits, transfer
from paceline.hybrid.cuts import Cuts
from paceline.hybrid.replica_group import Callers, Handlers, ReplicaGroup
from paceline.hybrid.runner import Runner
from paceline.hybrid.sharded_state import ShardedState
from paceline.hybrid.world import World
from paceline.protocol.step import CONNECT, Arrangement, RunCollective
from paceline.tensors import tree
from paceline.tensors.replica import Replica, SharedState


class Regrouping:
    """It runs at the start, after a loss, and when a replica group comes in. `ShardedBackend` owns it."""

    def __init__(self, group: ReplicaGroup, state: ShardedState, runner: Runner, replica: Replica) -> None:
        self._group = group
        self._state = state
        self._runner = runner
        self._replica = replica
        self.handlers: Handlers = {CONNECT: self._on_connect}

    def _on_connect(self, order: RunCollective, callers: Callers, own: None) -> None:
        group, state, arrangement = self._group, self._state, order.arrangement
        assert arrangement is not None
        rank = group.world.rank
        if arrangement.was_broken or rank in arrangement.receivers:
            group.void_update()
            self._runner.forget_passes()
        self._runner.forget_last_weight()
        if rank in arrangement.ranks:
            group.connect(order, tuple(arrangement.ranks))
        senders = {sender for receiver in arrangement.receivers for sender in _senders(arrangement, receiver)}
        if rank in senders or rank in arrangement.receivers:
            side = group.side_world(order, tuple(sorted({*senders, *arrangement.receivers})))
            self._send(side, arrangement) if rank in senders else self._receive(side, arrangement)
            group.world.sent += side.sent
        if rank in arrangement.ranks:
            state.arrange(arrangement.keepers)

    def _send(self, side: World, arrangement: Arrangement) -> None:
        """The senders of a position take turns. All go through the tensors in one order, so none waits in a circle."""
        shards = self._state.shards
        assert shards is not None
        own = [receiver for receiver in arrangement.receivers if side.rank in _senders(arrangement, receiver)]
        for receiver in own:
            if _senders(arrangement, receiver)[0] == side.rank:
                side.send((tree.dumps(self._common()), self._runner.sample), receiver)
        pieces = self._state.pieces(with_optimizers=True)
        for index, ownership in enumerate(shards.ownerships):
            for receiver in own:
                senders = _senders(arrangement, receiver)
                if ownership.box(receiver) is not None and senders[index % len(senders)] == side.rank:
                    fault_points.reach("send piece")
                    side.send(shards.item(pieces, receiver, index), receiver)

    def _receive(self, side: World, arrangement: Arrangement) -> None:
        state, replica = self._state, self._replica
        inventory, senders = replica.inventory, _senders(arrangement, side.rank)
        data, sample = side.receive(senders[0])
        common = tree.loads(data)
        cuts = common["cuts"] and _cuts_from(common["cuts"], replica)
        if state.shards is None:
            state.release()
        for optimizer in replica.optimizers:  # First, so that there are never two of it.
            optimizer.state.clear()
        inventory.adopt_unsaved(common["unsaved"])
        if cuts and state.shards is None:
            self._runner.learn_containers(sample)
        pieces = SharedState(common["buffers"], common["optimizers"])
        for index, ownership in enumerate(state.ownerships(cuts)):
            if ownership.box(side.rank) is not None:
                fault_points.reach("load piece")
                transfer.put(pieces, inventory.entries[index].name, side.receive(senders[index % len(senders)]))
        state.adopt(pieces, cuts)
        for name, value in common["edits"].items():
            inventory.tensor(inventory.names[name]).data.copy_(value)

    def _common(self) -> dict[str, Any]:
        """All that is the same on every worker."""
        replica, shards = self._replica, self._state.shards
        entries, buffers = replica.inventory.entries, replica.buffers
        present = buffers.values()
        if self._group.is_void:  # The script's edits count, and a pass's do not.
            buffers.restore()
        edits = buffers.edits()
        buffers.set(present)
        return {
            "cuts": shards and shards.cuts and _plain_cuts(shards.cuts, replica),
            "unsaved": replica.inventory.unsaved(),
            "buffers": {entries[index].name: value for index, value in buffers.remembered().items()},
            "edits": {entries[index].name: value for index, value in edits.items()},
            "optimizers": limits.beside_parameters(self._state.pieces(with_optimizers=True)),
        }


def _senders(arrangement: Arrangement, receiver: int) -> list[int]:
    return arrangement.sources[receiver % len(arrangement.sources)]


def _plain_cuts(cuts: Cuts, replica: Replica) -> dict[str, Any]:
    plain = {field.name: getattr(cuts, field.name) for field in fields(cuts)}
    return plain | {"parameter_stages": [cuts.parameter_stages[each] for each in replica.inventory.parameters]}


def _cuts_from(plain: dict[str, Any], replica: Replica) -> Cuts:
    stages: dict[Any, Any] = dict(zip(replica.inventory.parameters, plain["parameter_stages"], strict=True))
    return replace(Cuts(**plain), parameter_stages=stages)
