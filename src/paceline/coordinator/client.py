"""How a task reaches its coordinator, whether that is another process or an object in this one."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from paceline.coordinator import rpcs as e
from paceline.coordinator.core import CoordinatorCore
from paceline.errors import CheckpointError
from paceline.protocol import messages as m
from paceline.protocol.coordinator.machine import Machine
from paceline.protocol.coordinator.status import Status
from paceline.storage.archive import Archive

_RECORD_EVERY = 10.0


class CoordinatorClient(ABC):
    """One task's connection. It carries requests and RPCs, and acts on no answer."""

    name: str
    """This incarnation."""
    view: m.View
    """From the latest answer that had one."""

    def exchange(self, body: m.RequestBody, idle: Callable[[], None] | None = None) -> m.Reply:
        """Waits for the reply. `idle` is called first, and about every 50 ms meanwhile, and may raise to give up."""
        if idle:
            idle()
        reply = self._exchange(body, idle)
        self.view = reply.view or self.view
        return reply

    def call(self, body: m.RequestBody, idle: Callable[[], None] | None = None) -> m.Answer:
        """As `exchange`, but it raises if the request is refused or this incarnation evicted."""
        return self.exchange(body, idle).answer()

    def put(self, kind: m.BlobKind, key: str, data: bytes) -> None:
        e.put(self.rpc, kind, key, data)

    def get(self, kind: m.BlobKind, key: str) -> bytes | None:
        return e.get(self.rpc, kind, key)

    def wait_status(self) -> m.WaitStatus:
        wait_status = self.rpc(e.AskWaitStatus(self.name))
        assert isinstance(wait_status, m.WaitStatus)
        return wait_status

    def status(self) -> Status:
        described = self.rpc(e.Describe())
        assert isinstance(described, e.Described)
        return described.status

    def leave(self, error: str) -> None:
        """Gives up the open session."""
        self.call(m.Leave(error))

    def tell(self, note: m.LeftLoop) -> None:  # noqa: B027
        """Sends a hint without waiting. It may be lost."""

    @abstractmethod
    def enter(self) -> None:
        """Becomes a new incarnation of this task."""

    @abstractmethod
    def close(self, finished: bool) -> None: ...

    @abstractmethod
    def _exchange(self, body: m.RequestBody, idle: Callable[[], None] | None) -> m.Reply: ...

    @abstractmethod
    def rpc(self, body: e.RpcBody) -> e.RpcResult:
        """Safe to call from any thread."""


class LocalClient(CoordinatorClient):
    """For a lone process: the same machine, by direct calls. It opens no port."""

    def __init__(self, hello: m.Hello) -> None:
        self.name, self.view = "alone", m.View()
        self._hello = hello
        self._core = _LocalCore()
        self._number = 0

    def enter(self) -> None:
        self.call(self._hello)

    def close(self, finished: bool) -> None:
        self.call(m.Bye(finished))

    def _exchange(self, body: m.RequestBody, idle: Callable[[], None] | None) -> m.Reply:
        if time.monotonic() >= self._core.due:
            self._core.attend()
        self._number += 1
        return self._core.handle(m.Request(self.name, self._number, body))[-1][1]

    def rpc(self, body: e.RpcBody) -> e.RpcResult:
        if isinstance(body, e.Publish):
            return e.Stored(self._core.publish(body))
        if isinstance(body, e.Scored | e.Placed):
            self._core.note(body)
            return e.Stored()
        return e.Described(self._core.status())


class _LocalCore(CoordinatorCore):
    """Keeps the directory up to date from a short-lived thread, so that a slow store holds up no step."""

    def __init__(self) -> None:
        super().__init__(Machine())
        self.due = 0.0
        """When `attend` has something to do."""
        self._kept: float | None = None
        self._keeper: threading.Thread | None = None
        self._lost: CheckpointError | None = None
        self._archiving = threading.Lock()  # The archive, between the keeper and a checkpoint's writer.

    def attend(self) -> None:
        """Raises if the lock on the directory was lost."""
        if self._lost:
            lost, self._lost, self.due = self._lost, None, time.monotonic() + _RECORD_EVERY
            raise lost
        if self.archive is None or (self._keeper and self._keeper.is_alive()):
            return
        self.flush()
        is_first, self._kept = self._kept is None, time.monotonic()
        self.due = self._kept + _RECORD_EVERY
        if is_first:  # No step waits yet, and whoever has seen the session open finds its record.
            self.keep(self.archive, self.sample())
        elif threading.main_thread().is_alive():  # At exit no thread may start, and the last record is near.
            arguments = (self.archive, self.sample())
            self._keeper = threading.Thread(target=self._keep_aside, args=arguments, name="paceline-archive")
            self._keeper.start()

    def publish(self, request: e.Publish) -> str:
        with self._archiving:
            archive = self.archive_for(request)
            path = archive.publish(request.manifest, request.retention) if archive else ""
        self.due = min(self.due, (self._kept or 0.0) + 1)  # A job that resumes there should find the steps before.
        return path

    def flush(self) -> None:
        if self._keeper:
            self._keeper.join()
            self._keeper = None

    def _keep_aside(self, archive: Archive, status: Status) -> None:
        try:
            with self._archiving:
                self.keep(archive, status)
        except CheckpointError as error:
            self._lost, self.due = error, 0.0
