"""What the supervisor keeps about a task, through all its restarts."""

from dataclasses import dataclass

from paceline.launcher.process import Process, task_name
from paceline.launcher.restarts import RestartBudget


@dataclass(eq=False)
class SupervisedTask:
    """One task's current process, if any, and its record of restarts and faults. Times are monotonic."""

    role: str
    index: int
    budget: RestartBudget
    process: Process | None = None
    start_at: float | None = 0.0
    finished: bool = False
    restarts: int = 0
    last_error: str = ""
    killed_by_chaos: bool = False
    thaw_at: float | None = None
    stuck_since: float | None = None
    """Since when it has been frozen or without a machine, though the job has finished."""
    unschedulable_since: float | None = None
    frozen_for: float = 0.0
    given_up: str = ""
    """Why, if the job went on without it."""

    @property
    def name(self) -> str:
        """Such as "worker 2"."""
        return task_name(self.role, self.index)

    @property
    def runs_script(self) -> bool:
        """Whether it runs the user's script, which servers and the coordinator do not."""
        return self.role in ("worker", "evaluator")

    @property
    def is_over(self) -> bool:
        """Whether it has ended and will not be started again."""
        return self.process is None and self.start_at is None
