"""One incarnation of a task, wherever it runs: what starts it, what it prints, and how it ended."""

import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from paceline.launcher.failures import Traceback, TracebackReader
from paceline.launcher.output import Console, Lines

_FRESH_SECONDS = 10.0


@dataclass(frozen=True)
class ProcessSpec:
    """All that a site needs to start a task. The secret is never part of it."""

    role: str
    index: int
    arguments: Sequence[str]
    """For the site's Python."""
    variables: Mapping[str, str]
    import_paths: Sequence[str]
    threads: int
    is_oversubscribed: bool
    """The job has at least as many busy tasks on the host as it has cores."""


def task_name(role: str, index: int) -> str:
    """As messages and output labels name a task: "worker 2", or "coordinator"."""
    return role if role in ("coordinator", "evaluator") else f"{role} {index}"


class Process(ABC):
    """The supervisor's handle on a running task. It prints the task's output, and keeps its last traceback."""

    def __init__(self, spec: ProcessSpec, console: Console) -> None:
        self.name = task_name(spec.role, spec.index)
        self.pid: int | None = None
        """On its own host. None until it runs."""
        self._console = console
        self._tracebacks = TracebackReader()
        self._lines = {False: Lines(), True: Lines()}

    @abstractmethod
    def poll(self) -> int | None:
        """Its exit status, negative for a signal, once it has ended."""

    @abstractmethod
    def send_signal(self, number: int) -> None:
        """Signals the process alone, and not what it started."""

    @abstractmethod
    def kill(self) -> None:
        """Kills the process and whatever it started."""

    @abstractmethod
    def is_frozen(self) -> bool:
        """Whether it is stopped, as by SIGSTOP."""

    def is_unschedulable(self) -> bool:
        """Whether it cannot start, since no machine has room for it."""
        return False

    def feed_output(self, data: bytes, *, error: bool) -> None:
        """Takes more of its stdout, or of its stderr if `error`. Empty `data` ends the stream."""
        pieces = self._lines[error].feed(data) if data else self._lines[error].finish()
        for piece in pieces:
            if error and not piece.endswith(b"\r"):
                self._tracebacks.feed(piece.decode(errors="replace"), time.monotonic())
        self._console.show(self.name, pieces, error=error)

    def recent_traceback(self, now: float) -> Traceback | None:
        """Its last traceback, if that is only seconds old."""
        last = self._tracebacks.last
        return last if last is not None and now - last.time < _FRESH_SECONDS else None

    def fatal_traceback(self, now: float) -> Traceback | None:
        """The traceback that ended the process, as opposed to one that it logged and survived."""
        if (code := self.poll()) == 1:
            return self._tracebacks.last
        if code in (-signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGTERM):
            return None
        return self.recent_traceback(now)
