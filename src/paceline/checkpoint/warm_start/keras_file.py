"""Reads the weights in a `.keras` or `.weights.h5` file, without Keras and without building the saved model."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.checkpoint.warm_start.source import WeightSource
from paceline.errors import UsageError

_WEIGHTS = "model.weights.h5"
_HDF5 = b"\x89HDF\r\n\x1a\n"


@dataclass
class KerasFile(WeightSource):
    """Its tensors have Keras's own names, such as `layers/dense_1/vars/0`."""

    vocabularies: list[list[str]] = field(default_factory=list)
    """Of the saved model's lookup layers."""


def is_keras_file(path: Path) -> bool:
    """Whether it is an HDF5 file, or an archive with Keras's weights in one."""
    with path.open("rb") as file:
        if file.read(len(_HDF5)) == _HDF5:
            return True
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return _WEIGHTS in archive.namelist()


def datasets_in(file: Any) -> list[str]:
    """The paths of an HDF5 file's numeric arrays. Links, which may lead to other files, are not followed."""
    paths: list[str] = []

    def note(path: str, item: Any) -> None:
        if hasattr(item, "dtype") and item.dtype.kind in "biufV" and not (item.external or item.is_virtual):
            paths.append(path)

    file.visititems(note)
    return paths


def open_keras_file(url: str, path: Path, stack: ExitStack) -> KerasFile:
    """The file stays open until `stack` closes."""
    try:
        import h5py
    except ImportError:
        raise UsageError(f"{url} is a Keras file, and reading it needs h5py. Run `pip install h5py`.") from None
    weights: Any = path
    vocabularies: list[list[str]] = []
    if zipfile.is_zipfile(path):
        archive = stack.enter_context(zipfile.ZipFile(path))
        weights = stack.enter_context(archive.open(_WEIGHTS))
        vocabularies = [tokens for tokens in _vocabularies(archive) if tokens]
    file = stack.enter_context(h5py.File(weights, "r"))
    keys = {key: key for key in datasets_in(file) if not key.startswith(("optimizer/", "metrics/"))}

    def get(key: str) -> Tensor:
        array = np.asarray(file[key][()])
        if file[key].attrs.get("dtype") == "bfloat16":  # HDF5 has no such type, so Keras stores the bytes
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    return KerasFile(url, keys, get, has_kernels=True, vocabularies=vocabularies)


def _vocabularies(archive: zipfile.ZipFile) -> Iterator[list[str]]:
    """One that was adapted is a file, and one that was given is in the layer's config."""
    for name in archive.namelist():
        if name.endswith("/vocabulary.txt"):
            yield archive.read(name).decode(errors="replace").splitlines()
        elif name == "config.json":
            yield from _given_vocabularies(json.loads(archive.read(name)))


def _given_vocabularies(node: Any) -> Iterator[list[str]]:
    if isinstance(node, dict):
        given = node.get("vocabulary")
        if isinstance(given, dict):  # An array, a tensor or a tuple.
            given = given.get("config", {}).get("value")
        if isinstance(given, list):
            yield list(map(str, given))
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from _given_vocabularies(child)
