"""This process's part in a job: one client of the coordinator, which outlasts the sessions that use it."""

import atexit
import concurrent.futures.thread  # noqa: F401  (its exit hook must be older than ours, to run after it)
import logging
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from inspect import GEN_SUSPENDED, getgeneratorstate
from typing import Any, ClassVar, Protocol
from weakref import WeakSet

import torch

from paceline.cluster import Cluster, share_cores
from paceline.coordinator.client import CoordinatorClient, LocalClient
from paceline.coordinator.detached import ensure_running, wait_for_other_tasks
from paceline.coordinator.record import has_finished_without
from paceline.coordinator.remote import RemoteClient
from paceline.errors import UsageError
from paceline.protocol.messages import Hello
from paceline.settings import Settings
from paceline.timer import Timer
from paceline.transport.liveness import process_space
from paceline.worker.chaos import OwnFaults
from paceline.worker.responder import Responder

_log = logging.getLogger("paceline")


class OpenSession(Protocol):
    """What a process needs of a session, to end it at exit."""

    @property
    def is_done_with(self) -> bool: ...
    def close(self) -> None: ...
    def abandon(self, error: BaseException | None) -> None: ...


class WorkerProcess:
    """One for each process, since a job ends when its workers' processes have left and not when a session does."""

    current: ClassVar["WorkerProcess | None"] = None

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.settings = Settings.read()
        self.session: OpenSession | None = None
        self.loops: WeakSet[Generator[Any, None, None]] = WeakSet()
        """Over its sessions' batches, epochs and predictions. The script may leave one unfinished in a global."""
        self.finished = True
        self._sessions = self._turns = 0
        self.client: CoordinatorClient | None = None
        self.responder: Responder | None = None
        self.faults = OwnFaults()
        self.pid = os.getpid()
        self._old_error = getattr(sys, "last_value", None)
        _show_log()
        if threads := share_cores(cluster):
            torch.set_num_threads(threads)
        atexit.register(self._at_exit)
        # By `atexit`, thread pools refuse work, which hooks and stores need. Python has no public hook before that.
        with suppress(RuntimeError):  # The main thread has ended already.
            threading._register_atexit(self._at_end_of_script)  # type: ignore[attr-defined]  # noqa: SLF001

    @classmethod
    def of(cls, cluster: Cluster) -> "WorkerProcess":
        """This process's one, which is replaced if the script has moved on to another cluster."""
        process = cls.current
        if process and process.pid == os.getpid():
            if (process.cluster.coordinator, process.cluster.index) == (cluster.coordinator, cluster.index):
                return process
            process.refuse_second_session()
            process.leave()
        cls.current = cls(cluster)
        return cls.current

    def refuse_second_session(self) -> None:
        """A worker is in one session at a time."""
        if self.session is not None:
            raise UsageError("A Session is open already. Close it first: use `with`, or call its close().")

    def begin_session(self, directory: str | None) -> tuple[CoordinatorClient, int]:
        """The client for a new session, and its number. A lone process starts each from nothing."""
        if self.cluster.coordinator is None:
            client = LocalClient(self._hello())
            client.enter()
            return client, 0
        self._sessions += 1
        return self._remote(directory), self._sessions - 1

    def open_session(self, session: OpenSession) -> None:
        """It will be closed at exit, unless `close_session` comes first."""
        self.session = session

    def close_session(self, finished: bool) -> None:
        """The job counts this worker as `finished` if its last session was."""
        self.session, self.finished = None, finished

    @contextmanager
    def chief_first(self) -> Iterator[None]:
        """See `Cluster.chief_first`."""
        if self.cluster.coordinator is None or self.cluster.role != "worker":
            yield
            return
        self._turns += 1
        client, key = self._remote(), f"chief-first-{self._turns}"
        began, notice = time.monotonic(), 3 * self.settings.lease
        while not self.cluster.is_chief and client.get("final", key) is None:
            chief = next((task for task in client.status().tasks if (task.role, task.index) == ("worker", 0)), None)
            waited = time.monotonic() - began
            if chief.state in ("lost", "left") if chief else waited > self.settings.patience:
                _log.warning("chief_first goes on without worker 0, which is not running.")
                break
            if waited > notice:
                _log.warning(
                    "chief_first has waited %.0f s for worker 0 (%s)",
                    waited,
                    "alive" if chief else "not started",
                )
                notice *= 2
            time.sleep(0.1)
        try:
            yield
        finally:  # If the body fails here, the others find out by running it.
            if self.cluster.is_chief:
                client.put("final", key, b"")

    def from_chief(self, make: Callable[[], bytes]) -> tuple[bytes, bool]:
        """What `make` gave on the job's first chief, and whether that was this process. It needs no session."""
        if self.cluster.coordinator is None or self.cluster.role != "worker":
            return make(), True
        with self.chief_first():
            client, key = self._remote(), f"from-chief-{self._turns}"
            if (data := client.get("final", key)) is not None:
                return data, False
            client.put("final", key, data := make())
            return data, True

    def _hello(self) -> Hello:
        cluster = self.cluster
        return Hello(
            "worker", cluster.index, cluster.num_workers, cluster.num_servers, self.settings.copies,
            socket.gethostname(), os.getpid(), local_to=process_space(),
            job=cluster.job, evaluator=cluster.has_evaluator,
        )  # fmt: skip

    def _remote(self, directory: str | None = None) -> CoordinatorClient:
        if self.client is None:
            assert self.cluster.coordinator is not None
            if self.cluster.is_chief and not self.cluster.supervised:
                ensure_running(self.cluster, self.settings.lease)
            self.cluster.await_coordinator_name()
            client = RemoteClient(self.cluster.coordinator, self._hello(), self.settings)
            looks = Timer(None, 3 * self.settings.lease)
            client.enter(lambda: self._exit_if_late(directory) if client.channel.down_for and looks.is_due(0) else None)
            self.client = client
            self.responder = Responder(self.cluster.coordinator, client.hello, self.settings, self.faults)
        return self.client

    def _exit_if_late(self, directory: str | None) -> None:
        cluster = self.cluster
        if directory and has_finished_without(directory, cluster.coordinator or "", "worker", cluster.index):
            _log.info("The job in %s has finished without this worker, and its coordinator has left.", directory)
            raise SystemExit(0)

    def leave(self) -> None:
        """Leaves the job. A chief that started the coordinator waits for it to end."""
        atexit.unregister(self._at_exit)
        if self.responder and os.getpid() == self.pid:
            self.responder.close()
        self.responder = None
        if self.client:
            self.client.close(self.finished)
            if self.finished and self.cluster.is_chief and not self.cluster.supervised:
                wait_for_other_tasks(self.cluster.coordinator or "", self.settings.lease)
        self.client = None

    def _at_end_of_script(self) -> None:
        if (
            os.getpid() == self.pid
            and self.session
            and self.session.is_done_with
            and not _is_wanted_at_exit(self.session)
        ):
            self._end_session()

    def _at_exit(self) -> None:
        if os.getpid() == self.pid:
            self._end_session()
            # Python would close them only after it has emptied the modules that they need.
            for loop in [loop for loop in self.loops if getgeneratorstate(loop) == GEN_SUSPENDED]:
                loop.close()
            self.leave()

    def _end_session(self) -> None:
        crashed = getattr(sys, "last_value", None) is not self._old_error and not hasattr(sys, "ps1")
        self.finished &= not crashed
        try:
            if self.session:
                self.session.abandon(sys.last_value) if crashed else self.session.close()
        except SystemExit as leaving:
            self._exit_with(leaving.code if isinstance(leaving.code, int) else 1)
        except Exception:
            traceback.print_exc()
            self.finished = False
            self._exit_with(1)

    def _exit_with(self, status: int) -> None:
        """Python would ignore an exception here and exit with 0, though the last checkpoint may be missing."""
        self.leave()
        sys.stdout.flush()
        os._exit(status)


def _is_wanted_at_exit(session: OpenSession) -> bool:
    """Whether the script has an `atexit` function of its own, which may use the session."""
    functions = []

    class Nobody:  # `unregister` compares it with each function, which is the only way to list them.
        def __eq__(self, function: object) -> bool:
            functions.append(getattr(function, "func", function))
            return False

        def __call__(self) -> None: ...

    atexit.unregister(Nobody())
    uses = (f for f in functions if f != session.close)
    return any(getattr(f, "__module__", "") == "__main__" or getattr(f, "__self__", None) is session for f in uses)


def close_open_session() -> None:
    """As the end of the script would."""
    if WorkerProcess.current and WorkerProcess.current.session:
        WorkerProcess.current.session.close()


class _UnlessConfigured(logging.Handler):
    """Shows Paceline's few lines on stderr until the script sets up logging itself."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            print(f"paceline: {record.getMessage()}", file=sys.stderr, flush=True)


def _show_log() -> None:
    if not _log.handlers:
        _log.addHandler(_UnlessConfigured())
        _log.setLevel(_log.level or logging.INFO)
