"""Lists everything that a run has saved, damaged checkpoints too, and checks their files."""

from collections.abc import Callable
from functools import cache

from msgspec import Struct

from paceline.checkpoint.checksum import check
from paceline.errors import CheckpointError
from paceline.storage.archive import Archive
from paceline.storage.folder import Folder, Location, attempt
from paceline.storage.manifest import (
    BEST,
    MANIFEST,
    Damaged,
    File,
    Manifest,
    frozen_files,
    piece_files,
    read_followed,
    read_manifest,
    table_files,
)
from paceline.storage.retention import best_first

_FlawOf = Callable[[str, str, File], str]


class CatalogEntry(Struct):
    """One checkpoint in a `Catalog`. If its manifest is damaged, only the path and the damage are known."""

    path: str
    step: int | None = None
    time: float | None = None
    bytes: int | None = None
    frozen_bytes: int = 0
    """The part of `bytes` that is in frozen files, which checkpoints on one disk share."""
    latest: bool = False
    anchor: bool = False
    follows: list[str] = []
    """For a delta: the checkpoints that it needs."""
    evaluation: str | None = None
    """The evaluation of which it is among the best."""
    place: int | None = None
    """Its position among those, from 1."""
    ranked_by: str = ""
    scores: dict[str, float] = {}
    damage: list[str] = []


class Catalog(Struct):
    """What `paceline checkpoints` shows: a run's checkpoints, newest first, and then each evaluation's best."""

    directory: str
    verified: bool
    checkpoints: list[CatalogEntry]


def catalog(directory: Location, *, verify: bool = False) -> Catalog:
    """Lists a run or one checkpoint, and with `verify` checks each file. It only reads, so a job may be running."""
    folder = Folder.at(directory)
    try:
        manifest = read_manifest(folder)
    except Damaged as damage:
        return Catalog(folder.url, verify, [_unreadable(damage)])
    if manifest:
        entries = _entry(folder, manifest, verify, _flaw_of)
    else:
        entries = _entries(Archive(directory), None, verify)
        with attempt(f"list {folder.url}/{BEST}"):
            names = sorted((folder / BEST).entries())  # not best.names, which hides those that are all damaged
        for name in names:
            entries += _entries(Archive((folder / BEST / name).url), name, verify)
    if not entries:
        raise CheckpointError(f"There is no checkpoint in {folder.url}. Give the directory of a run that has saved.")
    return Catalog(folder.url, verify, entries)


def _entries(archive: Archive, evaluation: str | None, verify: bool) -> list[CatalogEntry]:
    listing = archive.listing()
    manifests = listing.published if evaluation is None else best_first(listing.published)
    flaw_of = cache(_flaw_of)  # A file is read once, however many deltas need it.
    entries = [entry for m in manifests for entry in _entry(Folder.at(archive.path(m.name)), m, verify, flaw_of)]
    for place, entry in enumerate(entries, 1):
        if evaluation is None:
            entry.latest = place == 1
        else:
            entry.evaluation, entry.place = evaluation, place
    return entries + [_unreadable(damage, evaluation) for damage in listing.damaged]


def _entry(folder: Folder, manifest: Manifest, verify: bool, flaw_of: _FlawOf) -> list[CatalogEntry]:
    """One entry, or none if a running job pruned the checkpoint meanwhile."""
    findings = _flaws_of_files(folder, manifest, flaw_of) if verify else []
    if verify and not findings and piece_files(manifest.files, "weights", "frozen", "state"):
        findings = _flaws_of_pieces(folder)
    if findings and read_manifest(folder) is None:
        return []
    entry = CatalogEntry(folder.url, manifest.step, manifest.time, sum(file.size for file in manifest.files.values()))
    entry.anchor, entry.ranked_by, entry.scores = manifest.anchor, manifest.ranked_by, manifest.scores
    frozen = [*frozen_files(manifest.files), *piece_files(manifest.files, "frozen")]
    entry.frozen_bytes = sum(manifest.files[name].size for name in frozen)
    entry.follows, entry.damage = manifest.follows or [], findings
    return [entry]


def _flaws_of_files(folder: Folder, manifest: Manifest, flaw_of: _FlawOf) -> list[str]:
    """Of its own, and for a delta of the tables in the checkpoints before it."""
    try:
        needed = [(where, table_files(earlier.files)) for where, earlier in read_followed(folder, manifest)]
    except Damaged as damage:
        return [damage.finding]
    flaws = (
        flaw_of(where.url, *file) for where, files in [(folder, manifest.files), *needed] for file in files.items()
    )
    return list(filter(None, flaws))


def _flaw_of(url: str, name: str, file: File) -> str:
    try:
        check(Folder.at(url), name, file)
    except Damaged as damage:
        return damage.finding
    return ""


def _flaws_of_pieces(folder: Folder) -> list[str]:
    from paceline.checkpoint.read import read  # It imports torch, which a listing must not.

    try:
        read(folder.url, maps=True)
    except Damaged as damage:
        return [damage.finding]
    except CheckpointError as error:
        if read_manifest(folder):
            raise
        return [str(error)]
    return []


def _unreadable(damage: Damaged, evaluation: str | None = None) -> CatalogEntry:
    file, _ = damage.args
    return CatalogEntry(file.removesuffix(f"/{MANIFEST}"), evaluation=evaluation, damage=[damage.finding])
