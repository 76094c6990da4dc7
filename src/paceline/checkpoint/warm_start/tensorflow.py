"""Finds and reads a TensorFlow checkpoint, and knows TensorFlow's usual names for a layer's variables."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from paceline.checkpoint.warm_start.report import listing
from paceline.checkpoint.warm_start.source import WeightSource
from paceline.errors import CheckpointError, UsageError
from paceline.storage.folder import Folder

_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
"""What TensorFlow 2 puts after a variable's path through the objects."""
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_LEAVES = {
    "weight": ("kernel", "depthwise_kernel", "embeddings", "gamma", "weights", "_kernel", "_embeddings"),
    "bias": ("beta", "biases"),
    "running_mean": ("moving_mean",),
    "running_var": ("moving_variance",),
}


@dataclass
class SavedObject:
    """A node of a TensorFlow 2 checkpoint's graph of objects."""

    children: dict[str, int]
    """Their numbers, by attribute, key or index."""
    name: str
    """Of its value in the source, if it is a variable."""


@dataclass
class TensorFlowCheckpoint(WeightSource):
    """A source that finds a variable under TensorFlow's name for it as well."""

    objects: list[SavedObject] = field(default_factory=list)
    """The first is the root. TensorFlow 1 saves none."""

    def find(self, name: str) -> str | None:
        """`block.dense.weight` also finds `block/dense/kernel`, and `table.weight` a bare variable `table`."""
        name = name.removesuffix(_VALUE).removesuffix(":0")
        candidates = [name]
        leaf = re.split(r"[./]", name)[-1]
        layer = name[: -len(leaf) - 1]
        for scope in (layer, layer.replace(".", "/")):  # TensorFlow's own names may have dots
            candidates += [f"{scope}/{other}" if scope else other for other in (leaf, *_LEAVES.get(leaf, ()))]
            if leaf == "weight":
                candidates.append(scope)
        return next((candidate for candidate in candidates if candidate in self.keys), None)


def parent(place: Folder) -> Folder:
    """The folder that holds a file or a folder."""
    return Folder(place.fs, place.root.rpartition("/")[0], place.url.rpartition("/")[0])


def prefixes(folder: Folder) -> list[str]:
    """The prefixes of the TensorFlow checkpoints in a folder, such as `model.ckpt-3`."""
    return sorted(name.removesuffix(".index") for name in folder.entries() if name.endswith(".index"))


def locate(place: Folder) -> tuple[Folder, str] | None:
    """The folder and prefix of the checkpoint that a prefix, one of its files, its folder or a SavedModel names."""
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", place.root.rpartition("/")[2])
    if place.fs.isfile(parent(place).path(f"{prefix}.index")):
        return parent(place), prefix
    if place.fs.isfile(place.root):
        return None
    for folder in (place, place / "variables"):
        if found := prefixes(folder):
            return folder, _newest(folder, found)
    return None


def _newest(folder: Folder, found: list[str]) -> str:
    # Only the last part of the recorded path counts, since it is often absolute and the folder has moved.
    state = (folder.read("checkpoint", 2**20) or b"").decode(errors="replace")
    named = re.search(r'^model_checkpoint_path: "(?:.*[/\\])?(.*)"', state, re.MULTILINE)
    if named and named[1] in found:
        return named[1]
    if not named and len(found) == 1:
        return found[0]
    cause = f"its newest, {named[1]}, is missing" if named else "no file `checkpoint` says which is the newest"
    raise CheckpointError(
        f"{folder.url} has the TensorFlow checkpoints {listing(found)}, but {cause}. "
        f"Name one, such as {folder.url}/{found[-1]}."
    )


def open_checkpoint(url: str, prefix: Path) -> WeightSource:
    """Opens it with TensorFlow's reader, which joins partitioned variables and verifies checksums."""
    try:
        import tensorflow as tf
    except ImportError as error:
        raise UsageError(
            f"{url} is a TensorFlow checkpoint, and reading it needs TensorFlow ({error}). "
            'Run `pip install ".[tensorflow]"` in a clone of Paceline.'
        ) from None
    reader = tf.train.load_checkpoint(str(prefix))
    dtypes = reader.get_variable_to_dtype_map()
    keys = {key.removesuffix(_VALUE): key for key in sorted(dtypes) if dtypes[key].is_numeric or dtypes[key].is_bool}

    def get(key: str) -> Tensor:
        array = np.asarray(reader.get_tensor(key))
        if dtypes[key] == tf.bfloat16:  # not one of NumPy's own, so torch cannot take it as it is
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    objects = _objects(reader.get_tensor(_OBJECT_GRAPH)) if _OBJECT_GRAPH in dtypes else []
    return TensorFlowCheckpoint(url, keys, get, has_kernels=True, objects=objects)


def _objects(serialized: bytes) -> list[SavedObject]:
    from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

    objects = []
    for node in TrackableObjectGraph.FromString(serialized).nodes:
        values = [part.checkpoint_key.removesuffix(_VALUE) for part in node.attributes if part.name == "VARIABLE_VALUE"]
        children = {child.local_name: child.node_id for child in node.children}
        objects.append(SavedObject(children, values[0] if values else ""))
    return objects
