"""Lays out a run's checkpoints for the terminal. Every string goes through `Text`, so none is read as markup."""

from datetime import datetime

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from paceline.checkpoint.catalog import Catalog, Entry


def render(catalog: Catalog) -> Group:
    table = Table(box=None, pad_edge=False)
    for heading in ("step", "written", "size", "folder", "note"):
        table.add_column(heading, justify="right" if heading in ("step", "size") else "left", overflow="fold")
    for entry in catalog.checkpoints:
        cells = (
            "?" if entry.step is None else str(entry.step),
            "?" if entry.time is None else f"{datetime.fromtimestamp(entry.time):%Y-%m-%d %H:%M:%S}",
            "?" if entry.bytes is None else decimal(entry.bytes),
            entry.path.removeprefix(catalog.directory).lstrip("/") or ".",
            _note(entry),
        )
        table.add_row(*(_text(cell, "red" if entry.damage else "") for cell in cells))
    parts: list[RenderableType] = [table]
    if findings := [finding for entry in catalog.checkpoints for finding in entry.damage]:
        parts += ["", *(_text(finding, "red") for finding in findings)]
        parts.append("Restore what is damaged from a copy, or delete its folder.")
    elif catalog.verified:
        parts += ["", _text("Every file matches its checksum.", "green")]
    return Group(*parts)


def _note(entry: Entry) -> str:
    notes = ["DAMAGED"] * bool(entry.damage) + ["latest"] * entry.latest + ["recovery point"] * entry.anchor
    if entry.place is not None:
        scores = " ".join(f"{name}={score:.6g}" for name, score in entry.scores.items())
        place = "best" if entry.place == 1 else f"number {entry.place}"
        notes.append(f"{place} of {entry.evaluation} by {entry.ranked_by}: {scores}")
    return ", ".join(notes)


def _text(text: str, style: str = "") -> Text:
    """Control characters are spelt out, so that a name cannot steer the terminal."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in text), style)
