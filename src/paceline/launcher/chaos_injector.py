"""Carries out the faults that `--chaos` schedules, on the tasks of one launcher."""

import signal
from collections.abc import Callable, Mapping

from paceline.coordinator.rpcs import Strike
from paceline.launcher.chaos import Chaos
from paceline.launcher.plan import JobPlan
from paceline.launcher.status_poller import StatusPoller
from paceline.launcher.task import SupervisedTask

_NOT_JOINED = ("starting", "joining", "lost", "left", "finished")


class ChaosInjector:
    """Strikes only while the job trains, and only tasks that have joined it."""

    def __init__(
        self,
        plan: JobPlan,
        tasks: Mapping[tuple[str, int], SupervisedTask],
        poller: StatusPoller,
        say: Callable[[str], None],
    ) -> None:
        assert plan.chaos is not None
        self._chaos = Chaos(plan.chaos)
        self._key = plan.chaos_key
        self._lease = plan.settings.lease
        self._tasks = tasks
        self._workers = [task for task in tasks.values() if task.role == "worker"]
        self._poller = poller
        self._say = say

    def inject(self, now: float) -> None:
        """Strikes a task if a fault is due. The supervisor calls it at every tick."""
        status = self._poller.status
        if status is None or status.state != "training":
            return
        # The pid tells a restarted task that is still starting from its earlier incarnation.
        pids = {(task.role, task.index, task.pid) for task in status.tasks if task.state not in _NOT_JOINED}
        joined = {
            key: task.process
            for key, task in self._tasks.items()
            if task.process is not None and task.thaw_at is None and not task.killed_by_chaos
            if task.role == "coordinator" or (*key, task.process.pid) in pids
        }
        # A worker is evicted only while another waits for it.
        ended = {(task.index, task.process.pid) for task in self._workers if task.process and task.killed_by_chaos}
        able = [task for task in status.tasks if task.role == "worker" and task.state not in _NOT_JOINED]
        may_hang = sum((task.index, task.pid) not in ended for task in able) > 1
        if (fault := self._chaos.next_fault(now, status.global_step, list(joined), may_hang)) is None:
            return
        kind, key = fault
        task = self._tasks[key]
        if kind == "kill":
            task.killed_by_chaos = True
            joined[key].kill()
            self._say(f"chaos: killed {task.name} at step {status.global_step}")
        elif kind in ("hang", "flip"):
            task.killed_by_chaos = kind == "hang"
            self._poller.strike(Strike(task.index, kind, self._chaos.next_seed(), self._key))
            done = f"hung {task.name}" if kind == "hang" else f"flipped a bit on {task.name}"
            self._say(f"chaos: {done} at step {status.global_step}")
        else:
            seconds = 1.5 * self._lease + 1
            task.thaw_at = now + seconds
            joined[key].send_signal(signal.SIGSTOP)
            self._say(f"chaos: froze {task.name} at step {status.global_step} for {seconds:g} s")

    def summarise(self) -> None:
        """Counts the faults, at the end of the job."""
        self._say(self._chaos.summary())
