"""Finds the checkpoint that a person means by "latest", "best", a step or a path."""

import numbers
import os

from paceline.checkpoint import best
from paceline.errors import CheckpointError, UsageError
from paceline.storage.archive import Archive
from paceline.storage.folder import Folder, Location
from paceline.storage.manifest import Manifest, read_manifest

Which = str | int | os.PathLike[str]


def locate(directory: Location, which: Which = "latest", name: str | None = None) -> str:
    """The URL of a checkpoint of the run in `directory`.

    `name` is the evaluation whose best is meant, which "best:name" says too. By default it is "eval", or
    the only one there is. A path is that of a checkpoint, or of a run, whose latest is then meant.
    """
    if isinstance(which, os.PathLike):
        return _at_path(directory, os.fspath(which))
    if isinstance(which, bool) or not isinstance(which, str | numbers.Integral) or not str(which).strip():
        raise UsageError(f'checkpoint is {which!r}. Use "latest", "best", a step or a path.')
    text = str(which).strip()
    word, _, evaluation = text.partition(":")
    if text.lower() == "latest":
        return _latest(directory)
    if word.strip().lower() == "best":
        return _best(directory, evaluation.strip() or name)
    if text.removeprefix("-").replace("_", "").isdecimal():
        return _at_step(directory, int(text.replace("_", "")))
    return _at_path(directory, text)


def _latest(directory: Location) -> str:
    folder, archive = Folder.at(directory), Archive(directory)
    if read_manifest(folder):
        return folder.url
    # It lists twice, since a running job may publish one checkpoint and prune the other during a listing.
    if manifests := archive.manifests() or archive.manifests():
        return archive.path(manifests[0].name)
    raise _missing("checkpoint", directory, "Train first, or give the directory of a run that has saved.")


def _best(directory: Location, name: str | None) -> str:
    if name is None:
        names = best.names(directory)
        if len(names) > 1 and "eval" not in names:
            raise _missing("single best checkpoint", directory, f'Say which, as in "best:{names[0]}".')
        name = names[0] if len(names) == 1 else "eval"
    if ranked := best.ranked(directory, name):
        return ranked[0][0]
    raise _missing(f"best checkpoint of {name!r}", directory, "The KeepBest hook writes one with each better score.")


def _at_step(directory: Location, step: int) -> str:
    for url, manifest in _all(directory):
        if manifest.step == step:
            return url
    raise _missing(f"checkpoint of step {step}", directory, "Checkpoint(keep=...) says how many stay.")


def _at_path(directory: Location, path: str) -> str:
    folder = Folder.at(path)
    if read_manifest(folder) or Archive(path).manifests():
        return _latest(path)
    for url, manifest in _all(directory):
        if manifest.name == path.rstrip("/"):
            return url
    remedy = 'Use "latest", "best", a step or a checkpoint\'s folder. For a file of weights, use WarmStart.'
    raise _missing(f"checkpoint at {folder.url}, or named so,", directory, remedy)


def _all(directory: Location) -> list[tuple[str, Manifest]]:
    archive = Archive(directory)
    regular = [(archive.path(manifest.name), manifest) for manifest in archive.manifests()]
    return regular + [found for name in best.names(directory) for found in best.ranked(directory, name)]


def _missing(what: str, directory: Location, remedy: str) -> CheckpointError:
    listing = Archive(directory).listing()
    held = [_steps(listing.published)] if listing.published else []
    for name in best.names(directory):
        held.append(f"the best of {name!r} at {_steps([manifest for _, manifest in best.ranked(directory, name)])}")
    summary = f" It has {'; '.join(held)}." if held else ""
    damage = "".join(f"\n  {damage.finding}" for damage in listing.damaged)
    return CheckpointError(f"There is no {what} in {Folder.at(directory).url}.{summary} {remedy}{damage}")


def _steps(manifests: list[Manifest]) -> str:
    steps = sorted({manifest.step for manifest in manifests})
    return f"step{'s' * (len(steps) > 1)} {', '.join(map(str, steps))}"
