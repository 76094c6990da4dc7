"""The Ray actor that runs one incarnation of a task on a node, and reports on it to the driver."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import ray

from paceline.launcher.call import result_path
from paceline.launcher.on_ray.bundle import CodeBundle
from paceline.launcher.output import Console
from paceline.launcher.process import ProcessSpec
from paceline.launcher.site import Site

_REPORT_SECONDS = 0.1
_MOST_PIECES = 256  # of at most 128 KiB; beyond them the task waits for the driver, as it would for a pipe


@dataclass
class ActorReport:
    """The state of an actor's task and its output since the last report, for the driver's `RayProcess`."""

    pid: int
    output: list[tuple[bool, bytes]] = field(default_factory=list)
    """Pieces of output, each with whether it is from stderr."""
    is_frozen: bool = False
    returncode: int | None = None
    result: bytes | None = None
    """The pickled result of a launched function, once the task has ended."""


class _BufferedConsole(Console):
    """Keeps the output unlabelled, for the driver to read as it would a local task's."""

    def __init__(self) -> None:
        super().__init__(len, len)
        self.output: list[tuple[bool, bytes]] = []

    def show(self, task: str, pieces: list[bytes], *, error: bool) -> None:
        if pieces:
            self.output.append((error, b"".join(pieces)))


class _NodeSite(Site):
    """An actor's site. Its reaper is a grandchild, since Ray kills an actor's children when the actor ends."""

    def _reaper_command(self) -> list[str]:
        return [*super()._reaper_command(), "--as-grandchild"]


class TaskActor:
    """Runs one task as a child process. However the actor dies, its site's reaper ends the task and cleans up."""

    def start(self, spec: ProcessSpec, bundle: CodeBundle, calls: Mapping[str, bytes], secret: str) -> ActorReport:
        """Unpacks the code and starts the task.

        The secret is an argument here, since Ray stores an actor's constructor arguments and environment.
        """
        self._console = _BufferedConsole()
        self._index = spec.index
        self._site = site = _NodeSite(self._console).__enter__()
        root = "" if bundle.is_here() else str(site.scratch / "files")
        if root:
            bundle.unpack(root)
        site.cwd = root + bundle.cwd
        for name, data in calls.items():
            (site.scratch / name).write_bytes(data)
        os.environ["PACELINE_SECRET"] = secret
        if not ray.get_gpu_ids():
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the node's GPUs are other tasks'
        arguments = [root + argument if argument in bundle.files else argument for argument in spec.arguments]
        paths = [root + path for path in spec.import_paths]
        self._process = site.start(replace(spec, arguments=arguments, import_paths=paths))
        assert self._process.pid is not None
        self._pid = self._process.pid
        return ActorReport(self._pid)

    def report(self) -> ActorReport:
        """Collects the task's output for a moment, and gives it with the task's state."""
        process = self._process
        deadline = time.monotonic() + _REPORT_SECONDS
        while (left := deadline - time.monotonic()) > 0 and len(self._console.output) < _MOST_PIECES:
            self._site.relay(left)
            if process.poll() is not None:
                break
        report = ActorReport(self._pid, is_frozen=process.is_frozen(), returncode=process.poll())
        if report.returncode is not None:
            if (path := result_path(self._site.scratch, self._index)).exists():
                report.result = path.read_bytes()
            self._site.__exit__()
        report.output, self._console.output = self._console.output, []
        return report

    def send_signal(self, number: int) -> None:
        """Signals the task alone, and not what it started."""
        self._process.send_signal(number)

    def kill(self) -> None:
        """Kills the task and what it started, if it still runs."""
        if self._process.poll() is None:
            self._process.kill()
