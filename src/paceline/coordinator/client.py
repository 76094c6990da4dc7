"""Reaches a coordinator in another process. Every wait has a deadline or says whom it waits for."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from paceline.coordinator import errands as e
from paceline.coordinator.link import Link, RetiredError
from paceline.errors import ClusterError, PacelineError
from paceline.protocol import messages as m
from paceline.protocol.status import Status
from paceline.settings import Settings
from paceline.transport.channel import TICK, Channel
from paceline.transport.sockets import joined, split

_log = logging.getLogger("paceline")
_encode = msgspec.msgpack.Encoder().encode
_decode_reply = msgspec.msgpack.Decoder(m.Reply).decode
_decode_report = msgspec.msgpack.Decoder(e.Report).decode


class RemoteLink(Link):
    def __init__(self, address: str, hello: m.Hello, settings: Settings) -> None:
        self.name, self.view = "", m.View()
        self.hello = hello
        self._address, self._settings = address, settings
        self.channel: Channel
        self._number = 0
        self._idle_errands: list[_Errands] = []  # One for each thread that has had an errand at the same time.
        self._errands_lock = threading.Lock()

    def enter(self) -> None:
        deadline = None
        while True:
            if self.name:
                self.channel.close()
            self.name, self.view = secrets.token_hex(6), m.View()
            self.channel = Channel(self._address, self._settings.lease, name=self.name, heartbeats=True)
            with suppress(RetiredError):
                answer = self.call(self.hello)
                if isinstance(answer, m.Ok):
                    return
                # Whoever had the index before may be dead and not yet missed.
                deadline = deadline or time.monotonic() + 1.5 * self._settings.lease
                if isinstance(answer, m.Taken) and time.monotonic() > deadline:
                    raise ClusterError(
                        f"{self.hello.role} {self.hello.index} is taken: it runs on {answer.host} as process "
                        f"{answer.pid}. End that process, or give this one another index."
                    )
                time.sleep(2 * TICK)

    def send(self, body: m.Body) -> None:
        """With `take`, for a caller that polls `channel` itself."""
        self._number += 1
        self.channel.send(*split(_encode(m.Request(self.name, self._number, body))))

    def take(self) -> m.Reply | None:
        """The answer to the latest request, if that is what comes next. An empty message is a probe."""
        header = self.channel.receive()
        if header and (reply := _decode_reply(joined(header, self.channel.receive_rest()))).number == self._number:
            self.channel.answered()
            return reply
        return None

    def check(self) -> None:
        if self.channel.down_for > self._settings.patience:
            raise _lost(self._address, self._settings.patience)

    def tell(self, note: m.Left) -> None:
        if not self.channel.socket.closed:
            self.channel.socket.send(_encode(note))

    def leave(self, error: str) -> None:
        self._say_briefly(m.Leave(error))

    def close(self, finished: bool) -> None:
        self._say_briefly(m.Bye(finished))
        self.channel.close()
        for errands in self._idle_errands:
            errands.close()

    def _say_briefly(self, body: m.Body) -> None:
        """A task on its way out does not wait for a coordinator that is gone. Its lease will run out instead."""
        deadline = time.monotonic() + 2

        def hurry() -> None:
            if time.monotonic() > deadline:
                raise _lost(self._address, 2)

        with suppress(PacelineError, RetiredError):
            self.call(body, hurry)

    def _exchange(self, body: m.Body, idle: Callable[[], None] | None) -> m.Reply:
        self.send(body)
        began, notice = time.monotonic(), 3 * self._settings.lease
        while not (reply := self.take()):
            self.check()
            if idle:
                idle()
            if time.monotonic() - began > notice:
                whom = f"the coordinator at {self._address}" if self.channel.down_for else self.status().waiting
                _log.warning("step %d has waited %.0f s for %s", self.view.step + 1, notice, whom or "the coordinator")
                notice += min(notice, 600)
        return reply

    def _run_errand(self, body: e.ErrandBody) -> e.Outcome:
        with self._errands_lock:
            errands = self._idle_errands.pop() if self._idle_errands else _Errands(self._address, self._settings.lease)
        try:
            return errands.run(body, lambda: errands.channel.down_for > self._settings.patience)
        except TimeoutError:
            raise _lost(self._address, self._settings.patience) from None
        finally:
            with self._errands_lock:
                self._idle_errands.append(errands)


class _Errands:
    def __init__(self, address: str, lease: float) -> None:
        self.channel = Channel(address, lease, heartbeats=True)
        self._number = 0

    def run(self, body: e.ErrandBody, is_late: Callable[[], bool]) -> e.Outcome:
        self._number += 1
        self.channel.send(_encode(e.Errand(self._number, body)))
        while not is_late():
            if (header := self.channel.receive()) and (report := _decode_report(header)).number == self._number:
                self.channel.answered()
                return report.outcome
        raise TimeoutError

    def close(self) -> None:
        self.channel.close()


def _lost(address: str, seconds: float) -> ClusterError:
    return ClusterError(
        f"The coordinator at {address} has been out of reach for {seconds:g} s. Check that the chief or the "
        "launcher is running and that this host can reach it, or raise PACELINE_PATIENCE."
    )


def _ask_once(address: str, body: e.ErrandBody, timeout: float) -> e.Outcome | None:
    errands, deadline = _Errands(address, Settings().lease), time.monotonic() + timeout
    try:
        return errands.run(body, lambda: time.monotonic() > deadline)
    except TimeoutError:
        return None
    finally:
        errands.close()


def status(address: str, timeout: float) -> Status | None:
    """None if the coordinator does not answer in time."""
    outcome = _ask_once(address, e.Describe(), timeout)
    return outcome.status if isinstance(outcome, e.Described) else None


def report_absent(address: str, index: int) -> None:
    """Tells the job not to wait for a worker that has exited for good."""
    _ask_once(address, m.Absent(index), timeout=5)
