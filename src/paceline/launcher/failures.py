"""Reads tracebacks out of a task's stderr, and picks the failure that explains the end of a job."""

import re
import signal
from collections import deque
from dataclasses import dataclass, field

from paceline.protocol.failures import POISON

_RANK = re.compile(r"^\[rank\d+\]: ?")  # torch.distributed puts this before each line of a traceback
_HEADS = ("  + Exception Group Traceback (most recent call last):", "Traceback (most recent call last):")
_SYNTAX_HEAD = re.compile(r'  File ".*", line \d+$')  # a script that does not compile has no other heading
_CHAIN_MARKERS = ("During handling of the above exception", "The above exception was the direct cause")
_SURVIVED = ("Exception ignored ", "Exception in thread ")  # these tracebacks do not end the process
_ERROR = re.compile(r"(?:  \| )?([^\W\d][\w.<>]*)(?::|$)")
_OURS = "paceline.errors."
_SECONDARY_ERRORS = (_OURS + "JobError", _OURS + "RestartRequired")
_MESSAGE_LINES = 60
INCIDENT_SECONDS = 60.0


@dataclass
class Traceback:
    """One traceback, with those that it is chained to."""

    time: float
    lines: deque[str] = field(default_factory=lambda: deque(maxlen=400))
    errors: deque[str] = field(default_factory=lambda: deque(maxlen=20))
    """The chain's class names, the one that ended the process last."""
    headline: str = ""
    is_poison: bool = False
    """A note on it says that the job has ended for a poison example."""

    @property
    def text(self) -> str:
        """The traceback as the task printed it."""
        return "\n".join(self.lines).rstrip()

    @property
    def paceline_error(self) -> str:
        """The class's name if it is one of `paceline.errors`, else empty."""
        return self.errors[-1].removeprefix(_OURS) if self.errors[-1].startswith(_OURS) else ""

    @property
    def is_bad_input(self) -> bool:
        """Whether a restart would only meet the same error."""
        if self.is_poison:
            return True
        if self.paceline_error:
            return self.paceline_error != "RestartRequired"
        return self.errors[-1] in ("SyntaxError", "IndentationError", "TabError")


class TracebackReader:
    """Is fed one process's stderr and keeps the last traceback of its main thread."""

    def __init__(self) -> None:
        self.last: Traceback | None = None
        self._open: Traceback | None = None
        self._in_frames = False
        self._is_chained = False
        self._is_survived = False
        self._message_lines = 0

    def feed(self, line: str, now: float) -> None:
        """Takes the next line of stderr, which arrived at `now`."""
        line = _RANK.sub("", line.rstrip("\r\n"))[:2000]
        if line.startswith(POISON) and self.last is not None:  # However long the error's own message was.
            self.last.is_poison = True
            self.last.lines.append(line)
        elif line.startswith(_SURVIVED):
            self._open, self._is_survived = Traceback(now), True
            self._in_frames, self._is_chained, self._message_lines = False, True, 0
        elif self._starts_frames(line):
            if self._open is None or not self._is_chained:
                self._open, self._is_survived = Traceback(now), False
                line = next((head for head in _HEADS if line.endswith(head)), line)
            self._in_frames, self._is_chained = True, False
            self._open.lines.append(line)
        elif self._open is not None:
            self._extend(self._open, line)

    def _starts_frames(self, line: str) -> bool:
        if self._open is None or self._is_chained:
            # A progress bar may have left its line unfinished.
            return line.endswith(_HEADS) or bool(_SYNTAX_HEAD.match(line))
        # A JobError's message may quote the traceback of another task.
        quoting = not self._in_frames and self._open.paceline_error == "JobError"
        return line.startswith(_HEADS) and not quoting

    def _extend(self, traceback: Traceback, line: str) -> None:
        traceback.lines.append(line)
        if self._in_frames:
            if match := _ERROR.match(line):
                traceback.errors.append(match[1])
                traceback.headline = line.lstrip(" |")
                self._in_frames, self._message_lines = False, 0
                if not self._is_survived:
                    self.last = traceback
            return
        self._message_lines += 1
        if line.startswith(_CHAIN_MARKERS):
            self._is_chained = True
        elif line and (self._is_chained or self._message_lines >= _MESSAGE_LINES):
            self._open, self._is_chained = None, False


@dataclass(frozen=True)
class Failure:
    """How one process ended badly."""

    task: str
    returncode: int
    time: float
    traceback: Traceback | None = None

    @property
    def exit_status(self) -> int:
        """As a shell reports it: 128 plus the number, for a signal."""
        return 128 - self.returncode if self.returncode < 0 else self.returncode

    @property
    def distance(self) -> int:
        """How unlikely this is to be the root cause, from -1 to 3.

        -1 is a poison example's error, 0 any other of the task's own, and 1 a death without a traceback. 2 is an error
        chained to a secondary one, which only reports another task's failure. 3 is secondary errors alone.
        """
        if self.traceback is None:
            return 1
        if self.traceback.is_poison:
            return -1
        secondary = [name in _SECONDARY_ERRORS for name in self.traceback.errors]
        return 3 if all(secondary) else 2 if any(secondary) else 0

    def __str__(self) -> str:
        if self.traceback is not None:
            return f"{self.task} raised {self.traceback.errors[-1].removeprefix(_OURS)}"
        if self.returncode > 0:
            return f"{self.task} exited with status {self.returncode}"
        names = {number.value: number.name for number in signal.Signals}
        return f"{self.task} was killed by {names.get(-self.returncode, f'signal {-self.returncode}')}"


class Incident:
    """The failures that came close together, one for each task. Older ones were survived."""

    def __init__(self) -> None:
        self._failures: dict[str, Failure] = {}
        self._latest = 0.0

    def add(self, failure: Failure) -> None:
        """Records a failure. Of a task's failures, the likeliest root cause is kept."""
        if failure.time - self._latest > INCIDENT_SECONDS:
            self._failures.clear()
        self._latest = max(self._latest, failure.time)
        known = self._failures.get(failure.task)
        if known is None or failure.distance < known.distance:
            self._failures[failure.task] = failure

    def discard(self, task: str) -> None:
        """Forgets the failure of a task that has since finished."""
        self._failures.pop(task, None)

    def cause(self) -> Failure | None:
        """The likeliest root cause, and among equals the earliest."""
        return min(self._failures.values(), key=lambda failure: (failure.distance, failure.time), default=None)
