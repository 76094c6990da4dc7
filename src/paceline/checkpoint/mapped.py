"""Puts a checkpoint's weights together from its files, which it can map without reading them."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from paceline.checkpoint.checksum import verified
from paceline.checkpoint.tables import rows_from_description
from paceline.checkpoint.weights import FileLayout, restore
from paceline.errors import CheckpointError
from paceline.storage.folder import Folder
from paceline.storage.manifest import WEIGHTS, Manifest, frozen_files, read_manifest

Loaded = tuple[dict[str, Tensor], dict[str, str]]
"""A safetensors file's tensors and metadata."""


def mapped_weights(folder: Folder, stack: ExitStack) -> dict[str, Any]:
    """A checkpoint's weights, mapped from a file that is open until `stack` closes. Every table is `FileRows`."""
    manifest = read_manifest(folder)
    if manifest is None:
        raise CheckpointError(
            f"{folder.url} was deleted while it was being read. Try again, or raise its run's `keep`."
        )

    def load(path: Path) -> Loaded:
        file = stack.enter_context(safe_open(path, "pt"))
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}, file.metadata()

    return weights_in(folder, manifest, load)


def weights_in(folder: Folder, manifest: Manifest, load: Callable[[Path], Loaded]) -> dict[str, Any]:
    """The state dict in a checkpoint's weights file and frozen files. `load` gets each once it has been verified."""
    frozen: dict[str, Tensor] = {}
    for name in frozen_files(manifest.files):
        with verified(folder, name, manifest.files[name]) as path:
            frozen |= load(path)[0]
    with verified(folder, WEIGHTS, manifest.files[WEIGHTS]) as path:
        tensors, metadata = load(path)
        weights = restore(FileLayout(tensors | frozen, metadata, manifest.aliases))
        return {name: rows_from_description(value, folder, manifest.files) for name, value in weights.items()}
