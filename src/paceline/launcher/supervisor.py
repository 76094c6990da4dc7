"""Runs a job's tasks to the end: restarts those that die, and says how it went."""

import math
import signal
import time
from collections.abc import Sequence

from paceline.coordinator.remote import report_failure
from paceline.errors import RESTART_STATUS
from paceline.launcher.chaos_injector import ChaosInjector
from paceline.launcher.failures import INCIDENT_SECONDS, Failure, Incident
from paceline.launcher.freezes import FreezeDetector
from paceline.launcher.joined_workers import LINGER_SECONDS, JoinedWorkers
from paceline.launcher.outcome import Outcome
from paceline.launcher.plan import JobPlan
from paceline.launcher.process import Process
from paceline.launcher.restarts import RestartBudget
from paceline.launcher.site import Site
from paceline.launcher.status_poller import StatusPoller
from paceline.launcher.task import SupervisedTask
from paceline.termination import Termination

TERMINATED = 128 + signal.SIGTERM
_HUNG_UP = 128 + signal.SIGHUP
_TICK = 0.05
_REPORT_SECONDS = 5.0  # for the other tasks to report, after one has met bad input
_SAVE_SECONDS = 60.0  # for the workers to save, however the job ends
_OPENING_SECONDS = 120.0  # for a script to open its Session, before we warn
_STUCK_SECONDS = 3.0  # for a worker to wake or find a machine, after the job has finished
_BARE_SERVER = ("-m", "paceline.server")


class Supervisor:
    """Holds the state of every task of one launcher, and polls them all on the calling thread."""

    def __init__(self, plan: JobPlan, site: Site, script: Sequence[str], server: Sequence[str] = _BARE_SERVER) -> None:
        """`script` and `server` are Python's arguments for the workers and the evaluator, and for the servers."""
        self._plan = plan
        self._site = site
        self._say = site.console.say
        self._arguments = {"coordinator": ["-m", "paceline.coordinator"], "ps": server}
        self._arguments |= dict.fromkeys(("worker", "evaluator"), script)
        self._tasks = {key: SupervisedTask(*key, RestartBudget(plan.max_restarts)) for key in plan.tasks}
        self._workers = [task for task in self._tasks.values() if task.role == "worker"]
        self._awaited = [task for task in self._tasks.values() if task.runs_script or plan.joining]
        """The launcher runs until these have ended, and passes SIGTERM on to them. Others only serve them."""
        self._poller = StatusPoller(site.address, _TICK if plan.chaos else 0.5)
        self._chaos = ChaosInjector(plan, self._tasks, self._poller, self._say) if plan.chaos else None
        self._joined = JoinedWorkers(plan, self._say)
        self._freezes = FreezeDetector(plan, self._tasks.values())
        self._incident = Incident()
        self._termination = Termination()
        self._stopping = False  # the scripts have been sent SIGTERM
        self._began = time.monotonic()
        self._has_warned = False
        self._last_death = -math.inf
        self._failure_reason = ""  # why the job failed
        self._deadline = math.inf  # finite once the job is ending, and nothing restarts any more

    def run(self) -> Outcome:
        """Starts the tasks, and returns once the job has ended and none is left."""
        with self._poller:
            try:
                self._termination.install()
                while not self._is_over() and not (self._stopping and time.monotonic() >= self._deadline):
                    self._tick()
            finally:
                self._termination.remove()
                # The coordinator goes last, or the poller would wait out a request that is under way.
                for task in self._tasks.values():
                    if task.process is not None and task.role != "coordinator":
                        task.process.kill()
        self._report_failure()
        if self._has_finished():
            self._warn_if_no_session("opened no Session")
        self._site.end_all()
        self._summarise()
        return self._outcome()

    def _is_over(self) -> bool:
        if self._plan.adds_servers:
            return all(task.is_over for task in self._awaited)
        if not all(task.is_over for task in self._workers):
            return False
        if self._deadline == math.inf and self._joined.are_awaited(self._poller, time.monotonic()):
            return False
        # If no worker finished, the evaluator would wait for a last checkpoint that never comes.
        return all(task.is_over for task in self._awaited) or not self._has_finished()

    def _has_finished(self) -> bool:
        own = self._awaited if self._plan.joining else self._workers
        return any(task.finished for task in own) or self._joined.have_finished(self._poller.last)

    def _tick(self) -> None:
        for task in self._tasks.values():
            if task.start_at is not None and time.monotonic() >= task.start_at:
                self._start(task)
        self._site.relay(_TICK)
        now = time.monotonic()
        if not self._stopping and (received := self._termination.received):
            self._stop(now, f"received {received.name}")
        elif not self._stopping and now >= self._deadline:
            self._stop(now, "ending the job")
        for task in self._tasks.values():
            if task.process is None:
                continue
            if (code := task.process.poll()) is not None:
                self._exited(task, task.process, code, now)
            elif task.thaw_at is not None and now >= task.thaw_at:
                task.thaw_at = None
                task.process.send_signal(signal.SIGCONT)
        if self._deadline == math.inf:
            if self._chaos is not None:
                self._chaos.inject(now)
            self._drop_stuck_workers(now)
            self._kill_frozen_tasks(now)
            if now - self._began > _OPENING_SECONDS:
                self._warn_if_no_session(f"has opened no Session in {_OPENING_SECONDS:g} s")
            self._check_unschedulable_tasks(now)
            if self._plan.joining:
                self._follow_the_joined_job(now)

    def _start(self, task: SupervisedTask) -> None:
        site = self._site
        spec = self._plan.process_spec(
            task.role, task.index, self._arguments[task.role], site.address, site.console.columns
        )
        task.process = site.start(spec)
        task.start_at = task.thaw_at = task.stuck_since = None
        task.killed_by_chaos = False
        task.frozen_for = 0.0
        if task.role == "coordinator":
            self._poller.coordinator_restarted()

    def _exited(self, task: SupervisedTask, process: Process, code: int, now: float) -> None:
        self._site.end(process)
        task.process = None
        if code == 0:
            task.finished = True
            self._incident.discard(task.name)
        elif task in self._awaited and code in (TERMINATED, -signal.SIGTERM, _HUNG_UP):
            if not self._stopping:
                name = "SIGHUP" if code == _HUNG_UP else "SIGTERM"
                self._say(f"{task.name} left after {name} and will not be restarted")
        elif task.killed_by_chaos:
            self._last_death = now
            self._restart(task, now)
        else:
            traceback = process.fatal_traceback(now)
            self._died(task, Failure(task.name, code, traceback.time if traceback else now, traceback), now)
        if task.role == "worker" and task.is_over:
            self._poller.absent(task.index)

    def _died(self, task: SupervisedTask, failure: Failure, now: float) -> None:
        traceback = failure.traceback
        if traceback is not None:
            self._incident.add(failure)
            if traceback.paceline_error != "RestartRequired":
                task.last_error = traceback.headline
        if self._deadline < math.inf:
            self._say(str(failure))
            if task.role == "coordinator":  # Nobody can save without it.
                self._stopping = True
                self._deadline = now
            return
        if traceback is not None and traceback.paceline_error == "FaultyWorkerError":
            self._give_up(task, f"{task.name} was evicted for its wrong results", now, least=1)
            return
        # The second worker to fail on a poison example may have done so before the first has exited.
        others = (other.process.recent_traceback(now) for other in self._workers if other.process)
        if traceback is not None and (traceback.is_bad_input or any(each and each.is_poison for each in others)):
            self._give_up(task, f"{failure}, which a restart would not cure", now + _REPORT_SECONDS)
            return
        by_signal = traceback is None and (failure.returncode < 0 or failure.returncode == TERMINATED)
        is_asked = failure.returncode == RESTART_STATUS or bool(
            traceback and traceback.paceline_error == "RestartRequired"
        )
        if is_asked:
            self._end_frozen_workers()
        else:
            self._last_death = now
        if is_asked and now - self._last_death < INCIDENT_SECONDS:
            delay: float | None = 0.0  # Only the task that caused it uses up a restart.
        else:
            delay = task.budget.after_death(now, self._poller.highest_step, by_signal=by_signal or is_asked)
        if delay is None:
            self._incident.add(failure)
            self._give_up(task, f"{failure} and has no restart left (the limit is {self._plan.max_restarts})", now)
        else:
            self._say(f"{failure}; restarting it" + (f" in {delay:g} s" if delay else ""))
            self._restart(task, now + delay)

    def _give_up(self, task: SupervisedTask, why: str, deadline: float, least: int | None = None) -> None:
        """Goes on without a task if it may. If not, the others are told at `deadline` to save and leave."""
        least = self._plan.min_workers or least
        own = sum(worker.finished or not worker.is_over for worker in self._workers)
        left = own + len(self._joined.present(self._poller.last))
        if task.role == "worker" and least is not None:
            if left >= least:
                task.given_up = why
                self._say(f"{why}; going on with {left} worker{'s' * (left > 1)}")
                return
            why += f", which leaves fewer than {least} worker{'s' * (least > 1)}"
        self._failure_reason = why
        self._stopping = task.role == "coordinator"  # Nobody can save without that.
        self._wind_down(deadline)

    def _kill_frozen_tasks(self, now: float) -> None:
        for task in self._freezes.overdue(now):
            assert task.process is not None
            self._say(f"{task.name} has been frozen for {task.frozen_for:g} s; killing it")
            task.process.kill()

    def _warn_if_no_session(self, how: str) -> None:
        if self._has_warned or self._plan.joining or self._plan.workers + self._plan.servers == 1:
            return
        self._has_warned = True
        if not self._poller.has_seen_session():
            self._say(
                f"the script {how}. Without one, each worker runs an independent copy of it and nothing is shared. "
                "Train through paceline.Session, paceline.keras.distribute or an Estimator; or for Trainer, Accelerate "
                "or Lightning, add --adopt"
            )

    def _end_frozen_workers(self) -> None:
        """The others are starting again, and a cut model cannot do without any."""
        status = self._poller.last
        for task in self._workers if status and status.strategy.startswith("hybrid") else ():
            if task.process is not None and task.process.is_frozen():
                task.process.kill()

    def _restart(self, task: SupervisedTask, when: float) -> None:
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
                self._poller.absent(task.index)

    def _stop(self, now: float, why: str) -> None:
        seconds, who, what = _SAVE_SECONDS, "workers", "save and leave"
        if self._plan.adds_servers:
            seconds, who, what = max(seconds, self._plan.settings.patience), "servers", "hand their shares back"
        self._say(f"{why}; the {who} have {seconds:g} s to {what}")
        self._look_for_the_cause()
        self._stopping = True
        self._wind_down(now + seconds)
        for task in self._awaited:
            if task.process is not None and task.process.is_unschedulable():
                self._drop(task, "had no machine")
            elif task.process is not None:
                # Not to the group: the worker needs its DataLoader's processes until it has saved.
                task.process.send_signal(signal.SIGTERM)
        for task in self._tasks.values():
            if task.process is not None:
                task.process.send_signal(signal.SIGCONT)

    def _look_for_the_cause(self) -> None:
        """If there are only secondary errors so far, the task that raised first may have been too slow to exit."""
        if (cause := self._incident.cause()) and cause.distance > 1:
            for task in self._tasks.values():
                if task.process and (traceback := task.process.recent_traceback(time.monotonic())):
                    self._incident.add(Failure(task.name, 1, traceback.time, traceback))

    def _drop_stuck_workers(self, now: float) -> None:
        status = self._poller.status
        if status is None or status.state != "finished" or not any(w.finished for w in self._workers):
            return
        for task in self._workers:
            process = task.process
            if process is None or task.thaw_at is not None or not (process.is_frozen() or process.is_unschedulable()):
                task.stuck_since = None
            elif task.stuck_since is None:
                task.stuck_since = now
            elif now - task.stuck_since > _STUCK_SECONDS:
                state = "without a machine" if process.is_unschedulable() else "frozen"
                self._drop(task, f"was still {state} after the job had finished")

    def _drop(self, task: SupervisedTask, why: str) -> None:
        if task.process is not None:
            self._site.end(task.process)
        task.process = task.start_at = None
        self._poller.absent(task.index)
        self._say(f"ended {task.name}, which {why}")

    def _check_unschedulable_tasks(self, now: float) -> None:
        """The others go on without a task that has no machine. The job fails if there are no others."""
        for task in self._tasks.values():
            if task.process is None or not task.process.is_unschedulable():
                task.unschedulable_since = None
            elif task.unschedulable_since is None:
                task.unschedulable_since = now
                self._say(f"{task.name} waits for a machine with room for it")
        awaited = [w for w in self._workers if not w.is_over] or [t for t in self._awaited if not t.is_over]
        patience = self._plan.settings.patience
        if awaited and all(now - (task.unschedulable_since or now) > patience for task in awaited):
            self._failure_reason = (
                f"no machine has had room for {awaited[0].name} for {patience:g} s. "
                "Add a node to the cluster, or raise PACELINE_PATIENCE"
            )
            self._wind_down(now)

    def _follow_the_joined_job(self, now: float) -> None:
        """A coordinator that falls silent after the end is gone for good, so nobody should wait for it."""
        last = self._poller.last
        if last is None or now - self._poller.last_time < max(self._plan.settings.lease, _STUCK_SECONDS):
            return
        if last.state == "failed":
            self._failure_reason = last.failure.rstrip(".")
            self._stopping = True  # Nobody can save without the coordinator.
            self._wind_down(now)
        elif last.state == "finished" and self._plan.adds_servers:
            for task in self._awaited:
                if task.process is not None:
                    self._site.end(task.process)
                task.process, task.start_at, task.finished = None, None, True
        elif last.state == "finished":
            # Those that took part may be running the end of their script.
            took_part = {(task.index, task.pid) for task in last.tasks if task.role == "worker"}
            for task in self._workers:
                if not task.is_over and (task.index, task.process and task.process.pid) not in took_part:
                    self._drop(task, "was still starting when the job ended")
                    task.finished = True

    def _report_failure(self) -> None:
        """For `paceline status`, and for the launchers that have joined."""
        if self._failure_reason and not self._plan.joining and (status := self._poller.ask_now()) is not None:
            cause = self._incident.cause()
            headline = f": {cause.traceback.headline}" if cause and cause.traceback else ""
            report_failure(self._site.address, self._failure_reason + headline)
            if status.reserved:
                time.sleep(LINGER_SECONDS)

    def _summarise(self) -> None:
        has_waited = not any(task.role == "coordinator" and task.is_over for task in self._tasks.values())
        for task in self._awaited:
            if task.finished and task.last_error:
                self._say(f"{task.name} finished, but only after a crash and a restart: {task.last_error}")
            elif task.given_up:
                self._say(f"the job went on after {task.given_up}" + f": {task.last_error}" * bool(task.last_error))
            elif self._stopping and task.process is not None and task.role == "worker" and has_waited:
                self._say(f"killed {task.name}, which had not left {_SAVE_SECONDS:g} s after SIGTERM")
        if counts := [f"{task.name}: {task.restarts}" for task in self._tasks.values() if task.restarts]:
            self._say(f"restarts of {', '.join(counts)}")
        if self._chaos is not None:
            self._chaos.summarise()

    def _outcome(self) -> Outcome:
        finished = [task.index for task in self._workers if task.finished]
        if self._failure_reason:
            self._look_for_the_cause()
            return Outcome.failed(finished, self._failure_reason, self._incident.cause())
        if (received := self._termination.received) or not self._has_finished():
            return Outcome.stopped(finished, received)
        return Outcome(0, finished)
