"""Writes a checkpoint's files. They become a checkpoint when `Archive.publish` adds their manifest."""

import time
from contextlib import AbstractContextManager, suppress

from msgspec import UNSET

from paceline.checkpoint.chain import Chain
from paceline.checkpoint.contents import MAY_HAVE_PIECES, Contents
from paceline.checkpoint.dense_file import Draft, store_bytes, store_file
from paceline.checkpoint.frozen import FrozenWriter, split
from paceline.checkpoint.pieces import PiecedTensor, with_references, writers_of
from paceline.checkpoint.tables import describe, snapshots_of, store_tables
from paceline.checkpoint.weights import lay_out
from paceline.storage.folder import Folder, Location, attempt, sync
from paceline.storage.manifest import (
    CHECKPOINTS,
    STATE,
    STATE_TENSORS,
    WEIGHTS,
    Manifest,
    frozen_name,
    new_name,
    version_for,
)
from paceline.tensors import tree


def write(
    directory: Location,
    contents: Contents,
    *,
    anchor: bool = False,
    frozen_writer: FrozenWriter | None = None,
    run: Location | None = None,
    chain: Chain | None = None,
) -> Manifest:
    """Writes `contents` to a new folder under `directory`, or leaves nothing and raises.

    Tensors go to the disk or the store straight from their memory, so they must not change meanwhile. Frozen weights
    are shared with the checkpoints of `run`, which by default is `directory`. With a `chain`, it may be a delta.
    """
    pieced = {key: value for key, value in contents.weights.items() if isinstance(value, PiecedTensor)}
    shared = {key: contents.state[key] for key in MAY_HAVE_PIECES if key in contents.state}
    writers = writers_of((pieced, shared))
    name = (writers and writers.folder_name) or new_name(contents.step)
    folder = Folder.at(directory) / CHECKPOINTS / name
    try:
        structure, tensors = tree.flatten(contents.state | with_references(shared) if writers else contents.state)
        with writing(folder):
            folder.create()
            snapshots = snapshots_of(contents.weights)
            follows, earlier = chain.extend(folder, name, snapshots) if chain else ([], {})
            tables = store_tables(snapshots, folder, earlier)
            described = describe(tables) | with_references(pieced)
            weights = lay_out(contents.weights | described)
            changing, frozen = split(weights.tensors, contents.frozen)
            files = {
                WEIGHTS: store_file(Draft(changing, weights.metadata), folder, WEIGHTS),
                STATE_TENSORS: store_file(Draft(tensors), folder, STATE_TENSORS),
                STATE: store_bytes([structure], folder, STATE),
            }
            files |= {name: file for rows in tables.values() for name, file in rows.files.items()}
            # Last, since links are as old as their files, and a folder of old files looks abandoned.
            files |= writers.save_to(folder) if writers else {}
            drafts = {frozen_name(number): Draft(group) for number, group in enumerate(frozen)}
            files |= (frozen_writer or FrozenWriter()).write(drafts, folder, run or directory)
            if folder.is_local:
                sync(folder.root)
    except BaseException:
        with suppress(Exception):  # what stays is swept up later, as abandoned
            folder.remove()
        raise
    return Manifest(
        version=version_for(files, bool(follows)),
        name=name,
        step=contents.step,
        time=time.time(),
        anchor=anchor,
        files=files,
        aliases=weights.aliases | {key: value.key for key, value in pieced.items() if key != value.key},
        follows=follows or UNSET,
    )


def writing(folder: Folder) -> AbstractContextManager[None]:
    """Reports a failure to write into a new checkpoint's folder."""
    remedy = "Free some space or check the permissions. Earlier checkpoints are untouched."
    return attempt(f"write the checkpoint {folder.url}", remedy)
