"""Reaches a coordinator in another process. Every wait has a deadline or says whom it waits for."""

import logging
import secrets
import time
from collections.abc import Callable
from contextlib import closing, suppress

import msgspec
import zmq

from paceline.coordinator import rpcs as e
from paceline.coordinator.client import CoordinatorClient
from paceline.coordinator.rpc_client import RpcClient, foreign, lost
from paceline.errors import ClusterError, PacelineError
from paceline.protocol import messages as m
from paceline.protocol.coordinator.status import Status
from paceline.protocol.exceptions import EvictedError
from paceline.settings import WITHOUT_STALL_LIMIT, Settings
from paceline.tracing import phases
from paceline.transport.channel import TICK, Channel
from paceline.transport.sockets import joined, split

_log = logging.getLogger("paceline")
_ASK_SECONDS = 1.0
_encode = msgspec.msgpack.Encoder().encode
_decode_reply = msgspec.msgpack.Decoder(m.Reply).decode


class RemoteClient(CoordinatorClient):
    """A worker's or a server's connection to the coordinator's process."""

    def __init__(self, address: str, hello: m.Hello, settings: Settings) -> None:
        self.name = ""
        self.view = m.View()
        self.hello = hello
        self._address = address
        self._settings = settings
        self.channel: Channel
        self._number = 0
        self._notice = 0.0
        """The seconds of waiting after which the user was last told; 0 if not in this wait."""
        self._rpc_client = RpcClient(address, settings)

    def enter(self, idle: Callable[[], None] | None = None) -> None:
        deadline = None
        while True:
            if self.name:
                self.channel.close()
            self.name = secrets.token_hex(6)
            self.view = m.View()
            self.channel = Channel(self._address, self._settings.lease, name=self.name, heartbeats=True)
            with suppress(EvictedError):
                answer = self.call(self.hello, idle)
                if isinstance(answer, m.Ok):
                    return
                # Whoever had the index before may be dead and not yet missed.
                if isinstance(answer, m.IndexTaken):
                    deadline = deadline or time.monotonic() + 1.5 * self._settings.lease
                if isinstance(answer, m.IndexTaken) and deadline and time.monotonic() > deadline:
                    raise ClusterError(
                        f"{self.hello.role} {self.hello.index} is taken: it runs on {answer.host} as process "
                        f"{answer.pid}. End that process, or give this one another index."
                    )
                time.sleep(2 * TICK)

    def send(self, body: m.RequestBody, report: m.PlanReport | None = None) -> None:
        """Sends a request without waiting. The caller polls `channel`, and gets the reply from `take`."""
        self._number += 1
        self.channel.send(*split(_encode(m.Request(self.name, self._number, body, report))))

    def take(self) -> m.Reply | None:
        """The answer to the latest request, if that is what comes next. An empty message is a probe."""
        if not (header := self.channel.receive()):
            return None
        try:
            reply = _decode_reply(joined(header, self.channel.receive_rest()))
        except msgspec.DecodeError:
            raise foreign(self._address) from None
        if reply.number not in (self._number, m.UNNUMBERED):
            return None
        self.channel.answered()
        return reply

    def check(self) -> None:
        """Raises if the coordinator has been out of reach for longer than the job's patience."""
        if self.channel.down_for > self._settings.patience:
            raise lost(self._address, self._settings.patience)

    def tell(self, note: m.LeftLoop) -> None:
        if not self.channel.socket.closed:
            with suppress(zmq.Again):
                self.channel.socket.send(_encode(note))

    def discard_probes(self) -> None:
        while self.channel.socket.poll(0):
            self.take()

    def leave(
        self, error: str, report: m.PlanReport | None = None, failure: m.SliceFailure | None = None
    ) -> m.Answer | None:
        return self._say_briefly(m.Leave(error, failure), report)

    def heartbeat(self, heartbeat: m.Heartbeat, is_late: Callable[[], bool]) -> m.Receipt | None:
        receipt = self._rpc_client.run_unless(heartbeat, is_late)
        return receipt if isinstance(receipt, m.Receipt) else None

    def wait_status(self, in_group: bool = False) -> m.WaitStatus:
        """A wait in the group may end by itself, so it does not wait for the coordinator too."""
        if not in_group:
            return super().wait_status()
        self._say_whom_it_waits_for(waited := phases.elapsed)
        deadline = time.monotonic() + _ASK_SECONDS
        answer = self._rpc_client.run_unless(e.AskWaitStatus(self.name, waited), lambda: time.monotonic() > deadline)
        if isinstance(answer, m.WaitStatus):
            return answer
        self.channel.check_connection()
        self.check()
        return m.WaitStatus(wanted=True, is_known=False)

    def close(self, finished: bool) -> None:
        self._say_briefly(m.Bye(finished))
        self.channel.close()
        self._rpc_client.close()

    def _say_briefly(self, body: m.RequestBody, report: m.PlanReport | None = None) -> m.Answer | None:
        """A task on its way out does not wait for a coordinator that is gone. Its lease will run out instead."""
        deadline = time.monotonic() + 2

        def check_deadline() -> None:
            if time.monotonic() > deadline:
                raise lost(self._address, 2)

        with suppress(PacelineError, EvictedError):
            return self.exchange(body, check_deadline, report).body
        return None

    def _exchange(self, body: m.RequestBody, idle: Callable[[], None] | None, report: m.PlanReport | None) -> m.Reply:
        self.send(body, report)
        began = time.monotonic()
        while not (reply := self.take()):
            self.check()
            if idle:
                idle()
            self._say_whom_it_waits_for(time.monotonic() - began)
        return reply

    def _say_whom_it_waits_for(self, seconds: float) -> None:
        self._notice *= seconds >= self._notice
        if seconds > (notice := self._notice + min(self._notice, 600) or 3 * self._settings.lease):
            whom = f"the coordinator at {self._address}" if self.channel.down_for else self.status().waiting
            if ", alive, " in whom and self._settings.stall_limit is None:
                whom += f". {WITHOUT_STALL_LIMIT}"
            _log.warning("step %d has waited %.0f s for %s", self.view.step + 1, notice, whom or "the coordinator")
            self._notice = notice

    def rpc(self, body: e.RpcBody) -> e.RpcResult:
        return self._rpc_client.run(body)


def _ask_once(address: str, body: e.RpcBody, timeout: float) -> e.RpcResult | None:
    with closing(RpcClient(address, Settings())) as rpc_client:
        return rpc_client.run_within(body, timeout)


def status(address: str, timeout: float) -> Status | None:
    """None if the coordinator does not answer in time."""
    outcome = _ask_once(address, e.Describe(), timeout)
    return outcome.status if isinstance(outcome, e.Described) else None


def report_absent(address: str, index: int) -> None:
    """Tells the job not to wait for a worker that has exited for good."""
    _ask_once(address, m.Absent(index), timeout=5)


def report_failure(address: str, text: str) -> None:
    """Has the run's record say why the launcher gave up."""
    _ask_once(address, e.GiveUp(text), timeout=3)


def pass_strike(address: str, strike: e.Strike) -> bool:
    """Has the coordinator pass a fault of `--chaos` on to a worker. False if it does not answer in time."""
    return _ask_once(address, strike, timeout=3) is not None


def reserve(address: str, wanted: e.Reserve, timeout: float) -> e.Reservation:
    """Fresh indices for tasks that will join the job, and the settings that they must share with it."""
    deadline = time.monotonic() + timeout
    while outcome := _ask_once(address, wanted, deadline - time.monotonic()):
        if isinstance(outcome, e.Reservation):
            return outcome
        if isinstance(outcome, m.Refused):
            raise outcome.exception()
        time.sleep(2 * TICK)  # No task has described the job yet.
    raise ClusterError(
        f"No job has answered at {address} in {timeout:g} s. Give the address that its launcher printed, "
        "or its chief's, and check that it is still running."
    )
