"""Follows a script through its `epochs` loops. A restarted one skips finished epochs, and leaves with the others."""

from collections.abc import Callable

from paceline.protocol import messages as m
from paceline.protocol.journal import Loop
from paceline.protocol.worker.loops import Loops
from paceline.protocol.worker.membership import Membership
from paceline.protocol.worker.ports import Operation, ScriptPort


class EpochLoops:
    """One loop at a time: `enter`, then `begin` and `finish` for each epoch, and `end` or `break_out`.

    `wait` is `WorkerProtocol.next`.
    """

    def __init__(
        self, membership: Membership, loops: Loops, script: ScriptPort, wait: Callable[..., Operation[m.Answer]]
    ) -> None:
        self._membership = membership
        self._loops = loops
        self._script = script
        self._wait = wait
        self._number = -1
        self._epoch = 0
        self._is_late = False

    def enter(self) -> Operation[tuple[Loop, bytes]]:
        """How far the loop has come already, and the state for the next epoch's opening code."""
        self._number += 1
        membership, own = self._membership, self._script.loops.get(self._number, Loop())
        # An active worker goes by its own record: a faster one may have finished an epoch that it has yet to begin.
        opening = self._script.opening(self._number)
        answer = yield from (self._report(own, opening) if membership.view.current else self._report(Loop()))
        self._is_late = answer.is_late or membership.synced_step is None
        has_own = membership.view.current or (bool(opening) and own == answer.loop)  # As from a session's final state.
        return (own, opening) if has_own else (answer.loop, answer.opening)

    def skip(self, loop: Loop, opening: bytes = b"") -> None:
        """Goes on after the `batches` calls that the finished epochs made."""
        self._membership.move_to(m.ProgramPoint(loop.calls, True))
        self._script.skip_epochs(self._number, loop, opening, self._membership.view.current)

    def begin(self, epoch: int) -> Operation[bool]:
        """Whether the script is to run this epoch. A worker that was restarted in the loop waits to hear."""
        membership, self._epoch = self._membership, epoch
        self._script.enter_loop()
        if not epoch and self._number not in self._script.loops:
            self._script.begin_first(self._number)
        if self._is_late:
            membership.follows = m.LoopPosition(self._number, epoch)
            # All ranks of a cut model may have been restarted, and their opening code may need each other.
            if membership.spec.mode.is_sharded and not membership.view.is_outside:
                left = (yield from self._report(Loop())).loop_exit
                left = left if left and epoch > left.position.epoch else None
            else:
                answer = yield from self._wait("epoch", pull=False)
                left = answer.loop_exit if isinstance(answer, m.End) else None
            if left:
                membership.move_to(m.ProgramPoint(left.calls, True))
                membership.show_step(min(left.step, membership.view.step))
                return False
        if membership.view.stop and not membership.view.current:
            yield from self.skip_to_the_end()
        return not membership.view.stop

    def skip_to_the_end(self) -> Operation[None]:
        """If the session has closed without this worker, the others made more calls in the loop."""
        state = yield from self._report(Loop())
        calls = max(state.loop.calls, state.loop_exit.calls if state.loop_exit else 0)
        if calls > self._membership.point.call:
            self.skip(Loop(state.loop.finished, calls))

    def finish(self) -> Operation[bool]:
        """The body has run to its end. Says whether the epoch counts, as it does unless its batches were cut short."""
        script, call = self._script, self._membership.point.call
        if self._loops.was_cut or self._loops.was_overruled:
            return False
        script.finish_epoch(self._number, Loop(self._epoch + 1, call))
        yield from self._report(script.loops[self._number], script.opening(self._number))
        if self._membership.spec.directory:
            script.settle(call, m.Phase.EPOCH_ENDED)
        return True

    def break_out(self) -> None:
        """The script has left by `break` or by an error. The next Next says so, which after an error never comes."""
        membership = self._membership
        if membership.synced_step is not None and not (self._loops.was_overruled or membership.view.stop):
            position = m.LoopPosition(self._number, self._epoch)
            membership.loop_exit = m.LoopExit(position, membership.point.call, membership.view.step)
            self._script.leave_epochs(self._number)

    def end(self) -> None:
        """After the loop, however it was left."""
        self._membership.follows = None
        self._membership.ran_ahead |= self._loops.was_overruled
        self._loops.was_overruled = False

    def _report(self, loop: Loop, opening: bytes = b"") -> Operation[m.LoopState]:
        answer = yield from self._membership.call(m.Epochs(self._number, loop, opening))
        assert isinstance(answer, m.LoopState)
        return answer
