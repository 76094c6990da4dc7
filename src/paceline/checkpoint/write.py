"""Writes a checkpoint's files. They become a checkpoint when `Archive.publish` adds their manifest."""

import shutil
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from safetensors.torch import save_file

from paceline.checkpoint.checksum import measure
from paceline.checkpoint.contents import Contents
from paceline.checkpoint.frozen import FrozenWriter, split
from paceline.checkpoint.tables import describe, store_tables
from paceline.checkpoint.weights import lay_out
from paceline.storage.folder import Folder, Location, attempt, sync
from paceline.storage.manifest import CHECKPOINTS, FILES, STATE, STATE_TENSORS, WEIGHTS, Manifest, new_name, version_for
from paceline.tensors import tree


def write(
    directory: Location,
    contents: Contents,
    *,
    anchor: bool = False,
    frozen_writer: FrozenWriter | None = None,
    run: Location | None = None,
) -> Manifest:
    """Writes `contents` to a new folder under `directory`, or leaves nothing and raises.

    Tensors go to the disk straight from their memory, so they must not change meanwhile. Frozen weights are shared
    with the checkpoints of `run`, which by default is `directory`.
    """
    structure, tensors = tree.flatten(contents.state)
    name = new_name(contents.step)
    folder = Folder.at(directory) / CHECKPOINTS / name
    remedy = "Free some space or check the permissions. Earlier checkpoints are untouched."
    with attempt(f"write the checkpoint {folder.url}", remedy), ExitStack() as stack:
        folder.create()
        try:
            # safetensors streams only to a local file; for a store, the other way is a copy in memory.
            local = Path(folder.root if folder.is_local else stack.enter_context(tempfile.TemporaryDirectory()))
            tables = store_tables(contents.weights, folder)
            weights = lay_out(contents.weights | {key: describe(rows) for key, rows in tables.items()})
            (local / STATE).write_bytes(structure)
            changing, frozen = split(weights.tensors, contents.frozen)
            save_file(changing, local / WEIGHTS, weights.metadata)
            save_file(tensors, local / STATE_TENSORS)
            for file in (WEIGHTS, STATE_TENSORS):  # safetensors ignores the umask, and shuts colleagues out
                with suppress(OSError):  # some mounts have no modes
                    shutil.copymode(local / STATE, local / file)
            files = {file: measure(local / file) for file in FILES}
            files |= {name: file for rows in tables.values() for name, file in rows.files.items()}
            for file in FILES:
                if folder.is_local:
                    sync(local / file)
                else:
                    folder.fs.put_file(str(local / file), folder.path(file))
            # Last, since links are as old as their files, and a folder of old files looks abandoned.
            files |= (frozen_writer or FrozenWriter()).write(frozen, folder, local, run or directory)
            if folder.is_local:
                sync(local)
        except BaseException:
            with suppress(Exception):  # what stays is swept up later, as abandoned
                folder.remove()
            raise
    return Manifest(
        version=version_for(files),
        name=name,
        step=contents.step,
        time=time.time(),
        anchor=anchor,
        files=files,
        aliases=weights.aliases,
    )
