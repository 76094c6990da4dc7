"""Keeps the weights that scored best."""

import warnings
from typing import Any

from torch import nn
from torch.optim.swa_utils import AveragedModel

from paceline.checkpoint import best
from paceline.checkpoint.contents import Contents
from paceline.checkpoint.frozen import FrozenWriter, frozen_names
from paceline.checkpoint.tables import weights_of
from paceline.errors import CheckpointError, PacelineWarning, UsageError
from paceline.hooks.base import HookSession
from paceline.hooks.ranking import By, RankingHook
from paceline.hooks.values import scalars
from paceline.storage.retention import Retention


class KeepBest(RankingHook):
    """Saves the evaluated weights whenever their scores are among the `keep` best of the run.

    Higher wins, "-" before a name reverses that, and a tuple breaks ties: `KeepBest(("dice", "-error"))`.
    A function gets the scores, and returns a number or a tuple.
    """

    def __init__(self, by: By = "-loss", *, keep: int | None = 1, name: str = "eval") -> None:
        super().__init__(by, name)
        self._keep = Retention(keep).keep
        self._frozen_writer = FrozenWriter()

    def begin(self, session: HookSession) -> None:
        if session.store is None:
            raise UsageError('KeepBest has nowhere to save. Give the Session a directory="runs/name".')
        best.rivals(session.store, self.name, str(self.ranking))  # Refuses now, and not at the first evaluation.

    def with_scores(self, session: HookSession, name: str, scores: dict[str, Any], model: nn.Module, step: int) -> None:
        if name != self.name or (rank := self.ranking.rank(scores)) is None:
            return
        if isinstance(model, AveragedModel) and model is not session.model:
            model = model.module
        contents = Contents(step, weights_of(model), {}, frozen_names(model))
        assert session.store is not None
        try:
            by = str(self.ranking)
            best.offer(session.store, name, contents, scalars(scores), rank, by, self._keep, self._frozen_writer)
        except CheckpointError as error:
            # As with any checkpoint during training: stopping would lose more than this.
            warnings.warn(f"The best checkpoint of step {step} was not saved. {error}", PacelineWarning, stacklevel=2)
