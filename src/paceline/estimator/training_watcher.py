"""How an evaluator task follows one training call of the workers, through the directory and the job notes."""

import logging
import time

import psutil

from paceline.errors import ClusterError, JobError
from paceline.estimator.goal import Goal
from paceline.estimator.notes import POLL_SECONDS, CallNotes, TrainingRecord
from paceline.settings import Settings
from paceline.storage.archive import Archive
from paceline.storage.folder import Folder
from paceline.storage.manifest import Manifest

_log = logging.getLogger("paceline")
_STORE_POLL_SECONDS = 5.0


class TrainingWatcher:
    """Knows how the workers' call stands, and gives up on workers that have gone."""

    def __init__(self, directory: str, call: int, goal: Goal, notes: CallNotes) -> None:
        self.store = directory
        self._call = call
        self._goal = goal
        self._notes = notes
        self.training: TrainingRecord | None = None
        """The workers' record, once it is known to be this job's."""
        self._has_begun = False
        self._settings = Settings.read()
        self._sign: object = None
        self._since = time.monotonic()
        self._notice = 3 * self._settings.lease

    @property
    def final_step(self) -> int | None:
        """The step that the last checkpoint will have reached, once the call has ended."""
        if self.training is None:
            return None
        return 0 if self.training.call > self._call else self.training.final_step

    def look(self) -> list[Manifest]:
        """Reads how the call stands now, and gives the checkpoints, newest first."""
        if not self._has_begun and self._notes.is_reachable() and self._notes.read("begun"):
            assert self._notes.job_notes is not None
            # The workers have written the file by now, so a host that lacks it shares no disk with them.
            if store := self.store if TrainingRecord.read(self.store) else self._notes.job_notes.store(self.store):
                self._has_begun = True
                self.store = store
        training = TrainingRecord.read(self.store)
        archive = Archive(self.store)
        self.training = training if training and self._is_ours(training) else None
        if self.training and self.training.failure:
            raise JobError(f"The workers' training has failed. {self.training.failure}")
        manifests = archive.manifests()
        # A running job rewrites its record, however long its steps take.
        if (sign := (training, manifests[:1], archive.read_record())) != self._sign:
            self._sign, self._since = sign, time.monotonic()
        return manifests

    def is_final(self, manifests: list[Manifest]) -> bool:
        """Whether the call has ended, and the newest of `manifests` is its last checkpoint."""
        return self.final_step is not None and bool(manifests) and manifests[0].step >= self.final_step

    def pause(self) -> None:
        """Sleeps until the next look. Raises ClusterError once the workers have been silent for too long."""
        quiet = time.monotonic() - self._since
        if quiet > self._notice:
            _log.info("The evaluator has waited %.0f s for the workers to write to %s.", quiet, self.store)
            self._notice *= 2
        if quiet > self._settings.patience and not self._notes.is_reachable():
            training = TrainingRecord.read(self.store)
            if self._has_begun or training is None or training.final_step is None:
                raise ClusterError(
                    f"The evaluator has seen no sign of the workers in {self.store} for {quiet:.0f} s. See their "
                    "output, and give every task the same directory; PACELINE_PATIENCE sets this wait."
                )
            self._has_begun = True
            self._call = training.call  # They finished before this task started.
        time.sleep(POLL_SECONDS if Folder.at(self.store).is_local or self._notes.job_notes else _STORE_POLL_SECONDS)

    def wait_for_end(self) -> None:
        """Returns once the call's last checkpoint has been written."""
        while not self.is_final(self.look()):
            self.pause()

    def _is_ours(self, training: TrainingRecord) -> bool:
        """As against an earlier job's, whose end would make the evaluator leave before the workers begin."""
        if training.call < self._call:
            return False
        if self._has_begun:
            return True
        if training.awaits_evaluator:
            return False
        nothing_to_add = training.goal == self._goal and self._goal.steps is None and not training.failure
        return (nothing_to_add and not self._notes.job_notes) or training.time > psutil.Process().create_time()
