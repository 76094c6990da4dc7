"""How a task reaches its coordinator, whether that is another process or an object in this one."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from msgspec import structs

from paceline.coordinator import rpcs as e
from paceline.coordinator.core import CoordinatorCore
from paceline.errors import CheckpointError
from paceline.protocol import messages as m
from paceline.protocol.coordinator.machine import Machine
from paceline.protocol.coordinator.status import Status
from paceline.storage.archive import Archive


class CoordinatorClient(ABC):
    """One task's connection. It carries requests and RPCs, and acts on no answer."""

    name: str
    """This incarnation."""
    view: m.View
    """From the latest answer that had one."""

    def exchange(
        self, body: m.RequestBody, idle: Callable[[], None] | None = None, report: m.PlanReport | None = None
    ) -> m.Reply:
        """Waits for the reply. `idle` is called first, and about every 50 ms meanwhile, and may raise to give up."""
        if idle:
            idle()
        reply = self._exchange(body, idle, report)
        self.view = reply.view or self.view
        return reply

    def call(self, body: m.RequestBody, idle: Callable[[], None] | None = None) -> m.Answer:
        """As `exchange`, but it raises if the request is refused or this incarnation evicted."""
        return self.exchange(body, idle).answer()

    def show(self, view: m.View) -> None:
        """For a step that the workers have decided among themselves."""
        self.view = view

    def alert(self, alert: m.Alert) -> None:
        """For the job's log, its status and its report."""
        self.rpc(alert)

    def put(self, kind: m.BlobKind, key: str, data: bytes) -> None:
        """Leaves bytes in the blob store, for other tasks."""
        e.put(self.rpc, kind, key, data)

    def get(self, kind: m.BlobKind, key: str) -> bytes | None:
        """The bytes that a task has left in the blob store, if one has."""
        return e.get(self.rpc, kind, key)

    def wait_status(self, in_group: bool = False) -> m.WaitStatus:
        """Asks whether it still makes sense to wait for a peer or a server."""
        wait_status = self.rpc(e.AskWaitStatus(self.name))
        assert isinstance(wait_status, m.WaitStatus)
        return wait_status

    def status(self) -> Status:
        """The job's present state."""
        described = self.rpc(e.Describe())
        assert isinstance(described, e.Described)
        return described.status

    def leave(
        self, error: str, report: m.PlanReport | None = None, failure: m.SliceFailure | None = None
    ) -> m.Answer | None:
        """Gives up the open session. None if the coordinator does not answer."""
        return self.exchange(m.Leave(error, failure), report=report).body

    def tell(self, note: m.LeftLoop) -> None:  # noqa: B027
        """Sends a hint without waiting. It may be lost."""

    def discard_probes(self) -> None:  # noqa: B027
        """For a task that makes no request for long. The coordinator's probes would pile up."""

    @abstractmethod
    def enter(self) -> None:
        """Becomes a new incarnation of this task."""

    @abstractmethod
    def close(self, finished: bool) -> None:
        """Leaves the job. `finished` says that this task has done all its work."""

    @abstractmethod
    def heartbeat(self, heartbeat: m.Heartbeat, is_late: Callable[[], bool]) -> m.Receipt | None:
        """None once it `is_late`. Any thread may send one to another process."""

    @abstractmethod
    def _exchange(
        self, body: m.RequestBody, idle: Callable[[], None] | None, report: m.PlanReport | None
    ) -> m.Reply: ...

    @abstractmethod
    def rpc(self, body: e.RpcBody) -> e.RpcResult:
        """Makes a request that is served beside the state machine. Any thread may."""


class LocalClient(CoordinatorClient):
    """For a lone process: the same machine, by direct calls. It opens no port."""

    def __init__(self, hello: m.Hello) -> None:
        self.name = "alone"
        self.view = m.View()
        self._hello = hello
        self._core = _LocalCore()
        self._number = 0

    def enter(self) -> None:
        self.call(self._hello)

    def close(self, finished: bool) -> None:
        self.call(m.Bye(finished))

    def heartbeat(self, heartbeat: m.Heartbeat, is_late: Callable[[], bool]) -> m.Receipt | None:
        self._core.handle(heartbeat)
        receipt = self._core.receipt_for(heartbeat)
        # The request that ends the plan writes the records, since a lost lock must not raise in the middle of a step.
        return structs.replace(receipt, is_in_force=False) if time.monotonic() >= self._core.due > 0 else receipt

    def _exchange(self, body: m.RequestBody, idle: Callable[[], None] | None, report: m.PlanReport | None) -> m.Reply:
        if time.monotonic() >= self._core.due:
            self._core.maintain()
        self._number += 1
        return self._core.handle(m.Request(self.name, self._number, body, report))[-1][1]

    def rpc(self, body: e.RpcBody) -> e.RpcResult:
        if isinstance(body, e.Publish):
            return e.Stored(self._core.publish(body))
        if isinstance(body, e.Scored | e.Placed):
            self._core.note(body)
            return e.Stored()
        if isinstance(body, m.Alert):
            self._core.note_alert(body)
            return e.Stored()
        return e.Described(self._core.status())


class _LocalCore(CoordinatorCore):
    """Keeps the directory up to date from a short-lived thread, so that a slow store holds up no step."""

    def __init__(self) -> None:
        super().__init__(Machine())
        self.due = 0.0
        """When `maintain` has something to do."""
        self._written_at: float | None = None
        self._writer: threading.Thread | None = None
        self._lock_error: CheckpointError | None = None
        self._archiving = threading.Lock()  # The archive, between `_writer` and a checkpoint's writer.

    def maintain(self) -> None:
        """Starts writing the run's records. Raises if the lock on the directory was lost."""
        if self._lock_error:
            error, self._lock_error = self._lock_error, None
            self.due = time.monotonic() + self.record_every
            raise error
        if self.archive is None or (self._writer and self._writer.is_alive()):
            return
        self.flush()
        is_first = self._written_at is None
        self._written_at = time.monotonic()
        self.due = self._written_at + self.record_every
        if is_first:  # No step waits yet, and whoever has seen the session open finds its record.
            self.write_records(self.archive, self.sample())
        elif threading.main_thread().is_alive():  # At exit no thread may start, and the last record is near.
            arguments = (self.archive, self.sample())
            self._writer = threading.Thread(target=self._write_in_background, args=arguments, name="paceline-archive")
            self._writer.start()

    def publish(self, request: e.Publish) -> str:
        """Publishes a checkpoint and gives its path, which is empty if the checkpoint is out of date."""
        with self._archiving:
            archive = self.archive_for(request)
            path = archive.publish(request.manifest, request.retention) if archive else ""
        self.due = min(
            self.due, (self._written_at or 0.0) + 1
        )  # A job that resumes there should find the steps before.
        return path

    def flush(self) -> None:
        if self._writer:
            self._writer.join()
            self._writer = None

    def _write_in_background(self, archive: Archive, status: Status) -> None:
        try:
            with self._archiving:
                self.write_records(archive, status)
        except CheckpointError as error:
            self._lock_error = error
            self.due = time.monotonic()
