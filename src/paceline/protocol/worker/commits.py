"""A worker's part in deciding one update: stage, Ready, perhaps all-reduce and Vote, then apply or abort."""

from contextlib import suppress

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
        self._further: m.FurtherUpdate | None = None

    def reduce(self, ready: m.Ready) -> Operation[m.Decision | m.Summed]:
        """Offers the gradient until the coordinator has decided, or wants the script's choice. No weight changes."""
        self._further = ready.further
        try:
            while True:
                staged = yield from do(self._backend.stage, ready)
                answer = yield from self._membership.request(staged)
                if isinstance(answer, m.Reduce):
                    answer = yield from self._all_reduce(answer)
                if isinstance(answer, m.Decision | m.Summed):
                    return answer
        except Unavailable:
            pass
        except EvictedError:
            yield from self._membership.rejoin(ready.further)
        return m.Decision("retry")

    def confirm(self, summed: m.Summed, choice: m.StepChoice) -> Operation[m.Decision]:
        """The sum may have replaced the worker's own gradient, so that cannot be offered again."""
        if summed.passes_on and choice.steps:
            yield from do(self._backend.pass_on, summed.round)
        try:
            if isinstance(answer := (yield from self._membership.request(choice)), m.Decision):
                return answer
        except EvictedError:
            yield from self._membership.rejoin(self._further)
        return m.Decision("retry")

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
        answer = yield from self._all_reduce(order)
        if isinstance(answer, m.Decision) and answer.reason != "retry":
            yield from do(self._backend.apply, answer)
        else:
            self._backend.abort()

    def share_numbers(
        self, key: str, values: list[float], op: m.Combination = "sum", assignment: int = 0
    ) -> Operation[m.ReducedStats]:
        """Combines them with those of the other workers in this step."""
        with suppress(EvictedError):  # The gradient will be turned away, and the worker will rejoin then.
            answer = yield from self._membership.request(m.AllReduceStats(key, values, op, assignment))
            assert isinstance(answer, m.ReducedStats)
            return answer
        return m.ReducedStats(values, [self._membership.name], is_void=True)

    def take_assignment(self) -> m.Assignment | None:
        """The one that came with the last decision. It is given only once."""
        assignment, self._assignment = self._assignment, None
        return assignment

    def _all_reduce(self, order: m.Reduce) -> Operation[m.Answer]:
        vote = yield from do(self._backend.reduce, order)
        return (yield from self._membership.request(vote))
