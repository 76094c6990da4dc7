"""A worker's process: the host of the real worker protocol, and the life of its script."""

from contextlib import suppress

from paceline.errors import PacelineError, RestartRequired
from paceline.protocol import messages as m
from paceline.protocol.coordinator import plans
from paceline.protocol.exceptions import EvictedError, Terminating
from simulator.ports import FINAL_LOST
from simulator.process import Interrupted, Process, require
from simulator.script import Session

_MODEL_LOST = ("no checkpoint to go back", "this layout needs all")
_LOG_LOST = ("has lost its record", FINAL_LOST, "gave this session up")


class Worker(Process):
    role = "worker"
    session = None
    offer = None
    """The examples behind the gradient in flight, and the set that they go to if it is not finite."""
    has_sigterm = is_overdue = False
    _receipt = None

    def run(self):
        yield from self.enter()
        error = yield from self._script()
        if error:
            with suppress(PacelineError, EvictedError):
                yield from self.call(m.Leave())
        with suppress(EvictedError):
            yield from self.call(m.Bye(not error))
        if isinstance(error, RestartRequired | Interrupted):
            self.world.faults.restart(self)
            return
        self.world.record.lost_model |= bool(error)
        self.world.ended_for_good(self.index, within=20)

    def exchange(self, body, interruptible=False, report=None):
        if isinstance(body, m.Ready | m.Vote) and self.offer:  # Now, as the request may outlive this worker.
            self.world.offers[self.name, self.number + 1] = self.offer
        if not (interruptible and self.is_overdue):
            self.send(body, report)
            yield from self.pause(_point_of(body), lambda: self.reply or (interruptible and self.is_overdue))
            if self.reply:
                return self.take()
        raise Terminating

    def raise_if_overdue(self):
        if self.is_overdue:
            raise Terminating

    def leave_report(self, plan, report):
        """A heartbeat may be late, or never sent. It goes on while this worker's script waits."""
        world, heartbeat = self.world, m.Heartbeat(self.name, report)

        def beat():
            if self.alive and not self.frozen:
                world.handle(heartbeat)
                self._receipt = plans.receipt_for(world.machine.run_of(heartbeat.task), report)

        world.record.planned_steps += bool(report.standing.decided)
        if world.rng.random() < world.scenario.heartbeats:
            world.after(world.rng.choice([2, 40]), beat)

    def receipt(self):
        return self._receipt

    def show(self, view):
        self.view = view

    def tell(self, note):
        self.world.network.send(note)

    def warn(self, text):
        self.world.note(f"{self.name} warns: {text}")

    def exit(self, checkpoint):
        raise Interrupted

    def terminate(self):
        """SIGTERM, as `paceline.worker.shutdown` takes it."""
        session, self.has_sigterm = self.session, True

        def end_grace():
            self.is_overdue = True
            if self.session is session:
                self.world.handle(m.Withdraw(self.name))

        self.world.after(60, end_grace)

    def _script(self):
        try:
            for number, program in enumerate(self.world.scenario.sessions):
                self.session = Session(self, number, program)
                yield from self.session.run()
                if self.has_sigterm:
                    raise Interrupted
        except PacelineError as error:
            texts = (*_MODEL_LOST, *(_LOG_LOST if self.world.logs_lost else ()))
            require(isinstance(error, RestartRequired) or any(text in str(error) for text in texts), repr(error))
            is_piece_lost = "part of the model" in str(error) and len(self.world.scenario.sessions) == 1
            record = self.world.record
            is_covered = record.is_covered and self.world.faults.struck.total() == 1
            record.is_covered &= "latest state" not in str(error)  # One that wakes later finds the job restarted.
            require(not (is_piece_lost and is_covered), "all restart, though no piece was lost")
            return error
        except Interrupted as error:
            return error
        finally:
            self.session = None
        return None


def _point_of(body):
    return f"Next {body.wants}" if isinstance(body, m.Next) else type(body).__name__
