"""Starts processes on this machine, carries their output to the console, and sees that none outlives the job."""

import os
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Self

import psutil

from paceline import addresses
from paceline.launcher import reaper
from paceline.launcher.environment import task_environ
from paceline.launcher.listening import listen
from paceline.launcher.output import Console
from paceline.launcher.process import Process, ProcessSpec

_READ_BYTES = 1 << 16
_LAST_READS = 32  # more than a pipe holds; a bound, since a daemon that left the group may write for ever


class LocalProcess(Process):
    """A task on this machine. It leads a process group, which holds whatever it starts."""

    pid: int

    def __init__(self, spec: ProcessSpec, console: Console, popen: "subprocess.Popen[bytes]") -> None:
        super().__init__(spec, console)
        assert popen.stdout is not None and popen.stderr is not None
        self.popen = popen
        self.pid = popen.pid
        self.pipes: dict[bool, IO[bytes]] = {False: popen.stdout, True: popen.stderr}

    def poll(self) -> int | None:
        return self.popen.poll()

    def send_signal(self, number: int) -> None:
        self.popen.send_signal(number)

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def is_frozen(self) -> bool:
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        except psutil.NoSuchProcess:
            return False


def use_batch_scheduling(pid: int) -> None:
    """Keeps its threads from preempting others as they wake, which on shared cores stalls the sender."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(pid, os.SCHED_BATCH, os.sched_param(0))


class Site:
    """Where a job's tasks run: here, this machine. `RaySite` runs them on a cluster.

    It holds a private folder, the processes, and perhaps the coordinator's socket. The supervisor starts and ends
    tasks through it, and leaving its `with` block ends all that are left.
    """

    def __init__(self, console: Console, *, cwd: str | None = None) -> None:
        self.console = console
        self.cwd = cwd
        self.address = ""
        """The coordinator's address."""
        self._listener: socket.socket | None = None
        self._running: set[Process] = set()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.scratch = Path(tempfile.mkdtemp(prefix="paceline-"))
            stack.callback(shutil.rmtree, self.scratch, ignore_errors=True)
            self._reaper = stack.enter_context(
                subprocess.Popen(
                    self._reaper_command(),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    bufsize=0,
                    start_new_session=True,
                )
            )
            # Closing the pipe is not enough: a fork of the caller of `launch` may hold it too.
            stack.callback(self._tell_reaper, "end")
            self._selector = stack.enter_context(selectors.DefaultSelector())
            stack.callback(self.console.finish)
            stack.callback(self.end_all)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def listen(self, address: str | None, option: str) -> None:
        """Takes the coordinator's port, and keeps it through that process's restarts."""
        self._listener = self._stack.enter_context(listen(address, option))
        self.address = addresses.join(*self._listener.getsockname()[:2])

    def start(self, spec: ProcessSpec) -> Process:
        """Starts a task. The coordinator inherits the socket that `listen` opened."""
        command = [sys.executable, *spec.arguments]
        descriptors: Sequence[int] = ()
        if spec.role == "coordinator":
            assert self._listener is not None
            descriptors = [self._listener.fileno()]
            command += ["--fd", str(descriptors[0]), "--scratch", str(self.scratch)]
        popen = subprocess.Popen(
            command,
            cwd=self.cwd,
            env=task_environ(spec, self.scratch),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=descriptors,
            start_new_session=True,
        )
        self._tell_reaper(f"+{popen.pid}")
        process = LocalProcess(spec, self.console, popen)
        self._running.add(process)
        for error, pipe in process.pipes.items():
            os.set_blocking(pipe.fileno(), False)
            self._selector.register(pipe, selectors.EVENT_READ, (process, error))
        if spec.is_oversubscribed:
            use_batch_scheduling(process.pid)
        return process

    def relay(self, timeout: float) -> None:
        """Passes on what the processes have written, waiting up to `timeout` for some."""
        for key, _ in self._selector.select(timeout):
            self._read(*key.data)

    def end(self, process: Process) -> None:
        """Kills what is left of a process and its children, and prints the rest of its output."""
        assert isinstance(process, LocalProcess)
        process.kill()
        process.popen.wait()
        self._running.discard(process)
        self._tell_reaper(f"-{process.pid}")
        for error, pipe in process.pipes.items():
            for _ in range(_LAST_READS):
                if pipe.closed or not self._read(process, error):
                    break
            self._close(process, error)

    def end_all(self) -> None:
        """Ends every process that is still running."""
        for process in self._running:  # all at once, so that none has time to complain about the others
            process.kill()
        for process in list(self._running):
            self.end(process)

    def _read(self, process: LocalProcess, error: bool) -> bool:
        try:
            data = os.read(process.pipes[error].fileno(), _READ_BYTES)
        except BlockingIOError:
            return False
        if data:
            process.feed_output(data, error=error)
        else:
            self._close(process, error)
        return bool(data)

    def _close(self, process: LocalProcess, error: bool) -> None:
        if not (pipe := process.pipes[error]).closed:
            self._selector.unregister(pipe)
            pipe.close()
            process.feed_output(b"", error=error)

    def _reaper_command(self) -> list[str]:
        return [sys.executable, "-I", "-S", reaper.__file__, str(self.scratch)]

    def _tell_reaper(self, line: str) -> None:
        assert self._reaper.stdin is not None
        with suppress(BrokenPipeError):  # somebody killed it; the launcher still cleans up after itself
            self._reaper.stdin.write(f"{line}\n".encode())
