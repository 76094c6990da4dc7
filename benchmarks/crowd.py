"""Many light tasks in this process, and a real coordinator that they reach over ZeroMQ or by direct calls."""

import heapq
import resource
import secrets
import selectors
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import msgspec
import psutil
import zmq

from benchmarks.job import PATIENCE, JobError
from benchmarks.light_tasks import LightGroup, PlanEnd, Reported, Script, UnderPlan
from paceline import addresses
from paceline.coordinator import rpcs as e
from paceline.coordinator.core import CoordinatorCore
from paceline.coordinator.event_log import EventLog
from paceline.protocol import messages as m
from paceline.transport.sockets import endpoint, open_socket
from paceline.worker.heartbeats import seconds_between

STEP_SECONDS = 0.1
"""Under a plan."""
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(m.Reply).decode
_decode_rpc = msgspec.msgpack.Decoder(e.RpcReply).decode
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


def cpu_seconds_of(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


@dataclass(eq=False)
class Task:
    name: str
    script: Script
    number: int = 0


class BaseCrowd(ABC):
    """Runs the tasks' scripts. Under a plan it steps by the clock, and sends each worker's heartbeats."""

    def __init__(self) -> None:
        self.received = 0
        """Bytes of replies."""
        self.alive = 0
        self.planned_steps = 0
        self._group: LightGroup | None = None
        self._under_plan: dict[Task, UnderPlan] = {}
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = count()

    def __enter__(self) -> "BaseCrowd":
        return self

    @abstractmethod
    def __exit__(self, *_: object) -> None: ...

    @abstractmethod
    def cpu_seconds(self) -> float:
        """The coordinator's, so far."""

    def start(self, script: Script) -> Task:
        task = Task(secrets.token_hex(6), script)
        self.alive += 1
        self._connect(task)
        self._resume(task, None)
        return task

    def end(self, task: Task) -> None:
        """Without a word, as when a process is killed."""
        self.alive -= 1
        self._disconnect(task)
        if self._under_plan.pop(task, None) and self._group:
            self._after(0, partial(self._end_plan, self._group, is_broken=True))

    def run_until(self, what: str, condition: Callable[[], bool]) -> float:
        """Gives the seconds that it took."""
        began = time.monotonic()
        while not condition():
            now = time.monotonic()
            if self._timers and self._timers[0][0] <= now:
                heapq.heappop(self._timers)[2]()
            elif (
                not self._attend(min(self._timers[0][0] - now, 0.05) if self._timers else 0.05)
                or now - began > PATIENCE
            ):
                raise JobError(f"the coordinator exited or the deadline passed before {what}")
        return time.monotonic() - began

    @abstractmethod
    def _connect(self, task: Task) -> None: ...

    @abstractmethod
    def _disconnect(self, task: Task) -> None: ...

    @abstractmethod
    def _send(self, task: Task, message: m.Request | m.Heartbeat) -> None: ...

    @abstractmethod
    def _attend(self, seconds: float) -> bool:
        """Hands over a reply, or waits so long at most. False if the coordinator has exited."""

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._numbers), action))

    def _resume(self, task: Task, reply: m.Reply | PlanEnd | None) -> None:
        try:
            wish = task.script.send(reply)
        except StopIteration:
            self.end(task)
            return
        if isinstance(wish, UnderPlan):
            self._under_plan[task] = wish
            if len(self._under_plan) == wish.plan.group.size:
                self._begin_plan()
            return
        task.number += 1
        body, report = (wish.body, wish.report) if isinstance(wish, Reported) else (wish, None)
        self._send(task, m.Request(task.name, task.number, body, report))

    def _begin_plan(self) -> None:
        first = next(wish for wish in self._under_plan.values() if wish.plan.group.rank == 0)
        group = self._group = LightGroup(first, m.Mode(servers=False))
        self._after(STEP_SECONDS, partial(self._step, group))
        for task, wish in self._under_plan.items():
            ranks = wish.plan.group
            self._after(seconds_between(ranks) * (ranks.rank + 1) / ranks.size, partial(self._beat, group, task, ranks))

    def _step(self, group: LightGroup) -> None:
        if group is self._group:
            group.step(STEP_SECONDS)
            self.planned_steps += 1
            self._after(STEP_SECONDS, partial(self._step, group))

    def _beat(self, group: LightGroup, task: Task, ranks: m.Group) -> None:
        if group is self._group and task in self._under_plan:
            self._after(seconds_between(ranks), partial(self._beat, group, task, ranks))
            self._send(task, m.Heartbeat(task.name, group.report(ranks.rank)))

    def _on_receipt(self, receipt: m.Receipt) -> None:
        if (group := self._group) and receipt.plan == group.report(0).plan:
            group.note_receipt(receipt)
            if not receipt.is_in_force:
                self._end_plan(group, is_broken=False)

    def leave_plan(self) -> None:
        """As when a script does something else."""
        if self._group:
            self._end_plan(self._group, is_broken=False)

    def _end_plan(self, group: LightGroup, is_broken: bool) -> None:
        if group is self._group:
            under_plan, self._under_plan, self._group = self._under_plan, {}, None
            for task, wish in under_plan.items():
                self._resume(task, PlanEnd(group.report(wish.plan.group.rank), is_broken))


class Crowd(BaseCrowd):
    """Each task has its own connections to a coordinator in another process: one for requests, one for heartbeats."""

    def __init__(self, scratch: Path, lease: float, files: str = "1024:") -> None:
        """`files` is the coordinator's `soft:hard` limit on open files. Most systems start a process with 1,024."""
        super().__init__()
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        with addresses.listen("127.0.0.1:0") as port:
            self.address = addresses.join(*port.getsockname())
            limited = ["env", f"PACELINE_LEASE={lease}", "prlimit", f"--nofile={files}"]
            options = ["--fd", str(port.fileno()), "--scratch", str(scratch)]
            self.coordinator = psutil.Popen(
                [*limited, sys.executable, "-m", "paceline.coordinator", *options],
                pass_fds=[port.fileno()],
                stdin=subprocess.DEVNULL,
            )
        self._lease = lease
        self._context = zmq.SyncContext()
        self._context.set(zmq.MAX_SOCKETS, most // 2)
        self._selector = selectors.DefaultSelector()  # ZeroMQ's own poller visits every socket each time.
        self._sockets: dict[tuple[Task, bool], zmq.SyncSocket] = {}
        """By task, and by whether it is for heartbeats."""
        self._due: dict[tuple[Task, bool], None] = {}

    def __exit__(self, *_: object) -> None:
        self.coordinator.kill()
        self.coordinator.wait(PATIENCE)
        self._selector.close()
        self._context.destroy(linger=0)

    def cpu_seconds(self) -> float:
        return cpu_seconds_of(self.coordinator)

    def _connect(self, task: Task, for_heartbeats: bool = False) -> None:
        socket = open_socket(self._context, zmq.DEALER, self.address, self._lease, heartbeats=True)
        socket.routing_id = task.name.encode() + b" heartbeats" * for_heartbeats
        socket.connect(endpoint(self.address))
        self._selector.register(socket.fd, selectors.EVENT_READ, (task, for_heartbeats))
        self._sockets[task, for_heartbeats] = socket

    def _disconnect(self, task: Task) -> None:
        for for_heartbeats in (False, True):
            if socket := self._sockets.pop((task, for_heartbeats), None):
                self._selector.unregister(socket.fd)
                socket.close()

    def _begin_plan(self) -> None:
        for task in self._under_plan:
            if (task, True) not in self._sockets:  # A real worker has made it to find its group.
                self._connect(task, for_heartbeats=True)
        super()._begin_plan()

    def _send(self, task: Task, message: m.Request | m.Heartbeat) -> None:
        key = task, isinstance(message, m.Heartbeat)
        self._sockets[key].send(_encode(e.RpcRequest(0, message) if key[1] else message))
        self._due[key] = None

    def _attend(self, seconds: float) -> bool:
        """A socket's descriptor signals only a change, so the socket stays due until nothing is left to read."""
        if not self._due:
            self._due = dict.fromkeys(key.data for key, _ in self._selector.select(seconds))
            return self.coordinator.poll() is None
        key = next(iter(self._due))
        del self._due[key]
        if (socket := self._sockets.get(key)) and socket.get(_EVENTS) & _POLLIN:
            self._due[key] = None
            if data := b"".join(socket.recv_multipart()):  # An empty message is a probe.
                self.received += len(data)
                self._on_receipt(_decode_rpc(data).outcome) if key[1] else self._resume(key[0], _decode(data))
        return True


class CrowdWithoutSockets(BaseCrowd):
    """For more tasks than a process may have open files. The coordinator's core and its event log are in this one."""

    def __init__(self, scratch: Path) -> None:
        super().__init__()
        self._events = EventLog(scratch / "events")
        self._core = CoordinatorCore(self._events.recover(), log=self._events.append)
        self._decode_event = msgspec.msgpack.Decoder(m.Event).decode
        self._tasks: dict[str, Task] = {}
        self._replies: deque[tuple[str, bytes]] = deque()
        self._seconds = 0.0
        self._sample()

    def __exit__(self, *_: object) -> None:
        self._core.use_directory(None)
        self._events.close()

    def cpu_seconds(self) -> float:
        return self._seconds

    def _connect(self, task: Task) -> None:
        self._tasks[task.name] = task

    def _disconnect(self, task: Task) -> None:
        """The coordinator hears of it at once."""
        self._send(self._tasks.pop(task.name), m.Lost(task.name, "killed"))

    def _send(self, task: Task, message: m.Event) -> None:
        data, began = _encode(message), time.thread_time()
        event = self._decode_event(data)
        self._replies += [(name, _encode(reply)) for name, reply in self._core.handle(event)]
        self._events.flush()
        receipt = self._core.receipt_for(event) if isinstance(event, m.Heartbeat) else None
        self._seconds += time.thread_time() - began
        if receipt:
            self._on_receipt(receipt)

    def _sample(self) -> None:
        began = time.thread_time()
        self._core.sample()
        self._seconds += time.thread_time() - began
        self._after(1, self._sample)

    def _attend(self, seconds: float) -> bool:
        if not self._replies:
            time.sleep(seconds)
            return True
        name, data = self._replies.popleft()
        self.received += len(data)
        if task := self._tasks.get(name):
            self._resume(task, _decode(data))
        return True
