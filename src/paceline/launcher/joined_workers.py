"""Workers that other launchers added to a job. They need its coordinator, which ends with this launcher."""

from collections.abc import Callable

from paceline.launcher.plan import JobPlan
from paceline.launcher.status_poller import StatusPoller
from paceline.protocol.coordinator.status import Status, TaskStatus

LINGER_SECONDS = 2.0
"""How long the coordinator stays, so that a launcher whose workers are still starting sees how the job ended."""


class JoinedWorkers:
    """Tells the supervisor, from the job's status, about the workers that came with `--join`."""

    def __init__(self, plan: JobPlan, say: Callable[[str], None]) -> None:
        self._plan = plan
        self._say = say
        self._linger_until: float | None = None
        self._has_said = False

    def are_awaited(self, poller: StatusPoller, now: float) -> bool:
        """Whether the launcher must keep the coordinator up for them. Ask once its own workers have ended."""
        if self._plan.joining:
            return False
        if self._linger_until is None:
            latest = poller.ask_now() or poller.last
            self._linger_until = now + (LINGER_SECONDS if latest and latest.reserved else 0)
        if now < self._linger_until:
            return True
        present = self.present(poller.last)
        if present and not self._has_said:
            self._has_said = True
            self._say("waiting for joined " + ", ".join(f"worker {task.index} ({task.host})" for task in present))
        return bool(present)

    def present(self, status: Status | None) -> list[TaskStatus]:
        """Those that are connected to the coordinator."""
        return [task for task in self._among(status) if task.connected] if status and not self._plan.joining else []

    def have_finished(self, status: Status | None) -> bool:
        """Whether the job has finished, and one of them with it."""
        if self._plan.joining or status is None or status.state != "finished":
            return False
        return any(task.state == "finished" for task in self._among(status))

    def _among(self, status: Status) -> list[TaskStatus]:
        return [task for task in status.tasks if task.role == "worker" and task.index >= self._plan.workers]
