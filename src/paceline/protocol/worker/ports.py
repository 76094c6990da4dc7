"""What the worker protocol needs of the world, and how it asks for it.

Each operation of the protocol is a generator. Whatever may take time, it yields as an effect: a call of a port
below, with its arguments bound. A driver makes the call, and sends back its result or throws in its exception.
`paceline.worker.driver` does that with sockets and tensors, and the simulator with a seeded schedule of faults.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import Any, ParamSpec, Protocol, TypeVar

from paceline.protocol import messages as m
from paceline.protocol.journal import Loop, Progress

_P = ParamSpec("_P")
_T = TypeVar("_T")
Operation = Generator[Callable[[], Any], Any, _T]
"""Yields effects, and returns a `_T`."""

Shared = Any
"""The model's weights and optimizer state. The protocol passes them on, and never looks inside."""


def do(effect: Callable[_P, _T], *arguments: _P.args, **options: _P.kwargs) -> Operation[_T]:
    """Has the driver make this call."""
    result: _T = yield partial(effect, *arguments, **options)
    return result


@dataclass
class TrainingState:
    """All that a session can be resumed from."""

    shared: Shared
    script: Any
    progress: Progress


class HostPort(Protocol):
    """The worker's process, and its connection to the coordinator."""

    @property
    def name(self) -> str:
        """This incarnation."""

    def exchange(self, body: m.RequestBody, interruptible: bool, report: m.PlanReport | None) -> m.Reply:
        """Sends a request and waits. If `interruptible`, it raises Terminating some time after SIGTERM."""

    def raise_if_overdue(self) -> None:
        """Raises Terminating, from some time after SIGTERM on."""

    def leave_report(self, plan: m.Plan, report: m.PlanReport) -> None:
        """For the next heartbeats to carry. It never waits."""

    def receipt(self) -> m.Receipt | None:
        """The latest that a heartbeat has brought back."""

    def show(self, view: m.View) -> None:
        """Gives the layers above a view that has not come from the coordinator."""

    def enter(self) -> None:
        """Joins the job again, as a new incarnation."""

    def tell(self, note: m.LeftLoop) -> None:
        """Sends a hint without waiting."""

    def warn(self, text: str) -> None:
        """Tells the user."""

    def exit(self, checkpoint: str) -> None:
        """Gives the session up after SIGTERM, and raises what ends the process."""


class BackendPort(Protocol):
    """Moves gradients. `paceline.backends.base.Backend` says what each call must do."""

    def stage(self, ready: m.Ready) -> m.Ready: ...
    def combine(self, own: m.PeerMessage) -> m.PeerMessage | None: ...
    def sit_out(self) -> None: ...
    def reduce(self, order: m.Reduce) -> m.Vote: ...
    def pass_on(self, round_: int) -> None: ...
    def apply(self, decision: m.Decision) -> m.Decision: ...
    def abort(self) -> None: ...
    def run_collective(self, order: m.RunCollective) -> None: ...
    def close(self) -> None: ...


class ModelPort(Protocol):
    """Where the weights live. `paceline.backends.base.ModelState` says what each call must do."""

    def initialize(self, state: Shared | None) -> None: ...
    def pull(self) -> None: ...
    def distrust(self) -> None: ...
    def make_whole(self) -> bool: ...
    def expect_snapshot(self) -> None: ...
    def snapshot(self, with_optimizers: bool) -> Callable[[], Shared]: ...
    def snapshot_for_checkpoint(self, step: int, is_final: bool) -> Callable[[], Shared]: ...
    def with_edits(self, state: Shared) -> Shared: ...


class ScriptPort(Protocol):
    """The script's own state. No call of it waits. `paceline.worker.user_state.UserState` says what each does."""

    loops: dict[int, Loop]

    def advance(self, updates: list[int]) -> None: ...
    def train(self) -> None: ...
    def enter_loop(self) -> None: ...
    def reach(self, call: int, phase: m.Phase) -> None: ...
    def settle(self, call: int, phase: m.Phase) -> None: ...
    def finish(self) -> None: ...
    def hold_weights(self) -> None: ...
    def undo_replayed_edits(self) -> None: ...
    def begin_first(self, loop: int | None) -> None: ...
    def finish_epoch(self, number: int, loop: Loop) -> None: ...
    def opening(self, number: int) -> bytes: ...
    def skip_epochs(self, number: int, loop: Loop, opening: bytes, is_current: bool) -> None: ...
    def leave_epochs(self, number: int) -> None: ...
    def has_passed_resume_point(self, point: m.ProgramPoint) -> bool: ...
    def capture(self, point: m.ProgramPoint, for_peer: bool = False) -> Any: ...
    def chief_hook_state(self) -> bytes: ...
    def load_hook_state(self, state: bytes) -> None: ...


class StoragePort(Protocol):
    """Checkpoints, and the final state. `paceline.worker.state_store.StateStore` says what each call does."""

    def wait_for_writer(self, only_fetch: bool = False) -> None: ...
    def newest(self) -> str: ...
    def reach(self, path: str) -> str: ...
    def write(self, state: TrainingState) -> str: ...
    def write_in_background(self, fetch: Callable[[], TrainingState], anchor: bool) -> None: ...
    def load_newest(self, step: int | None) -> tuple[Shared, Progress] | None: ...
    def start_afresh(self) -> None: ...
    def own_state(self) -> Shared: ...
    def keep_tables(self, shared: Shared, step: int) -> None: ...
    def leave_final(self, state: TrainingState) -> str: ...
    def load_final(self, where: str, with_script: bool, is_closing: bool) -> None: ...


class PeersPort(Protocol):
    """State to and from other workers. `paceline.worker.state_transfer.PeerState` says what each call does."""

    def offer(self, command: m.SendState, script: Any, is_hand_fed: bool) -> str: ...
    def fetch(self, command: m.LoadState, in_place: bool) -> Any: ...
    def relay(self, transfer: int, fetched: Any) -> str: ...
    def withdraw(self) -> None: ...
    def load(self, fetched: Any, is_early: bool) -> bool: ...


class ChecksPort(Protocol):
    """The worker's side of the comparison of replicas."""

    is_on: bool

    def hash_weights(self, order: m.HashWeights) -> m.WeightHashes: ...


@dataclass(frozen=True)
class Ports:
    """One worker's world for one session."""

    host: HostPort
    backend: BackendPort
    model: ModelPort
    script: ScriptPort
    storage: StoragePort
    peers: PeersPort
    checks: ChecksPort
    is_alone: bool = False
    """The coordinator is an object in this process."""
    has_remote_tables: bool = False
    """Some of the model is on the servers alone."""
    chief_hooks_keep_state: bool = False
