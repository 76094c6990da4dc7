"""The state machine together with the run's directory. A lone process and the service both work through it."""

import logging
import os
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import msgspec

from paceline.coordinator.fault_log import FaultLog
from paceline.coordinator.files import mark_of
from paceline.coordinator.group_waits import GroupWaits
from paceline.coordinator.history import DamagedHistory, History, read_history
from paceline.coordinator.recorder import Recorder
from paceline.coordinator.rpcs import AskWaitStatus, Located, Placed, Publish, Scored
from paceline.errors import CheckpointError, PacelineWarning
from paceline.protocol import messages as m
from paceline.protocol.coordinator import plans, speculation, transfers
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
    """The machine, with the directory's lock, records and checkpoints. An evicted chief can touch none of those."""

    record_every = 10.0
    """Seconds between routine writes of `run.json` and `history.json`."""

    def __init__(
        self, machine: Machine, address: str = "", log: Callable[[m.Event, Machine], None] | None = None
    ) -> None:
        self.machine = machine
        self._address = address
        self._log = log
        self.archive: Archive | None = None
        self._directory: str | None = None
        self._published = (0, 0)
        self.faults = FaultLog()
        self._wait: tuple[int, float] | None = None
        """The step at which the samples have found workers waiting, and since when."""
        self._samples: deque[tuple[float, int, dict[int, int]]] = deque(maxlen=_SPEED_WINDOW)
        self._recorder: Recorder | None = None
        self._history: bytes | None = None
        """As of the last sample. `write_records` reads it, perhaps on another thread."""
        self._closed_at = 0.0
        """Faults before this were an earlier session's."""
        self._group_waits = GroupWaits()

    def handle(self, event: m.Event) -> list[tuple[str, m.Reply]]:
        """Gives `event` to the machine, logs and records it, and gives the replies to send."""
        if isinstance(event, m.Request) and isinstance(event.body, m.Leave) and event.body.error:
            run = self.machine.run_of(event.sender)
            if run and all(each.worker != event.sender for each in run.poison.failures):  # It may leave in two steps.
                self.note_fault("worker", run.workers.members[event.sender].index, f"it raised {event.body.error}")
        if isinstance(event, m.Request):
            self._group_waits.forget(event.sender)
        replies = self.machine.handle(event)
        if self._log:
            self._log(event, self.machine)
        if self._recorder:
            with self._recording():
                self._recorder.observe(self.machine, event, replies)
        if isinstance(event, m.Lost) and (departure := self.machine.departed.get(event.task)):
            self.note_fault(departure.task.hello.role, departure.task.hello.index, event.why)
        for alert in self.machine.alerts:
            self.note_alert(alert)
        run = self.machine.run
        if run is None and self.machine.latest and self.machine.latest.closed:
            self._closed_at = time.time()
        directory = run.settled_directory if run and run.workers.members and run.spec.directory else None
        if directory != self._directory:
            replies += self.use_directory(directory)
        return replies

    def note_fault(self, role: str, index: int, what: str) -> None:
        """Adds a fault to the status and the history."""
        step = self.machine.latest.progress.step if self.machine.latest else 0
        self._add_fault(Fault(time.time(), step, role, index, what))

    def note_alert(self, alert: m.Alert) -> None:
        """Logs what a guard has found, and adds it to the status and the history."""
        self._add_fault(Fault(time.time(), alert.step, "worker", alert.worker, alert.text, alert.kind))

    def _add_fault(self, fault: Fault) -> None:
        self.faults.add(fault)
        if self._recorder:
            with self._recording():
                self._recorder.note_fault(fault)

    def note(self, rpc: Scored | Placed) -> None:
        """Adds to the history, unless the sender is evicted or in another session."""
        if self._recorder and self.machine.run_of(rpc.task) is self.machine.latest:
            with self._recording():
                self._recorder.take(self.machine, rpc)

    def wait_status(self, question: AskWaitStatus, patience: float) -> m.WaitStatus:
        """Tells a worker that waits for a peer or a server whether that still makes sense.

        An early sum waits for a slow worker without end, but only for `patience` seconds if all are in it.
        """
        run = self.machine.run_of(question.task)
        if run is None or not run.live or self.machine.servers is None:
            return m.WaitStatus(wanted=False)
        group = speculation.wanted_group(run)
        if question.in_group is not None:
            self._group_waits.note(question.task, question.in_group)
            group = None if self._group_waits.is_deadlocked(len(run.workers.admitted), patience) else group
        round_ = run.commit.round
        shard_map, is_elsewhere = self.machine.servers.shard_map, speculation.has_absent_worker(run)
        return m.WaitStatus(
            True,
            round_.number if round_ else None,
            shard_map,
            group,
            is_elsewhere,
            senders=transfers.sources_of(run, question.task),
            connected=run.topology.number,
            losses=run.topology.losses,
        )

    def receipt_for(self, heartbeat: m.Heartbeat) -> m.Receipt:
        """Once the machine has had it."""
        return plans.receipt_for(self.machine.run_of(heartbeat.task), heartbeat.report)

    def locate(self, session: int | None) -> Located:
        """The directory of a session, or with None of the latest that has one."""
        runs = [run for number, run in self.machine.runs.items() if session in (None, number) and run.directory]
        directory = runs[-1].settled_directory if runs else None
        return Located(directory, mark_of(directory) if directory else "")

    def archive_for(self, request: Publish) -> Archive | None:
        """Where to publish, if the checkpoint is from a live worker, of the present history and not overtaken."""
        run = self.machine.run_of(request.task)
        point = (request.history, request.manifest.step)
        if not (run and run.live and run.recovery.history == request.history) or point < self._published:
            return None
        self._published = point
        return self.archive

    def status(self) -> Status:
        """The machine's description of the job, with speeds and faults added."""
        run = self.machine.run
        status = describe(self.machine, self._group_waits.waiting(len(run.workers.admitted) if run else 0))
        status.faults, status.totals = self.faults.listed, self.faults.totals
        status.time = time.time()
        if status.waiting and self._wait and self._wait[0] == status.global_step:
            status.waiting_seconds = time.monotonic() - self._wait[1]
        if self._samples and status.state == "training":
            then, step, steps = self._samples[0]
            elapsed = max(time.monotonic() - then, 1e-3)
            status.steps_per_second = max(status.global_step - step, 0) / elapsed
            for task in status.tasks:
                task.steps_per_second = max(task.steps - steps.get(task.pid, 0), 0) / elapsed
        return status

    def sample(self) -> Status:
        """Notes the steps and the history so far. Call it about once a second, and before `write_records`."""
        if self._recorder:
            with self._recording():
                self._history = self._recorder.encode()
        status = self.status()
        if not status.waiting_seconds:
            self._wait = (status.global_step, time.monotonic()) if status.waiting else None
        if status.state != "training":
            return status
        self._samples.append((time.monotonic(), status.global_step, {task.pid: task.steps for task in status.tasks}))
        return status

    def write_records(self, archive: Archive, status: Status) -> None:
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

    def use_directory(self, directory: str | None) -> list[tuple[str, m.Reply]]:
        """Writes the last records and unlocks the present directory, then locks `directory`. Gives replies to send."""
        if self.archive:
            self.flush()
            if self._recorder:
                with self._recording():
                    self._recorder.end(self.machine)
                    self._history = self._recorder.encode()
            with suppress(CheckpointError):  # The directory is another job's now, and so is its record.
                self.write_records(self.archive, self.status())
                if self.machine.latest and self.machine.latest.closed:
                    self.archive.sweep()
            self.archive.unlock()
        self._directory = directory
        self._published = (0, 0)
        self.archive = self._recorder = self._history = None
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
                faults = [fault for fault in self.faults.listed if fault.time > self._closed_at]
                self._recorder = Recorder(history, self.machine, faults)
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
