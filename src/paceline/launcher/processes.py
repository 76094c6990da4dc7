"""Starts processes, carries their output to the console, and sees to it that none outlives the job."""

import os
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Self

import psutil

from paceline.launcher import guardian
from paceline.launcher.failures import Traceback, TracebackReader
from paceline.launcher.output import Console, Lines

_READ_BYTES = 1 << 16
_LAST_READS = 32  # more than a pipe holds; a bound, since a daemon that left the group may write for ever
_FRESH_SECONDS = 10.0


@dataclass
class _Pipe:
    file: IO[bytes]
    task: str
    tracebacks: TracebackReader | None
    lines: Lines = field(default_factory=Lines)


@dataclass(eq=False)
class Process:
    """One life of a task. It leads a process group, which holds whatever it starts."""

    popen: "subprocess.Popen[bytes]"
    pipes: list[_Pipe]
    tracebacks: TracebackReader

    def is_frozen(self) -> bool:
        try:
            return psutil.Process(self.popen.pid).status() == psutil.STATUS_STOPPED
        except psutil.NoSuchProcess:
            return False

    def take_turns(self) -> None:
        """Keeps its threads from preempting others as they wake, which on shared cores stalls the sender."""
        if sys.platform == "linux":
            with suppress(OSError):
                os.sched_setscheduler(self.popen.pid, os.SCHED_BATCH, os.sched_param(0))

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.popen.pid, signal.SIGKILL)

    def recent_traceback(self, now: float) -> Traceback | None:
        last = self.tracebacks.last
        return last if last is not None and now - last.time < _FRESH_SECONDS else None

    def fatal_traceback(self, now: float) -> Traceback | None:
        """The traceback that ended the process, as opposed to one that it logged and survived."""
        if self.popen.returncode == 1:
            return self.tracebacks.last
        if self.popen.returncode in (-signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGTERM):
            return None
        return self.recent_traceback(now)


class Site:
    """What a job holds on this machine: a private folder, the coordinator's socket and the processes."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self._running: set[Process] = set()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.scratch = Path(tempfile.mkdtemp(prefix="paceline-"))
            stack.callback(shutil.rmtree, self.scratch, ignore_errors=True)
            self._guardian = stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-I", "-S", guardian.__file__, str(self.scratch)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    bufsize=0,
                    start_new_session=True,
                )
            )
            # Closing the pipe is not enough: a fork of the caller of `launch` may hold it too.
            stack.callback(self._tell_guardian, "end")
            self.listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN))
            self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
            self._selector = stack.enter_context(selectors.DefaultSelector())
            stack.callback(self.console.finish)
            stack.callback(self.end_all)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def start(
        self, task: str, command: Sequence[str], environ: Mapping[str, str], descriptors: Sequence[int] = ()
    ) -> Process:
        popen = subprocess.Popen(
            command,
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=descriptors,
            start_new_session=True,
        )
        self._tell_guardian(f"+{popen.pid}")
        assert popen.stdout is not None and popen.stderr is not None
        tracebacks = TracebackReader()
        pipes = [_Pipe(popen.stdout, task, None), _Pipe(popen.stderr, task, tracebacks)]
        for pipe in pipes:
            os.set_blocking(pipe.file.fileno(), False)
            self._selector.register(pipe.file, selectors.EVENT_READ, pipe)
        process = Process(popen, pipes, tracebacks)
        self._running.add(process)
        return process

    def relay(self, timeout: float) -> None:
        """Passes on what the processes have written, waiting up to `timeout` for some."""
        for key, _ in self._selector.select(timeout):
            self._read(key.data)

    def end(self, process: Process) -> None:
        """Ends what is left of a process and its children, and passes on its last words."""
        process.kill()
        process.popen.wait()
        self._running.discard(process)
        self._tell_guardian(f"-{process.popen.pid}")
        for pipe in process.pipes:
            for _ in range(_LAST_READS):
                if pipe.file.closed or not self._read(pipe):
                    break
            self._close(pipe)

    def end_all(self) -> None:
        for process in self._running:  # all at once, so that none has time to complain about the others
            process.kill()
        for process in list(self._running):
            self.end(process)

    def _read(self, pipe: _Pipe) -> bool:
        try:
            data = os.read(pipe.file.fileno(), _READ_BYTES)
        except BlockingIOError:
            return False
        if data:
            self._show(pipe, pipe.lines.feed(data))
        else:
            self._close(pipe)
        return bool(data)

    def _close(self, pipe: _Pipe) -> None:
        if not pipe.file.closed:
            self._selector.unregister(pipe.file)
            pipe.file.close()
            self._show(pipe, pipe.lines.finish())

    def _show(self, pipe: _Pipe, pieces: list[bytes]) -> None:
        if pipe.tracebacks is not None:
            for piece in pieces:
                if not piece.endswith(b"\r"):
                    pipe.tracebacks.feed(piece.decode(errors="replace"), time.monotonic())
        self.console.show(pipe.task, pieces, error=pipe.tracebacks is not None)

    def _tell_guardian(self, line: str) -> None:
        assert self._guardian.stdin is not None
        with suppress(BrokenPipeError):  # somebody killed it; the launcher still cleans up after itself
            self._guardian.stdin.write(f"{line}\n".encode())
