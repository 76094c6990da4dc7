"""How a task reaches its coordinator, whether that is another process or an object in this one."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from paceline.coordinator import errands as e
from paceline.coordinator.desk import Desk
from paceline.protocol import memory
from paceline.protocol import messages as m
from paceline.protocol.journal import Progress
from paceline.protocol.machine import Machine
from paceline.protocol.status import Status


class RetiredError(Exception):
    """The job has gone on without this incarnation. The task joins again under a new name."""


class Link(ABC):
    name: str
    view: m.View
    """From the latest answer that had one."""
    journal: Progress | None = None
    """A copy, if the session asked for one."""

    def call(self, body: m.Body, idle: Callable[[], None] | None = None) -> m.Answer:
        """Waits for the answer. `idle` is called about every 50 ms meanwhile, and may raise."""
        reply = self._exchange(body, idle)
        if reply.view is not None:
            self.view = reply.view
            if reply.view.news:
                self.journal = memory.updated(self.journal, reply.view.news)
        if isinstance(reply.body, m.Refused):
            raise e.error_of(reply.body)
        if isinstance(reply.body, m.Retired):
            raise RetiredError
        return reply.body

    def put(self, box: e.Box, key: str, data: bytes) -> None:
        e.put(self.errand, box, key, data)

    def get(self, box: e.Box, key: str) -> bytes | None:
        return e.get(self.errand, box, key)

    def outlook(self) -> e.Outlook:
        outlook = self.errand(e.Probe(self.name))
        assert isinstance(outlook, e.Outlook)
        return outlook

    def status(self) -> Status:
        described = self.errand(e.Describe())
        assert isinstance(described, e.Described)
        return described.status

    def leave(self, error: str) -> None:
        """Gives up the open session."""
        self.call(m.Leave(error))

    def tell(self, note: m.Left) -> None:  # noqa: B027
        """Sends a hint without waiting. It may be lost."""

    @abstractmethod
    def enter(self) -> None:
        """Becomes a new incarnation of this task."""

    @abstractmethod
    def close(self, finished: bool) -> None: ...

    @abstractmethod
    def _exchange(self, body: m.Body, idle: Callable[[], None] | None) -> m.Reply: ...

    @abstractmethod
    def errand(self, body: e.ErrandBody) -> e.Outcome:
        """Safe to call from any thread."""


class LocalLink(Link):
    """For a lone process: the same machine, by direct calls. It opens no port and starts no thread."""

    def __init__(self, hello: m.Hello) -> None:
        self.name, self.view = "alone", m.View()
        self._hello = hello
        self._desk = Desk(Machine())
        self._number = 0
        self._kept = 0.0
        self._archiving = threading.Lock()  # The desk's archive, between this thread and a checkpoint's writer.

    def enter(self) -> None:
        self.call(self._hello)

    def close(self, finished: bool) -> None:
        self.call(m.Bye(finished))

    def _exchange(self, body: m.Body, idle: Callable[[], None] | None) -> m.Reply:
        if self._desk.archive and time.monotonic() - self._kept > 10 and self._archiving.acquire(blocking=False):
            try:
                self._kept = time.monotonic()
                self._desk.keep(self._desk.archive, self._desk.sample())
            finally:
                self._archiving.release()
        self._number += 1
        return self._desk.handle(m.Request(self.name, self._number, body))[-1][1]

    def errand(self, body: e.ErrandBody) -> e.Outcome:
        if isinstance(body, e.Publish):
            with self._archiving:
                archive = self._desk.archive_for(body)
                return e.Stored(archive.publish(body.manifest, body.retention) if archive else "")
        return e.Described(self._desk.status())
