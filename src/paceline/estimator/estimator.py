"""The Estimator: each of its calls is one Session on a new model."""

import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, ClassVar

from torch import nn
from torch.utils.data import DataLoader

from paceline.checkpoint.export import export
from paceline.checkpoint.select import Which, locate
from paceline.cluster import Cluster
from paceline.coordinator.job_notes import JobNotes
from paceline.errors import UsageError
from paceline.estimator.goal import Goal
from paceline.estimator.session_factory import ModelFunction, SessionFactory, listed, listening, with_defaults
from paceline.estimator.training import TrainingCall, Validation
from paceline.hooks import Log, Summaries
from paceline.hooks.base import Hook
from paceline.hooks.ranking import RankingHook
from paceline.session.session import Session
from paceline.session.setup import directory_url
from paceline.settings import Settings
from paceline.storage.folder import Folder, Location
from paceline.storage.manifest import CHECKPOINTS


class _Superseded(Exception):
    """Thrown into a prediction that was left unfinished, as only one session can be open."""


class Estimator:
    """Trains, evaluates, predicts and exports the model that `model_fn(params)` describes. See docs/estimator.md.

    estimator = Estimator(lambda params: dict(model=..., optimizer=..., loss=...), "runs/net")
    scores = estimator.train_and_evaluate(train, valid, 32, max_steps=5_000, every_steps=500, hooks=[KeepBest()])
    estimator.export("net.safetensors", checkpoint="best")
    """

    _predicting: ClassVar["weakref.WeakSet[Generator[Any, None, None]]"] = weakref.WeakSet()

    def __init__(self, model_fn: ModelFunction, directory: Location, *, params: Any = None, **options: Any) -> None:
        self.cluster: Cluster = options.pop("cluster", None) or Cluster.detect()
        self.directory = _resolved(directory)
        self.params = {} if params is None else params
        self._directory = self.directory
        """As this task reaches it, which differs on an evaluator that shares no disk with the workers."""
        self._session_number: int | None = None
        """Of its latest Session. The job may have gone on to others, with other directories."""
        self._factory = SessionFactory(model_fn, self.params, options, self.cluster)
        self.is_chief = self.cluster.is_chief
        """Holds on exactly one worker after each call."""
        if self.cluster.role == "ps":
            self.cluster.serve()

    def train(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
        shuffle: bool | None = None,
        hooks: Iterable[Hook] = (),
        version: str | None = None,
    ) -> "Estimator":
        """Trains `steps` further, or until the run has reached `max_steps` or `epochs`; by default one epoch."""
        self._train(data, batch_size, shuffle, version, Goal(epochs, steps, max_steps), hooks, None)
        return self

    def train_and_evaluate(
        self,
        train: Any,
        valid: Any,
        batch_size: int | None = None,
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        valid_batch_size: int | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
        shuffle: bool | None = None,
        hooks: Iterable[Hook] = (),
        version: str | None = None,
    ) -> dict[str, Any]:
        """Like `train`, with evaluations on the way and at the end. Every task gets the last one's scores."""
        if valid_batch_size is None and not isinstance(valid, DataLoader):
            valid_batch_size = train.batch_size if batch_size is None and isinstance(train, DataLoader) else batch_size
        validation = Validation(valid, valid_batch_size, every_steps, every_seconds)
        return self._train(train, batch_size, shuffle, version, Goal(epochs, steps, max_steps), hooks, validation)

    def evaluate(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        checkpoint: Which = "latest",
        name: str = "eval",
        fn: Callable[[nn.Module, Any], Any] | None = None,
        hooks: Iterable[Hook] = (),
    ) -> dict[str, Any]:
        """The loss and the metrics of a checkpoint over every example once, and its `global_step`."""
        defaults = (Log,) if self.cluster.role == "evaluator" else (Log, Summaries)
        with self._reader(checkpoint, "after_evaluate", hooks, defaults) as session:
            scores = session.evaluate(data, batch_size, fn=fn, name=name) | {"global_step": session.global_step}
        self._note_chief(session)
        return scores

    def predict(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        checkpoint: Which = "latest",
        keys: str | Sequence[str] | None = None,
        single_examples: bool = True,
        fn: Callable[[nn.Module, Any], Any] | None = None,
        to: Location | None = None,
        hooks: Iterable[Hook] = (),
    ) -> Iterator[Any]:
        """Gives the chief the outputs in input order; every worker must iterate. With `to`, writes them at once."""
        if self.cluster.role == "evaluator":
            return iter(())
        if to is not None:
            with self._reader(checkpoint, "after_predict", hooks, (Log,)) as session:
                written = session.predict(data, batch_size, fn=fn, to=to, keys=keys, single_examples=single_examples)
            self._note_chief(session)
            return written
        if self.cluster.coordinator is None:
            locate(self._directory, checkpoint)  # So that a missing one raises here, and not at the first row.

        def rows() -> Generator[Any, None, None]:
            superseded = False
            with self._reader(checkpoint, "after_predict", hooks, (Log,)) as session:
                self._predicting.add(this())  # type: ignore[arg-type]
                try:
                    yield from session.predict(data, batch_size, fn=fn, keys=keys, single_examples=single_examples)
                except (GeneratorExit, _Superseded) as reason:  # Neither is a failure, so the session closes.
                    superseded = isinstance(reason, _Superseded)
                finally:
                    self._predicting.clear()
            self._note_chief(session)
            if superseded:
                yield None
                raise UsageError("A later call of an Estimator has ended this prediction. Read one to its end first.")

        iterator = rows()
        this = weakref.ref(iterator)
        return iterator

    def export(self, path: Location, *, checkpoint: Which = "latest", tables: bool = True, sparse: bool = False) -> str:
        """Writes a checkpoint's weights as one safetensors file, which every worker finds on return."""
        target = Folder.at(_resolved(path))
        if self.cluster.role == "evaluator":
            return target.url
        self._end_prediction()
        if self.cluster.coordinator is None:
            return export(locate(self._directory, checkpoint), target.url, tables=tables, sparse=sparse)
        with self.cluster.chief_first(), closing(JobNotes(self.cluster)) as job_notes:
            is_shared = (Folder.at(self.directory) / CHECKPOINTS).entries()
            store = (
                self.directory
                if is_shared
                else job_notes.store(self._directory, self._session_number) or self.directory
            )
            source = locate(store, checkpoint)
            key = f"estimator/export/{target.url}"
            name = f"{source.rpartition('/')[2]} {tables} {sparse}".encode()
            if job_notes.read(key) != name or not target.fs.exists(target.root):
                export(source, target.url, tables=tables, sparse=sparse)
                job_notes.post(key, name)
        return target.url

    def _train(
        self,
        data: Any,
        batch_size: int | None,
        shuffle: bool | None,
        version: str | None,
        goal: Goal,
        hooks: Iterable[Hook],
        validation: Validation | None,
    ) -> dict[str, Any]:
        self._end_prediction()
        call = TrainingCall(self._factory, self._directory, goal, listed(hooks), validation)
        scores = call.run(data, batch_size, shuffle, version)
        self._directory = call.directory
        self.is_chief = call.is_chief
        self._session_number = call.session_number
        return scores

    def _reader(self, checkpoint: Which, event: str, hooks: Iterable[Hook], defaults: Iterable[type[Hook]]) -> Session:
        self._end_prediction()
        keywords = self._factory.keywords()
        # A KeepBest that was meant for training must not rank the scores of a test set.
        standing = [hook for hook in listening(keywords["hooks"], event) if not isinstance(hook, RankingHook)]
        every_hook = with_defaults([*standing, *listed(hooks)], defaults)
        return self._factory.reader(keywords, self._directory, checkpoint, every_hook)

    def _note_chief(self, session: Session) -> None:
        self._session_number = session.number
        self.is_chief = session.is_chief and self.cluster.role == "worker"

    def _end_prediction(self) -> None:
        for rows in list(self._predicting):
            with suppress(ValueError):  # It is running, and called us: the Session says that one is open.
                rows.throw(_Superseded())


def _resolved(location: Location) -> str:
    return directory_url(location, Settings.read().folder) or Folder.at(location).url  # The latter refuses None.
