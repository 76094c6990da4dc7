"""How a task reaches its coordinator, whether that is another process or an object in this one."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from paceline import errors
from paceline.coordinator import errands as e
from paceline.coordinator.desk import Desk
from paceline.coordinator.mailbox import CHUNK
from paceline.errors import CheckpointError
from paceline.protocol import messages as m
from paceline.protocol.machine import Machine
from paceline.protocol.status import Status


class RetiredError(Exception):
    """The job has gone on without this incarnation. The task joins again under a new name."""


def error_of(refusal: m.Refused) -> errors.PacelineError:
    kind = getattr(errors, refusal.error, None)
    known = isinstance(kind, type) and issubclass(kind, errors.PacelineError)
    return kind(refusal.text) if kind and known else errors.JobError(refusal.text)


class Link(ABC):
    name: str
    view: m.View
    """From the latest answer that had one."""

    def call(self, body: m.Body, idle: Callable[[], None] | None = None) -> m.Answer:
        """Waits for the answer. `idle` is called about every 50 ms meanwhile, and may raise."""
        reply = self._exchange(body, idle)
        if reply.view is not None:
            self.view = reply.view
        if isinstance(reply.body, m.Refused):
            raise error_of(reply.body)
        if isinstance(reply.body, m.Retired):
            raise RetiredError
        return reply.body

    def errand(self, body: e.ErrandBody) -> e.Outcome:
        """Safe to call from any thread."""
        outcome = self._run_errand(body)
        if isinstance(outcome, m.Refused):
            raise error_of(outcome)
        return outcome

    def put(self, box: e.Box, key: str, data: bytes) -> None:
        for offset in range(0, len(data) or 1, CHUNK):
            self.errand(e.Put(box, key, offset, data[offset : offset + CHUNK], offset + CHUNK >= len(data)))

    def get(self, box: e.Box, key: str) -> bytes | None:
        data = bytearray()
        while True:
            chunk = self.errand(e.Get(box, key, len(data)))
            assert isinstance(chunk, e.Chunk)
            if chunk.data is None:
                return None
            data += chunk.data
            if chunk.last:
                return bytes(data)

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
    def _run_errand(self, body: e.ErrandBody) -> e.Outcome: ...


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

    def _run_errand(self, body: e.ErrandBody) -> e.Outcome:
        if isinstance(body, e.Publish):
            with self._archiving:
                try:
                    archive = self._desk.archive_for(body)
                    return e.Stored(archive.publish(body.manifest, body.retention) if archive else "")
                except CheckpointError as error:
                    return m.Refused("CheckpointError", str(error))
        return e.Described(self._desk.status())
