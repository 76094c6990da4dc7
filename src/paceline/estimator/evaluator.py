"""The evaluator task: it scores the checkpoints of one training call of the workers."""

import secrets
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from paceline.errors import CheckpointError, ClusterError, PacelineWarning
from paceline.estimator.notes import CallNotes, Topic, read_evaluator_state, write_evaluator_state
from paceline.estimator.training_watcher import TrainingWatcher
from paceline.hooks import EarlyStopping
from paceline.hooks.base import Hook
from paceline.session.session import Session
from paceline.settings import Settings
from paceline.storage.archive import Archive
from paceline.storage.manifest import Manifest
from paceline.tensors import tree
from paceline.timer import Timer

_BACKLOG = 4
"""An evaluator that is slower than the training skips checkpoints, to stay within this many of the newest."""


@dataclass
class Scoring:
    """What the evaluator scores checkpoints with, and how often."""

    open: Callable[[str, str], Session]
    """Takes the directory and a checkpoint's URL, and opens a session with `hooks` that reads it."""
    data: Any
    batch_size: int | None
    every_steps: int | None
    hooks: list[Hook]


class Evaluator:
    """Scores checkpoints as they appear, and sends the workers its heartbeat, an early stop and the final scores."""

    def __init__(self, watcher: TrainingWatcher, notes: CallNotes, scoring: Scoring) -> None:
        self._watcher = watcher
        self._notes = notes
        self._scoring = scoring
        self._scores: dict[str, Any] = {}
        self._step: int | None = None
        """The last that was scored, by this process or the one before."""
        self._backlog = _BACKLOG
        self._heartbeats = Timer(None, min(1.0, Settings.read().patience / 4))

    def run(self) -> dict[str, Any]:
        """Scores checkpoints until the workers' call has ended, and gives the scores of the last."""
        watcher = self._watcher
        while True:
            manifests = watcher.look()
            if watcher.training:
                self._heartbeat()
                if self._step is None and (scores := self._resume(manifests)):
                    return scores
                is_final = watcher.is_final(manifests)
                if is_final and self._scores.get("global_step") == manifests[0].step:
                    self._post("scores", tree.dumps(self._scores))
                    return self._scores
                if due := self._due(manifests) or manifests[:is_final]:
                    self._score(due[0], is_last=is_final and due[0] is manifests[0])
                    continue
            watcher.pause()

    def _resume(self, manifests: list[Manifest]) -> dict[str, Any] | None:
        """Gives the call's scores, if an earlier process got that far."""
        if self._notes.is_reachable() and (note := self._notes.read("scores")):
            scores: dict[str, Any] = tree.loads(note)
            return scores
        self._post("alive", secrets.token_bytes(8))
        step = read_evaluator_state(self._watcher.store, self._scoring.hooks)
        self._step = min(step, manifests[0].step if manifests else 0)
        if any(isinstance(hook, EarlyStopping) and hook.has_stopped for hook in self._scoring.hooks):
            self._post("stop")
        return None

    def _due(self, manifests: list[Manifest]) -> list[Manifest]:
        due = []
        step = self._step or 0
        every = self._scoring.every_steps or 1
        for manifest in reversed(manifests):
            if not manifest.anchor and manifest.step // every > step // every:
                due.append(manifest)
                step = manifest.step
        return due[-self._backlog :]

    def _score(self, manifest: Manifest, is_last: bool) -> None:
        store = self._watcher.store
        scoring = self._scoring
        archive = Archive(store)
        try:
            session = scoring.open(store, archive.path(manifest.name))
        except CheckpointError as error:
            if all(other.name != manifest.name for other in archive.manifests()):
                self._backlog = 1  # It was pruned. The newest will last the longest.
                return
            if is_last:
                raise
            warnings.warn(f"The evaluator skips step {manifest.step}. {error}", PacelineWarning, stacklevel=2)
            self._step = manifest.step
            return
        with session, session.model.register_forward_pre_hook(lambda *_: self._heartbeat()):
            self._scores = session.evaluate(scoring.data, scoring.batch_size) | {"global_step": manifest.step}
            stop = session.should_stop
        self._step = manifest.step
        self._backlog = _BACKLOG
        write_evaluator_state(store, manifest.step, scoring.hooks)
        if stop:
            self._post("stop")

    def _heartbeat(self) -> None:
        if self._heartbeats.is_due(0):
            self._post("alive", secrets.token_bytes(8))

    def _is_awaited(self) -> bool:
        training = self._watcher.training
        return training is not None and training.awaits_evaluator and self._notes.is_reachable()

    def _post(self, topic: Topic, note: bytes = b"yes") -> None:
        # Workers that do not await it evaluate for themselves, and their coordinator may have gone.
        if self._is_awaited():
            with suppress(ClusterError):
                self._notes.post(topic, note)
