"""Opens a checkpoint's weights without reading them."""

from contextlib import ExitStack
from typing import Any

from safetensors import safe_open

from paceline.checkpoint.checksum import verified
from paceline.checkpoint.tables import rows_from_description
from paceline.checkpoint.weights import FileLayout, restore
from paceline.errors import CheckpointError
from paceline.storage.folder import Folder
from paceline.storage.manifest import WEIGHTS, read_manifest


def mapped_weights(folder: Folder, stack: ExitStack) -> dict[str, Any]:
    """A checkpoint's weights, mapped from a file that is open until `stack` closes. Every table is `FileRows`."""
    manifest = read_manifest(folder)
    if manifest is None:
        raise CheckpointError(
            f"{folder.url} was deleted while it was being read. Try again, or raise its run's `keep`."
        )
    # The check must not outlast the opening, or it would take our caller's errors for damage.
    with verified(folder, WEIGHTS, manifest.files[WEIGHTS]) as path:
        file = stack.enter_context(safe_open(path, "pt"))
        names = file.keys()
        weights = restore(
            FileLayout({name: file.get_tensor(name) for name in names}, file.metadata(), manifest.aliases)
        )
        return {name: rows_from_description(value, folder, manifest.files) for name, value in weights.items()}
