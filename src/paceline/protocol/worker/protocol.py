"""The worker's side of the coordinator protocol, for one session.

Between steps a worker asks what to do next. The reply is a batch, or a recovery command: load a checkpoint,
send state to a peer, or receive it.
"""

from typing import Any, TypeVar

from paceline.errors import ClusterError, PacelineError
from paceline.protocol import messages as m
from paceline.protocol.exceptions import EvictedError, Terminating, Unavailable
from paceline.protocol.worker.commits import Commits
from paceline.protocol.worker.epochs import EpochLoops
from paceline.protocol.worker.hook_state import HookHandover
from paceline.protocol.worker.loops import Loops
from paceline.protocol.worker.membership import Membership, WorkerState
from paceline.protocol.worker.operations import CollectiveOperations
from paceline.protocol.worker.ports import Operation, Ports, do
from paceline.protocol.worker.prediction import PredictionShare, PredictorPort
from paceline.protocol.worker.recovery import Recovery
from paceline.protocol.worker.saving import Saving
from paceline.protocol.worker.work import SharedTask, SharedWork

_T = TypeVar("_T")


class WorkerProtocol:
    """Holds the protocol's parts, and its one wait loop. Give each operation that it returns to a driver."""

    def __init__(self, opening: m.Open, ports: Ports) -> None:
        self._opening = opening
        self._ports = ports
        self.mode = opening.spec.mode
        self.membership = Membership(opening, ports)
        self.commits = Commits(self.membership, ports.backend)
        self.hook_handover = HookHandover(self.membership, ports)
        self.saving = Saving(self.membership, self.hook_handover, ports)
        self.work = SharedWork(self.membership, self.saving, ports.host)
        self.loops = Loops(self.membership, self.commits, self.saving, ports, self.next)
        self.epochs = EpochLoops(self.membership, self.loops, ports.script, self.next)
        self._recovery = Recovery(self.membership, self.commits, self.saving, ports)
        self.operations = CollectiveOperations(self.membership, self.saving, self.work, self._recovery.load_final)

    @property
    def view(self) -> m.View:
        """From the coordinator's latest answer in this session."""
        return self.membership.view

    @property
    def is_active(self) -> bool:
        """This worker has the job's present state, unlike a restarted script that is still replaying."""
        return self.membership.state is WorkerState.ACTIVE

    def open(self) -> Operation[None]:
        """Joins the session. Unless the others are training already, it gets the first weights too."""
        opened = yield from self.membership.call(self._opening)
        if not (isinstance(opened, m.Opened) and opened.replaying):
            yield from self.next("look")
        self.membership.show_step()

    def next(self, wants: m.Wants, pull: bool = True, **details: Any) -> Operation[m.Answer]:
        """Waits, and carries out commands, until this worker may go on: with an Assignment, End, Ok or Closed."""
        membership, loads = self.membership, self.membership.loads
        point = m.END if wants == "close" else membership.point
        following = m.Next(point, wants, ran_ahead=membership.ran_ahead, **details)
        membership.ran_ahead = False
        while True:
            request, following = following, m.Next(point, wants, following.data)
            request.follows, request.loop_exit = membership.follows, membership.loop_exit
            try:
                answer = yield from membership.request(request, interruptible=True)
                if isinstance(answer, m.Assignment | m.Ok) or (isinstance(answer, m.End) and answer.live):
                    if pull or membership.loads != loads:
                        yield from do(self._ports.model.pull)
                    membership.mark_synced()
                    return answer
                if isinstance(answer, m.SaveAndEnd):
                    yield from self.operations.save_and_end(answer)
                if isinstance(answer, m.Finalize):
                    answer = yield from self._failing_all(self._recovery.finalize())
                if isinstance(answer, m.Closed):
                    yield from self._recovery.load_final(answer, is_closing=wants == "close")
                if isinstance(answer, m.End | m.Closed):
                    return answer
                yield from self._failing_all(self._recovery.carry_out(answer, following))
            except (EvictedError, Unavailable, Terminating) as interruption:
                yield from self.work.handle(interruption)

    def look(self) -> Operation[bool]:
        """Gets the job's present weights. False if the session has closed, and they are its final ones."""
        return not isinstance((yield from self.next("look")), m.Closed)

    def stop(self, at_step: int) -> Operation[None]:
        """Ends training on every worker, once the global step has reached `at_step`."""
        yield from self.membership.call(m.Stop(at_step))

    def share_work(self, task: SharedTask) -> Operation[m.Result]:
        """Shares `task` with the workers that ask for it at the same point of their scripts."""
        return self.work.share(task, self.work.key_for(task.signature, self.loops.hand_fed))

    def predict(self, signature: str, predictor: PredictorPort) -> PredictionShare:
        """As `share_work`, for outputs that one worker receives in order."""
        return PredictionShare(self.membership, self.work, self.work.key_for(signature, self.loops.hand_fed), predictor)

    def save(self) -> Operation[str]:
        """Writes a checkpoint and gives its path. Any number of callers make one."""
        storage = self._ports.storage
        answer: m.Answer | None = None
        is_replaying = False

        def prepare() -> Operation[str]:
            nonlocal answer, is_replaying
            answer = yield from self.next("look")
            is_replaying = not self.view.current
            return ""

        def write(_: list[bytes]) -> Operation[bytes]:
            if isinstance(answer, m.Closed):
                return (yield from do(storage.reach, answer.where)).encode()
            if is_replaying:  # The call is long past, and the state of now is not this worker's to save.
                return (yield from do(storage.newest)).encode()
            if path := (yield from self.saving.save_now()):
                return path.encode()
            raise Unavailable

        return (yield from self.share_work(SharedTask("save", write, prepare))).value.decode()

    def close(self) -> Operation[None]:
        """Waits until all workers are closing, and ends with the session's final state."""
        yield from self.next("close")
        self.membership.show_step()

    def _failing_all(self, command: Operation[_T]) -> Operation[_T]:
        """A command that fails would fail on any worker, so all hear of it."""
        try:
            return (yield from command)
        except ClusterError:
            raise  # But this is about what this worker can reach.
        except PacelineError as error:
            yield from self.membership.fail(error)
            raise
