"""The best checkpoints of a run, under `best/<evaluation name>/checkpoints/`.

Each manifest carries its own rank, so the folder is the whole state: a restart cannot forget the best,
and writers need no lock.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from paceline.checkpoint.contents import Contents
from paceline.errors import UsageError
from paceline.storage.archive import Archive
from paceline.storage.folder import Folder, Location, attempt
from paceline.storage.manifest import BEST, Manifest
from paceline.storage.retention import Retention, best_first

if TYPE_CHECKING:
    from paceline.checkpoint.frozen import FrozenWriter


def folder_name(name: str) -> str:
    """Returns an evaluation's name, or raises UsageError if it cannot name a folder."""
    if not isinstance(name, str) or not name.strip(" .") or "/" in name or "\0" in name:
        raise UsageError(f'The evaluation name {name!r} cannot name a folder. Use a word, such as "eval" or "test".')
    return name


def names(directory: Location) -> list[str]:
    """The evaluations that have a best checkpoint."""
    folder = Folder.at(directory) / BEST
    with attempt(f"list {folder.url}"):
        found = sorted(name for name, entry in folder.entries().items() if entry["type"] == "directory")
    return [name for name in found if ranked(directory, name)]


def ranked(directory: Location, name: str = "eval") -> list[tuple[str, Manifest]]:
    """The URL and manifest of each best checkpoint, best first. Of two with one rank, the earlier step wins."""
    archive = archive_of(directory, name)
    manifests = best_first(manifest for manifest in archive.manifests() if manifest.rank)
    return [(archive.path(manifest.name), manifest) for manifest in manifests]


def archive_of(directory: Location, name: str) -> Archive:
    """The archive that holds the best checkpoints of the evaluation `name`."""
    return Archive((Folder.at(directory) / BEST / folder_name(name)).url)


def rivals(directory: Location, name: str, ranked_by: str) -> list[Manifest]:
    """The best checkpoints so far. Raises if another rule ranked them, since such ranks do not compare."""
    existing = [manifest for _, manifest in ranked(directory, name)]
    if other := next((manifest.ranked_by for manifest in existing if manifest.ranked_by != ranked_by), None):
        raise UsageError(
            f"The checkpoints in {archive_of(directory, name).directory} are the best by {other}, and this KeepBest "
            f"goes by {ranked_by}. Use the same `by`, or give the evaluation another `name`, or move that folder away."
        )
    return existing


def offer(
    directory: Location,
    name: str,
    contents: Contents,
    scores: Mapping[str, Any],
    rank: Sequence[float],
    ranked_by: str,
    keep: int | None = 1,
    frozen_writer: "FrozenWriter | None" = None,
) -> str | None:
    """Writes `contents` if `rank`, which has no NaN, is among the `keep` best. Gives its URL if it did."""
    from paceline.checkpoint.write import write  # It imports torch, which a listing must not.

    limit = sys.float_info.max  # JSON has no infinity.
    finite_rank = tuple(min(max(float(value), -limit), limit) for value in rank)
    existing = rivals(directory, name, ranked_by)
    if any((manifest.step, manifest.rank) == (contents.step, finite_rank) for manifest in existing):
        return None
    if keep is not None and sum((m.rank, -m.step) > (finite_rank, -contents.step) for m in existing) >= keep:
        return None
    archive = archive_of(directory, name)
    numbers = {k: float(v) for k, v in scores.items() if isinstance(v, int | float) and math.isfinite(v)}
    written = write(archive.directory, contents, frozen_writer=frozen_writer, run=directory)
    manifest = replace(written, scores=numbers, ranked_by=ranked_by, rank=finite_rank)
    return archive.publish(manifest, Retention(keep))
