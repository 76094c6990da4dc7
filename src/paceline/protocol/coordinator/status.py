"""Describes a job to people: its tasks, who waits for whom, and its past faults."""

from collections.abc import Container
from typing import Literal

from msgspec import Struct

from paceline.protocol.alerts import NOBODY
from paceline.protocol.coordinator import replica_groups
from paceline.protocol.coordinator.machine import Machine
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.tasks import TaskRecord

_NAMED = 4

JobState = Literal["starting", "training", "finished", "failed", "stopped"]


class TaskStatus(Struct):
    """One worker or server in a `Status`."""

    role: str
    index: int
    host: str
    pid: int
    state: str
    steps: int = 0
    examples: int = 0
    steps_per_second: float = 0.0
    device: str = "cpu"
    bytes_sent: int = 0
    bytes_uncompressed: int = 0
    connected: bool = False
    stacks: str = ""
    """Of a worker that is stuck, or of its last process that was evicted for that."""


class Fault(Struct):
    """Something that went wrong with a task, and when."""

    time: float
    step: int
    role: str
    index: int
    what: str
    kind: str = "fault"
    """Or the kind of an alert, whose `index` is -1 if it blames no worker."""
    number: int = 1
    """Among those of its kind and task, from 1."""

    @property
    def is_alert(self) -> bool:
        """A guard has found it, and it need not have held training up."""
        return self.kind != "fault"

    @property
    def who(self) -> str:
        """Such as "worker 2"; empty if nobody is blamed."""
        return "" if self.index == NOBODY else f"{self.role} {self.index}"


class FaultTotal(Struct):
    """How many faults, or alerts of one kind, a task has had since the job began."""

    kind: str
    role: str
    index: int
    count: int


class Status(Struct):
    """A job at one moment, as `paceline status` shows it and `run.json` stores it."""

    state: JobState
    strategy: str = ""
    global_step: int = 0
    steps_per_second: float = 0.0
    waiting: str = ""
    failure: str = ""
    tasks: list[TaskStatus] = []
    faults: list[Fault] = []
    reserved: int = 0
    """How many indices were given out to workers that join."""
    totals: list[FaultTotal] = []
    """Also of those that `faults` no longer lists."""
    waiting_seconds: float = 0.0
    """For how long workers have been `waiting` at this step."""
    time: float = 0.0
    """When all this was so."""


def describe(machine: Machine, in_group: Container[str] = ()) -> Status:
    """All but what needs a clock: speeds, and the list of faults. `in_group` are those that wait for their peers."""
    latest: dict[tuple[str, int], TaskStatus] = {}
    for departure in machine.departed.values():
        state = departure.why if departure.why in ("finished", "left") else "lost"
        latest[departure.task.hello.role, departure.task.hello.index] = _task_status(departure.task, state)
    for name, task in machine.tasks.items():
        latest[task.hello.role, task.hello.index] = _task_status(task, _state(machine, name))
        latest[task.hello.role, task.hello.index].connected = True
    status = Status("starting", tasks=sorted(latest.values(), key=lambda task: (task.role != "worker", task.index)))
    if run := machine.latest:
        status.strategy = run.spec.strategy
        status.global_step = run.progress.step
        if run.failure:
            status.state, status.failure = "failed", run.failure.text
        elif run.closed:
            status.state = "finished"
        elif run.recovery.history:
            status.state = "training" if run.workers.members else "stopped"
        status.waiting = awaited(machine, in_group)
    return status


def awaited(machine: Machine, in_group: Container[str] = ()) -> str:
    """Whom the waiting workers wait for, as the end of a sentence; empty if nobody waits."""
    run = machine.run
    if run is None or machine.servers is None:
        return ""
    if absent := run.workers.expected or replica_groups.missing_workers(run):
        return _few(
            [f"worker {index} ({'not running' if run.recovery.history else 'not started'})" for index in absent]
        )
    if run.spec.mode.servers and not run.recovery.initialized and machine.servers.missing:
        return _few([f"ps {index} (not running)" for index in machine.servers.missing])
    partners = [
        f"worker {index} (not running, so its group idles)" for index in replica_groups.awaited_from_outside(run)
    ]
    is_any_waiting = any(name not in run.topology.outside for table in run.unanswered for name in table)
    if not (is_any_waiting or run.commit.round or in_group or (run.plan and run.plan.doubting)):
        return _few(partners)
    if run.commit.round and run.spec.mode.servers and not run.commit.round.is_shown:
        return "the servers (measuring a gradient)"
    idle = (run.work.working, run.workers.collective_requests, in_group, run.plan.doubting if run.plan else ())
    senders = run.recovery.transfer.senders if run.recovery.transfer else {}
    comparing = (run.guards.asking, run.guards.comparison.hashes if run.guards.comparison else ())
    busy = (name for name in run.workers.running if not any(name in table for table in (*idle, senders, *comparing)))
    names = run.commit.round.awaited if run.commit.round else busy
    return _few([_alive(machine, run, name) for name in names] + partners)


def still_running(machine: Machine, run: Run, workers: list[str]) -> str:
    """These members, as `awaited` names them."""
    return _few([_alive(machine, run, name) for name in workers])


def _alive(machine: Machine, run: Run, name: str) -> str:
    step = run.workers.members[name].step
    if run.plan and name in run.plan.ranks:
        step = max(step, run.plan.standing.progress.step)
    return f"{run.name(name)} ({machine.tasks[name].hello.host}, alive, last saw step {step})"


def _few(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")


def _task_status(task: TaskRecord, state: str) -> TaskStatus:
    who = (task.hello.role, task.hello.index, task.hello.host, task.hello.pid)
    return TaskStatus(*who, state, task.steps, task.examples, 0.0, task.device, task.sent, task.unpacked)


def _state(machine: Machine, name: str) -> str:
    run = machine.run_of(name)
    if (hello := machine.tasks[name].hello).role == "ps":
        server = machine.servers.slots[hello.index] if machine.servers else None
        if server and server.draining and hello.index >= hello.servers:
            return "leaving"
        return "serving" if machine.run else "finished" if machine.runs else "idle"
    if run is None or not run.live:
        return "finished" if machine.runs and not machine.run else "starting"
    if not run.is_current(name) and run.workers.behind.get(name) != "script":
        return "joining"
    return "training" if name in run.workers.running or name in run.workers.ready else "waiting"
