"""Ends a session in which one slice has raised in two processes, unless other slices raise in the same way.

Nothing is saved after a failure if that can be helped, since the failed step may have changed the script's state.
Views name the batches that have failed, and a worker that is given one saves before it begins.
"""

from paceline.protocol import messages as m
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.state import FailedSlice
from paceline.protocol.ledger import Span

_REMEMBERED = 16


def on_failure(run: Run, worker: str, failure: m.SliceFailure) -> m.Answer:
    """The answer to the Leave that has brought `failure`. After Resend the worker stays, to save."""
    index, poison = run.workers.members[worker].index, run.poison
    others = [each for each in poison.failures if each.worker != worker]
    poison.failures = [*others[1 - _REMEMBERED :], FailedSlice(worker, index, run.name_and_host(worker), failure)]
    if run.live and (earlier := _earlier_failure(run, index, failure, others)):
        if failure.checkpoint is None:
            return m.Resend()
        poison.verdict = m.Refused("DataError", _explanation(earlier, poison.failures[-1]))
        run.alert("poison", None, poison.verdict.text)
        run.fail(poison.verdict.error, poison.verdict.text)
    return poison.verdict or m.Ok()


def failed_batches(run: Run, call: int) -> list[tuple[Span, int]]:
    """For the view of a worker in that `batches` call."""
    failures = (each.failure for each in run.poison.failures)
    return list(dict.fromkeys((each.span, each.offset) for each in failures if each.span and each.call == call))


def _earlier_failure(run: Run, index: int, failure: m.SliceFailure, others: list[FailedSlice]) -> FailedSlice | None:
    """The one that proves the data to be the cause, if there is one."""
    same = [each for each in others if _is_repeat(each.failure, failure)]
    if len(run.workers.admitted) > 1 and not run.spec.mode.is_sharded:  # Another worker can try, on its own host.
        same = [each for each in same if each.index != index]
    if not same:
        return None
    if failure.evidence == "example":
        return same[-1]
    is_everywhere = any(
        other.site == failure.site
        and abs(other.step - failure.step) <= run.data.slices
        and not _overlap(other, failure)
        for other in (each.failure for each in others)
    )
    has_worked = failure.evidence or any(each.failure.evidence for each in same)
    return same[-1] if has_worked and not is_everywhere else None


def _is_repeat(first: m.SliceFailure, second: m.SliceFailure) -> bool:
    """A ready batch that cannot be read also fails the workers that read past it, for another span."""
    is_same_turn = first.span == second.span or first.examples == second.examples
    return first.error == second.error and is_same_turn and _overlap(first, second)


def _overlap(first: m.SliceFailure, second: m.SliceFailure) -> bool:
    """Slices are compared by their examples, since a death may move their edges, and each epoch has them again."""
    if (first.call, first.place) != (second.call, second.place):
        return False
    return not (first.keys and second.keys and set(first.keys).isdisjoint(second.keys))


def _explanation(first: FailedSlice, second: FailedSlice) -> str:
    failure = second.failure
    again = "again after its restart" if first.index == second.index else f"again on {second.where}"
    saved = f"has saved its last good step as {failure.checkpoint}, and " if failure.checkpoint else ""
    return (
        f"{m.POISON} {failure.examples} raised {failure.error} on {first.where}, and {again}, at global step "
        f"{failure.step}. The job {saved}stops. Mend the data, or the code that fails on it, and start the job again."
    )
