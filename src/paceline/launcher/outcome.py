"""How a job ended."""

from collections.abc import Sequence
from dataclasses import dataclass
from signal import SIGTERM, Signals
from typing import Self

from paceline.launcher.failures import Failure


@dataclass(frozen=True)
class Outcome:
    """How a job ended. `paceline run` turns it into an exit status, and `launch` into results or an error."""

    exit_status: int
    finished: Sequence[int]
    """The workers that exited with status 0."""
    report: str = ""
    """If the job did not succeed: why, ending in the first real traceback."""
    cause: Failure | None = None
    signal: int | None = None
    """The signal that stopped the launcher, if any."""

    @classmethod
    def stopped(cls, finished: Sequence[int], received: Signals | None) -> Self:
        """By the signal that the launcher has `received`; without one, its workers were sent SIGTERM."""
        ending = received or SIGTERM
        return cls(128 + ending, finished, f"The job was stopped by {ending.name}.", signal=received)

    @classmethod
    def failed(cls, finished: Sequence[int], reason: str, cause: Failure | None) -> Self:
        """The exit status is that of the task which failed first."""
        report = f"The job failed: {reason}."
        if cause is None:
            return cls(1, finished, report)
        if cause.traceback is not None:
            report += f" The first error came from {cause.task}:\n{cause.traceback.text}"
        return cls(cause.exit_status, finished, report, cause)
