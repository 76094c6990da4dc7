"""What a session asks of a backend. Only the worker protocol talks to the coordinator, and it calls these."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from msgspec import structs

from paceline.checkpoint.piece_writer import PieceWriter
from paceline.cluster import Cluster
from paceline.collective.early_sum import Term
from paceline.collective.group import Collective
from paceline.hybrid.calls import Collectives, ForwardAndLoss
from paceline.hybrid.plan import HybridPlan
from paceline.protocol.peers import Mismatch, PeerMessage
from paceline.protocol.step import Decision, Group, Ready, Reduce, RunCollective, Summed, Vote
from paceline.protocol.view import JobAccess
from paceline.settings import Settings
from paceline.tensors.compression import Traffic
from paceline.tensors.replica import Replica, SharedState

if TYPE_CHECKING:
    from paceline.hybrid.runner import Runner


@dataclass(frozen=True)
class Context:
    """All that a backend is built from."""

    replica: Replica
    job: JobAccess
    cluster: Cluster
    settings: Settings
    device: torch.device
    session: int
    on_coordinator: Callable[[str], str]
    """Gives a path in the run's directory as the coordinator names it."""
    plan: HybridPlan | None
    collectives: Collectives
    forward_and_loss: ForwardAndLoss
    """With `plan` and `collectives`, for a model that is cut across workers."""
    pieces: PieceWriter | None = None
    """Writes this worker's own pieces of a checkpoint. None if the session writes no checkpoints."""

    def collective_for(self, group: Group) -> Collective:
        """A private process group, which the caller closes."""
        return Collective(self.job, self.session, group, self.cluster.host, self.device, self.settings.lease)


class ModelState:
    """Where the shared model's weights live. Here, whole in each worker's replica; subclasses have them elsewhere."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.replica = context.replica
        self.shared = context.replica
        """This worker's copy of the shared model: its own model, unless that has weights of its own."""

    @property
    def is_final(self) -> bool:
        """`make_whole` or `load` has put the whole final state into this replica."""
        return False

    def editable(self) -> AbstractContextManager[bool]:
        """Says whether an edit of the replica's tensors would last. Within it they are plain ones, perhaps pieces."""
        return nullcontext(True)

    def initialize(self, state: SharedState | None) -> None:
        """Sets the job's weights and optimizer state; with None, to the replica's own.

        It runs on one worker, at start-up and after a rollback.
        """
        if state is not None:
            self.replica.load(state)

    def pull(self) -> None:
        """Brings the replica up to date with the shared model."""

    def replicated(self) -> Mapping[str, Sequence[int]]:
        """The parameters that other workers should have alike, by a name for each set of such workers."""
        return {"": range(len(self.replica.inventory.parameters))}

    def distrust(self) -> None:
        """The replica's weights are wrong, so the next `pull` must not build on them."""

    def load(self, state: SharedState) -> None:
        """Puts a peer's or a checkpoint's state into the replica."""
        self.replica.load(state)

    def load_final(self, state: SharedState, is_saved: bool) -> None:
        """As `load`, with the state that the session ends with. If it `is_saved`, a checkpoint has it."""
        self.load(state)

    def make_whole(self) -> bool:
        """The session has closed. False if this worker has only pieces, and needs `load_final`."""
        return True

    def with_edits(self, state: SharedState) -> SharedState:
        """An earlier snapshot of this step, with what the script has done to the buffers since."""
        return state

    def expect_snapshot(self) -> None:
        """A snapshot with the optimizers' state will be wanted in a few seconds."""
        self.replica.expect_export()

    def snapshot(self, with_optimizers: bool) -> Callable[[], SharedState]:
        """Fixes the shared state at the step of the latest answer. Any thread may call the result to fetch it."""
        state = self.export(with_optimizers)
        return lambda: state

    def snapshot_for_checkpoint(self, step: int, is_final: bool) -> Callable[[], SharedState]:
        """As `snapshot` with the optimizers, but others may write tensors, for which it then has `PiecedTensor`s.

        The session ends with the checkpoint that `is_final`.
        """
        return self.snapshot(with_optimizers=True)

    def export(self, with_optimizers: bool, copy: bool = True) -> SharedState:
        """The shared state as this worker has it."""
        return self.replica.export(with_optimizers, copy)

    def weights(self) -> SharedState:
        """A copy of the shared model's weights, in lockstep."""
        return self.shared.export(with_optimizers=False)

    def digest(self) -> str | None:
        """Of the shared model's weights, if the replica does not have them all."""
        return None

    def begin_inference(self, snapshot: SharedState | None) -> None:
        """Puts the shared model into the replica, to be evaluated. In lockstep that takes no snapshot."""
        if snapshot is not None:
            self.load(snapshot)

    def end_inference(self) -> None:
        """Gives the replica back the weights of its own that `begin_inference` replaced."""

    def finalize(self, state: SharedState) -> None:
        """On the chief, with the session's final state."""

    def locations(self) -> dict[str, list[str]]:
        """Where each parameter lives, in words."""
        inventory = self.replica.inventory
        holder = "every worker" if self.context.cluster.coordinator else "worker 0"
        pairs = zip(inventory.entries, inventory.parameters, strict=False)
        tables = {table.name: [f"{holder} (cpu)"] for table in inventory.tables}
        return tables | {entry.name: [f"{holder} ({parameter.device.type})"] for entry, parameter in pairs}

    def drawing(self) -> str:
        """Of which worker has which part, if the model is cut."""
        return ""


class Backend(ABC):
    """Moves one worker's gradients. An update is `stage`, perhaps `reduce`, and then `apply` or `abort`.

    `stage` and `apply` raise Unavailable if a server or the gradient is lost, and the batch is then trained again.
    """

    runner: "Runner | None" = None
    """Runs the model, if this worker cannot do that alone."""
    hides_gradient = "this strategy"
    """What keeps `show` from being called, as the user would name it; empty if nothing does."""

    def __init__(self, context: Context, state: ModelState) -> None:
        self.context = context
        self.replica = context.replica
        self.state = state
        self.traffic = Traffic()

    def overlap(self, term: Term) -> AbstractContextManager[None]:
        """Around an update's last backward pass. A backend may take gradients out of their parameters meanwhile."""
        return nullcontext()

    def prepare(self, term: Term) -> None:  # noqa: B027
        """Before `stage`, and before the host waits for the device. Work that it starts now is behind the same wait."""

    def stage(self, ready: Ready) -> Ready:
        """Gets the replica's gradients ready, and gives `ready` with what the coordinator must know of that.

        A backend may have summed them already, and then `reduce` is left out.
        It is called again with the same `ready` if the gradient has to be offered once more.
        """
        return self._with_traffic(ready)

    def combine(self, own: PeerMessage) -> PeerMessage | None:
        """Merges a message with those of the group's other workers. None if that has failed on this one."""
        return Mismatch()

    def sit_out(self) -> None:  # noqa: B027
        """In place of `stage`, for an update that this worker has no gradient for."""

    def reduce(self, order: Reduce) -> Vote:
        """Sums the gradients over the group, and changes no weight.

        It is called only if there are no servers and no early sum that counts, so on few steps of a steady job.
        """
        raise NotImplementedError

    def show(self, summed: Summed) -> None:
        """Puts the sum into the parameters' `grad`, for the script to edit. `apply` then takes it from there."""
        raise NotImplementedError

    def pass_on(self, round_: int) -> None:
        """Leaves the gradient as the script has edited it for the workers that sit this round out."""
        raise NotImplementedError

    @abstractmethod
    def apply(self, decision: Decision) -> Decision:
        """Leaves the replica with the new weights, or if the decision has a reason, with the shared ones.

        Gives the decision, with the gradient's norm if that is known only now.
        """

    @abstractmethod
    def abort(self) -> None:
        """Forgets the gradient, which does not count. There may be none."""

    def run_collective(self, order: RunCollective) -> None:
        """Takes part in an operation that another worker of a cut model has asked for."""
        raise NotImplementedError

    @abstractmethod
    def close(self) -> None:
        """Drops its connections, at the session's end or before the worker joins again."""

    def end(self) -> None:
        """At the session's end."""
        self.close()

    def _with_traffic(self, ready: Ready, **fields: Any) -> Ready:
        return structs.replace(ready, sent=self.traffic.sent, unpacked=self.traffic.uncompressed, **fields)
