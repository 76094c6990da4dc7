"""Puts a checkpoint's weights together from its files, which it can map without reading them."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from paceline.checkpoint.checksum import verified
from paceline.checkpoint.piece_files import read_tensors, resolved
from paceline.checkpoint.pieces import is_reference
from paceline.checkpoint.tables import rows_from_description
from paceline.checkpoint.weights import FileLayout, restore
from paceline.errors import CheckpointError
from paceline.storage.folder import Folder
from paceline.storage.manifest import WEIGHTS, Manifest, frozen_files, piece_files, read_followed, read_manifest

Loaded = tuple[dict[str, Tensor], dict[str, str]]
"""A safetensors file's tensors and metadata."""


def mapped_weights(folder: Folder, stack: ExitStack) -> dict[str, Any]:
    """A checkpoint's weights, mapped from a file that is open until `stack` closes.

    Every table is `FileRows`, and a large tensor that is in pieces is a `LazyTensor`.
    """
    manifest = read_manifest(folder)
    if manifest is None:
        raise CheckpointError(
            f"{folder.url} was deleted while it was being read. Try again, or raise its run's `keep`."
        )

    def load(path: Path) -> Loaded:
        file = stack.enter_context(safe_open(path, "pt"))
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}, file.metadata()

    return weights_in(folder, manifest, load, maps=True)


def weights_in(folder: Folder, manifest: Manifest, load: Callable[[Path], Loaded], maps: bool) -> dict[str, Any]:
    """The state dict in a checkpoint's files. `load` gets each that has whole tensors, once it has been verified."""
    followed = read_followed(folder, manifest)
    pieced = read_tensors(folder, piece_files(manifest.files, "weights", "frozen"), maps)
    frozen: dict[str, Tensor] = {}
    for name in frozen_files(manifest.files):
        with verified(folder, name, manifest.files[name]) as path:
            frozen |= load(path)[0]
    with verified(folder, WEIGHTS, manifest.files[WEIGHTS]) as path:
        tensors, metadata = load(path)
        weights = restore(FileLayout(pieced | tensors | frozen, metadata, manifest.aliases))
        weights |= resolved({name: value for name, value in weights.items() if is_reference(value)}, pieced, folder)
        return {name: rows_from_description(value, folder, manifest.files, followed) for name, value in weights.items()}
