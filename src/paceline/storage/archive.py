"""A run's directory as its coordinator sees it: locked, published to, listed and pruned."""

import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from paceline.errors import CheckpointError, PacelineWarning
from paceline.storage.folder import Folder, Location, attempt, sync
from paceline.storage.lock import DiskLock, LeaseLock, take_lock
from paceline.storage.manifest import (
    BEST,
    CHECKPOINTS,
    MANIFEST,
    Damaged,
    Manifest,
    decode,
    encode,
    is_generated,
    read_manifest,
    step_in,
)
from paceline.storage.retention import Retention, expired, newest_first

RECORD = "run.json"
HISTORY = "history.json"
MAX_RECORD = 32 << 20
ABANDONED_SECONDS = 6 * 3600.0
"""Long, because a store shows no sign of an upload that is under way."""


@dataclass
class Listing:
    """What the folders under `checkpoints/` hold."""

    published: list[Manifest] = field(default_factory=list)
    """Newest first, each under its folder's name."""
    renamed: set[str] = field(default_factory=set)
    """Those of them that somebody copied or renamed, and so means to keep."""
    damaged: list[Damaged] = field(default_factory=list)
    unpublished: list[str] = field(default_factory=list)


class Archive:
    """The checkpoints, record and history of one run. Making one, and reading from it, changes nothing."""

    def __init__(self, directory: Location, *, clock: Callable[[], float] = time.time) -> None:
        self._folder = Folder.at(directory)
        self._checkpoints = self._folder / CHECKPOINTS
        self._clock = clock
        self._lock: DiskLock | LeaseLock | None = None
        self.directory: str = self._folder.url

    def lock(self, address: str = "") -> None:
        """Creates the directory and takes it for the coordinator at `address`, or raises with its holder's name."""
        if self._lock is None:
            with attempt(f"lock {self.directory}"):
                self._folder.create()
                self._lock = take_lock(self._folder, self._clock, address)

    def renew(self) -> None:
        """Keeps the lock, or raises if it is lost. Call it every few seconds."""
        if self._lock is not None:
            with attempt(f"renew the lock on {self.directory}"):
                self._lock.renew()

    def unlock(self) -> None:
        """Gives the lock back, if it is held. It never raises."""
        lock, self._lock = self._lock, None
        if lock is not None:
            with suppress(Exception):  # a lock that cannot be given back lapses
                lock.release()

    def path(self, name: str) -> str:
        """The URL of the checkpoint of this name."""
        return (self._checkpoints / name).url

    def manifests(self) -> list[Manifest]:
        """The manifests that can be read, newest first."""
        return self.listing().published

    def listing(self) -> Listing:
        """Reads the manifest of every folder under `checkpoints/`."""
        listing = Listing()
        with attempt(f"list {self._checkpoints.url}"):
            names = sorted(self._checkpoints.entries())
        for name in names:
            try:
                manifest = read_manifest(self._checkpoints / name)
            except Damaged as damage:
                listing.damaged.append(damage)
                continue
            if manifest is None:
                listing.unpublished.append(name)
                continue
            if manifest.name != name:
                listing.renamed.add(name)
            listing.published.append(replace(manifest, name=name))
        listing.published = newest_first(listing.published)
        return listing

    def publish(self, manifest: Manifest, retention: Retention) -> str:
        """Makes written files the newest checkpoint, then prunes. Publishing again changes nothing."""
        decode(encode(manifest), f"The manifest of {manifest.name!r}")  # publish only what can be read
        folder = self._checkpoints / manifest.name
        with attempt(f"publish {folder.url}"):
            try:
                if self._lock is not None:
                    self._lock.renew(force=True)
            except CheckpointError:
                if read_manifest(folder) is None:  # these files are in another job's directory
                    self._delete(manifest.name)
                raise
            listing = self.listing()
            if any(other.name == manifest.name for other in listing.published):
                return folder.url
            self._check_files(folder, manifest)
            if gone := set(manifest.follows or ()) - {other.name for other in listing.published}:
                raise CheckpointError(
                    f"Cannot publish {folder.url}: it is a delta, and {min(gone)} has been deleted. "
                    "Save again, which gives a whole checkpoint."
                )
            ours = [other for other in listing.published if other.name not in listing.renamed]
            # An anchor that displaces a regular checkpoint of its step must last as long as that would have.
            displaces = any(other.step == manifest.step and not other.anchor for other in ours)
            sequence = max((other.sequence for other in listing.published), default=0) + 1
            manifest = replace(manifest, sequence=sequence, anchor=manifest.anchor and not displaces)
            folder.replace(MANIFEST, encode(manifest))
            if folder.is_local:
                sync(self._checkpoints.root)
                sync(self._folder.root)
        renamed = [other for other in listing.published if other.name in listing.renamed]
        for old in expired([manifest, *ours], retention, renamed):
            self._delete(old.name)
        for name in listing.unpublished:
            if name != manifest.name and self._is_abandoned(name):
                self._delete(name)
        return folder.url

    def sweep(self) -> None:
        """Deletes what killed writers left. Only for a job that has finished: before, a worker may be writing."""
        self.renew()
        for name in filter(is_generated, self.listing().unpublished):
            self._delete(name)
        with attempt(f"list {self.directory}/{BEST}"):
            evaluations = (self._folder / BEST).entries()
        for evaluation in evaluations:
            best = Archive((self._folder / BEST / evaluation).url)
            listing = best.listing()
            # An evaluator may still be writing, but not at a step that it has passed.
            reached = max((manifest.step for manifest in listing.published), default=-1)
            for name in filter(is_generated, listing.unpublished):
                if step_in(name) <= reached:
                    best._delete(name)

    def write_record(self, data: bytes) -> None:
        """Replaces `run.json`, and creates the directory if it is missing."""
        with attempt(f"write {self.directory}/{RECORD}"):
            self._folder.create()
            self._folder.replace(RECORD, data)

    def read_record(self) -> bytes | None:
        """The contents of `run.json`, or None if there is none."""
        with attempt(f"read {self.directory}/{RECORD}"):
            return self._folder.read(RECORD, MAX_RECORD)

    def write_history(self, data: bytes) -> None:
        """Replaces `history.json`."""
        with attempt(f"write {self.directory}/{HISTORY}"):
            self._folder.replace(HISTORY, data)

    def read_history(self) -> bytes | None:
        """The contents of `history.json`, or None if there is none."""
        with attempt(f"read {self.directory}/{HISTORY}"):
            return self._folder.read(HISTORY, MAX_RECORD)

    def _check_files(self, folder: Folder, manifest: Manifest) -> None:
        for name, file in manifest.files.items():
            try:
                whole = folder.fs.size(folder.path(name)) == file.size
            except FileNotFoundError:
                whole = False
            if not whole:
                raise CheckpointError(
                    f"Cannot publish {folder.url}: {name} is missing or incomplete here. "
                    "Use a directory that the coordinator and the worker that saves both see."
                )

    def _is_abandoned(self, name: str) -> bool:
        with suppress(Exception):  # a folder whose age the store cannot tell stays
            age = self._clock() - (self._checkpoints / name).last_change()
            return is_generated(name) and age > ABANDONED_SECONDS
        return False

    def _delete(self, name: str) -> None:
        folder = self._checkpoints / name
        try:
            with attempt(f"delete the old checkpoint {folder.url}", "Delete it by hand."):
                folder.delete(MANIFEST)  # first, so that a kill leaves no checkpoint with files missing
                folder.remove()
        except CheckpointError as error:
            warnings.warn(str(error), PacelineWarning, stacklevel=3)
