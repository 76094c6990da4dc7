"""The state machine together with the run's directory. A lone process and the service both work through it."""

import logging
import os
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import msgspec

from paceline.coordinator.files import mark_of
from paceline.coordinator.history import DamagedHistory, History, read_history
from paceline.coordinator.recorder import Recorder
from paceline.coordinator.rpcs import Located, Placed, Publish, Scored
from paceline.errors import CheckpointError, PacelineWarning
from paceline.protocol import messages as m
from paceline.protocol.coordinator import speculation
from paceline.protocol.coordinator.machine import Machine
from paceline.protocol.coordinator.status import Fault, Status, describe
from paceline.storage.archive import Archive

_log = logging.getLogger("paceline")
_SPEED_WINDOW = 5


class RunRecord(msgspec.Struct):
    """`run.json` in the directory."""

    status: Status
    time: float
    address: str
    """Of the coordinator; empty for a lone process."""
    pid: int
    version: int = 1


class CoordinatorCore:
    """Only this holds the directory's lock and publishes checkpoints, so a retired chief can do neither."""

    def __init__(
        self, machine: Machine, address: str = "", log: Callable[[m.Event, Machine], None] | None = None
    ) -> None:
        self.machine = machine
        self._address, self._log = address, log
        self.archive: Archive | None = None
        self._directory: str | None = None
        self._published = (0, 0)
        self.faults: deque[Fault] = deque(maxlen=100)
        self._samples: deque[tuple[float, int, dict[int, int]]] = deque(maxlen=_SPEED_WINDOW)
        self._recorder: Recorder | None = None
        self._history: bytes | None = None
        """As of the last sample. `keep` reads it, perhaps on another thread."""
        self._closed_at = 0.0
        """Faults before this were an earlier session's."""

    def handle(self, event: m.Event) -> list[tuple[str, m.Reply]]:
        if isinstance(event, m.Request) and isinstance(event.body, m.Leave) and event.body.error:  # noqa: SIM102
            if run := self.machine.run_of(event.sender):
                self.note_fault("worker", run.workers.members[event.sender].index, f"it raised {event.body.error}")
        replies = self.machine.handle(event)
        if self._log:
            self._log(event, self.machine)
        if self._recorder:
            with self._recording():
                self._recorder.observe(self.machine, event, replies)
        if isinstance(event, m.Lost) and (departure := self.machine.departed.get(event.task)):
            self.note_fault(departure.task.hello.role, departure.task.hello.index, event.why)
        run = self.machine.run
        if run is None and self.machine.latest and self.machine.latest.closed:
            self._closed_at = time.time()
        if (
            directory := run.settled_directory if run and run.workers.members and run.spec.directory else None
        ) != self._directory:
            replies += self._move_to(directory)
        return replies

    def note_fault(self, role: str, index: int, what: str) -> None:
        step = self.machine.latest.progress.step if self.machine.latest else 0
        self.faults.append(Fault(time.time(), step, role, index, what))
        if self._recorder:
            with self._recording():
                self._recorder.note_fault(self.faults[-1])

    def note(self, news: Scored | Placed) -> None:
        """Adds to the history, unless the sender is retired or in another session."""
        if self._recorder and self.machine.run_of(news.task) is self.machine.latest:
            with self._recording():
                self._recorder.take(self.machine, news)

    def wait_status(self, task: str) -> m.WaitStatus:
        run = self.machine.run_of(task)
        if run is None or not run.live or self.machine.servers is None:
            return m.WaitStatus(wanted=False)
        return m.WaitStatus(
            True,
            run.commit.round.number if run.commit.round else None,
            self.machine.servers.shard_map,
            speculation.wanted_group(run),
        )

    def locate(self, session: int | None) -> Located:
        runs = [run for number, run in self.machine.runs.items() if session in (None, number) and run.directory]
        home = runs[-1].settled_directory if runs else None
        return Located(home, mark_of(home) if home else "")

    def archive_for(self, request: Publish) -> Archive | None:
        """Where to publish, if the checkpoint is from a live worker, of the present history and not overtaken."""
        run, point = self.machine.run_of(request.task), (request.history, request.manifest.step)
        if not (run and run.live and run.recovery.history == request.history) or point < self._published:
            return None
        self._published = point
        return self.archive

    def status(self) -> Status:
        status = describe(self.machine)
        status.faults = list(self.faults)
        if self._samples and status.state == "training":
            then, step, steps = self._samples[0]
            elapsed = max(time.monotonic() - then, 1e-3)
            status.steps_per_second = max(status.global_step - step, 0) / elapsed
            for task in status.tasks:
                task.steps_per_second = max(task.steps - steps.get(task.pid, 0), 0) / elapsed
        return status

    def sample(self) -> Status:
        """Call about once a second, for the speeds; and before `keep`."""
        if self._recorder:
            with self._recording():
                self._history = self._recorder.encode()
        status = self.status()
        if status.state != "training":
            return status
        self._samples.append((time.monotonic(), status.global_step, {task.pid: task.steps for task in status.tasks}))
        return status

    def keep(self, archive: Archive, status: Status) -> None:
        """Renews the lock, which raises if it is lost, and writes the record and history. Any thread may."""
        archive.renew()
        try:
            archive.write_record(msgspec.json.encode(RunRecord(status, time.time(), self._address, os.getpid())))
        except CheckpointError as error:
            warnings.warn(f"`paceline status` will be out of date. {error}", PacelineWarning, stacklevel=1)
            return
        try:
            if history := self._history:
                archive.write_history(history)
        except CheckpointError as error:
            warnings.warn(f"`paceline report` will be out of date. {error}", PacelineWarning, stacklevel=1)

    def flush(self) -> None:
        """Waits for whatever uses the archive in the background."""

    def _move_to(self, directory: str | None) -> list[tuple[str, m.Reply]]:
        if self.archive:
            self.flush()
            if self._recorder:
                with self._recording():
                    self._recorder.end(self.machine)
                    self._history = self._recorder.encode()
            with suppress(CheckpointError):  # The directory is another job's now, and so is its record.
                self.keep(self.archive, self.status())
                if self.machine.latest and self.machine.latest.closed:
                    self.archive.sweep()
            self.archive.unlock()
        self.archive, self._directory, self._published = None, directory, (0, 0)
        self._recorder = self._history = None
        if directory is None:
            return []
        try:
            archive = Archive(directory)
            archive.lock(self._address)
        except CheckpointError as error:
            return self.handle(m.SessionFailed("CheckpointError", str(error)))
        self.archive = archive
        with self._recording():
            if history := _history_in(archive):
                self._recorder = Recorder(history, self.machine, [f for f in self.faults if f.time > self._closed_at])
        return []

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """A fault in the history ends the history, and never touches the training."""
        try:
            yield
        except Exception:
            self._recorder = None
            _log.exception("The rest of this session will be missing from `paceline report`. Training goes on.")


def _history_in(archive: Archive) -> History | None:
    """None if there is one that must not be replaced. No trouble with it stops the training."""
    try:
        return read_history(archive) or History()
    except DamagedHistory as error:
        warnings.warn(str(error), PacelineWarning, stacklevel=1)
        return History()
    except CheckpointError as error:
        warnings.warn(f"This session will be missing from `paceline report`. {error}", PacelineWarning, stacklevel=1)
        return None
