"""Finds the tasks that have stayed frozen for so long that the launcher should start them again."""

import time
from collections.abc import Collection

from paceline.launcher.plan import JobPlan
from paceline.launcher.task import SupervisedTask

_LEASES = 5


class FreezeDetector:
    """Counts how long each task has been stopped. The supervisor asks it at every tick."""

    def __init__(self, plan: JobPlan, tasks: Collection[SupervisedTask]) -> None:
        self._plan = plan
        self._tasks = tasks
        self._checked_at = time.monotonic()

    def overdue(self, now: float) -> list[SupervisedTask]:
        """The tasks to kill. It counts one second a check, so time in which the launcher was frozen is left out."""
        if now - self._checked_at < 1:
            return []
        self._checked_at = now
        plan = self._plan
        for task in self._tasks:
            is_frozen = task.process is not None and task.thaw_at is None and task.process.is_frozen()
            task.frozen_for = task.frozen_for + 1 if is_frozen else 0.0
        due = [task for task in self._tasks if task.frozen_for > _LEASES * plan.settings.lease]
        if plan.max_restarts:
            return due
        # A death would end the job, so a task that it can do without is left frozen.
        has_workers = any(task.role == "worker" and not (task.is_over or task.frozen_for) for task in self._tasks)
        spare = {"worker": has_workers, "ps": plan.settings.copies > 1}
        return [task for task in due if not spare.get(task.role)]
