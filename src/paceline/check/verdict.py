"""The runs of `paceline check`, in their order. It stops at the first that differs."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from paceline.check import causes
from paceline.check.compare import Difference, Tolerance, first_difference, quiet_weights
from paceline.check.runs import Recording, record
from paceline.check.way import Way
from paceline.errors import UsageError

LEAST_STEPS = 3
_SHOWN_LINES = 25


class _Differs(Exception):
    """The check has failed, and has said why."""


@dataclass
class ScriptCheck:
    """`alone` and `together` are the options of `paceline run` for one worker and for all."""

    folder: str
    command: Sequence[str]
    workers: int
    slices: int
    steps: int
    alone: Sequence[str]
    together: Sequence[str]
    environ: dict[str, str]
    """Defaults for every run."""
    say: Callable[[str], None]
    _warnings: set[str] = field(default_factory=set)

    def passes(self) -> bool:
        """Whether all ways agree."""
        try:
            self._run_all()
        except _Differs:
            return False
        self.say("All ways agree in the weights, the buffers, the optimizer's state and `state`.")
        return True

    def _run_all(self) -> None:
        alone = self._first_run()
        last = alone.last_step
        title = f"on {self.workers} worker{'s' * (self.workers > 1)}"
        together = self._run(title, "workers", self.together)
        if together.facts.has_stages and "torch" in alone.facts.draws:
            self.say(f"{title}: not compared, since a pipeline draws other masks than one process")
        else:
            self._compare(title, "workers", alone, together, alone)

        kill_at, stop_at = last // 3, 2 * last // 3
        title = f"with worker 0 killed after step {kill_at}"
        self._compare(title, "kill", together, self._run(title, "kill", self.together, kill_at=kill_at), alone)

        title = f"stopped after step {stop_at}, and resumed"
        self._run(title, "resume", self.together, steps=stop_at)
        self._compare(title, "resume", together, self._run(title, "resume", self.together), alone)
        if alone.facts.is_pytorch:  # Keras says what its losses divide by.
            self._test_the_loss(alone)

    def _first_run(self) -> Recording:
        alone = self._run("alone", "alone", self.alone)
        if alone.last_step < LEAST_STEPS:
            raise UsageError(
                f"The script's first Session with an optimizer took {alone.last_step} steps, and the check needs "
                f"{LEAST_STEPS}. Give it more data or epochs."
                if alone.processes
                else "The script opens no Session with an optimizer, so there is nothing to check."
            )
        self.say(f"alone: {alone.last_step} steps")
        return alone

    def _record(self, name: str, options: Sequence[str], **way: int) -> Recording:
        restarts = ["--max-restarts", "3" if "kill_at" in way else "0"]
        chosen = Way(f"{self.folder}/{name}", **{"steps": self.steps, **way})
        return record(chosen, [*options, *restarts], self.command, self.environ)

    def _run(self, title: str, name: str, options: Sequence[str], **way: int) -> Recording:
        run = self._record(name, options, **way)
        for text in re.findall(r"PacelineWarning: (.*)", run.output):
            if text not in self._warnings:
                self._warnings.add(text)
                self.say(f"  warning: {text}")
        if run.status:
            self.say("\n".join(run.output.splitlines()[-_SHOWN_LINES:]))
            self.say(f"{title}: the script FAILS, with the error above")
            if name != "alone" and (cause := causes.of_failure(run)):
                self.say(f"Likely cause: {cause}")
            raise _Differs
        if not run.facts.is_synchronous:
            raise not_synchronous(run.facts.strategy)
        return run

    def _compare(self, title: str, way: str, reference: Recording, run: Recording, alone: Recording) -> None:
        if (difference := _difference(reference, run, alone)) is None:
            self.say(f"{title}: agrees")
            return
        is_unseeded = _difference(alone, self._run("alone", "again", self.alone), alone) is not None
        cause = causes.UNSEEDED if is_unseeded else causes.of_difference(way, difference, reference, run)
        self._fail(title, difference, cause)

    def _test_the_loss(self, alone: Recording) -> None:
        """The four ways cut a batch alike, so they agree even on a loss whose parts do not add up."""
        count = max(self.slices, 2)
        title = f"with each batch whole, and in {count} parts"
        whole, parts = (self._record(f"parts-{n}", self.alone, steps=LEAST_STEPS, parts=n) for n in (1, count))
        if whole.status or parts.status or min(whole.last_step, parts.last_step) < 1:
            self.say(f"{title}: not compared, since the script does not run so, as for lack of memory")
            return
        for run in (whole, parts):
            for step in run.steps:
                step.sketches = {kind: step.sketches[kind] for kind in ("weight", "optimizer")}
        usual = Tolerance.of(alone.facts.epsilon)
        # Even the first forward passes round differently, so the runs have parted from the start.
        change, loss = math.sqrt(usual.change[0] * usual.change[1]), 10 * usual.loss[0]
        tolerance = replace(usual, change=(change, usual.change[1]), loss=(loss, usual.loss[1]))
        if (
            difference := first_difference(whole.steps, parts.steps, tolerance, quiet_weights(whole.steps, usual))
        ) is None:
            self.say(f"{title}: agrees")
        elif whole.facts.draws:
            self.say(f"{title}: not compared, since the step draws numbers that depend on the size of its slice")
        else:
            self._fail(title, difference, causes.of_loss(whole, parts, count))

    def _fail(self, title: str, difference: Difference, cause: str) -> None:
        self.say(f"{title}: DIFFERS\n{causes.describe(difference)}\nLikely cause: {cause}")
        raise _Differs


def not_synchronous(strategy: str) -> UsageError:
    """The error for a strategy that does not promise one result."""
    return UsageError(
        f"Under the strategy {strategy}, the result depends on the workers' timing or number by design, so there is "
        "nothing to compare. Check the script under allreduce or sync."
    )


def _difference(reference: Recording, run: Recording, alone: Recording) -> Difference | None:
    tolerance = Tolerance.of(alone.facts.epsilon)
    return first_difference(reference.steps, run.steps, tolerance, quiet_weights(alone.steps, tolerance))
