"""Finds a Keras model's variables in what Keras or TensorFlow has saved of such a model, for a warm start."""

import tempfile
import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import keras
from paceline.checkpoint.warm_start.keras_file import KerasFile, datasets_in
from paceline.checkpoint.warm_start.source import WeightSource
from paceline.checkpoint.warm_start.tensorflow import SavedObject, TensorFlowCheckpoint
from paceline.errors import MismatchError, PacelineWarning
from paceline.keras.embedding import Embedding
from paceline.keras.layer_state import layers_of, vocabulary_of

_BY_WHAT_WAS_FROZEN = {"trainable_variables", "non_trainable_variables", "trainable_weights", "non_trainable_weights"}


def saved_names(model: Any, source: WeightSource) -> dict[int, str]:
    """The source's name for each of the model's variables that it has, by the variable's `id`."""
    if isinstance(source, KerasFile):
        _check_vocabularies(model, source)
        return _in_keras_file(model)
    if isinstance(source, TensorFlowCheckpoint):
        return _in_object_graph(model, source) if source.objects else _by_path(model, source)
    return {}


def _in_keras_file(model: Any) -> dict[int, str]:
    """Has Keras write a file in which each variable is its own `id`, since its way of naming them is not public."""
    import h5py

    optimizers = [model.optimizer] if getattr(model, "optimizer", None) else []
    stores = [(layer, _ids_by_key(layer)) for layer in layers_of(model)] + [(one, {}) for one in optimizers]
    for owner, ids in stores:
        vars(owner)["save_own_variables"] = lambda store, ids=ids: [store.__setitem__(*item) for item in ids.items()]
    try:
        with tempfile.TemporaryDirectory() as folder:
            model.save_weights(path := Path(folder) / "ids.weights.h5")
            with h5py.File(path) as file:
                return {int(file[key][()]): key for key in datasets_in(file) if file[key].dtype == np.uint64}
    finally:
        for owner, _ in stores:
            del vars(owner)["save_own_variables"]


def _ids_by_key(layer: Any) -> dict[str, np.ndarray]:
    if isinstance(layer, Embedding):  # As Keras's own layer saves its rows.
        return {"0": np.asarray(id(layer.stand_in), np.uint64)}
    saved: dict[str, Any] = {}
    layer.save_own_variables(saved)
    known = {id(value) for value in saved.values()}
    left = [variable for variable in layer.weights if id(variable) not in known]
    ids = {}
    for key, value in saved.items():
        if not isinstance(value, keras.Variable):  # A copy, or a kernel that LoRA was merged into.
            value = next((variable for variable in left if tuple(variable.shape) == tuple(np.shape(value))), None)
            left = [variable for variable in left if variable is not value]
        if value is not None:
            ids[key] = np.asarray(id(value), np.uint64)
    return ids


def _check_vocabularies(model: Any, source: KerasFile) -> None:
    for layer in layers_of(model):
        if hasattr(layer, "get_vocabulary") and source.vocabularies:
            tokens = vocabulary_of(layer)  # With special ones in front, which a saved list may lack.
            if not any(tokens[-len(saved) :] == saved for saved in source.vocabularies):
                warnings.warn(
                    f"{layer.name} has another vocabulary than {source.url}, and a warm start loads only weights, so "
                    "their rows now stand for other tokens. Give the layer the saved vocabulary, or map the rows with "
                    "WarmStart(rows=...).",
                    PacelineWarning,
                    stacklevel=2,
                )
                return


def _in_object_graph(model: Any, source: TensorFlowCheckpoint) -> dict[int, str]:
    """The model may be the checkpoint's root, or any of the objects near it."""
    objects = source.objects
    roots = {"": 0} | objects[0].children
    roots |= {f"{a}/{b}": node for a, at in objects[0].children.items() for b, node in objects[at].children.items()}
    weights = {id(variable) for variable in model.weights}
    found = {path: _paired(model, objects, node, weights) for path, node in roots.items()}
    most = max(map(len, found.values()))
    best = {path: names for path, names in found.items() if len(names) == most}
    first = next(iter(best))
    others = [path for path, names in best.items() if set(names.values()).isdisjoint(best[first].values())]
    if most and others and "model" not in best:
        raise MismatchError(
            f"{source.url} has several models like this one: {first} and {others[0]}. Restore it with "
            "tf.train.Checkpoint before `distribute`, or save the one that you want under the name `model`."
        )
    return best.get("model", best[first])


def _paired(model: Any, objects: Sequence[SavedObject], root: int, weights: set[int]) -> dict[int, str]:
    """Follows the same attributes from the saved object and from the model."""
    names: dict[int, str] = {}
    queue, seen = deque([(root, model)]), {root}
    while queue:
        node, own = queue.popleft()
        if isinstance(own, keras.Variable):
            if objects[node].name and id(own) in weights:
                names.setdefault(id(own), objects[node].name)
            continue
        for attribute, child in objects[node].children.items():
            if child not in seen and (value := _child(own, attribute)) is not None:
                seen.add(child)
                queue.append((child, value))
    return _through_optimizer(model, objects, root, names) | names


def _through_optimizer(model: Any, objects: Sequence[SavedObject], root: int, known: dict[int, str]) -> dict[int, str]:
    """TensorFlow does not follow a Keras 3 layer's lists and dicts, so only the optimizer leads to what is in them."""
    node: int | None = root
    for attribute in ("optimizer", "_trainable_variables"):
        node = None if node is None else objects[node].children.get(attribute)
    saved = [] if node is None else [objects[child].name for child in objects[node].children.values()]
    names = dict(zip(map(id, model.trainable_weights), saved, strict=False))
    is_same_list = len(saved) == len(model.trainable_weights) and all(known.get(k, n) == n for k, n in names.items())
    return names if is_same_list else {}


def _child(own: Any, attribute: str) -> Any:
    if isinstance(own, Mapping):
        return own.get(attribute)
    if isinstance(own, Sequence):
        return own[int(attribute)] if attribute.isdecimal() and int(attribute) < len(own) else None
    if not isinstance(own, keras.Layer) or attribute in _BY_WHAT_WAS_FROZEN:
        return None
    if attribute.startswith("layer_with_weights-"):  # As Keras 2 names them.
        return _child([layer for layer in getattr(own, "layers", ()) if layer.weights], attribute.partition("-")[2])
    return getattr(own, attribute, None)


def _by_path(model: Any, source: WeightSource) -> dict[int, str]:
    """TensorFlow 1 saves a variable under its own name, which has the model's in front only on some backends."""
    names = {}
    for variable in model.weights:
        paths = (variable.path, variable.path.removeprefix(f"{model.name}/"))
        if found := next(filter(None, map(source.find, paths)), None):
            names[id(variable)] = found
    return names
