"""Hands a finished gradient to the worker protocol, and takes in what comes back with the decision."""

import warnings
from collections import deque
from typing import Any, TypeVar

from paceline.errors import PacelineWarning
from paceline.protocol.spec import ProgramPoint
from paceline.protocol.step import BatchSample, Decision, FurtherUpdate, Ready, StepChoice, Summed
from paceline.protocol.worker.ports import Operation
from paceline.protocol.worker.protocol import WorkerProtocol
from paceline.step.checks import StepChecks
from paceline.step.executor import Executor
from paceline.step.gradient import Gradient
from paceline.step.offers import Offer
from paceline.tensors import rules, tree
from paceline.tracing import phases
from paceline.worker.driver import run

_SCORED_SLICES = 4096
_T = TypeVar("_T")


class Exchange:
    """The part of a transaction that involves other workers."""

    def __init__(self, protocol: WorkerProtocol, executor: Executor, checks: StepChecks) -> None:
        self._protocol = protocol
        self._executor = executor
        self._checks = checks
        self._replica = executor.replica
        self._scores: dict[object, deque[bytes]] = {None: deque(maxlen=_SCORED_SLICES)}
        self._gradients = 0
        self._rates = b""
        """The optimizers', as of the latest gradient."""
        self._warned: set[str] = set()
        self._was_interrupted = False
        self.samples: tuple[BatchSample, ...] = ()
        """Of the ready batches that the loader has read, to go with the next gradient."""

    def prepare(self, gradient: Gradient) -> None:
        """Lets the backend begin, before any number is read from the device."""
        before = phases.enter("exchange")
        try:
            self._rates = self._replica.rates()  # First, since that follows any group that the script has added.
            self._executor.backend.prepare(gradient.term())
        except BaseException:
            self._give_up()
            raise
        phases.enter(before)

    def reduce(
        self, gradient: Gradient, loss: float, point: ProgramPoint, assignment: int, used: int | None,
        further: FurtherUpdate | None = None,
    ) -> Decision:  # fmt: skip
        """Offers the gradient that is in the parameters, and waits for the coordinator's decision."""
        decision = self.offer(gradient, loss, point, assignment, used, further, awaits_script=False)
        assert isinstance(decision, Decision)
        return decision

    def offer(
        self, gradient: Gradient, loss: float, point: ProgramPoint, assignment: int, used: int | None,
        further: FurtherUpdate | None, awaits_script: bool,
    ) -> Decision | Summed:  # fmt: skip
        """As `reduce`. If it `awaits_script`, a sum that can count is left for `confirm` to decide."""
        self._gradients += 1
        ready = Ready(
            self._gradients, point, assignment, gradient.optimizers, 0, gradient.weight, loss, gradient.examples,
            rates=self._rates, tally=gradient.tally, digest=gradient.digest, used=used,
            scores=tree.dumps(self._executor.meter.take()) if gradient.scored else b"", spent=phases.spent(),
            further=further, size_matters=gradient.size_matters, is_joined=gradient.is_joined, draws=gradient.draws,
            samples=self.samples, awaits_script=awaits_script, gathered_from=gradient.gathered_from,
        )  # fmt: skip
        self.samples = ()
        self._checks.add_to(ready, gradient)
        ready.saves_next = self._protocol.saving.take_expectation()
        phases.enter("exchange")
        return self._run(self._protocol.commits.reduce(ready))

    def confirm(self, offer: Offer, optimizers: tuple[int, ...], steps: bool, scale: float) -> Decision:
        """Tells what the script has done with the sum, and waits until all scripts have."""
        assert offer.summed is not None
        rates, has_peers = self._replica.rates(), self._executor.backend.context.cluster.coordinator is not None
        compared = self._replica.gradients(optimizers) if steps and offer.is_shown and has_peers else {}
        squares = rules.squared_norm(compared.values())
        choice = StepChoice(offer.summed.round, steps, squares, scale, b"" if rates == offer.rates else rates)
        return self._run(self._protocol.commits.confirm(offer.summed, choice))

    def commit(self, decision: Decision) -> Decision:
        """Applies the update, or if it does not count, takes back what its passes did to the model."""
        decision = self._run(self._protocol.commits.commit(decision))
        self._checks.on_decision(decision, self._protocol.commits.own_norm)
        phases.enter("compute")
        if decision.reason:
            self._replica.undo_passes()
        for unread in self._scores.values():
            unread += decision.scores
        if decision.same_batches:
            _warn(
                "Every worker fed the same first batch, so all but one of them work for nothing. Draw other "
                "examples on each, with session.cluster.index as a seed; or let session.batches share the data."
            )
        if decision.same_draws:
            self.warn_once(
                "Several workers drew the same numbers within a step, from NumPy's global generator or from `random`. "
                "If each example should get its own, pass slices=N, which seeds both for each slice; or draw from "
                "PyTorch's. A choice that all workers share survives a death only if it follows from global_step."
            )
        if decision.rates is not None:
            self.warn_once(
                "This worker's optimizer has other rates or groups than the chief's, which are the ones used. "
                "Pass a scheduler that steps with each update as `scheduler=`, and any other in `state=`."
            )
        return decision

    def take_scores(self, reader: object) -> list[Any]:
        """All workers' metric states since `reader` last asked. Only the leader gets any."""
        unread = self._scores.setdefault(reader, deque(maxlen=_SCORED_SLICES))
        states = [tree.loads(state) for state in unread]
        unread.clear()
        return states

    def warn_once(self, text: str) -> None:
        """Once in a session."""
        if text not in self._warned:
            self._warned.add(text)
            _warn(text)

    def warn_if_interrupted(self) -> None:
        """Before the weights are trained further or saved."""
        if self._was_interrupted:
            self._was_interrupted = False
            _warn(
                f"sys.exit or Ctrl-C came in the middle of the update after step {self._protocol.membership.step}, so "
                "this worker's weights, and a checkpoint of them, may lack part of it. Have the signal handler call "
                "request_stop()."
            )

    def _run(self, operation: Operation[_T]) -> _T:
        try:
            return run(operation)
        except BaseException as error:
            self._was_interrupted = not isinstance(error, Exception)
            self._give_up()
            raise

    def _give_up(self) -> None:
        self._executor.backend.abort()
        self._replica.undo_passes()


def _warn(text: str) -> None:
    warnings.warn(text, PacelineWarning, stacklevel=2)
