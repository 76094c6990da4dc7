"""Reads and sets the shared model's weights from outside a step, wherever they live."""

from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from paceline.backends.base import ModelState
from paceline.protocol.exceptions import Unavailable
from paceline.protocol.worker.protocol import WorkerProtocol
from paceline.protocol.worker.work import SharedTask
from paceline.tensors import tree
from paceline.tensors.replica import SharedState
from paceline.worker.driver import run


def dense_snapshot(protocol: WorkerProtocol) -> tuple[SharedState, int]:
    """The servers' weights without their tables, and the step that they are of."""
    shared, progress = run(protocol.saving.snapshot(with_optimizers=False))
    return SharedState({name: t for name, t in shared.weights.items() if isinstance(t, Tensor)}, []), progress.step


def get_weights(protocol: WorkerProtocol, model: ModelState) -> SharedState:
    """A copy of the present ones."""
    while run(protocol.look()):
        if protocol.mode.is_lockstep:
            return model.weights()
        with suppress(Unavailable):
            shared, _ = dense_snapshot(protocol)
            protocol.membership.show_step()
            return SharedState(tree.detach(shared.weights), [])
    return model.replica.export(with_optimizers=False)


def set_weights(protocol: WorkerProtocol, model: ModelState, weights: dict[str, Tensor]) -> None:
    """Makes these the shared weights, with no update. The optimizers keep their state.

    Every worker calls it with the same ones, between two `batches` calls. Nobody has a batch then, and nobody gets
    past this before it is done, so the servers are at rest.
    """

    def look() -> str:
        run(protocol.look())
        return ""

    def on_servers(_: list[bytes]) -> bytes:
        shared = run(protocol.saving.snapshot(with_optimizers=True))[0]
        before = model.context.job.wait_status().shard_map
        model.initialize(replace(shared, weights=weights))
        if before is None or any(before.filling) or model.context.job.wait_status().shard_map != before:
            raise Unavailable  # A copy of a shard may have been made from the old weights. Do it again.
        return b""

    if kept := protocol.saving.kept:  # A lost server would be filled from it, and the next checkpoint too.
        protocol.saving.keep(kept._replace(shared=replace(kept.shared, weights=weights)))
    if protocol.mode.servers:
        run(protocol.share_work(SharedTask.of("install", on_servers, look)))
    model.load(replace(model.export(with_optimizers=True), weights=weights))
