"""Lays out a run's checkpoints for the terminal."""

from datetime import datetime

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.text import Text

from paceline.checkpoint.catalog import Catalog, CatalogEntry
from paceline.cli.terminal import plain, table


def render(catalog: Catalog) -> Group:
    """A table of the checkpoints, and under it any damage that was found."""
    rows = (_row(entry, catalog.directory) for entry in catalog.checkpoints)
    parts: list[RenderableType] = [table(("step", "written", "size", "folder", "note"), rows, ("step", "size"))]
    if findings := dict.fromkeys(finding for entry in catalog.checkpoints for finding in entry.damage):
        parts += ["", *(plain(finding, "red") for finding in findings)]
        parts.append("Restore what is damaged from a copy, or delete its folder.")
    elif catalog.verified:
        parts += ["", plain("Every file matches its checksum.", "green")]
    return Group(*parts)


def _row(entry: CatalogEntry, directory: str) -> list[Text]:
    cells = (
        "?" if entry.step is None else str(entry.step),
        "?" if entry.time is None else f"{datetime.fromtimestamp(entry.time):%Y-%m-%d %H:%M:%S}",
        "?" if entry.bytes is None else decimal(entry.bytes),
        entry.path.removeprefix(directory).lstrip("/") or ".",
        _note(entry),
    )
    return [plain(cell, "red" if entry.damage else "") for cell in cells]


def _note(entry: CatalogEntry) -> str:
    notes = ["DAMAGED"] * bool(entry.damage) + ["latest"] * entry.latest + ["recovery point"] * entry.anchor
    notes += [f"delta {len(entry.follows)}"] * bool(entry.follows)
    notes += [f"{decimal(entry.frozen_bytes)} frozen"] * bool(entry.frozen_bytes)
    if entry.place is not None:
        scores = " ".join(f"{name}={score:.6g}" for name, score in entry.scores.items())
        place = "best" if entry.place == 1 else f"number {entry.place}"
        notes.append(f"{place} of {entry.evaluation} by {entry.ranked_by}: {scores}")
    return ", ".join(notes)
