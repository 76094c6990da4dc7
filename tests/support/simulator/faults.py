"""Strikes a scenario's faults one after another, and restarts tasks as a launcher would."""

from collections import Counter

from paceline.protocol import messages as m
from simulator.process import Caught, Interrupted
from simulator.server import Server
from simulator.worker import Worker

_AMBUSH = 400
"""Ticks for which a fault waits for its point."""


class Faults:
    def __init__(self, world):
        self._world, self._rng = world, world.rng
        self._due = list(world.scenario.faults)
        self._armed = None
        self._failing_collectives = 0
        self._silent = Counter()
        self.struck = Counter()
        """By the fault, the victim's role and the point that it was at."""
        self.gone_for_good, self.spoilt = set(), set()
        self._arm_next()

    def notice(self, task):
        """Called as a task comes to a point."""
        if self._armed and self._armed.point == task.at:
            fault, self._armed = self._armed, None
            self._world.after(self._rng.choice([0, 0, 6]), lambda: self._strike(fault, task))

    def breaks_collective(self, worker):
        if not self._failing_collectives:
            return False
        self._failing_collectives -= 1
        self._count("collective", worker)
        return True

    def strikes_silently(self, kind, worker):
        """Whether the gradient that `worker` is computing is to be "wrong", or a weight is to "flip"."""
        if not self._silent[kind] or self._rng.random() < 0.5:
            return False
        self._silent[kind] -= 1
        self.spoilt.add(worker.index)
        self._count(kind, worker)
        return True

    def has_struck(self, kind):
        return any(struck[0] == kind for struck in self.struck)

    def restart(self, task):
        self._world.after(self._delay(), lambda: self._world.start(type(task), task.index))

    def _delay(self):
        return self._rng.choice([5, 50, 500])

    def _arm_next(self):
        if self._due:
            fault = self._due.pop(0)
            self._world.after(fault.delay, lambda: self._arm(fault), exact=True)

    def _arm(self, fault):
        def give_up():
            if self._armed is fault:
                self._armed = None
                self._strike(fault, None)

        self._armed = fault
        self._world.after(_AMBUSH if fault.point else 0, give_up)

    def _count(self, kind, task):
        run = self._world.machine.run
        is_whole = run and run.has_pieces and len(run.topology.holders) == run.spec.mode.ranks
        has_spare = is_whole and (run.spec.mode.ranks > run.spec.mode.group_size or run.topology.copies)
        self._world.record.is_covered = bool(has_spare) and not self.struck
        self.struck[kind, "chief" if task.view.chief else task.role, task.at] += 1
        self._world.note(f"FAULT {kind}: {task.name} at {task.at}")

    def _strike(self, fault, suspect):
        self._arm_next()
        world, kind = self._world, fault.kind
        tasks = [t for t in world.tasks if (t.role == "ps") == kind.endswith("ps") and not t.frozen]
        if kind == "collective":
            self._failing_collectives = 1
        elif kind in ("wrong", "flip"):
            self._silent[kind] += 1
        elif kind == "add ps":
            self.struck["resize", "ps", "start"] += 1
            world.start(Server, world.servers)
            world.servers += 1
        elif kind == "remove ps":
            for task in [task for task in tasks if task.index >= world.scenario.servers][:1]:
                self._count("resize", task)
                task.draining = task.leaves = True
        elif kind == "coordinator":
            self.struck["restart", "coordinator", world.last_event] += 1
            world.restart_coordinator()
        elif kind == "lose log":
            self.struck["lose log", "coordinator", world.last_event] += 1
            world.lose_log()
        elif kind == "kill all":
            for task in tasks:
                self._kill(task, kind)
                self.restart(task)
            if tasks and world.workers < 5:
                world.after(self._delay(), lambda index=world.workers: world.start(Worker, index))
                world.workers += 1
        elif tasks:
            chiefs = [task for task in tasks if task.view.chief and kind == "kill chief"]
            self._hurt(kind, suspect if suspect in tasks else self._rng.choice(chiefs or tasks))

    def _hurt(self, kind, task):
        world = self._world
        if kind.startswith("freeze"):
            self._count("freeze", task)
            task.frozen, name = True, task.name
            world.after(20, lambda: task.frozen and world.handle(m.Lost(name, "frozen")))
            world.after(self._delay(), lambda: setattr(task, "frozen", False))
        elif kind == "interrupt":
            if task.session:
                is_caught = task.at in ("in Ballot", "in Choice") and not task.session.spec.mode.is_sharded
                self._count(kind, task)
                world.resume(task, Caught() if is_caught else Interrupted())
        elif kind == "terminate":
            if task.session and task.session.spec.directory and not task.has_sigterm:
                self._count(kind, task)
                task.terminate()
        elif kind == "drain ps":
            self._count("drain", task)
            task.draining = True
            world.after(3000, lambda: task.alive and self._hurt("kill ps", task), exact=True)
        else:
            self._kill(task, "kill")
            if kind == "kill for good" and len(self.gone_for_good) + 1 < world.scenario.workers:
                self.gone_for_good.add(task.index)
                world.ended_for_good(task.index, within=self._delay())
            else:
                self.restart(task)

    def _kill(self, task, kind):
        self._count(kind, task)
        self._world.end(task)
