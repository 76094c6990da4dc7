"""Keras's `evaluate` and `predict`, shared among the workers that call them."""

from contextlib import closing
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import keras
from paceline.data import batch
from paceline.keras.callbacks import Callbacks
from paceline.keras.data import Reader
from paceline.keras.session import KerasSession
from paceline.keras.tally import Logs


def evaluate(session: KerasSession, reader: Reader, callbacks: Callbacks | None, name: str) -> Logs:
    """Scores one epoch of `reader`. Batch callbacks get the batches that this worker takes, each with its own logs."""
    source = reader.next_epoch()
    numbers = count()
    steps = session.steps("test", source.first)

    def test(mirrored: nn.Module, data: Any) -> dict[str, list[float]]:
        mirrored()  # Its hooks watch a pass's writes, and show that an evaluator is alive.
        number = next(numbers)
        with torch.autocast(session.device.type, enabled=False):
            if callbacks is not None:
                callbacks.begin_batch("test", number)
            session.refresh()
            tally = steps.test(session.weights, data, batch.count(data))
            if callbacks is not None:
                callbacks.end_batch("test", number, lambda: steps.logs("test", tally))
        return {"tally": tally}

    logs = session.add_up(source, test, lambda sums: steps.logs("test", sums), name)
    reader.end_epoch()
    return logs


def evaluate_for_hook(session: KerasSession, data: Any, batch_size: int | None, name: str) -> Logs:
    """What `session.evaluate` does for a Paceline hook. `data` is what `validation_data` may be."""
    parts = keras.utils.unpack_x_y_sample_weight(data)
    reader = Reader(*parts, batch_size=batch_size, steps=None, seed=session.seed, persistent=session.persistent_loaders)
    with closing(reader):
        return evaluate(session, reader, None, name)


def predict(session: KerasSession, reader: Reader, callbacks: Callbacks, shared: bool) -> Any:
    """The outputs for one epoch of `reader`. If `shared`, the chief gets the rows, and the others empty arrays."""
    source = reader.next_epoch()
    numbers = count()
    structure: list[Any] = []

    def run(_: object, data: Any) -> list[Tensor]:
        number = next(numbers)
        with torch.autocast(session.device.type, enabled=False):
            callbacks.begin_batch("predict", number)
            outputs = session.outputs(data)
            callbacks.end_batch("predict", number, lambda: {"outputs": keras.tree.map_structure(_array, outputs)})
        structure[:] = [outputs]
        return list(keras.tree.flatten(outputs))

    if shared:
        run.__name__ = f"predict {batch.digest(session.edits)}"  # Only workers with the same weights may share.
        parts = list(session.predict(source, fn=run, single_examples=False))
    else:
        parts = [run(None, _on_device(session, data)) for data in source]
    outputs = structure[0] if structure else session.outputs(_on_device(session, source.first()))
    reader.end_epoch()
    parts = parts or [[leaf[:0] for leaf in keras.tree.flatten(outputs)]]
    joined = [np.concatenate([_array(piece) for piece in column]) for column in zip(*parts, strict=True)]
    return keras.tree.pack_sequence_as(outputs, joined)


def without_rows(session: KerasSession, reader: Reader) -> Any:
    """What `predict` gives a task that is not the chief."""
    outputs = session.outputs(_on_device(session, reader.next_epoch().first()))
    return keras.tree.map_structure(lambda output: _array(output[:0]), outputs)


def _on_device(session: KerasSession, data: Any) -> Any:
    return batch.to_device(data, session.device, torch.get_default_dtype())


def _array(tensor: Any) -> np.ndarray:
    """NumPy has no bfloat16."""
    tensor = torch.as_tensor(tensor)
    return np.asarray((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy())
