"""Lays out a job's status for the terminal."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import partial

from rich.console import Group, RenderableType
from rich.table import Table

from paceline.cli.terminal import plain, table
from paceline.protocol.coordinator.status import Status

_FAULTS_SHOWN = 10
_COLOURS = {"finished": "green", "failed": "red", "stopped": "yellow"}
_NUMBERS = ("pid", "step", "steps", "examples", "steps/s")
_text = partial(plain, keep="\n")  # A failure may have several lines.


def render(status: Status) -> Group:
    """The job's state, a table of its tasks, and its latest faults."""
    heading = _text(f"{status.state} at step {status.global_step:,}", f"bold {_COLOURS.get(status.state, '')}")
    if status.strategy:
        heading.append_text(_text(f", strategy {status.strategy}"))
    if status.state == "training":
        heading.append(f", {status.steps_per_second:,.2f} steps/s")
    parts: list[RenderableType] = [heading]
    if status.waiting:
        parts.append(_text(f"waiting for {status.waiting}", "yellow"))
    if status.failure:
        parts.append(_text(status.failure, "red"))
    if status.tasks:
        tasks = (
            (f"{t.role} {t.index}", t.host, t.pid or "", t.state)
            + ((f"{t.steps:,}", f"{t.examples:,}", f"{t.steps_per_second:,.2f}") if t.role == "worker" else ())
            for t in status.tasks
        )
        parts += ["", _table(("task", "host", "pid", "state", "steps", "examples", "steps/s"), tasks)]
    if status.faults:
        faults = (
            (f"{datetime.fromtimestamp(f.time):%b %d %H:%M:%S}", f"{f.step:,}", f"{f.role} {f.index}", f.what)
            for f in status.faults[-_FAULTS_SHOWN:]
        )
        parts += ["", _table(("time", "step", "task", "fault"), faults)]
        if (earlier := len(status.faults) - _FAULTS_SHOWN) > 0:
            parts.append(_text(f"and {earlier} earlier, which --json lists"))
    return Group(*parts)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    return table(headings, ((_text(str(cell)) for cell in row) for row in rows), _NUMBERS)
