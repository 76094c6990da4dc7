"""The sections on who did the work: each worker's time, and where tasks and parameters were placed."""

from collections import Counter
from xml.etree.ElementTree import Element

from paceline.coordinator.history import History, Worker
from paceline.protocol.coordinator.status import TaskStatus
from paceline.report.facts import Facts
from paceline.report.formatting import counted, duration, percent, size
from paceline.report.markup import folded, legend, section, table, tag
from paceline.report.verdict import PHASES

_MEANINGS = {
    "data": "data: loading batches",
    "compute": "compute: forward, backward and the script",
    "exchange": "exchange: sending gradients and applying them",
    "waiting": "waiting: for other workers",
    "other": "other: such as evaluation",
}
_UNFOLDED = 12
_LABELLED = 0.08
"""The least share of a bar that has room for its figure."""


def times(history: History, slow: int | None) -> Element | None:
    """The section with a bar for each worker's time by phase. The worker `slow` is flagged."""
    workers = sorted((w for w in history.workers if w.gradients and w.seconds), key=lambda worker: worker.index)
    if not workers:
        return None
    note = "How each worker's time divides, and on the right its mean time for a step. Starts and faults are left out."
    if history.timed_since:
        note += f" Since step {history.timed_since:,}, from which the job has had this strategy and size."
    shown = workers
    if len(workers) > _UNFOLDED:
        busiest = sorted(workers, key=lambda w: (w.index != slow, -(w.data + w.compute) / w.gradients))
        shown = busiest[: _UNFOLDED - 2] + busiest[-2:]
        note += f" Of {len(workers):,} workers, the bars show the {_UNFOLDED - 2} busiest and the 2 least busy."
    rows = [
        (f"worker {w.index}", f"{w.gradients:,}", *(duration(getattr(w, phase)) for phase in PHASES)) for w in workers
    ]
    return section(
        "Where the time goes",
        note,
        tag("div.bars", *(_bar(worker, worker.index == slow) for worker in shown)),
        legend(_MEANINGS.items()),
        folded("The totals", table(("Worker", "Gradients", *map(str.title, PHASES)), rows, range(1, 7)), False),
    )


def placement(facts: Facts) -> Element | None:
    """The section that lists the tasks, and where each parameter lives; None if neither is known."""
    tasks = facts.status.tasks if facts.status else []
    locations = facts.history.homes
    if not (tasks or locations.parameters or locations.layout):
        return None
    parts: list[Element] = []
    if tasks:
        listed = table(("Task", "Host", "Device", "State", "Steps", "Examples", "Sent"), map(_task, tasks), [4, 5, 6])
        parts.append(folded(counted(len(tasks), "task"), listed, len(tasks) <= _UNFOLDED))
    if locations.layout:
        parts.append(tag("pre", locations.layout))
    if locations.parameters:
        counts = Counter(location.partition(" (rows")[0] for some in locations.parameters.values() for location in some)
        where = ", ".join(f"{count:,} on {location}" for location, count in counts.most_common(_UNFOLDED))
        where += f", and others on {len(counts) - _UNFOLDED:,} more tasks" * (len(counts) > _UNFOLDED)
        omitted = f" A further {locations.omitted:,} are not listed." * bool(locations.omitted)
        rows = [(tag("code", name), ", ".join(some)) for name, some in locations.parameters.items()]
        parts.append(tag("p", f"Parameters, or parts of them: {where}.{omitted}"))
        parts.append(folded("Each parameter's location", table(("Parameter", "Location"), rows), False))
    note = "The latest job's tasks. A worker's counts are since it last joined, with any steps that were abandoned."
    return section("Placement", note, *parts)


def _bar(worker: Worker, is_slow: bool) -> Element:
    shares = {phase: getattr(worker, phase) / worker.seconds for phase in PHASES}
    parts = [
        tag(
            f"span.{phase}",
            percent(share) if share >= _LABELLED else None,
            style=f"width:{share:.2%}",
            title=f"{phase}: {percent(share)}, {duration(getattr(worker, phase) / worker.gradients)} a gradient",
        )
        for phase, share in shares.items()
    ]
    description = ", ".join(f"{phase} {percent(share)}" for phase, share in shares.items())
    return tag(
        "div.worker",
        tag("span.name", f"worker {worker.index} ", tag("b.flag", "slow") if is_slow else None, title=worker.host),
        tag("span.bar", *parts, role="img", aria_label=description),
        tag("span.number", duration(worker.seconds / worker.gradients)),
    )


def _task(task: TaskStatus) -> list[Element | str]:
    counts = [f"{task.steps:,}", f"{task.examples:,}", size(task.bytes_sent)] if task.role == "worker" else [""] * 3
    return [tag("span.name", f"{task.role} {task.index}"), task.host, task.device, task.state, *counts]
