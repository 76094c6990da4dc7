"""Runs a job's tasks to the end: restarts those that die, injects chaos, and says how it went."""

import math
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.launcher.chaos import Chaos
from paceline.launcher.failures import Failure, Incident
from paceline.launcher.plan import Plan
from paceline.launcher.processes import Process, Site
from paceline.launcher.restarts import RestartBudget
from paceline.launcher.watch import Watch

TERMINATED = 128 + signal.SIGTERM
_NOT_JOINED = ("starting", "joining", "lost", "left", "finished")
_TICK = 0.05
_REPORT_SECONDS = 5.0  # for the other tasks to report, after one has met bad input
_SAVE_SECONDS = 60.0  # for the workers to save, after SIGTERM
_FROZEN_SECONDS = 3.0  # for a stopped worker to wake, after the job has finished


@dataclass(frozen=True)
class Outcome:
    exit_status: int
    finished: Sequence[int]
    """The workers that exited with status 0."""
    report: str = ""
    """If the job did not succeed: why, ending in the first real traceback."""
    cause: Failure | None = None


@dataclass(eq=False)
class _Task:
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
    frozen_since: float | None = None

    @property
    def name(self) -> str:
        return self.role if self.role in ("coordinator", "evaluator") else f"{self.role} {self.index}"

    @property
    def is_over(self) -> bool:
        return self.process is None and self.start_at is None


class Supervisor:
    def __init__(self, plan: Plan, worker_command: Sequence[str], site: Site) -> None:
        self._plan = plan
        self._site = site
        self._say = site.console.say
        descriptor, scratch = str(site.listener.fileno()), str(site.scratch)
        module = [sys.executable, "-m"]
        self._commands = {
            "coordinator": [*module, "paceline.coordinator", "--fd", descriptor, "--scratch", scratch],
            "ps": [*module, "paceline.server"],
            "worker": list(worker_command),
            "evaluator": list(worker_command),
        }
        counts = {"coordinator": 1, "ps": plan.servers, "worker": plan.workers, "evaluator": plan.evaluator}
        self._tasks = {
            (role, index): _Task(role, index, RestartBudget(plan.max_restarts))
            for role, count in counts.items()
            for index in range(count)
        }
        self._workers = [task for task in self._tasks.values() if task.role == "worker"]
        self._scripts = [task for task in self._tasks.values() if task.role in ("worker", "evaluator")]
        self._chaos = Chaos(plan.chaos) if plan.chaos else None
        self._watch = Watch(site.address, _TICK if plan.chaos else 0.5)
        self._incident = Incident()
        self._stop_requested = False
        self._stopping = False
        self._verdict = ""  # why the job failed
        self._deadline = math.inf  # finite once the job is ending, and nothing restarts any more

    def request_stop(self) -> None:
        """Asks the workers to save and leave. A signal handler may call it."""
        self._stop_requested = True

    def run(self) -> Outcome:
        with self._watch:
            try:
                while not self._is_over() and time.monotonic() < self._deadline:
                    self._tick()
            finally:
                # The coordinator goes last, or the watch would wait out a question that is under way.
                for task in self._tasks.values():
                    if task.process is not None and task.role != "coordinator":
                        task.process.kill()
        self._site.end_all()
        self._summarise()
        return self._outcome()

    def _is_over(self) -> bool:
        if not all(task.is_over for task in self._workers):
            return False
        # If no worker finished, the evaluator would wait for a last checkpoint that never comes.
        return all(task.is_over for task in self._scripts) or not any(task.finished for task in self._workers)

    def _tick(self) -> None:
        for task in self._tasks.values():
            if task.start_at is not None and time.monotonic() >= task.start_at:
                self._start(task)
        self._site.relay(_TICK)
        now = time.monotonic()
        if self._stop_requested and self._deadline == math.inf:
            self._stop(now)
        for task in self._tasks.values():
            if task.process is None:
                continue
            if task.process.popen.poll() is not None:
                self._exited(task, task.process, now)
            elif task.thaw_at is not None and now >= task.thaw_at:
                task.thaw_at = None
                task.process.popen.send_signal(signal.SIGCONT)
        if self._deadline == math.inf:
            self._inject_chaos(now)
            self._drop_frozen_workers(now)

    def _start(self, task: _Task) -> None:
        site = self._site
        environ = self._plan.environ(task.role, task.index, site.address, site.console.columns)
        descriptors = [site.listener.fileno()] if task.role == "coordinator" else []
        task.process = site.start(task.name, self._commands[task.role], environ, descriptors)
        if self._plan.is_crowded:
            task.process.take_turns()
        task.start_at = task.thaw_at = task.frozen_since = None
        task.killed_by_chaos = False
        if task.role == "coordinator":
            self._watch.coordinator_restarted()

    def _exited(self, task: _Task, process: Process, now: float) -> None:
        self._site.end(process)
        task.process = None
        code = process.popen.returncode
        if code == 0:
            task.finished = True
            self._incident.forgive(task.name)
        elif task in self._scripts and code in (TERMINATED, -signal.SIGTERM):
            if not self._stopping:
                self._say(f"{task.name} left after SIGTERM and will not be restarted")
        elif task.killed_by_chaos:
            self._restart(task, now)
        else:
            traceback = process.fatal_traceback(now)
            self._died(task, Failure(task.name, code, traceback.time if traceback else now, traceback), now)
        if task.role == "worker" and task.is_over:
            self._watch.absent(task.index)

    def _died(self, task: _Task, failure: Failure, now: float) -> None:
        traceback = failure.traceback
        if traceback is not None:
            self._incident.add(failure)
            if traceback.paceline_error != "RestartRequired":
                task.last_error = traceback.headline
        if self._deadline < math.inf:
            self._say(str(failure))
            return
        if traceback is not None and traceback.is_bad_input:
            self._verdict = f"{failure}, which a restart would not cure"
            self._wind_down(now + _REPORT_SECONDS)
            return
        by_signal = traceback is None and (failure.returncode < 0 or failure.returncode == TERMINATED)
        delay = task.budget.after_death(now, self._watch.highest_step, by_signal=by_signal)
        if delay is None:
            self._incident.add(failure)
            self._verdict = f"{failure} and has no restart left (the limit is {self._plan.max_restarts})"
            self._wind_down(now)
        else:
            self._say(f"{failure}; restarting it" + (f" in {delay:g} s" if delay else ""))
            self._restart(task, now + delay)

    def _restart(self, task: _Task, when: float) -> None:
        if self._deadline == math.inf:
            task.start_at = when
            task.restarts += 1

    def _wind_down(self, deadline: float) -> None:
        self._deadline = deadline
        for task in self._tasks.values():
            task.start_at = None
            if task.thaw_at is not None:
                task.thaw_at = 0.0
            if task.role == "worker" and task.is_over:
                self._watch.absent(task.index)

    def _stop(self, now: float) -> None:
        self._say(f"received SIGTERM; the workers have {_SAVE_SECONDS:g} s to save and leave")
        self._stopping = True
        self._wind_down(now + _SAVE_SECONDS)
        for task in self._scripts:
            if task.process is not None:
                # Not to the group: the worker needs its DataLoader's processes until it has saved.
                task.process.popen.send_signal(signal.SIGTERM)
                task.process.popen.send_signal(signal.SIGCONT)

    def _inject_chaos(self, now: float) -> None:
        status = self._watch.status
        if self._chaos is None or status is None or status.state != "training":
            return
        # The pid tells a restarted task that is still starting from its earlier life.
        pids = {task.pid for task in status.tasks if task.state not in _NOT_JOINED}
        joined = {
            key: task.process
            for key, task in self._tasks.items()
            if task.process is not None and task.thaw_at is None and not task.killed_by_chaos
            if task.role == "coordinator" or task.process.popen.pid in pids
        }
        if (fault := self._chaos.strike(now, status.global_step, list(joined))) is None:
            return
        kind, key = fault
        task = self._tasks[key]
        if kind == "kill":
            task.killed_by_chaos = True
            joined[key].kill()
            self._say(f"chaos: killed {task.name} at step {status.global_step}")
        else:
            seconds = 1.5 * self._plan.settings.lease + 1
            task.thaw_at = now + seconds
            joined[key].popen.send_signal(signal.SIGSTOP)
            self._say(f"chaos: froze {task.name} at step {status.global_step} for {seconds:g} s")

    def _drop_frozen_workers(self, now: float) -> None:
        status = self._watch.status
        if status is None or status.state != "finished" or not any(w.finished for w in self._workers):
            return
        for task in self._workers:
            if task.process is None or task.thaw_at is not None or not task.process.is_frozen():
                task.frozen_since = None
            elif task.frozen_since is None:
                task.frozen_since = now
            elif now - task.frozen_since > _FROZEN_SECONDS:
                self._site.end(task.process)
                task.process = None
                self._watch.absent(task.index)
                self._say(f"ended {task.name}, which was still frozen after the job had finished")

    def _summarise(self) -> None:
        for task in self._scripts:
            if task.finished and task.last_error:
                self._say(f"{task.name} finished, but only after a crash and a restart: {task.last_error}")
            elif self._stopping and task.process is not None and task.role == "worker":
                self._say(f"killed {task.name}, which had not left {_SAVE_SECONDS:g} s after SIGTERM")
        if counts := [f"{task.name}: {task.restarts}" for task in self._tasks.values() if task.restarts]:
            self._say(f"restarts of {', '.join(counts)}")
        if self._chaos is not None:
            self._say(self._chaos.summary())

    def _outcome(self) -> Outcome:
        finished = [task.index for task in self._workers if task.finished]
        if not self._verdict:
            if self._stopping or not finished:
                return Outcome(TERMINATED, finished, "The job was stopped by SIGTERM.")
            return Outcome(0, finished)
        if self._incident.cause().distance > 1:
            # So far only echoes: the task that raised first may have been too slow to exit.
            for task in self._tasks.values():
                if task.process and (traceback := task.process.recent_traceback(time.monotonic())):
                    self._incident.add(Failure(task.name, 1, traceback.time, traceback))
        cause = self._incident.cause()
        report = f"The job failed: {self._verdict}."
        if cause.traceback is not None:
            report += f" The first error came from {cause.task}:\n{cause.traceback.text}"
        return Outcome(cause.exit_status, finished, report, cause)
