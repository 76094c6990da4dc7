"""Writes a checkpoint's weights as one safetensors file that needs nothing of Paceline."""

import shutil
import tempfile
import warnings
from pathlib import Path

from safetensors.torch import save_file

from paceline.checkpoint.read import load_weights
from paceline.errors import PacelineWarning, UsageError
from paceline.storage.folder import Folder, Location, attempt, sync
from paceline.storage.manifest import FILES, MANIFEST
from paceline.tensors import tree


def export(checkpoint_url: Location, path: Location) -> str:
    """Writes the file whole or not at all, and returns its absolute path or URL.

    `model.load_state_dict(safetensors.torch.load_file(path))` loads it. A strict load wants every name, so
    a tied tensor is stored under each of its names.
    """
    target = Folder.at(path)
    parent, _, name = target.root.rpartition("/")
    remedy = "Check the path, its permissions and the free space."
    with attempt(f"write {target.url}", remedy):
        if target.fs.isdir(target.root) or str(path).endswith("/"):
            raise UsageError(f"{target.url} is a folder. Give a file's name, such as {target.url}/model.safetensors.")
        if name in (*FILES, MANIFEST) and target.fs.exists(f"{parent}/{MANIFEST}"):
            raise UsageError(f"{target.url} is part of a checkpoint. Export to a file outside it.")

    weights = load_weights(checkpoint_url)
    tensors = tree.disjoint({key: tree.packed(value) for key, value in weights.items() if tree.is_flat(value)})
    if left_out := [key for key in weights if key not in tensors]:
        warnings.warn(
            f"safetensors has no form for {', '.join(left_out)}, so {target.url} lacks that. "
            "Load it with strict=False, or take everything with paceline.load_weights.",
            PacelineWarning,
            stacklevel=2,
        )

    with attempt(f"write {target.url}", remedy):
        if target.is_local:
            Path(target.root).parent.mkdir(parents=True, exist_ok=True)
        # Beside the target, since only a rename within one file system is atomic.
        with tempfile.TemporaryDirectory(
            prefix=".export-", dir=(parent or "/") if target.is_local else None
        ) as scratch:
            draft, ordinary = Path(scratch, "draft"), Path(scratch, "ordinary")
            save_file(tensors, draft, {"format": "pt"})
            if target.is_local:
                ordinary.touch()
                if draft.stat().st_mode != ordinary.stat().st_mode:  # safetensors ignores the umask
                    shutil.copymode(ordinary, draft)
                sync(draft)
                draft.replace(target.root)
                sync(parent or "/")
            else:
                target.fs.put_file(str(draft), target.root)  # a store shows an upload only once it is whole
    return target.url
