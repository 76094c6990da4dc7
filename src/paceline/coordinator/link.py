"""How a task reaches its coordinator, whether that is another process or an object in this one."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from paceline.coordinator import errands as e
from paceline.coordinator.desk import Desk
from paceline.errors import CheckpointError
from paceline.protocol import memory
from paceline.protocol import messages as m
from paceline.protocol.journal import Progress
from paceline.protocol.machine import Machine
from paceline.protocol.status import Status
from paceline.storage.archive import Archive

_RECORD_EVERY = 10.0


LEFT_BEHIND = (
    "The job has lost touch with this worker, and with its part of the model. Start every worker again, "
    "as `paceline run` does; the job resumes."
)


class RetiredError(Exception):
    """The job has gone on without this incarnation. The task joins again under a new name."""


class Link(ABC):
    name: str
    view: m.View
    """From the latest answer that had one."""
    journal: Progress | None = None
    """A copy, if the session asked for one."""
    waited = 0.0
    """Seconds that the next request has waited before it is made, which its notices count too."""
    assist: Callable[[m.Assist], object] | None = None
    """Takes part in another worker's job."""

    def call(self, body: m.Body, idle: Callable[[], None] | None = None) -> m.Answer:
        """Waits for the answer. `idle` is called first, and about every 50 ms meanwhile. It may raise."""
        if idle:
            idle()
        reply = self._exchange(body, idle)
        while isinstance(reply.body, m.Assist) and not reply.body.is_own and self.assist:
            self.assist(reply.body)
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
    """For a lone process: the same machine, by direct calls. It opens no port."""

    def __init__(self, hello: m.Hello) -> None:
        self.name, self.view = "alone", m.View()
        self._hello = hello
        self._desk = _LoneDesk()
        self._number = 0

    def enter(self) -> None:
        self.call(self._hello)

    def close(self, finished: bool) -> None:
        self.call(m.Bye(finished))

    def _exchange(self, body: m.Body, idle: Callable[[], None] | None) -> m.Reply:
        if time.monotonic() >= self._desk.due:
            self._desk.attend()
        self._number += 1
        return self._desk.handle(m.Request(self.name, self._number, body))[-1][1]

    def errand(self, body: e.ErrandBody) -> e.Outcome:
        if isinstance(body, e.Publish):
            return e.Stored(self._desk.publish(body))
        if isinstance(body, e.Scored | e.Placed):
            self._desk.note(body)
            return e.Stored()
        return e.Described(self._desk.status())


class _LoneDesk(Desk):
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
