"""One schedule: the real machine, the model tasks, and a seeded choice of what happens next."""

import heapq
from itertools import count
from random import Random

import msgspec

from paceline.protocol import messages as m
from paceline.protocol.coordinator import replica_groups
from paceline.protocol.coordinator.machine import Machine
from paceline.protocol.coordinator.status import describe
from simulator import checks, scenario
from simulator.faults import Faults
from simulator.network import Network
from simulator.process import require
from simulator.server import Server
from simulator.worker import Worker

_MAX_MOVES = 120_000
_SNAPSHOT_EVERY = 32
_encode = msgspec.msgpack.encode


class World:
    def __init__(self, seed, trace=None, order=0, draw=scenario.draw):
        """With another `order`, the seed's scenario has another schedule."""
        self.rng, self._trace = Random(seed), trace
        self.scenario = draw(self.rng)
        self.rng = Random(f"{seed} {order}") if order else self.rng
        self.machine, self.network = Machine(), Network(self)
        self.record = checks.Record([checks.SessionRecord() for _ in self.scenario.sessions])
        self.tasks, self.named, self.workers = [], {}, self.scenario.workers
        self.servers = self.scenario.servers
        self.blobs, self.checkpoints, self.collectives, self.senders = {}, {}, {}, {}
        self.logs_lost, self.log_of, self._gone = 0, {}, set()
        self.offers, self.last_event = {}, "start"
        self._now, self._timers, self._numbers = 0, [], count()
        self._snapshot, self._events, self._results = _encode(self.machine), [], {}
        self.faults = Faults(self)

    def run(self):
        self.note(self.scenario)
        for kind, number in ((Worker, self.scenario.workers), (Server, self.scenario.servers)):
            for index in range(number):
                self.after(30, lambda kind=kind, index=index: self.start(kind, index))
        self._run_until_still()
        if (run := self.machine.run) and any(i >= self.workers for i in replica_groups.missing_workers(run)):
            self.handle(m.Absent(None))  # As after PACELINE_PATIENCE, for the partner of a worker that has joined.
            self._run_until_still()
        waiting = [f"{task.name} at {task.at}" for task in self.tasks if task.role == "worker"]
        require(not waiting, f"hang: {', '.join(waiting)}")
        self.handle(m.JobOver())
        self._run_until_still()
        checks.check_end(self)

    def note(self, what):
        if self._trace:
            self._trace(what)

    def after(self, ticks, action, exact=False):
        """Within so many ticks."""
        delay = ticks if exact else int(self.rng.random() * ticks)
        heapq.heappush(self._timers, (self._now + delay, next(self._numbers), action))

    def start(self, kind, index):
        self.tasks.append(kind(self, index))

    def end(self, task):
        task.alive = False
        self.tasks.remove(task)
        self._forget(task.name)

    def rename(self, task):
        self._forget(task.name)
        task.name = f"{task.role}{task.index}.{next(self._numbers)}"
        self.named[task.name] = task

    def server(self, name):
        server = self.named.get(name)
        return server if server and server.serving == name else None

    def live_run(self, name):
        run = self.machine.run_of(name)
        return run if run and run.live else None

    def publish(self, name, history, checkpoint):
        run = self.live_run(name)
        if run is None or run.recovery.history != history:
            return ""
        saved = self.checkpoints.setdefault(run.spec.directory, [])
        saved.append(checkpoint)
        self.note(f"{name} publishes step {len(checkpoint.weights)}")
        self.handle(m.Published(len(checkpoint.weights)))
        return str(len(saved) - 1)

    def handle(self, event):
        self.note(event)
        self._events.append(_encode(event))
        body = event.body if isinstance(event, m.Request) else event
        self.last_event = type(body).__name__
        if isinstance(body, m.Hello):
            self.log_of[event.sender] = self.logs_lost
        if isinstance(body, m.Hello) and event.sender not in self.named:
            self._forget(event.sender)
        if isinstance(body, m.Initialized) and body.progress:
            self._results.clear()
        run = self.machine.run
        step = run.progress.step if run else 0
        for name, reply in self.machine.handle(event):
            if self._trace:
                self.note(f"    {name} <- {reply.number} {reply.body}")
            self._check_result(name, reply)
            if isinstance(reply.body, m.Opened) and not reply.body.voids_state:
                checks.check_kept_state(self, name)
            if isinstance(reply.body, m.Decision) and reply.body.reason == "nonfinite":
                skipped, examples = self.offers.get((name, reply.number), (set(), ()))
                skipped.update(examples)  # Here, as the worker may not live to hear it.
            self.network.send(reply, name)
        for alert in self.machine.alerts:
            self.note(f"    ALERT {alert.text}")
            if alert.kind == "wrong" and alert.worker >= 0:
                require(alert.worker in self.faults.spoilt, "a worker was blamed that had given no wrong gradient")
        if run and run.live and run.progress.step > step:
            require(not run.topology.early, "a step is taken on pieces that came early")
        self.record.went_back |= run is not None and run.progress.step < step
        if len(self._events) == _SNAPSHOT_EVERY:
            self._snapshot, self._events = _encode(self.machine), []
            describe(self.machine)
            checks.check_tables(self.machine)
            checks.check_copies([task for task in self.tasks if task.role == "ps" and task.serving])

    def restart_coordinator(self):
        machine = msgspec.msgpack.decode(self._snapshot, type=Machine)
        for event in self._events:
            machine.handle(msgspec.msgpack.decode(event, type=m.Event))
        require(_encode(machine) == _encode(self.machine), "a restarted coordinator has another state")
        self.machine, self.network.flying = machine, []
        for name in self.named:
            self.network.retry(name)

    def lose_log(self):
        """A new coordinator starts from nothing, as when its host has died."""
        self.machine, self.network.flying, self.blobs = Machine(), [], {}
        self._snapshot, self._events, self._results = _encode(self.machine), [], {}
        self.logs_lost += 1
        for name in self.named:
            self.network.retry(name)
        for index in self._gone:
            self.ended_for_good(index, within=200)

    def ended_for_good(self, index, within):
        self._gone.add(index)
        self.after(within, lambda: self.handle(m.Absent(index)))

    def _check_result(self, name, reply):
        task = self.named.get(name)
        if isinstance(reply.body, m.Result) and task and task.request and task.number == reply.number:
            if task.reply or reply is not self.machine.tasks[name].reply:
                return
            key = (self.machine.tasks[name].session, task.request.body.key)
            require(self._results.setdefault(key, reply.body.value) == reply.body.value, "results differ")

    def _forget(self, name):
        """Its lease runs out, some time after its process has died or taken another name."""
        if name:
            self.named.pop(name, None)
            self.after(self.rng.choice([3, 30, 200]), lambda: self.handle(m.Lost(name, "died")))

    def _run_until_still(self):
        timers, random = self._timers, self.rng.random
        for _ in range(_MAX_MOVES):
            self._now += 1
            while timers and timers[0][0] <= self._now:
                heapq.heappop(timers)[2]()
            awake = [task for task in self.tasks if not task.frozen and (task.until is None or task.until())]
            choices = len(awake) + len(self.network.flying)
            if not choices:
                if not timers:
                    return
                self._now = timers[0][0]
            elif (choice := int(random() * choices)) >= len(awake):
                self.network.deliver(choice - len(awake))
            elif choices == 1 or random() < awake[choice].pace:
                self.resume(awake[choice])
        require(False, f"livelock: {', '.join(f'{task.name} at {task.at}' for task in self.tasks)}")

    def resume(self, task, error=None):
        try:
            task.until = task.steps.throw(error) if error else next(task.steps)
        except StopIteration:
            self.end(task)
