"""Calls Keras's callbacks: most on every worker, and those that write files or draw on the chief."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

import keras
from keras import callbacks as kinds
from paceline.errors import UsageError
from paceline.keras.session import KerasSession
from paceline.keras.tally import Logs

_WRITERS = tuple(
    getattr(kinds, name)
    for name in ("CSVLogger", "ModelCheckpoint", "OrbaxCheckpoint", "RemoteMonitor", "TensorBoard")
    if hasattr(kinds, name)
)
_SECONDS_BETWEEN_DRAWS = 0.05


class Callbacks:
    """The callbacks of one call of fit, evaluate or predict, whose `kind` is "train", "test" or "predict"."""

    def __init__(self, session: KerasSession, given: Any, kind: str, **params: Any) -> None:
        self._session = session
        self._kind = kind
        self.params = params
        listed = list(given.callbacks) if isinstance(given, kinds.CallbackList) else keras.tree.flatten(given or [])
        for callback in listed:
            _check(callback, bool(session.mirror.tables))
        self.history = next((c for c in listed if isinstance(c, kinds.History)), None) or kinds.History()
        self._bar = next((c for c in listed if isinstance(c, kinds.ProgbarLogger)), None)
        if self._bar is None and params["verbose"] != 0:
            self._bar = kinds.ProgbarLogger()
        listed = [callback for callback in listed if callback is not self.history and callback is not self._bar]
        self.on_chief = [c for c in listed if getattr(c, "chief_only", isinstance(c, _WRITERS))]
        self.everywhere = [c for c in listed if not any(c is other for other in self.on_chief)]
        self._listeners = {of: [c for c in listed if _has_batch_methods(c, of)] for of in ("train", "test", "predict")}
        self.has_batch_callbacks = bool(self._listeners[kind])
        self._began_on_chief = False
        self._epoch: int | None = None
        self._chiefs_epoch: int | None = None
        self._has_earlier_epochs = False
        self._drawn = 0.0
        self._rates: list[float | None] | None = None
        """As the callbacks set them when the epoch began, if they did."""

    def __bool__(self) -> bool:
        return bool(self.everywhere or self.on_chief)

    def begin(self) -> None:
        """Begins the callbacks that run on every worker."""
        self._attach(self.everywhere)
        self.fire(self.everywhere, f"on_{self._kind}_begin", {})

    def begin_epoch(self, epoch: int) -> None:
        """Tells the callbacks that run on every worker. The chief's are told by `begin_on_chief`."""
        self._has_earlier_epochs = self._epoch is not None
        self._epoch = epoch
        compiled = self._session.compiled
        before = compiled and compiled.rates()
        self.fire(self.everywhere, "on_epoch_begin", epoch, {})
        self._rates = compiled.rates() if compiled and compiled.rates() != before else None

    def set_rates_again(self) -> None:
        """An earlier launch's state has replaced the rate that `begin_epoch` set, before the epoch's first step."""
        if schedulers := [c for c in self.everywhere if isinstance(c, kinds.LearningRateScheduler)]:
            self.fire(schedulers, "on_epoch_begin", self._epoch, {})
        elif self._rates and self._session.compiled:
            self._session.compiled.set_rates(self._rates)

    def begin_on_chief(self) -> None:
        """Begins the chief's callbacks, which a resumed run or a new chief does in the middle of a fit."""
        if not self._began_on_chief:
            self._began_on_chief = True
            self._attach([*self.on_chief, *([self._bar] if self._bar else [])])
            logs = [c for c in self.on_chief if isinstance(c, kinds.CSVLogger) and not c.append]
            for log in logs:
                log.append = self._has_earlier_epochs
            try:
                self.fire_on_chief(f"on_{self._kind}_begin", {})
            finally:
                for log in logs:
                    log.append = False
        if self._chiefs_epoch != self._epoch:
            self._chiefs_epoch = self._epoch
            self.fire_on_chief("on_epoch_begin", self._epoch, {})

    def fire(self, callbacks: list[Any], event: str, *arguments: Any) -> None:
        """Calls the method `event` of each of `callbacks`, with the Keras model's variables up to date."""
        if callbacks:
            self._session.leave()
            for callback in callbacks:
                getattr(callback, event)(*arguments)
            self._session.enter()

    def fire_on_chief(self, event: str, *arguments: Any) -> None:
        """Calls the chief's callbacks and the progress bar, if they have begun on this worker."""
        if self._began_on_chief:
            self.fire(self.on_chief, event, *arguments)
            if self._bar:
                getattr(self._bar, event)(*arguments)

    def fire_all(self, event: str, *arguments: Any) -> None:
        """Calls the callbacks of every worker, and then the chief's."""
        self.fire(self.everywhere, event, *arguments)
        self.fire_on_chief(event, *arguments)

    def begin_batch(self, kind: str, number: int) -> None:
        """Calls the callbacks that have a method for batches."""
        if self._listeners[kind]:
            self.fire(self._listening(kind), f"on_{kind}_batch_begin", number, {})

    def end_batch(self, kind: str, number: int, make_logs: Callable[[], Logs]) -> None:
        """As `begin_batch`, and draws the progress bar. Logs cost a backend call, so they are made only if used."""
        listening = self._listening(kind)
        draws = self._bar and self._began_on_chief and kind == self._kind and self.params["verbose"] != 2
        draws = draws and time.monotonic() - self._drawn > _SECONDS_BETWEEN_DRAWS
        logs = make_logs() if listening or draws else {}
        self.fire(listening, f"on_{kind}_batch_end", number, logs)
        if draws:
            self._drawn = time.monotonic()
            getattr(self._bar, f"on_{kind}_batch_end")(number, logs)
        elif self._bar and kind == self._kind:
            self._bar.seen = number + 1

    def _listening(self, kind: str) -> list[Any]:
        leads = self._began_on_chief and self._session.is_chief
        return [c for c in self._listeners[kind] if leads or not any(c is other for other in self.on_chief)]

    def _attach(self, callbacks: list[Any]) -> None:
        for callback in callbacks:
            callback.set_model(self._session.keras_model)
            callback.set_params(self.params)


def plain(logs: Logs) -> Logs:
    """`logs` with numbers and NumPy arrays in place of the backend's tensors, which callbacks may have added."""

    def convert(value: Any) -> Any:
        if not hasattr(value, "shape"):
            return value
        array = np.asarray(keras.ops.convert_to_numpy(value))
        return array.item() if array.ndim == 0 else array

    return {name: convert(value) for name, value in logs.items()}


def _check(callback: Any, has_tables: bool) -> None:
    if not isinstance(callback, kinds.Callback):
        raise UsageError(f"{callback!r} is not a Keras callback. Pass Paceline's hooks to distribute(hooks=[...]).")
    if isinstance(callback, kinds.BackupAndRestore):
        raise UsageError(
            "BackupAndRestore would restore each worker by itself. Leave it out, and pass "
            'distribute(directory="runs/name"), which resumes at the very batch.'
        )
    if has_tables and getattr(callback, "restore_best_weights", False):
        raise UsageError(
            "restore_best_weights cannot keep the rows of a table. Leave it out, and save the best model with "
            "ModelCheckpoint(save_best_only=True), or with the hook KeepBest."
        )


def _has_batch_methods(callback: Any, kind: str) -> bool:
    if type(callback) is kinds.ModelCheckpoint:
        return kind == "train" and callback.save_freq != "epoch"
    prefixes = (f"on_{kind}_batch", "on_batch") if kind == "train" else (f"on_{kind}_batch",)
    return any(
        getattr(getattr(callback, name), "__func__", None) is not getattr(kinds.Callback, name)
        for name in (f"{prefix}_{end}" for prefix in prefixes for end in ("begin", "end"))
    )
