"""A step with servers: the gradient is staged on them, the coordinator commits it, and the worker pulls."""

import math
from contextlib import nullcontext

from msgspec import structs
from torch import Tensor

from paceline.backends.base import Backend, Context
from paceline.backends.servers.state import ServerState
from paceline.protocol.exceptions import Unavailable
from paceline.protocol.step import Decision, Ready
from paceline.tensors import rules
from paceline.tensors.compression import Traffic


class ServerBackend(Backend):
    """Unless it `pulls_after`, a step brings back only the buffers. With `has_slices`, all workers share each step."""

    state: ServerState
    hides_gradient = "parameter servers"

    def __init__(
        self, context: Context, compression: str | None, by_row: bool = False, pulls_after: bool = True,
        has_slices: bool = False,
    ) -> None:  # fmt: skip
        traffic = Traffic()
        super().__init__(context, ServerState(context, compression, by_row, traffic))
        self.traffic = traffic
        self._pulls_after = pulls_after
        self._has_slices = has_slices
        self._offered: Ready | None = None
        self._tensors: dict[int, Tensor] = {}

    def stage(self, ready: Ready) -> Ready:
        is_new = self._offered is None or self._offered.gradient != ready.gradient
        if is_new and self.state.take_missed_rows():
            raise Unavailable
        writes = self.replica.writes.pending
        with self.state.connected(may_reconnect=is_new) as client:
            if is_new:
                for edits in self.state.optimizer_edits:
                    edits.on_step()
                gradients = self.replica.gradients(ready.optimizers) if ready.weight else {}
                squares, buffers = rules.squared_norm(gradients.values()), self.replica.buffers.changed()
                self._tensors = gradients | buffers if ready.weight and math.isfinite(squares) else {}
                basis = self.state.basis(ready.optimizers)
                self._offered = structs.replace(ready, squares=squares, basis=basis, own_norm=math.sqrt(squares))
                self.state.forget_overwritten(client, buffers)
            assert self._offered is not None
            generation = client.shard_map.generation
            version = client.stage(ready.gradient, self._tensors, writes, self._not_pulled(ready))
        return self._with_traffic(self._offered, generation=generation, shard_map=version)

    def apply(self, decision: Decision) -> Decision:
        ready, replica = self._offered, self.replica
        assert ready is not None
        skipped = self._not_pulled(ready)
        if decision.reason:
            replica.undo_passes()
        else:
            replica.writes.settle()
        edits = replica.buffers.keeping_edits() if decision.reason else nullcontext()
        is_merged = self._has_slices and ready.weight and not decision.reason
        own = replica.buffers.values() if is_merged and replica.buffers.integers else []
        with self.state.connected(may_reconnect=False) as client, edits:
            self._forget(applied=decision.reason is None)
            squares = self.state.pull_with(client, ready.optimizers, skipped, is_committed=not decision.reason)
        if own:
            replica.buffers.compare_slices(own, replica.buffers.values())
        if decision.norm is None and not decision.reason:
            return structs.replace(decision, norm=math.sqrt(squares))
        return decision

    def abort(self) -> None:
        self._forget(applied=False)

    def close(self) -> None:
        self.state.disconnect()

    def _not_pulled(self, ready: Ready) -> set[int]:
        """Another optimizer's parameters may be in a graph that is still needed."""
        replica = self.replica
        if not self._pulls_after:
            return set(range(len(replica.inventory.parameters)))
        others = [number for number in range(len(replica.optimizers)) if number not in ready.optimizers]
        return set(replica.scope(others)) - replica.writes.written.keys() if others else set()

    def _forget(self, applied: bool) -> None:
        self._offered, self._tensors = None, {}
        if self.state.client and self.state.client.compressor:
            self.state.client.compressor.settle(applied)
