"""What `distribute` returns: Keras's training methods, on one Session that spans every call."""

import copy
from collections.abc import Callable, Container, Mapping
from contextlib import closing
from functools import partial
from types import TracebackType
from typing import Any, Self

import keras
from paceline.cluster import Cluster
from paceline.data.randomness import derive_seed
from paceline.errors import UsageError
from paceline.keras import arrays, inference
from paceline.keras.callbacks import Callbacks
from paceline.keras.data import Reader
from paceline.keras.fitting import FitLoop, FitValidation
from paceline.keras.session import KerasSession
from paceline.keras.tally import Logs
from paceline.placement import Placement
from paceline.strategies import Strategy
from paceline.timer import positive


class KerasJob:
    """Has Keras's `fit`, `evaluate` and `predict`, for a script to call on every worker.

    Between its calls the model holds the job's weights, and can be read, saved or called as ever.
    """

    def __init__(self, model: Any, strategy: Strategy | str | None, local_data: bool, options: Mapping[str, Any]):
        if local_data not in (True, False):
            raise UsageError(f"local_data is {local_data!r}. Use True or False.")
        self.model = model
        self._is_shared = not local_data
        self.session = KerasSession(model, strategy, options, inference.evaluate_for_hook)
        """For the members of a Session that are not repeated here."""
        self._fits = self._passes = 0
        self._seed = self.session.seed
        if local_data:
            self._seed = derive_seed("own data", self._seed, self.cluster.index, self.global_step)

    def fit(
        self, x: Any = None, y: Any = None, batch_size: int | None = None, epochs: int = 1, verbose: Any = "auto",
        callbacks: Any = None, validation_split: float = 0.0, validation_data: Any = None, shuffle: Any = True,
        class_weight: Any = None, sample_weight: Any = None, initial_epoch: int = 0,
        steps_per_epoch: int | None = None, validation_steps: int | None = None,
        validation_batch_size: int | None = None, validation_freq: int | list[int] = 1, *,
        version: str | None = None,
    ) -> Any:  # fmt: skip
        """As `Model.fit`. `batch_size` counts the examples of all workers, or with `local_data` this one's.

        `version` names the data, for a later launch in the same directory to tell new data by.
        """
        positive("epochs", epochs, least=0)
        positive("initial_epoch", initial_epoch, least=0)
        if validation_split and validation_data is None:
            (x, y, sample_weight), validation_data = arrays.split(x, y, sample_weight, validation_split)
        validation = None
        if validation_data is not None:
            parts = keras.utils.unpack_x_y_sample_weight(validation_data)
            size = validation_batch_size or batch_size
            validation = FitValidation(
                lambda: self._reader(*parts, batch_size=size, steps=validation_steps), _is_due(validation_freq)
            )
            validation.open().close()  # A mistake in it must not wait for the end of an epoch.
        open_data = partial(
            self._reader, x, y, sample_weight, batch_size=batch_size, steps=steps_per_epoch, shuffle=bool(shuffle),
            class_weight=class_weight, first_pass=self._passes, training=True, version=version,
        )  # fmt: skip
        return self._fit(open_data, validation, range(initial_epoch, epochs), callbacks, verbose)

    def evaluate(
        self, x: Any = None, y: Any = None, batch_size: int | None = None, verbose: Any = "auto",
        sample_weight: Any = None, steps: int | None = None, callbacks: Any = None, return_dict: bool = False,
    ) -> Any:  # fmt: skip
        """As `Model.evaluate`. Workers that pass the same data share the work, and get the same result."""
        reader = self._reader(x, y, sample_weight, batch_size=batch_size, steps=steps)
        with closing(reader), self.session.inside():
            listeners = self._begun(callbacks, "test", verbose, reader)
            logs = inference.evaluate(self.session, reader, listeners, "eval")
            listeners.fire_all("on_test_end", logs)
        return _result(logs, return_dict)

    def predict(
        self, x: Any, batch_size: int | None = None, verbose: Any = "auto", steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:  # fmt: skip
        """As `Model.predict` on the chief; the other workers help, and get arrays without rows.

        With `local_data`, each worker gets the rows of its own data.
        """
        reader = self._reader(x, batch_size=batch_size, steps=steps)
        with closing(reader), self.session.inside():
            listeners = self._begun(callbacks, "predict", verbose, reader)
            outputs = inference.predict(self.session, reader, listeners, self._has_sharers)
            listeners.fire_all("on_predict_end", {})
        return outputs

    def train_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, class_weight: Any = None, return_dict: bool = False
    ) -> Any:
        """As `Model.train_on_batch`. The update is on the workers' batches joined, and so are the logs."""
        session = self.session
        with closing(self._reader(x, y, sample_weight, batch_size=None, steps=1, class_weight=class_weight)) as reader:
            batch = reader.next_epoch().first()
        with session.inside():
            steps = session.steps("train", lambda: batch)
            session.resume_training(together=False)
            step = session.feed(batch)
            return _result(steps.logs("train", step.tally if step.applied else None), return_dict)

    @property
    def global_step(self) -> int:
        """As `Session.global_step`."""
        return self.session.inner.global_step

    @property
    def local_step(self) -> int:
        """As `Session.local_step`."""
        return self.session.inner.local_step

    @property
    def should_stop(self) -> bool:
        """Whether the job has been asked to stop, so that `fit` trains no further."""
        return self.session.inner.should_stop

    @property
    def is_chief(self) -> bool:
        """Whether this worker is the chief now. The role moves if the chief dies."""
        return self.session.inner.is_chief

    @property
    def cluster(self) -> Cluster:
        """The job's tasks, and which of them this process is."""
        return self.session.inner.cluster

    @property
    def device(self) -> Any:
        """The PyTorch device that holds this worker's weights."""
        return self.session.device

    @property
    def strategy(self) -> Strategy:
        """How the workers combine their updates."""
        return self.session.inner.strategy

    def request_stop(self, at_step: int = 0) -> None:
        """Ends this and every later `fit`, on all workers. `model.stop_training` ends only the present one."""
        self.session.request_stop(at_step)

    def placement(self) -> Placement:
        """Each worker's device and traffic, and where each parameter lives."""
        return self.session.inner.placement()

    def state_dict(self) -> dict[str, Any]:
        """The weights as PyTorch tensors, under the keys that checkpoints have."""
        return self.session.state_dict()

    def save(self) -> str:
        """Writes a checkpoint of the job, and gives its path. For a Keras file, use `model.save`."""
        return self.session.save()

    def close(self) -> None:
        """Ends the job as leaving its `with` block does. The model keeps the final weights."""
        self.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, at: TracebackType | None) -> None:
        self.session.__exit__(kind, error, at)

    @property
    def _has_sharers(self) -> bool:
        """Whether other workers may read the same data."""
        return self._is_shared and self.cluster.coordinator is not None

    def _fit(
        self, open_data: Callable[[], Reader], validation: FitValidation | None, epochs: range, callbacks: Any,
        verbose: Any,
    ) -> Any:  # fmt: skip
        session = self.session
        with closing(open_data()) as reader, session.inside():
            listeners = Callbacks(session, callbacks, "train", verbose=verbose, epochs=epochs.stop, steps=reader.steps)
            self._fits += 1
            try:
                history = FitLoop(session, reader, listeners, validation, self._fits, self._is_shared).run(epochs)
            finally:
                self._passes = reader.number + 1
        if session.evaluator:
            session.evaluator.note_history(self._fits, (list(history.epoch), copy.deepcopy(history.history)))
        return history

    def _reader(self, *parts: Any, **options: Any) -> Reader:
        self.session.check_open()
        # Under one seed, workers that bring the same validation data find that they can share it.
        seed = self._seed if options.get("training") else self.session.seed
        return Reader(
            *parts, seed=seed, is_shared=self._has_sharers, persistent=self.session.persistent_loaders, **options
        )

    def _begun(self, given: Any, kind: str, verbose: Any, reader: Reader) -> Callbacks:
        callbacks = Callbacks(self.session, given, kind, verbose=verbose, epochs=1, steps=reader.steps)
        callbacks.begin()
        if self.is_chief:
            callbacks.begin_on_chief()
        return callbacks


def _is_due(frequency: Any) -> Callable[[int], bool]:
    if isinstance(frequency, Container) and not isinstance(frequency, str):
        return lambda epoch: epoch + 1 in frequency
    positive("validation_freq", frequency)
    return lambda epoch: bool((epoch + 1) % frequency == 0)


def _result(logs: Logs, return_dict: bool) -> Any:
    values = list(logs.values())
    return logs if return_dict else values[0] if len(values) == 1 else values
