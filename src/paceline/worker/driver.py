"""Runs the worker protocol's operations in a real process, on the calling thread."""

import logging
import warnings
from collections.abc import Callable
from typing import TypeVar

from paceline import fault_points
from paceline.coordinator.client import CoordinatorClient
from paceline.errors import PacelineWarning
from paceline.protocol import messages as m
from paceline.protocol.worker.ports import Operation
from paceline.tracing import phases
from paceline.worker.heartbeats import Heartbeats
from paceline.worker.shutdown import Shutdown

_log = logging.getLogger("paceline")
_T = TypeVar("_T")


def run(operation: Operation[_T]) -> _T:
    """Carries out each effect in turn, and gives the operation's result. An effect may run another operation."""
    try:
        effect = next(operation)
        while True:
            try:
                result = effect()
            except BaseException as error:
                effect = operation.throw(error)
            else:
                effect = operation.send(result)
    except StopIteration as end:
        value: _T = end.value
        return value


class Host:
    """The protocol's `HostPort`: the one way from a session to the coordinator's socket."""

    def __init__(
        self, client: CoordinatorClient, heartbeats: Heartbeats, shutdown: Shutdown, on_exit: Callable[[str], None]
    ) -> None:
        self._client = client
        self._heartbeats = heartbeats
        self._shutdown = shutdown
        self._on_exit = on_exit

    @property
    def name(self) -> str:
        return self._client.name

    def exchange(self, body: m.RequestBody, interruptible: bool, report: m.PlanReport | None) -> m.Reply:
        with fault_points.around(body):
            if is_between_steps := isinstance(body, m.Next):
                phases.enter("wait")
            reply = self._client.exchange(body, self._shutdown.raise_if_overdue if interruptible else None, report)
            if is_between_steps and not isinstance(reply.body, m.RunCollective):
                phases.enter("exchange")
        return reply

    def raise_if_overdue(self) -> None:
        self._shutdown.raise_if_overdue()

    def leave_report(self, plan: m.Plan, report: m.PlanReport) -> None:
        self._heartbeats.leave_report(plan, report)

    def receipt(self) -> m.Receipt | None:
        return self._heartbeats.receipt

    def show(self, view: m.View) -> None:
        self._client.show(view)

    def enter(self) -> None:
        _log.warning("The job went on without this worker, which was out of reach. It joins again.")
        self._client.enter()

    def tell(self, note: m.LeftLoop) -> None:
        self._client.tell(note)

    def warn(self, text: str) -> None:
        warnings.warn(text, PacelineWarning, stacklevel=2)

    def exit(self, checkpoint: str) -> None:
        self._on_exit(checkpoint)
