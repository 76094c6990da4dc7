"""Ends training once evaluations have stopped improving."""

import logging
from dataclasses import asdict, dataclass
from typing import Any

from paceline.errors import UsageError
from paceline.hooks.base import HookSession
from paceline.hooks.ranking import By, RankingHook
from paceline.timer import positive

_log = logging.getLogger("paceline")


@dataclass
class _Record:
    """The state of `EarlyStopping`. Its fields are stored in checkpoints."""

    by: str
    best: tuple[float, ...] | None = None
    best_step: int = 0
    waited: int = 0
    """Evaluations since the best."""
    counted: int = -1
    """The highest step that has been counted."""


class EarlyStopping(RankingHook):
    """Stops every worker after `patience` evaluations in a row that beat the best by no more than `min_delta`.

    A run that has stopped stays stopped when it is run again, until `patience` is raised or `by` is changed.
    """

    chief_only = True

    def __init__(self, by: By = "-loss", *, patience: int = 5, min_delta: float = 0.0, name: str = "eval") -> None:
        super().__init__(by, name)
        positive("patience", "None" if patience is None else patience, least=0)
        if isinstance(min_delta, bool) or not isinstance(min_delta, int | float) or not min_delta >= 0:
            raise UsageError(f'min_delta is {min_delta!r}. Use a number from 0; "-" in `by` sets the direction.')
        self._patience = max(patience, 1)
        self._min_delta = min_delta
        self._record = _Record(str(self.ranking))

    @property
    def has_stopped(self) -> bool:
        """Whether `patience` has run out."""
        return self._record.waited >= self._patience

    def begin(self, session: HookSession) -> None:
        if session.optimizers and not session.global_step:
            self._record = _Record(self._record.by)  # The hook may have served another run.
        if self.has_stopped:
            if session.optimizers:
                _log.info("EarlyStopping has ended this run: %s. Raise `patience` to go on.", self._finding())
            session.request_stop()

    def after_evaluate(self, session: HookSession, name: str, scores: dict[str, Any]) -> None:
        super().after_evaluate(session, name, scores)
        if name != self.name or self.has_stopped:
            return
        rank = self.ranking.rank(scores)
        record = self._record
        step = session.scored_step
        if rank is not None and self._improves(rank):
            record.best, record.best_step, record.waited = rank, step, 0
        elif step > record.counted:  # A restart or a rollback scores some steps again.
            record.waited += 1
        record.counted = max(record.counted, step)
        if self.has_stopped:
            _log.info("Stopping early at step %d: %s.", step, self._finding())
            session.request_stop()

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._record)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["by"] == self._record.by:
            self._record = _Record(**state)

    def _improves(self, rank: tuple[float, ...]) -> bool:
        best = self._record.best
        return best is None or (rank[0] > best[0] + self._min_delta if self._min_delta else rank > best)

    def _finding(self) -> str:
        record = self._record
        since = "gave no number" if record.best is None else f"did not beat step {record.best_step}"
        return f"{record.waited} evaluation{'s' * (record.waited > 1)} in a row {since} by {record.by}"
