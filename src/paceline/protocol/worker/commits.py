"""A worker's part in deciding one update: stage it, agree on it, and then apply or abort.

Under a plan the workers agree by a vote among themselves. Otherwise each sends Ready, and the coordinator decides.
"""

from contextlib import suppress

from msgspec import structs

from paceline.protocol import messages as m
from paceline.protocol.exceptions import EvictedError, Unavailable
from paceline.protocol.worker.membership import Membership
from paceline.protocol.worker.ports import BackendPort, Operation, do


class Commits:
    """`paceline.step.transaction.Transaction` calls `reduce` and then `commit`, once for each update."""

    def __init__(self, membership: Membership, backend: BackendPort) -> None:
        self._membership = membership
        self._backend = backend
        self._assignment: m.Assignment | None = None
        self._ready: m.Ready | None = None
        self._is_shown_in_group = False
        """The script has a sum on which the group has voted, so all workers will vote on their choices too."""
        self._numbers = 0
        """How many small sums the group has made since its last ordered all-reduce."""
        self._torn_at = 0
        """As in Ready."""
        self.own_norm: float | None = None
        """Of the latest gradient, as the backend has measured it."""

    def reduce(self, ready: m.Ready) -> Operation[m.Decision | m.Summed]:
        """Offers the gradient until it is decided, or the script's choice is wanted. No weight changes."""
        self._ready, self._is_shown_in_group = ready, False
        ready.torn_at, self._torn_at = self._torn_at, 0
        try:
            staged = yield from do(self._backend.stage, ready)
            self.own_norm = staged.own_norm
            has_sum = staged.summed_in or staged.alone
            if has_sum and (agreed := (yield from self._vote(self._membership.ballot(staged)))):
                return self._conclude(agreed)
            while True:
                answer = yield from self._membership.request(staged)
                if isinstance(answer, m.Reduce):
                    answer = yield from self._all_reduce(answer)
                if outcome := self._outcome(answer):
                    return outcome
                staged = yield from do(self._backend.stage, ready)
        except Unavailable:
            pass
        except EvictedError:
            yield from self._membership.rejoin(ready.further)
        return m.Decision("retry")

    def confirm(self, summed: m.Summed, choice: m.StepChoice) -> Operation[m.Decision]:
        """The sum may have replaced the worker's own gradient, so that cannot be offered again."""
        membership, ready = self._membership, self._ready
        assert ready is not None
        if summed.passes_on and choice.steps:
            yield from do(self._backend.pass_on, summed.round)
        outcome = None
        if self._is_shown_in_group and (planner := membership.planner):
            agreed = yield from self._vote(planner.choice(choice))
            outcome = self._conclude(agreed) if agreed else None
        choice = structs.replace(choice, rates=choice.rates or ready.rates)  # The coordinator may have had no Ready.
        try:
            outcome = outcome or self._outcome((yield from membership.request(choice)))
        except EvictedError:
            yield from membership.rejoin(ready.further)
        return outcome if isinstance(outcome, m.Decision) else m.Decision("retry")

    def commit(self, decision: m.Decision) -> Operation[m.Decision]:
        """Carries the decision out. It becomes "retry" if the servers are lost before the new weights have come."""
        membership = self._membership
        try:
            if decision.reason != "retry":
                decision = yield from do(self._backend.apply, decision)
                self._assignment = decision.assignment or self._assignment
                membership.show_step()
                membership.mark_synced()
                return decision
        except Unavailable:
            decision = m.Decision("retry")
        self._backend.abort()
        self._assignment = None
        membership.require_boundary()
        return decision

    def sit_out(self, order: m.Reduce) -> Operation[None]:
        """Takes part in an all-reduce without a gradient, and applies its update like the others."""
        self._backend.sit_out()
        self._torn_at = 0
        answer = yield from self._all_reduce(order)
        if isinstance(answer, m.Decision) and answer.reason != "retry":
            yield from do(self._backend.apply, answer)
        else:
            self._backend.abort()

    def share_numbers(
        self, key: str, values: list[float], op: m.Combination = "sum", assignment: int = 0
    ) -> Operation[m.ReducedStats]:
        """Combines them with those of the other workers in this step: in the group while the job is steady."""
        if op != "list" and self._membership.view.sums_early and not (self._torn_at or self._is_cut):
            total = yield from do(self._backend.combine, m.Numbers(key, op, values))
            if isinstance(total, m.Numbers):
                self._numbers += 1
                return m.ReducedStats(total.values)
            self._torn_at = 0 if total else self._numbers + 1
        with suppress(EvictedError):  # The gradient will be turned away, and the worker will rejoin then.
            answer = yield from self._membership.request(m.AllReduceStats(key, values, op, assignment))
            assert isinstance(answer, m.ReducedStats)
            return answer
        return m.ReducedStats(values, [self._membership.name], is_void=True)

    def take_assignment(self) -> m.Assignment | None:
        """The one that came with the last decision. It is given only once."""
        assignment, self._assignment = self._assignment, None
        return assignment

    @property
    def _is_cut(self) -> bool:
        """The workers of a cut model may be waiting at the coordinator to serve each other."""
        return self._membership.spec.mode.is_sharded

    def _vote(self, own: m.Agreement) -> Operation[m.Agreement | None]:
        """What all have agreed to; None if one has not, or if this worker cannot tell."""
        planner = self._membership.planner if own.agrees else None
        try:
            total = yield from do(self._backend.combine, own)
        except BaseException:
            if planner:
                planner.doubt("dropped")
            raise
        if planner and total is None:
            planner.doubt("holds")
        return total if isinstance(total, m.Agreement) and total.agrees else None

    def _conclude(self, agreed: m.Agreement) -> m.Decision | m.Summed:
        outcome = self._membership.follow_plan(agreed)
        self._is_shown_in_group = isinstance(outcome, m.Summed)
        return outcome

    def _outcome(self, answer: m.Answer) -> m.Decision | m.Summed | None:
        """None if the gradient is to be offered again."""
        if isinstance(answer, m.Agreement):  # Another worker has heard the vote's end.
            return self._membership.follow_plan(answer, is_late=True)
        if isinstance(answer, m.Decision):
            self._membership.take_plan(answer.assignment)
        return answer if isinstance(answer, m.Decision | m.Summed) else None

    def _all_reduce(self, order: m.Reduce) -> Operation[m.Answer]:
        self._numbers = 0
        vote = yield from do(self._backend.reduce, order)
        return (yield from self._membership.request(vote))
