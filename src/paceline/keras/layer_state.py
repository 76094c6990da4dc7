"""What layers keep outside their variables: constants derived from them, vocabularies, and torch modules' buffers."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import keras
from paceline.data import batch
from paceline.keras.mirror import Mirror, same
from paceline.session.structure import named_modules

_TABLES = {
    keras.layers.Discretization: ("bin_boundaries",),
    keras.layers.Hashing: ("salt",),
    keras.layers.Normalization: ("input_mean", "input_variance"),
    keras.layers.Rescaling: ("scale", "offset"),
}


def layers_of(model: Any) -> list[Any]:
    """The model and all layers in it, each once, in an order that depends only on how it was built."""
    return list(model._flatten_layers())  # noqa: SLF001


def named_layers(layer: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """By position, as in layers.1, since `dense_8` depends on what else the process has built."""
    yield name, layer
    prefix = f"{name}." * bool(name)
    if isinstance(layer, keras.layers.TorchModuleWrapper):
        yield from named_modules(layer.module, f"{prefix}module")
    children = layer._flatten_layers(include_self=False, recursive=False)  # noqa: SLF001
    for number, child in enumerate(child for child in children if not isinstance(child, keras.layers.InputLayer)):
        yield from named_layers(child, f"{prefix}layers.{number}")


class DerivedConstants:
    """Has layers such as Normalization compute their constants anew, when their variables have been replaced.

    Keras does so only in `adapt` and when it loads a file. A `KerasSession` calls `refresh` before it uses the model.
    """

    def __init__(self, model: Any, mirror: Mirror) -> None:
        self._model = model
        self._mirror = mirror
        self._seen: list[tuple[Any, dict[int, Tensor]]] = []
        """Each such layer, and the values behind its constants by their positions in the mirror."""
        for layer in layers_of(model):
            positions = [mirror.position[key] for key in map(id, layer.non_trainable_weights) if key in mirror.position]
            if positions and (hasattr(layer, "finalize_state") or _loads_in_its_own_way(layer)):
                self._seen.append((layer, {at: mirror.tensors[at].detach().clone() for at in positions}))

    def refresh(self, tensors: Sequence[Tensor]) -> bool:
        """Brings the constants in line with the weights `tensors`. True if graphs that hold them are stale now."""
        stale = [layer for layer, seen in self._seen if not all(same(tensors[at], old) for at, old in seen.items())]
        if not stale:
            return False
        self._mirror.show(tensors)
        for layer in stale:
            if hasattr(layer, "finalize_state"):
                layer.finalize_state()
            else:
                saved: dict[str, Any] = {}
                layer.save_own_variables(saved)
                layer.load_own_variables({key: _as_saved(value) for key, value in saved.items()})
        self._model.train_function = self._model.test_function = self._model.predict_function = None
        self._seen = [(layer, {at: tensors[at].detach().clone() for at in seen}) for layer, seen in self._seen]
        return True

    def after_pass(self, tensors: Sequence[Tensor]) -> None:
        """Forgets the variables that a training pass writes, from which plain Keras derives nothing either."""
        for _, seen in self._seen:
            for at in [at for at, old in seen.items() if not same(tensors[at], old)]:
                del seen[at]


def tables_of(model: Any) -> list[tuple[str, str]]:
    """The name and a hash of each layer that maps its inputs by something which is no weight, such as a vocabulary."""
    found = []
    for layer in layers_of(model):
        names = [name for kind, names in _TABLES.items() if isinstance(layer, kind) for name in names]
        table = [getattr(layer, name, None) for name in names]
        if hasattr(layer, "get_vocabulary"):
            table += [vocabulary_of(layer), getattr(layer, "idf_weights", None)]
        if parts := [_as_saved(part) for part in table if part is not None]:
            found.append((layer.name, batch.digest(parts)))
    return found


def vocabulary_of(layer: Any) -> list[str]:
    """A lookup layer's tokens, in the order of their indices."""
    return [token.decode(errors="replace") if isinstance(token, bytes) else str(token) for token in _tokens(layer)]


def torch_buffers(model: Any) -> Iterator[tuple[str, Tensor]]:
    """The buffers of the PyTorch modules in a model, which Keras does not count among its weights."""
    for layer in layers_of(model):
        if isinstance(layer, keras.layers.TorchModuleWrapper):
            yield from ((f"{layer.name}.{name}", buffer) for name, buffer in layer.module.named_buffers())


def _tokens(layer: Any) -> Any:
    try:
        return layer.get_vocabulary()
    except UnicodeDecodeError:  # Keras cannot list tokens that are not text.
        return [layer.vocabulary_size()]


def _loads_in_its_own_way(layer: Any) -> bool:
    """Saving a layer with LoRA would merge that into its kernel."""
    is_own = not type(layer).load_own_variables.__module__.startswith("keras.")
    return is_own and not getattr(layer, "lora_enabled", False)


def _as_saved(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(value)
    is_native = isinstance(value, keras.Variable | torch.Tensor)
    return keras.ops.convert_to_numpy(value) if is_native else np.asarray(value)
