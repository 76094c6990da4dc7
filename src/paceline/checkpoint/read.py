"""Reads checkpoints, and trusts no file until it matches its manifest."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from safetensors import safe_open
from torch import Tensor

from paceline.checkpoint.checksum import verified
from paceline.checkpoint.contents import MAY_HAVE_PIECES, Contents
from paceline.checkpoint.mapped import weights_in
from paceline.checkpoint.piece_files import SMALL, read_tensors, resolved
from paceline.checkpoint.tables import FileRows
from paceline.errors import CheckpointError, PacelineWarning
from paceline.storage.archive import Archive
from paceline.storage.folder import Folder, Location
from paceline.storage.manifest import MANIFEST, STATE, STATE_TENSORS, Damaged, Manifest, piece_files, read_manifest
from paceline.tensors import tree

T = TypeVar("T")

_ATTEMPTS = 5


def read(path: Location, maps: bool = False) -> Contents:
    """The checkpoint in the folder `path`. With `maps`, large tensors are mappings of its files, or `LazyTensor`s."""
    folder = Folder.at(path)
    manifest = read_manifest(folder)
    if manifest is None:
        raise CheckpointError(
            f"{folder.url} is not a checkpoint: it has no {MANIFEST}. "
            "Give one of the folders under a run's checkpoints/."
        )
    return _contents(folder, manifest, maps)


def read_newest(directory: Location, maps: bool = False) -> tuple[str, Contents] | None:
    """The path and contents of a run's newest sound checkpoint, or None if it has never published one."""
    return newest_loaded(Archive(directory), partial(_resumable, maps=maps))


def load_weights(path: Location) -> dict[str, Any]:
    """A plain state dict on the CPU, from one checkpoint or from the newest in a run's directory.

    A large table comes as `Rows`, which stay in the checkpoint until they are indexed or loaded.
    """
    folder = Folder.at(path)
    if manifest := read_manifest(folder):
        return _plain(folder, manifest)
    if newest := newest_loaded(Archive(path), _plain):
        return newest[1]
    raise CheckpointError(
        f"There is no checkpoint in {folder.url}. Give the directory of a run that has saved, "
        "or one of the folders under its checkpoints/."
    )


def newest_loaded(archive: Archive, load: Callable[[Folder, Manifest], T]) -> tuple[str, T] | None:
    """The path of the newest checkpoint that `load` does not find damaged, and what it made of it."""
    for _ in range(_ATTEMPTS):
        listing = archive.listing()
        damaged = listing.damaged
        for manifest in listing.published:
            folder = Folder.at(archive.path(manifest.name))
            try:
                loaded = load(folder, manifest)
            except Damaged as damage:
                if read_manifest(folder) is None:
                    break  # a running job pruned it, so there is a newer one
                damaged.append(damage)
                continue
            for passed in damaged:
                message = f"{passed.finding}. Using {folder.url} (step {manifest.step}) instead."
                warnings.warn(f"{message} Restore or delete the damaged one.", PacelineWarning, stacklevel=3)
            return folder.url, loaded
        else:
            if damaged:
                raise CheckpointError(
                    f"Every checkpoint in {archive.directory} is damaged. Restore one from a copy, or delete "
                    "them to start afresh." + "".join(f"\n  {damage.finding}" for damage in damaged)
                )
            if not archive.manifests():  # a job may have published and pruned during the first listing
                return None
    raise CheckpointError(
        f"The job in {archive.directory} deletes its checkpoints faster than they can be read. "
        "Raise its `keep`, or save less often."
    )


def _contents(folder: Folder, manifest: Manifest, maps: bool) -> Contents:
    weights = weights_with_files(folder, manifest, maps)
    with verified(folder, STATE_TENSORS, manifest.files[STATE_TENSORS]) as path:
        tensors, _ = _load(path, maps)
    with verified(folder, STATE, manifest.files[STATE]) as path:
        state = tree.unflatten(path.read_bytes(), tensors)
    pieced = read_tensors(folder, piece_files(manifest.files, "state"), maps)
    state |= {key: resolved(state[key], pieced, folder) for key in MAY_HAVE_PIECES if key in state}
    return Contents(manifest.step, weights, state)


def weights_with_files(folder: Folder, manifest: Manifest, maps: bool = False) -> dict[str, Any]:
    """A checkpoint's state dict, in which every table is `FileRows`."""
    return weights_in(folder, manifest, partial(_load, maps=maps), maps)


def _resumable(folder: Folder, manifest: Manifest, maps: bool) -> Contents:
    """The contents, with tables verified now: when they are read, it is too late to use an older checkpoint."""
    contents = _contents(folder, manifest, maps)
    for rows in contents.weights.values():
        if isinstance(rows, FileRows):
            rows.verify()
    return contents


def _plain(folder: Folder, manifest: Manifest) -> dict[str, Any]:
    weights = weights_with_files(folder, manifest)
    return {name: value.whole_if_small() if isinstance(value, FileRows) else value for name, value in weights.items()}


def _load(path: Path, maps: bool) -> tuple[dict[str, Tensor], dict[str, str]]:
    with safe_open(path, framework="pt") as file:
        names = file.keys()
        mapped = {name: file.get_tensor(name) for name in names}
        # A mapping that is kept, as the script's small tensors are, would pin a file that is later pruned.
        tensors = {name: t if maps and t.nbytes > SMALL else t.clone() for name, t in mapped.items()}
        return tensors, file.metadata() or {}
