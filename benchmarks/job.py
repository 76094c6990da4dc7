"""One entry's processes: started, paused between their turns, watched, and ended to the last."""

import fcntl
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.entries import Entry
from benchmarks.timeline import Timeline
from benchmarks.workloads import WORKERS

PATIENCE = 120.0
_WARM_STEPS = 3
_WARM_SECONDS = 0.2
_MARK = "BENCHMARKS_JOB"


class JobError(Exception):
    """A job ended or missed a deadline, so it gives no figure."""


class Job:
    """Workers train until the job is closed, so no entry's way of finishing is measured."""

    def __init__(self, entry: Entry, workload: str, environ: Mapping[str, str] | None = None) -> None:
        self.folder = Path(tempfile.mkdtemp())
        self._gate = os.open(self.folder / "gate", os.O_RDONLY | os.O_CREAT)
        with (self.folder / "log").open("ab") as log:
            self._processes = entry(workload, self.folder).start({**(environ or {}), _MARK: str(self.folder)}, log)

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self.folder.exists():
            return
        self.kill()
        os.close(self._gate)
        shutil.rmtree(self.folder)

    def kill(self) -> None:
        """End the processes, and keep the folder."""
        # Again until none is left: a launcher may start a worker just before it is killed.
        while members := self.members():
            for member in members:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            psutil.wait_procs(members, timeout=1)
        for process in self._processes:
            process.wait(PATIENCE)

    def members(self) -> list[psutil.Process]:
        # By the mark and not by parentage, since some processes detach.
        members = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARK) == str(self.folder):
                    members.append(process)
        return members

    def timelines(self) -> list[Timeline]:
        return [Timeline.read(self.folder, index) for index in range(WORKERS)]

    def pid(self, index: int) -> int:
        """The process id that this worker's latest incarnation recorded."""
        return int((self.folder / f"{index}.pid").read_text())

    def wait_for(
        self, what: str, condition: Callable[[], bool], extra_seconds: float = 0, patience: float = PATIENCE
    ) -> None:
        deadline = time.monotonic() + patience + extra_seconds
        while True:
            ended = [process.returncode for process in self._processes if process.poll() is not None]
            if condition():
                return
            if ended or time.monotonic() > deadline:
                cause = f"a process exited with status {ended[0]}" if ended else "the deadline passed"
                tail = (self.folder / "log").read_text(errors="replace").splitlines()[-25:]
                raise JobError("\n    ".join([f"{cause} before {what}. The job's log ends:", *tail]))
            time.sleep(0.05)

    def wait_for_steps(self, count: int) -> None:
        now = time.monotonic()
        self.wait_for("every worker had stepped", lambda: all(t.steps_after(now) >= count for t in self.timelines()))

    def warm_up(self) -> None:
        time.sleep(_WARM_SECONDS)
        self.wait_for_steps(_WARM_STEPS)

    def pause(self) -> None:
        """Hold each worker after its present step. To the job, that is a slow loop body."""
        fcntl.flock(self._gate, fcntl.LOCK_EX)

    def resume(self) -> None:
        fcntl.flock(self._gate, fcntl.LOCK_UN)

    @contextmanager
    def turn(self) -> Iterator[None]:
        self.resume()
        self.warm_up()
        yield
        self.pause()

    def rate(self, seconds: float) -> float:
        """The job's examples a second, over one window that is common to all its workers."""
        start = time.monotonic()
        time.sleep(seconds)
        self.wait_for_steps(1)
        return statistics.mean(t.rate(start, start + seconds) for t in self.timelines())
