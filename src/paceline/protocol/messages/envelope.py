"""The numbered requests and replies that carry all other messages, and the answers that any request may get."""

from msgspec import Struct

from paceline import errors
from paceline.protocol import comparison, peers, plan, step
from paceline.protocol.exceptions import EvictedError
from paceline.protocol.messages import boundary, membership, recovery, server_log, work
from paceline.protocol.step import Message
from paceline.protocol.view import View

UNNUMBERED = -1
"""The number of a refusal of something that could not be read."""


class Ok(Message):
    """Go on."""


class Resend(Message):
    """Make the request again. A gradient still counts, but has to be staged or reduced once more."""


class Refused(Message):
    """An error for the task to raise."""

    error: str
    """The name of a class in `paceline.errors`."""
    text: str

    def exception(self) -> errors.PacelineError:
        """A JobError if the name is unknown."""
        kind = getattr(errors, self.error, None)
        is_known = isinstance(kind, type) and issubclass(kind, errors.PacelineError)
        return kind(self.text) if kind and is_known else errors.JobError(self.text)


WorkerRequest = (
    membership.Open | membership.Withdraw | membership.Fail | membership.Leave
    | boundary.Next | boundary.Resume | boundary.Epochs | boundary.Stop
    | boundary.AllReduceStats | step.CollectiveRequest | step.Ready | step.Vote | step.StepChoice
    | boundary.Connected | boundary.OperationFailed | boundary.HoldsPieces
    | recovery.Initialized | recovery.Finish | recovery.TakeSnapshot | recovery.PrepareSnapshot | recovery.HookState
    | recovery.StateOffered | work.Work | work.Predict | comparison.Compare | comparison.WeightHashes
)  # fmt: skip
RequestBody = membership.Hello | membership.Bye | server_log.FetchLog | WorkerRequest
Answer = (
    Ok | Resend | Refused | membership.Evicted | membership.IndexTaken | membership.Opened | membership.Exit
    | boundary.End | boundary.ResumeAt | boundary.LoopState | boundary.ReducedStats | boundary.SaveAndEnd
    | step.Assignment | step.Reduce | step.Summed | step.Decision | step.RunCollective | peers.Ballot | peers.Choice
    | recovery.Initialize | recovery.SendState | recovery.LoadState | recovery.CopyServerState | recovery.Finalize
    | recovery.Closed | recovery.SnapshotTaken | recovery.HookState
    | work.WorkItem | work.Merge | work.Result | work.ReceiveOutputs | work.NextOutput | server_log.Records
    | comparison.HashWeights | comparison.Compared
)  # fmt: skip


class Request(Message):
    """A repeat under the same number gets the same reply, and has no further effect."""

    sender: str
    number: int
    body: RequestBody
    report: plan.PlanReport | None = None


class Reply(Struct, array_like=True):
    """To the request of that number."""

    number: int
    body: Answer
    view: View | None = None

    def answer(self) -> Answer:
        """Raises if the request was refused, or its sender evicted."""
        if isinstance(self.body, Refused):
            raise self.body.exception()
        if isinstance(self.body, membership.Evicted):
            raise EvictedError
        return self.body


Event = (
    Request | membership.Lost | membership.Absent | membership.SessionFailed | membership.JobOver | membership.Withdraw
    | boundary.LeftLoop | recovery.Published | server_log.Trace | plan.Heartbeat | comparison.ComparisonOverdue
)  # fmt: skip
"""Everything that can change the coordinator's state."""
