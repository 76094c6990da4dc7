"""The evaluator task: it follows one training call of the workers, and scores their checkpoints."""

import logging
import secrets
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from paceline.errors import CheckpointError, ClusterError, JobError, PacelineWarning
from paceline.estimator.goal import Goal
from paceline.estimator.notes import POLL_SECONDS, Notes, Topic, Training, read_verdict, write_verdict
from paceline.hooks import EarlyStopping
from paceline.session.hook import Hook
from paceline.session.session import Session
from paceline.session.timer import Timer
from paceline.settings import Settings
from paceline.storage.archive import Archive
from paceline.storage.folder import Folder
from paceline.storage.manifest import Manifest
from paceline.tensors import tree

_log = logging.getLogger("paceline")
_BACKLOG = 4
"""An evaluator that is slower than the training skips checkpoints, to stay within this many of the newest."""
_STORE_POLL_SECONDS = 5.0


@dataclass
class Scoring:
    open: Callable[[str, str], Session]
    """A session with `hooks` that reads one checkpoint; of the directory and the checkpoint's URL."""
    data: Any
    batch_size: int | None
    every_steps: int | None
    hooks: list[Hook]


class Follower:
    """Knows how the workers' call stands, and gives up on workers that have gone."""

    def __init__(self, directory: str, call: int, goal: Goal, notes: Notes) -> None:
        self.store, self._call, self._goal, self._notes = directory, call, goal, notes
        self.training: Training | None = None
        """Once it is known to be this job's."""
        self._has_begun = False
        self._settings = Settings.read()
        self._sign: object = None
        self._since, self._notice = time.monotonic(), 3 * self._settings.lease

    @property
    def final_step(self) -> int | None:
        """The step that the last checkpoint will have reached, once the call has ended."""
        if self.training is None:
            return None
        return 0 if self.training.call > self._call else self.training.final_step

    def look(self) -> list[Manifest]:
        """The checkpoints, newest first."""
        if not self._has_begun and self._notes.is_reachable() and self._notes.read("begun"):
            assert self._notes.board is not None
            # The workers have written the file by now, so a host that lacks it shares no disk with them.
            if store := self.store if Training.read(self.store) else self._notes.board.store(self.store):
                self._has_begun, self.store = True, store
        training, archive = Training.read(self.store), Archive(self.store)
        self.training = training if training and self._is_ours(training) else None
        if self.training and self.training.failure:
            raise JobError(f"The workers' training has failed. {self.training.failure}")
        manifests = archive.manifests()
        # A running job rewrites its record, however long its steps take.
        if (sign := (training, manifests[:1], archive.read_record())) != self._sign:
            self._sign, self._since = sign, time.monotonic()
        return manifests

    def is_final(self, manifests: list[Manifest]) -> bool:
        return self.final_step is not None and bool(manifests) and manifests[0].step >= self.final_step

    def pause(self) -> None:
        quiet = time.monotonic() - self._since
        if quiet > self._notice:
            _log.info("The evaluator has waited %.0f s for the workers to write to %s.", quiet, self.store)
            self._notice *= 2
        if quiet > self._settings.patience and not self._notes.is_reachable():
            training = Training.read(self.store)
            if self._has_begun or training is None or training.final_step is None:
                raise ClusterError(
                    f"The evaluator has seen no sign of the workers in {self.store} for {quiet:.0f} s. See their "
                    "output, and give every task the same directory; PACELINE_PATIENCE sets this wait."
                )
            self._has_begun, self._call = True, training.call  # They finished before this task started.
        time.sleep(POLL_SECONDS if Folder.at(self.store).is_local or self._notes.board else _STORE_POLL_SECONDS)

    def _is_ours(self, training: Training) -> bool:
        """As against an earlier job's, whose end would make the evaluator leave before the workers begin."""
        if training.call < self._call:
            return False
        if self._has_begun:
            return True
        if training.awaits_evaluator:
            return False
        nothing_to_add = training.goal == self._goal and self._goal.steps is None and not training.failure
        return (nothing_to_add and not self._notes.board) or training.time > psutil.Process().create_time()


def wait_for_end(follower: Follower) -> None:
    while not follower.is_final(follower.look()):
        follower.pause()


class Evaluator:
    def __init__(self, follower: Follower, notes: Notes, scoring: Scoring) -> None:
        self._follower, self._notes, self._scoring = follower, notes, scoring
        self._scores: dict[str, Any] = {}
        self._step: int | None = None
        """The last that was scored, by this process or the one before."""
        self._backlog = _BACKLOG
        self._beats = Timer(None, min(1.0, Settings.read().patience / 4))

    def run(self) -> dict[str, Any]:
        """The scores of the last checkpoint."""
        follower = self._follower
        while True:
            manifests = follower.look()
            if follower.training:
                self._beat()
                if self._step is None and (scores := self._resume(manifests)):
                    return scores
                is_final = follower.is_final(manifests)
                if is_final and self._scores.get("global_step") == manifests[0].step:
                    self._tell("scores", tree.dumps(self._scores))
                    return self._scores
                if due := self._due(manifests) or manifests[:is_final]:
                    self._score(due[0], is_last=is_final and due[0] is manifests[0])
                    continue
            follower.pause()

    def _resume(self, manifests: list[Manifest]) -> dict[str, Any] | None:
        """Gives the call's scores, if an earlier process got that far."""
        if self._notes.is_reachable() and (note := self._notes.read("scores")):
            scores: dict[str, Any] = tree.loads(note)
            return scores
        self._tell("alive", secrets.token_bytes(8))
        step = read_verdict(self._follower.store, self._scoring.hooks)
        self._step = min(step, manifests[0].step if manifests else 0)
        if any(isinstance(hook, EarlyStopping) and hook.has_stopped for hook in self._scoring.hooks):
            self._tell("stop")
        return None

    def _due(self, manifests: list[Manifest]) -> list[Manifest]:
        due, step, every = [], self._step or 0, self._scoring.every_steps or 1
        for manifest in reversed(manifests):
            if not manifest.anchor and manifest.step // every > step // every:
                due.append(manifest)
                step = manifest.step
        return due[-self._backlog :]

    def _score(self, manifest: Manifest, is_last: bool) -> None:
        store, scoring = self._follower.store, self._scoring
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
        with session, session.model.register_forward_pre_hook(lambda *_: self._beat()):
            self._scores = session.evaluate(scoring.data, scoring.batch_size) | {"global_step": manifest.step}
            stop = session.should_stop
        self._step, self._backlog = manifest.step, _BACKLOG
        write_verdict(store, manifest.step, scoring.hooks)
        if stop:
            self._tell("stop")

    def _beat(self) -> None:
        if self._beats.is_due(0):
            self._tell("alive", secrets.token_bytes(8))

    def _is_awaited(self) -> bool:
        training = self._follower.training
        return training is not None and training.awaits_evaluator and self._notes.is_reachable()

    def _tell(self, topic: Topic, note: bytes = b"yes") -> None:
        # Workers that do not await it judge for themselves, and their coordinator may have gone.
        if self._is_awaited():
            with suppress(ClusterError):
                self._notes.post(topic, note)
