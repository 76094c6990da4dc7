"""Notices, while a job is open, what would make one worker's model unlike the others' without any weight showing it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
from paceline.errors import MismatchError, PacelineWarning, UsageError
from paceline.hooks.base import Hook
from paceline.keras.layer_state import layers_of, tables_of, torch_buffers
from paceline.keras.mirror import same
from paceline.session.session import Session


@contextmanager
def refusing_plain_training(model: Any) -> Iterator[None]:
    """Within it, `fit` and `train_on_batch` of the model and of the models inside it raise."""

    def refuse(*_: object, **__: object) -> None:
        raise UsageError(
            "model.fit or model.train_on_batch was called while the model is distributed, which would train this "
            "worker's copy alone, and save no step. Call job.fit or job.train_on_batch, on the job that "
            "`distribute` returned; or close that job first."
        )

    models = [layer for layer in layers_of(model) if isinstance(layer, keras.Model)]
    for one in models:  # Both methods begin with this one on every backend, whatever a subclass adds.
        vars(one)["make_train_function"] = refuse
    try:
        yield
    finally:
        for one in models:
            vars(one).pop("make_train_function", None)


def check_tables(model: Any, session: Session) -> None:
    """Raises unless the model's vocabularies are those that the chief has, or had, at this point of the script."""
    if own := tables_of(model):
        theirs = session.once("vocabularies", lambda: [digest for _, digest in own])
        if error := _difference(own, theirs):
            session.abandon(error, everywhere=session.is_active)
            raise error


class SameTables(Hook):
    """Puts the hashes of the vocabularies into checkpoints, for a job with `local_data`, which replays nothing."""

    def __init__(self, model: Any) -> None:
        self._own = tables_of(model)

    def state_dict(self) -> dict[str, Any]:
        return {"tables": [digest for _, digest in self._own]} if self._own else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if error := _difference(self._own, state["tables"]):
            raise error


def _difference(own: list[tuple[str, str]], theirs: list[str]) -> MismatchError | None:
    for (name, digest), other in zip(own, theirs, strict=False):
        if digest != other:
            return MismatchError(
                f"The layer {name} has another vocabulary, or other bins or constants, than the job's weights go with: "
                "the chief's, or those of the run that is resumed. Adapt it to the same, whole data on every worker, "
                "and sort a vocabulary that comes from a set. For a new vocabulary, use a new directory."
            )
    return None


class UnsharedBuffers:
    """Watches the buffers of PyTorch modules inside a Keras model, which a job neither shares nor saves."""

    def __init__(self, model: Any, has_peers: bool, saves: bool) -> None:
        self._model = model
        self._has_peers = has_peers
        self._first = {name: buffer.clone() for name, buffer in torch_buffers(model)} if has_peers or saves else {}

    def check(self) -> None:
        """After a training pass. Raises if it has written one, or warns where only a resume would lose that."""
        for name, buffer in torch_buffers(self._model) if self._first else ():
            if name not in self._first or not same(buffer, self._first[name]):
                text = (
                    f"Training writes {name}, a PyTorch buffer, which is no Keras weight, so the job can neither share "
                    "nor save it. Use a Keras layer such as BatchNormalization, or train with paceline.Session."
                )
                if self._has_peers:
                    raise UsageError(text)
                self._first = {}
                warnings.warn(text, PacelineWarning, stacklevel=2)
                return
