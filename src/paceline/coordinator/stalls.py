"""Finds the worker that holds a step up, gets its stacks, and has it evicted at the stall limit.

The state machine cannot tell such a worker from one that waits for it in a process group, or for a server or a store.
So once nothing moves, the workers that have no request open are asked. One that does not answer holds the GIL.
"""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from paceline.coordinator import rpcs as e
from paceline.protocol import messages as m
from paceline.protocol.coordinator import replica_groups
from paceline.protocol.coordinator.machine import Machine
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.status import Status, still_running
from paceline.settings import WITHOUT_STALL_LIMIT, Settings
from paceline.transport import control

_log = logging.getLogger("paceline")
_SHOWN = 8
"""So many workers at a time have their stacks taken, and so many evicted ones have them kept."""
_STACK_BYTES = 32 << 10
_QUESTIONS_A_SECOND = 1000
_ANSWER_SECONDS = 1.0
_LOOKS_FOR_STACKS = 15


@dataclass
class _Stalled:
    """A worker that has made no progress since the last look."""

    progress: object
    since: float
    """From then on it has been in the script's own code, as far as is known."""
    activity: e.Activity | None = None
    silent_since: float | None = None
    asked_after: float = 0.0
    """When the first question that it has not answered was sent, and how much later the last."""
    holds_since: float | None = None
    """From then on, another worker has waited too."""
    stacks: str = ""
    dump: bytearray = field(default_factory=bytearray)
    """What `faulthandler` has sent so far."""
    is_dumping: bool = False
    looks: int = 0
    """Since its stacks were first wanted."""
    is_announced: bool = False


class StallWatch:
    """The service ticks it, and gives it the workers' answers. It is not part of the state machine."""

    def __init__(
        self, settings: Settings, send: Callable[[bytes, bytes, list[bytes]], bool], alert: Callable[[m.Alert], None]
    ) -> None:
        self._limit = settings.stall_limit
        self._notice = min(3 * settings.lease, self._limit or 3 * settings.lease)
        self._send = send
        self._alert = alert
        self._looked_at = 0.0
        self._job_progress: object = None
        self._stalled: dict[str, _Stalled] = {}
        self._dumping: dict[bytes, _Stalled] = {}
        """By the name of their control connection."""
        self._evicted: dict[int, str] = {}
        """Stacks, by index."""
        self._printed: deque[tuple[str, str]] = deque(maxlen=8 * _SHOWN)
        """Workers with their script's stacks, so that one which is slow in every step does not flood the log."""

    def tick(self, now: float, machine: Machine) -> m.Lost | None:
        """Gives the event for a worker whose process it has ended."""
        pause = max(min(self._notice / 20, 1.0), 0.1, len(machine.tasks) / _QUESTIONS_A_SECOND)
        if now - self._looked_at < pause:
            return None
        self._looked_at = now
        run = machine.run
        if run is None or not run.recovery.initialized:
            self._stalled, self._dumping = {}, {}
            return None
        has_moved = self._follow_progress(now, machine, run)
        waiting = [] if has_moved else self._waiting(machine, run)
        suspects = {name: each for name, each in self._stalled.items() if each.activity == "script"}
        for name, each in self._stalled.items():
            is_holding = name in suspects and waiting
            each.holds_since = (each.holds_since or now) if is_holding else None
        overdue = [name for name, each in suspects.items() if now - each.since >= self._notice]
        overdue = sorted(overdue, key=lambda name: suspects[name].since)[:_SHOWN]
        for name, each in self._stalled.items():
            if each.since < now:
                self._ask(now, machine.tasks[name].hello, name, each, name in overdue)
        # Workers that wait to join have no state, so they make up for one that has it only if that is the last.
        may_evict = len(suspects) == 1 or any(name in run.workers.admitted for name in waiting)
        for name in overdue:
            if lost := self._judge(now, machine, run, name, may_evict):
                return lost
        return None

    def on_whereabouts(self, answer: e.Whereabouts, now: float) -> None:
        """A worker that is found waiting has held nobody up so far."""
        if (each := self._stalled.get(answer.task)) is None:
            return
        if answer.activity == "script":
            each.activity, each.silent_since, each.asked_after = "script", None, 0.0
            each.stacks = answer.stacks[:_STACK_BYTES] or each.stacks
        else:
            self._stalled[answer.task] = _Stalled(each.progress, now, answer.activity)

    def on_dump(self, peer: bytes, data: bytes) -> None:
        """Bytes from a control connection."""
        if (each := self._dumping.get(peer)) and len(each.dump) < _STACK_BYTES:
            each.dump += data[:_STACK_BYTES]

    def order(self, hello: m.Hello, order: e.ControlOrder) -> bool:
        """Says whether the worker's control connection is there."""
        return self._send(_peer(hello), control.ORDERS, [msgspec.json.encode(order) + b"\n"])

    def add_to(self, status: Status, machine: Machine) -> None:
        """Who is stuck now, and the stacks of those and of the workers that were evicted for it."""
        stacks, run = dict(self._evicted), machine.run
        if run and run.spec.mode.is_sharded:  # The machine takes those that wait within an operation for busy.
            holding = [name for name, each in self._stalled.items() if each.holds_since and name in run.workers.members]
            status.waiting = still_running(machine, run, holding) or status.waiting
        for name, each in self._stalled.items():
            if each.stacks and (task := machine.tasks.get(name)):
                stacks[task.hello.index] = each.stacks
        for task_status in status.tasks if stacks else ():
            task_status.stacks = stacks.get(task_status.index, "") if task_status.role == "worker" else ""

    def _follow_progress(self, now: float, machine: Machine, run: Run) -> bool:
        """Keeps those that have neither made a request nor taken part in a step. Says whether the job has moved."""
        votes = run.plan.standing.votes if run.plan else 0
        job = (len(machine.runs), run.recovery.history, run.progress.step, votes)
        has_moved, self._job_progress = job != self._job_progress, job
        before, self._stalled = self._stalled, {}
        for name in run.workers.admitted:
            if (task := machine.tasks[name]).reply is not None:
                progress, each = (task.number, run.lockstep and job), before.get(name)
                self._stalled[name] = each if each and each.progress == progress else _Stalled(progress, now)
        dumping = ((name, each) for name, each in self._stalled.items() if each.is_dumping)
        self._dumping = {_peer(machine.tasks[name].hello): each for name, each in dumping}
        return has_moved

    def _waiting(self, machine: Machine, run: Run) -> list[str]:
        """The workers that wait for other workers. None does while all wait for an absent one, or for a transfer."""
        transfer = run.recovery.transfer
        if run.workers.expected or replica_groups.missing_workers(run) or (transfer and transfer.loading):
            return []
        members = run.workers.admitted if run.spec.mode.is_sharded else run.workers.members
        in_groups = [name for name, each in self._stalled.items() if each.activity == "peers"]
        return [name for name in members if machine.tasks[name].reply is None] + in_groups

    def _ask(self, now: float, hello: m.Hello, name: str, each: _Stalled, with_stacks: bool) -> None:
        each.looks += with_stacks
        silence = now - (each.silent_since or now)
        if silence >= 2 * each.asked_after:  # A question may be lost, and those that are not pile up.
            if not self.order(hello, e.AskWhereabouts(name, with_stacks)):
                each.activity, each.silent_since, each.asked_after = None, None, 0.0
                return
            each.silent_since, each.asked_after = each.silent_since or now, silence
        if silence < _ANSWER_SECONDS:
            return
        each.activity = "script"
        each.stacks = _script_first(each.dump.decode(errors="replace").strip()) or each.stacks
        if with_stacks and not each.is_dumping:
            each.is_dumping, each.looks = self._send(_peer(hello), control.DUMP, [b"."]), 0
            self._dumping[_peer(hello)] = each

    def _judge(self, now: float, machine: Machine, run: Run, name: str, may_evict: bool) -> m.Lost | None:
        each, limit = self._stalled[name], self._limit
        held = now - (each.holds_since or now)
        is_complete = bool(each.stacks) and each.looks >= 2  # A dump comes in many pieces.
        if each.activity != "script" or not (is_complete or each.looks >= _LOOKS_FOR_STACKS):
            return None
        index, step = run.workers.members[name].index, run.progress.step
        who = run.name_and_host(name).replace("w", "W", 1)
        is_unopposed = limit is not None and each.holds_since is None and now - each.since >= limit
        if not each.is_announced and (held >= self._notice or (is_unopposed and run.lockstep)):
            each.is_announced = True
            text = f"{who} has held step {step + 1} up for {held:.0f} s, outside Paceline's code."
            if is_unopposed:
                text = f"{who} has been in the script's code for {now - each.since:.0f} s. Nobody waits, so it stays."
            elif limit is None:
                text += f" {WITHOUT_STALL_LIMIT}"
            self._alert(m.Alert("stuck", index, step, text))
            if (place := (name, each.stacks.partition("\n\n")[0])) not in self._printed:
                self._printed.append(place)
                _log.warning("The stacks of worker %d:\n%s", index, each.stacks or "It has sent none.")
        if limit is None or held < limit or not may_evict:
            return None
        text = f"{who} has held step {step + 1} up for the stall limit of {limit:g} s, so it is evicted and ended."
        self._alert(m.Alert("stalled", index, step, text))
        self._end(machine.tasks[name].hello, each)
        return m.Lost(name, "it reached the stall limit")

    def _end(self, hello: m.Hello, ended: _Stalled) -> None:
        self.order(hello, e.EndProcess())
        self._send(_peer(hello), control.KILL, [b"."])
        self._evicted.pop(hello.index, None)
        self._evicted = dict([*self._evicted.items(), (hello.index, ended.stacks)][-_SHOWN:])
        for each in self._stalled.values():  # Another may only have waited for a lock of this one's.
            each.holds_since = None


def _peer(hello: m.Hello) -> bytes:
    return control.control_name(hello.index, hello.pid, hello.host)


def _script_first(dump: str) -> str:
    """`faulthandler` lists the newest thread first, and calls the one that took the signal the current one."""
    return "\n\n".join(stack for stack in reversed(dump.split("\n\n")) if not stack.startswith("Current thread"))
