"""A worker's part in a plan: its votes, the decisions that follow from them, and its report of those."""

import math
from operator import add

import msgspec
import xxhash
from msgspec import structs

from paceline.protocol import messages as m
from paceline.protocol.journal import Progress
from paceline.protocol.outcome import MAX_SKIPPED_IN_A_ROW, exceeds, has_repeats, judge
from paceline.protocol.outliers import is_unusual

_BUSY_SAMPLES = 15
_RECORDS = 512
RECORDERS = 4
"""The first ranks send the steps' records. Those of the others would say the same."""
_encode = msgspec.msgpack.Encoder().encode


class Planner:
    """One plan on one worker. It does no I/O: `Commits` takes its votes to the group, and `Membership` its reports."""

    def __init__(self, plan: m.Plan, assignment: m.Assignment | None, spec: m.SessionSpec) -> None:
        self.plan = plan
        self._name = plan.name
        self._first = self._assignment = assignment
        self._spec = spec
        self._ready: m.Ready | None = None
        """Of the step that is being decided."""
        self.report = m.PlanReport(self._name, plan.start)
        """Never changed, only replaced, so another thread may send it."""
        self.is_revoked = False
        """From then on this worker agrees to no step, and so none is decided."""
        self._recorded = 0

    def revoke(self) -> None:
        """The coordinator has said so, or this worker has left the plan's course."""
        self.is_revoked = True

    def note_receipt(self, receipt: m.Receipt | None) -> None:
        """The latest that the heartbeats have brought."""
        if receipt and receipt.plan == self._name:
            self.is_revoked |= not receipt.is_in_force
            self.note_recorded(receipt.step)

    def note_recorded(self, step: int) -> None:
        """Records up to this step need not be sent again."""
        self._recorded = step

    def ballot(self, ready: m.Ready) -> m.Ballot:
        """This worker agrees only to a step on which the coordinator would have nothing to add."""
        plan, standing, assignment = self.plan, self.report.standing, self._assignment
        is_due = ready.assignment == assignment.number if assignment else self._first is None and not ready.assignment
        if (
            self.is_revoked
            or standing.shown
            or (ready.point, ready.digest) != (plan.point, "")
            or (ready.weight and ready.present != plan.patterns.get(ready.optimizers, b""))
            or not (ready.further == standing.used if ready.further else is_due)
            or (assignment and assignment.size and ready.used != assignment.size)
            or ready.size_matters > plan.size_matters
            or ready.gathered_from not in (0, plan.group.size)
            or (ready.awaits_script and self._spec.mode.is_sharded)  # Its group's waits cannot be cancelled.
            or ready.saves_next
            or ready.is_void
            or is_unusual(ready)
            or standing.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW - 1
        ):
            return m.Ballot(agrees=False)
        self._ready = ready
        read = [sample for sample in ready.samples if not sample.bookmark] if plan.batch_size else ()
        terms = self._terms(ready.rates, ready.awaits_script, ready.further, read, ready.limits)
        scores, draws = [ready.scores] if ready.scores else [], [ready.draws] if ready.draws else []
        loss = ready.loss if ready.weight else 0.0
        figures = ready.weight, loss, ready.examples, ready.squares, ready.tally
        return m.Ballot(True, terms, *figures, scores, draws, ready.weight_sample)

    def choice(self, choice: m.StepChoice) -> m.Choice:
        """As `ballot`, once the script has had the sum."""
        squares = choice.squares if choice.steps else 0.0
        return m.Choice(not self.is_revoked, self._terms(choice.rates), choice.steps, squares, choice.scale)

    def doubt(self, doubt: m.Doubt) -> None:
        """For the next request to say."""
        self.report = structs.replace(self.report, doubt=doubt)
        self.is_revoked |= bool(doubt)

    def conclude(self, agreed: m.Agreement, view: m.View) -> m.Decision | m.Summed:
        """What the coordinator would have answered."""
        report, spec, ready = self.report, self._spec, self._ready
        ballot = agreed if isinstance(agreed, m.Ballot) else report.shown
        assert ballot is not None and ready is not None
        is_sound = ballot.weight and math.isfinite(ballot.loss)
        norm, scale, is_finite = judge(ballot.squares if is_sound else math.nan, spec.clip_norm)
        is_spike = is_finite and agreed is ballot and exceeds(ready.limits, ballot.loss, norm)
        if is_finite and ready.awaits_script and agreed is ballot and not is_spike:
            shown = (ready.optimizers, ready.further is not None)
            standing = structs.replace(report.standing, votes=report.standing.votes + 1, shown=shown)
            self.report = structs.replace(report, standing=standing, last=ballot, shown=ballot, doubt="")
            return m.Summed(self.plan.number, norm, scale)
        reason: m.Reason | None = "skipped" if is_spike else None if is_finite else "nonfinite"
        if isinstance(agreed, m.Choice):
            reason, scale = None if agreed.steps else "skipped", scale * agreed.scale
        standing = self._advanced(ready, ballot, reason is None, is_finite)
        is_stopped = view.stop_at is not None and standing.progress.step >= view.stop_at
        decision = m.Decision(reason, ballot.loss if ballot.weight else math.nan, norm, scale)
        if not ready.further:
            standing = self._with_next_batch(standing, is_stopped)
            decision.assignment = self._assignment
        decision.weight, decision.tally = ballot.weight, ballot.tally
        if view.leader:
            decision.scores = ballot.scores if reason is None else []
            decision.same_draws = has_repeats(ballot.draws)
        last = structs.replace(agreed, scores=[]) if isinstance(agreed, m.Ballot) and agreed.scores else agreed
        records = self._records(standing.progress.step, ballot, reason, ready)
        usage, bookmark = self._usage(ready, reason is None), self._bookmark(ready)
        self.report = m.PlanReport(self._name, standing, last, None, "", usage, records, bookmark)
        self.is_revoked |= is_stopped
        return decision

    def view_after(self, view: m.View) -> m.View:
        """The one that would have come with the latest decision."""
        standing = self.report.standing
        progress, span = standing.progress, standing.span
        is_short = span and self._assignment and self._knows_length and m.may_be_short(span, self._assignment.parts)
        return structs.replace(
            view, step=progress.step, updates=progress.updates, examples=progress.examples,
            loss_scale=progress.loss_scale if self._spec.scales_loss else 1.0,
            stop=view.stop_at is not None and progress.step >= view.stop_at,
            tally=progress.calls[-1].tally if progress.calls else view.tally, delta=None, sums_early=not is_short,
        )  # fmt: skip

    def write(self, journal: Progress) -> None:
        """Brings this worker's copy of the journal up to date. In a copy, a batch that is given out is still to do."""
        standing = self.report.standing
        self.plan.write(standing, journal)
        if standing.span:
            journal.calls[-1].ledger.give_back(standing.span)

    @property
    def _knows_length(self) -> bool:
        return self.plan.start.progress.calls[-1].ledger.length is not None

    def _terms(self, *terms: object) -> int:
        return xxhash.xxh3_64_intdigest(_encode((self._name, self.report.standing.votes, terms)))

    def _advanced(self, ready: m.Ready, ballot: m.Ballot, applies: bool, is_finite: bool) -> m.Standing:
        before = self.report.standing
        calls = [structs.replace(call, ledger=call.ledger.copy()) for call in before.progress.calls]
        progress = structs.replace(before.progress, calls=calls)
        if self._spec.scales_loss and ballot.weight:
            progress.rescale(is_finite)
        if applies:
            progress.count_update(ready.optimizers, ballot.examples, ballot.tally, is_in_call=bool(calls))
        skipped = 0 if is_finite else before.skipped_in_a_row + 1
        counts = before.votes + 1, before.decided + 1
        if further := ready.further:
            used = structs.replace(further, done=further.done + 1)
            return m.Standing(progress, skipped, before.span, used, True, *counts, before.batches)
        first = m.FurtherUpdate(ready.assignment, before.span, 1) if before.span else None
        return m.Standing(progress, skipped, None, first, before.has_further_updates, *counts, before.batches + 1)

    def _with_next_batch(self, standing: m.Standing, is_stopped: bool) -> m.Standing:
        plan, first = self.plan, self._first
        self._assignment = None
        if first is None or is_stopped:
            return standing
        if not plan.batch_size:
            self._assignment = structs.replace(first, offset=first.offset + first.size * standing.batches, bookmark=b"")
            return standing
        ledger = standing.progress.calls[-1].ledger
        if (span := ledger.take(plan.batch_size)) is None:
            return standing
        number, upcoming = m.lease_number(first.number, standing.batches), ledger.peek(plan.batch_size, plan.lookahead)
        self._assignment = structs.replace(first, number=number, span=span, upcoming=upcoming, bookmark=b"")
        return structs.replace(standing, span=span)

    def _records(self, step: int, ballot: m.Ballot, reason: str | None, ready: m.Ready) -> tuple[m.PlannedStep, ...]:
        if self.plan.group.rank >= RECORDERS:
            return ()
        records = self.report.records
        if records and records[0].step < self._recorded:
            records = tuple(record for record in records if record.step >= self._recorded)
        record = m.PlannedStep(step, reason, ballot.loss, ballot.weight, ballot.examples, sum(ready.spent))
        return (*records[1 - _RECORDS :], record)

    def _usage(self, ready: m.Ready, is_applied: bool) -> m.Usage:
        usage, spent = self.report.usage, ready.spent
        busy = () if ready.is_joined else (*usage.busy[1 - _BUSY_SAMPLES :], spent[0] + spent[1])
        steps, examples = usage.steps + is_applied, usage.examples + ready.examples * is_applied
        return m.Usage(steps, examples, tuple(map(add, usage.spent, spent)), busy, ready.sent, ready.unpacked)

    def _bookmark(self, ready: m.Ready) -> tuple[int, bytes] | None:
        bookmark = self.report.bookmark
        for sample in ready.samples:
            bookmark = (sample.epoch, sample.bookmark) if sample.bookmark else bookmark
        return bookmark
