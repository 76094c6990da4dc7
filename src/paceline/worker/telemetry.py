"""What hooks send to the coordinator beside the protocol: figures for the history, alerts and profiles."""

from collections import Counter

from paceline.coordinator import traces
from paceline.coordinator.client import CoordinatorClient
from paceline.coordinator.rpcs import Placed, Scored
from paceline.protocol.alerts import NOBODY, Alert, AlertKind
from paceline.protocol.coordinator.status import Fault
from paceline.protocol.messages import Trace
from paceline.tracing import Span


class Telemetry:
    """For one session. None of it changes the training."""

    def __init__(self, client: CoordinatorClient, session: int) -> None:
        self._client = client
        self._trace = str(session)

    def send_scores(self, step: int, evaluation: str | None, values: dict[str, float]) -> None:
        """An evaluation's scores, or with None the training's metrics."""
        self._client.rpc(Scored(self._client.name, self._client.view.history, step, evaluation, values))

    def send_placement(self, parameters: dict[str, list[str]], count: int, layout: str) -> None:
        """Where the first of `count` parameters live."""
        self._client.rpc(Placed(self._client.name, parameters, count, layout))

    def send_alert(self, kind: AlertKind, text: str, worker: int = NOBODY) -> None:
        """For the job's log, its status and its report."""
        self._client.alert(Alert(kind, worker, self._client.view.step, text))

    def alerts(self) -> tuple[Counter[str], list[Fault]]:
        """How many of each kind the job has had, and those that its status lists."""
        status = self._client.status()
        counts: Counter[str] = Counter()
        for total in status.totals:
            counts[total.kind] += total.count
        del counts["fault"]
        return counts, [fault for fault in status.faults if fault.is_alert]

    def set_tracing(self, on: bool) -> None:
        """Starts or ends the recording on the coordinator and the servers."""
        self._client.rpc(Trace(self._trace, on))

    def hand_in_trace(self, task: str, extra: list[Span]) -> None:
        """Ends this task's recording, and leaves it for the chief with the `extra` spans."""
        traces.submit_trace(self._client.rpc, self._trace, task, extra)

    def traced_tasks(self) -> list[str]:
        """Those that will hand a recording in."""
        present = (task for task in self._client.status().tasks if task.connected)
        return ["coordinator", *(f"{task.role} {task.index}" for task in present)]

    def trace_of(self, task: str) -> list[Span] | None:
        """None until the task has handed it in."""
        return traces.collect(self._client.rpc, self._trace, task)

    def mark_trace_written(self) -> None:
        """So that a later chief does not write the profile again."""
        self._client.put("final", f"trace/{self._trace}/written", b"")

    def is_trace_written(self) -> bool:
        """By this chief or an earlier one."""
        return self._client.get("final", f"trace/{self._trace}/written") is not None
