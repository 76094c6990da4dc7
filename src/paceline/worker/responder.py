"""Answers the coordinator when a step is overdue: what this worker's script is doing, and where."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import msgspec

from paceline.coordinator import rpcs as e
from paceline.coordinator.rpc_client import RpcClient
from paceline.errors import PacelineError
from paceline.protocol.messages import Hello
from paceline.settings import Settings
from paceline.transport.control import ControlConnection, control_name
from paceline.worker.chaos import OwnFaults
from paceline.worker.stacks import activity_of, stacks_text

_decode: Callable[[bytes], e.ControlOrder] = msgspec.json.Decoder(e.ControlOrder).decode


class Responder:
    """A thread that sleeps until an order comes, so a steady step pays nothing. The `WorkerProcess` owns it."""

    def __init__(self, address: str, hello: Hello, settings: Settings, faults: OwnFaults) -> None:
        self._connection = ControlConnection(address, settings.lease, control_name(hello.index, hello.pid, hello.host))
        self._rpc_client = RpcClient(address, settings)
        self._faults = faults
        self._script: tuple[Callable[[], threading.Thread], Callable[[], bool]] | None = None
        """The script's thread replaces it, and the other only reads it."""
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="paceline-responder", daemon=True)
        self._thread.start()

    @contextmanager
    def watching(self, thread: Callable[[], threading.Thread], waits_on_gpu: Callable[[], bool]) -> Iterator[None]:
        """Around a session. `thread` gives the one that uses it, and `waits_on_gpu` what no stack shows."""
        self._script = (thread, waits_on_gpu)
        try:
            yield
        finally:
            self._script = None

    def close(self) -> None:
        """Ends the threads."""
        self._closed.set()
        self._connection.end_orders()
        self._thread.join()
        self._connection.close()

    def _run(self) -> None:
        with closing(self._rpc_client):
            for line in self._connection.orders():
                with suppress(PacelineError, msgspec.DecodeError):  # The script's thread meets such errors too.
                    self._carry_out(_decode(line))

    def _carry_out(self, order: e.ControlOrder) -> None:
        if isinstance(order, e.Strike):
            self._faults.accept(order)
        elif isinstance(order, e.EndProcess):
            os.kill(os.getpid(), signal.SIGKILL)
        else:
            self._rpc_client.run_unless(self._whereabouts(order), self._closed.is_set)

    def _whereabouts(self, question: e.AskWhereabouts) -> e.Whereabouts:
        if (script := self._script) is None:
            return e.Whereabouts(question.task, "others")
        thread, waits_on_gpu = script[0](), script[1]
        activity = activity_of(thread)
        if activity == "script" and waits_on_gpu():
            activity = "peers"
        return e.Whereabouts(question.task, activity, stacks_text(thread) if question.with_stacks else "")
