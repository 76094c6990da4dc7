"""A Keras script on an evaluator task, and the workers' side of that. The whole job is one training call."""

from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

from paceline.cluster import Cluster
from paceline.errors import ClusterError, UsageError
from paceline.estimator.evaluator import Evaluator, Scoring
from paceline.estimator.evaluator_client import EvaluatorClient, await_scores
from paceline.estimator.goal import Goal
from paceline.estimator.notes import CallNotes, TrainingRecord
from paceline.estimator.session_factory import listed, listening, with_defaults
from paceline.estimator.training import TrainingCall
from paceline.estimator.training_watcher import TrainingWatcher
from paceline.hooks import Log, Summaries
from paceline.session.session import Session
from paceline.session.setup import directory_url
from paceline.settings import Settings
from paceline.storage.folder import Folder, attempt
from paceline.tensors import tree
from paceline.timer import Timer

_WHOLE_JOB = Goal(None, None, None)
_HISTORIES = "keras-histories.state"
_KEPT_HISTORIES = 64

FitHistory = tuple[list[int], dict[str, list[Any]]]
"""The `epoch` and the `history` of Keras's History."""


def _begin_call(cluster: Cluster, directory: Any) -> tuple[str, int, CallNotes]:
    """Numbers a job as every task does, among the script's other jobs and its Estimators' calls."""
    url = directory_url(directory, Settings.read().folder)
    assert url is not None
    TrainingCall.calls[url] += 1
    return url, TrainingCall.calls[url], CallNotes(cluster, TrainingCall.calls.total())


class EvaluatorFeed(EvaluatorClient):
    """On the workers of a job with a directory. For a listed evaluator, it saves whenever `fit` has validated."""

    def __init__(self, cluster: Cluster, directory: Any) -> None:
        _, call, self._call_notes = _begin_call(cluster, directory)
        self._is_listed = cluster.has_evaluator
        self._histories: dict[int, FitHistory] = {}
        super().__init__(TrainingRecord(call, _WHOLE_JOB, self._is_listed), self._call_notes, Timer(None, None))

    def after_evaluate(self, session: Any, name: str, scores: dict[str, Any]) -> None:
        if self._is_listed and name == "validation":
            session.request_save()

    def note_history(self, fit: int, history: FitHistory) -> None:
        """Keeps it for the evaluator, whose script may read it as the workers' does."""
        self._histories[fit] = history
        self._histories.pop(fit - _KEPT_HISTORIES, None)

    def finish(self, session: Session) -> None:
        """Closes the session, and on the chief waits until a listed evaluator has scored the last checkpoint."""
        if not self._call_notes.read("ended"):
            with attempt(f"write {session.store}/{_HISTORIES}"):
                Folder.at(str(session.store)).replace(_HISTORIES, tree.dumps(self._histories))
        self.announce_end(session)
        session.close()
        if self._is_listed and session.is_chief:
            await_scores(self._call_notes, session.global_step)

    def close(self) -> None:
        """Drops the connection to the coordinator."""
        self._call_notes.close()


class JobWatcher:
    """On the evaluator: follows the workers' job, whose options it is given, and scores its checkpoints."""

    def __init__(self, cluster: Cluster, options: Mapping[str, Any]) -> None:
        if options.get("directory") is None:
            raise UsageError(
                "This task is the job's evaluator, which scores checkpoints, and the job writes none. "
                'Pass distribute(model, directory="runs/name"), or run without an evaluator.'
            )
        url, call, self._notes = _begin_call(cluster, options["directory"])
        self._watcher = TrainingWatcher(url, call, _WHOLE_JOB, self._notes)
        hooks = with_defaults(listed(options.get("hooks")), (Log, Summaries))
        self._hooks = listening(hooks, "after_evaluate", "with_scores")
        self._histories: dict[int, FitHistory] = {}

    @property
    def store(self) -> str:
        """A URL by which this task reaches the directory."""
        return self._watcher.store

    def follow(self, validation: Any, open_reader: Callable[..., Any]) -> None:
        """Returns once the workers have closed their job. `open_reader` opens a session that can score `validation`."""

        def reader(directory: str, checkpoint: str) -> Any:
            return open_reader(directory=directory, checkpoint=checkpoint, hooks=self._hooks)

        with closing(self._notes):
            if validation is not None:
                Evaluator(self._watcher, self._notes, Scoring(reader, validation, None, None, self._hooks)).run()
            else:
                self._watcher.wait_for_end()
                with suppress(ClusterError):
                    if self._notes.is_reachable():
                        self._notes.post("scores", tree.dumps({}))
        with attempt(f"read {self.store}/{_HISTORIES}"):
            saved = Folder.at(self.store).read(_HISTORIES)
        self._histories = tree.loads(saved) if saved else {}

    def history(self, fit: int) -> FitHistory:
        """What the workers' `fit` of this number returned, or if that is not known, their last."""
        return self._histories.get(fit) or (self._histories[max(self._histories)] if self._histories else ([], {}))
