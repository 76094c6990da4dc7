"""Lays out a job's status for the terminal."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import partial

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table

from paceline.cli.terminal import plain, table
from paceline.coordinator.fault_log import least_missed
from paceline.protocol.coordinator.status import Fault, Status

_FAULTS_SHOWN = 10
_COLOURS = {"finished": "green", "failed": "red", "stopped": "yellow"}
_NUMBERS = ("pid", "step", "steps", "examples", "steps/s")
_text = partial(plain, keep="\n")  # A failure may have several lines.


def render(status: Status) -> Group:
    """The job's state, a table of its tasks, and its latest faults and alerts."""
    heading = _text(f"{status.state} at step {status.global_step:,}", f"bold {_COLOURS.get(status.state, '')}")
    if status.strategy:
        heading.append_text(_text(f", strategy {status.strategy}"))
    if status.state == "training":
        heading.append(f", {status.steps_per_second:,.2f} steps/s")
    parts: list[RenderableType] = [heading]
    if status.waiting:
        since = f", since {status.waiting_seconds:,.0f} s ago" * (status.waiting_seconds >= 2)
        parts.append(_text(f"waiting for {status.waiting}{since}", "yellow"))
    if status.failure:
        parts.append(_text(status.failure, "red"))
    if status.tasks:
        tasks = (
            (f"{t.role} {t.index}", t.host, t.pid or "", t.state)
            + ((f"{t.steps:,}", f"{t.examples:,}", f"{t.steps_per_second:,.2f}") if t.role == "worker" else ())
            for t in status.tasks
        )
        parts += ["", _table(("task", "host", "pid", "state", "steps", "examples", "steps/s"), tasks)]
    for task in (task for task in status.tasks if task.stacks):
        parts += ["", _text(f"where {task.role} {task.index} got stuck:", "yellow"), _text(task.stacks)]
    return Group(*parts, *_faults(status), *_alerts(status))


def _faults(status: Status) -> Iterator[RenderableType]:
    if faults := [fault for fault in status.faults if not fault.is_alert]:
        rows = ((*_when(fault), fault.who, fault.what) for fault in faults[-_FAULTS_SHOWN:])
        yield from ("", _table(("time", "step", "task", "fault"), rows))
        count = max(sum(total.count for total in status.totals if total.kind == "fault"), len(faults))
        if count > _FAULTS_SHOWN:
            yield _text(f"and {count - _FAULTS_SHOWN:,} earlier; --json lists the latest {len(faults)}")


def _alerts(status: Status) -> Iterator[RenderableType]:
    """The latest of each kind and worker, so that a flood of one hides no other."""
    alerts = [fault for fault in status.faults if fault.is_alert]
    shown = [*{(alert.kind, alert.index): alert for alert in alerts}.values()]
    shown.sort(key=lambda alert: alert.time)
    while len(shown) > _FAULTS_SHOWN:
        del shown[least_missed([(alert.kind, alert.who) for alert in shown])]
    counts: Counter[str] = Counter()
    for total in status.totals:
        counts[total.kind] += total.count * (total.kind != "fault")
    if shown:
        yield from ("", _text("alerts: " + ", ".join(f"{n:,} {kind}" for kind, n in (+counts).items()), "bold yellow"))
    for alert in shown:
        date, step = _when(alert)
        repeats = f"the latest of {alert.number:,}" if alert.number > 1 else ""
        yield _text(", ".join(filter(None, (date, f"step {step}", alert.kind, alert.who, repeats))), "yellow")
        yield Padding.indent(_text(alert.what), 2)


def _when(fault: Fault) -> tuple[str, str]:
    return f"{datetime.fromtimestamp(fault.time):%b %d %H:%M:%S}", f"{fault.step:,}"


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    return table(headings, ((_text(str(cell)) for cell in row) for row in rows), _NUMBERS)
