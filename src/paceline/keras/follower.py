"""What `distribute` returns on an evaluator task, which runs the workers' script and trains nothing."""

from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from types import TracebackType
from typing import Any

import keras
from paceline.cluster import Cluster
from paceline.keras import checks, inference
from paceline.keras.data import Reader
from paceline.keras.evaluator import JobWatcher
from paceline.keras.fitting import FitValidation
from paceline.keras.job import KerasJob
from paceline.keras.session import KerasSession
from paceline.session.session import is_clean_exit


class EvaluatorJob(KerasJob):
    """Its first call that would train follows the workers until they close their job. Then it has their weights."""

    def __init__(self, model: Any, cluster: Cluster, local_data: bool, options: Mapping[str, Any]) -> None:
        checks.check_options(options)
        self._cluster = cluster
        self._watcher = JobWatcher(cluster, options)
        self._alone = {"cluster": Cluster.detect({}, ())} | ({"seed": options["seed"]} if "seed" in options else {})
        self._has_followed = False
        super().__init__(model, "allreduce", local_data, self._alone)

    def predict(
        self, x: Any, batch_size: int | None = None, verbose: Any = "auto", steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:  # fmt: skip
        with closing(self._reader(x, batch_size=batch_size, steps=steps)) as reader, self.session.inside():
            return inference.without_rows(self.session, reader)

    def train_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, class_weight: Any = None, return_dict: bool = False
    ) -> Any:
        self._follow(None)
        return self.evaluate(x, y, verbose=0, sample_weight=sample_weight, steps=1, return_dict=return_dict)

    @property
    def should_stop(self) -> bool:
        return self._has_followed

    @property
    def is_chief(self) -> bool:
        return False

    @property
    def cluster(self) -> Cluster:
        return self._cluster

    def save(self) -> str:
        return ""

    def close(self) -> None:
        self._follow(None)
        super().close()

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, at: TracebackType | None) -> None:
        self.close() if is_clean_exit(error) else super().__exit__(kind, error, at)

    def _fit(
        self, open_data: Callable[[], Reader], validation: FitValidation | None, epochs: range, callbacks: Any,
        verbose: Any,
    ) -> Any:  # fmt: skip
        self._follow(validation)
        self._fits += 1
        self.model.history = history = keras.callbacks.History()
        history.set_model(self.model)
        history.epoch, history.history = self._watcher.history(self._fits)
        return history

    def _follow(self, validation: FitValidation | None) -> None:
        if not self._has_followed:
            self._has_followed = True
            self.session.close()
            self._watcher.follow(validation, partial(self._open, _validate))
            self._open(inference.evaluate_for_hook, directory=self._watcher.store, checkpoint="latest")

    def _open(self, evaluate: Callable[..., dict[str, Any]], **options: Any) -> KerasSession:
        self.session = KerasSession(self.model, "allreduce", self._alone | options, evaluate)
        return self.session


def _validate(session: KerasSession, validation: FitValidation, batch_size: None, name: str) -> dict[str, Any]:
    with closing(validation.open()) as reader:
        return inference.evaluate(session, reader, None, name)
