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

    def reduce(self, ready: m.Ready) -> Operation[m.Decision]:
        """Offers the gradient until the coordinator has decided. No weight changes yet."""
        try:
            while True:
                staged = yield from do(self._backend.stage, ready)
                answer = yield from self._membership.request(staged)
                if isinstance(answer, m.Reduce):
                    answer = yield from self._all_reduce(answer)
                if isinstance(answer, m.Decision):
                    return answer
        except Unavailable:
            pass
        except EvictedError:
            yield from self._membership.rejoin(ready.further)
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

    def all_reduce_stats(self, key: str, values: list[float]) -> Operation[list[float]]:
        """Their sum over the workers in this step."""
        with suppress(EvictedError):  # The gradient will be turned away, and the worker will rejoin then.
            answer = yield from self._membership.request(m.AllReduceStats(key, values))
            assert isinstance(answer, m.ReducedStats)
            return answer.values
        return values

    def take_assignment(self) -> m.Assignment | None:
        """The one that came with the last decision. It is given only once."""
        assignment, self._assignment = self._assignment, None
        return assignment

    def _all_reduce(self, order: m.Reduce) -> Operation[m.Answer]:
        vote = yield from do(self._backend.reduce, order)
        return (yield from self._membership.request(vote))
