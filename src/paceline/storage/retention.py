"""Decides which checkpoints to delete, from their manifests alone."""

from collections.abc import Iterable

import msgspec

from paceline.errors import UsageError
from paceline.storage.manifest import Manifest

MOST_DELTAS = 1000


class Retention(msgspec.Struct, frozen=True):
    """Which of a run's checkpoints `Archive.publish` keeps when it prunes."""

    keep: int | None = 5
    """How many of the newest checkpoints stay. None keeps all."""
    keep_every_hours: float | None = None
    """Besides those, checkpoints this far apart stay for good, starting with the oldest."""
    deltas: int = 0
    """How many deltas a worker writes between two whole checkpoints."""

    def __post_init__(self) -> None:
        keep, hours = self.keep, self.keep_every_hours
        if keep is not None and (type(keep) is not int or keep < 1):
            raise UsageError(f"keep is {keep!r}. Use a whole number, 1 or more, or None to keep all.")
        if hours is not None and (type(hours) not in (int, float) or not hours > 0):
            raise UsageError(f"keep_every_hours is {hours!r}. Use a number above 0, or None.")
        if type(self.deltas) is not int or not 0 <= self.deltas <= MOST_DELTAS:
            raise UsageError(f"deltas is {self.deltas!r}. Use a whole number from 0 to {MOST_DELTAS}.")


def newest_first(manifests: Iterable[Manifest]) -> list[Manifest]:
    """Sorts by order of publishing and not by step, because a job that rolls back saves lower steps later."""
    return sorted(manifests, key=lambda m: (m.sequence, m.time, m.name), reverse=True)


def best_first(manifests: Iterable[Manifest]) -> list[Manifest]:
    """Sorts by rank and drops repeats. The order is total, so writers that prune at once agree on what stays."""
    distinct: dict[tuple[int, tuple[float, ...]], Manifest] = {}
    for manifest in sorted(manifests, key=lambda m: ([-value for value in m.rank], m.step, m.time, m.name)):
        distinct.setdefault((manifest.step, manifest.rank), manifest)
    return list(distinct.values())


def expired(manifests: Iterable[Manifest], retention: Retention, others: Iterable[Manifest] = ()) -> list[Manifest]:
    """The checkpoints to delete, newest first.

    Never among them are the newest; where they are ranked, the best; and one that is needed by a delta that stays,
    which may be one of `others`.
    """
    ordered = newest_first(manifests)
    if all(manifest.rank for manifest in ordered):
        best = best_first(ordered)[: retention.keep]
        return [manifest for manifest in ordered if manifest not in best]
    by_step: dict[int, Manifest] = {}
    for manifest in ordered:
        if not manifest.anchor or manifest is ordered[0]:
            by_step.setdefault(manifest.step, manifest)
    regular = [manifest for manifest in by_step.values() if not manifest.anchor]
    kept = {manifest.name for manifest in ordered[:1] + regular[: retention.keep]}
    if retention.keep_every_hours is not None:
        # Each choice depends only on earlier choices, which are still there after a restart.
        due = 0.0
        for manifest in reversed(regular):
            if manifest.time >= due:
                kept.add(manifest.name)
                due = manifest.time + retention.keep_every_hours * 3600
    staying = [*others, *(manifest for manifest in ordered if manifest.name in kept)]
    kept.update(name for manifest in staying for name in manifest.follows or ())
    return [manifest for manifest in ordered if manifest.name not in kept]
