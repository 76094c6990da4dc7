"""Follows a script through its `batches` loops, and to its steps on batches of its own."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from paceline.protocol import messages as m
from paceline.protocol.exceptions import Unavailable
from paceline.protocol.journal import Finding, Marks
from paceline.protocol.worker.commits import Commits
from paceline.protocol.worker.membership import Membership
from paceline.protocol.worker.ports import Operation, Ports, do
from paceline.protocol.worker.saving import Saving


class Loops:
    """The loader and the transaction call this. `wait` is `WorkerProtocol.next`."""

    def __init__(
        self, membership: Membership, commits: Commits, saving: Saving, ports: Ports,
        wait: Callable[..., Operation[m.Answer]],
    ) -> None:  # fmt: skip
        self._membership = membership
        self._commits = commits
        self._saving = saving
        self._ports = ports
        self._wait = wait
        self.hand_fed = False
        """Steps were taken since the last `batches` call."""
        self.was_cut = False
        """A stop has ended a call before its data. A later call in the journal would mark that one as done."""
        self._has_trained = False
        """In this call."""
        self._is_out_of_date = False
        self.is_live = True
        """The latest call has given a batch, or has ended where the job is. Otherwise the script is replaying."""
        self.was_overruled = False
        """Another worker has left the `epochs` loop that this one is in, so its calls there give no more batches."""

    def find_call(
        self, signature: str, marks: Marks, goes_on: bool, is_sure: bool
    ) -> Operation[tuple[int, Finding | None]]:
        """How many of the journal's calls come before the script's next one, and why. See Resume."""
        calls = self._membership.point.call
        at = yield from self._membership.call(m.Resume(signature, calls, marks, goes_on, is_sure))
        return (at.calls, at.finding) if isinstance(at, m.ResumeAt) else (calls, None)

    def recorded_signature(self, goes_on: bool) -> Operation[str]:
        """Of the journal's call in which the script's next one may go on; empty if there is none."""
        at = yield from self._membership.call(m.Resume("", self._membership.point.call, {}, goes_on, only_asks=True))
        return at.signature if isinstance(at, m.ResumeAt) else ""

    def enter_batches(self, before: int) -> None:
        """Begins the call that comes after so many of the journal's."""
        self._membership.move_to(m.ProgramPoint(before + 1, False))
        self.hand_fed = self._has_trained = False
        self._ports.script.enter_loop()
        if not before:
            self._ports.script.begin_first(None)

    def next_batch(self, data: m.DataSpec, **report: Any) -> Operation[m.Assignment | None]:
        """None at the call's end. `report` are the fields of Next that say how the last assignment went."""
        membership, spec = self._membership, self._membership.spec
        if (assignment := self._commits.take_assignment()) and not (membership.view.stop or report.get("unfinished")):
            # With several optimizers, each update pulled only its own parameters.
            if (self._is_out_of_date or spec.optimizers > 1) and not spec.mode.is_lockstep:
                with suppress(Unavailable):
                    yield from do(self._ports.model.pull)
            self._is_out_of_date = False
            return assignment
        answer = yield from self._wait("batch", data=data, **report)
        self.is_live = not isinstance(answer, m.End) or answer.live
        if isinstance(answer, m.Assignment):
            return answer
        assert isinstance(answer, m.End)
        membership.show_step(answer.step)
        if answer.loop_exit:
            self.was_overruled = True
            membership.move_to(m.ProgramPoint(answer.loop_exit.calls, True))
            return None
        self.was_cut |= answer.cut
        self._end_batches(m.Phase.INSIDE if answer.cut else m.Phase.ENDED, answer.live)
        return None

    def break_out(self, has_unsent_steps: bool) -> None:
        """The script has left the call early. It never waits, since a generator's finalizer may call it."""
        point, view = self._membership.point, self._membership.view
        self._commits.take_assignment()
        self.was_cut |= view.stop
        self._end_batches(m.Phase.INSIDE, live=view.current)
        if not has_unsent_steps:  # Their lease has to stand until they are sent.
            self._ports.host.tell(m.LeftLoop(self._ports.host.name, point, self._membership.leave_plan()))

    def begin_batch(self) -> Operation[None]:
        """Before each batch of an assignment."""
        self._membership.show_step()
        yield from self._begin_training()

    def begin_hand_fed_step(self, can_redo: bool) -> Operation[bool]:
        """Waits for the coordinator if it has to. False if the job is past this step, or has stopped.

        Unless the step `can_redo` its forward pass, weights are pulled only if they were replaced.
        """
        membership = self._membership
        if not self.hand_fed or membership.view.needs_boundary:
            answer = yield from self._wait("step", pull=can_redo)
            membership.show_step(answer.step if isinstance(answer, m.End) else None)
            if isinstance(answer, m.End):
                return False
        if membership.view.stop:
            return False
        yield from self._begin_training()
        self.hand_fed = True
        return True

    def note_evaluation(self) -> None:
        """Other workers may go far while this one evaluates."""
        self._is_out_of_date = True

    def _begin_training(self) -> Operation[None]:
        self._ports.script.train()
        if not self._has_trained:
            self._has_trained = True
            if self._membership.spec.mode.anchored and self._membership.view.leader:
                yield from self._saving.start(anchor=True)
        self._saving.keep(None)

    def _end_batches(self, phase: m.Phase, live: bool) -> None:
        call = self._membership.point.call
        self._ports.script.reach(call, phase)
        if live and self._membership.spec.directory:
            self._ports.script.settle(call, phase)
        self._membership.move_to(m.ProgramPoint(call, True))
