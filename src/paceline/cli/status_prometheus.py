"""Lays out a job's status in Prometheus's text format, version 0.0.4. docs/guards.md lists the metrics."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import get_args

from paceline.protocol.alerts import NOBODY, AlertKind
from paceline.protocol.coordinator.status import JobState, Status

_Sample = tuple[dict[str, object], float]
"""Its labels and its value."""
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def exposition(status: Status, directory: str) -> bytes:
    """Every sample has the label `directory`, so that several jobs may share a collector."""
    lines = []
    for name, meaning, samples in _metrics(status):
        kind = "counter" if name.endswith("_total") else "gauge"
        lines += [f"# HELP paceline_{name} {meaning}", f"# TYPE paceline_{name} {kind}"]
        for own, value in samples:
            labels = {"directory": directory} | own
            listed = ",".join(f'{label}="{str(text).translate(_ESCAPES)}"' for label, text in labels.items())
            lines.append(f"paceline_{name}{{{listed}}} {value + 0}")  # A bool is written as a number.
    return "\n".join([*lines, ""]).encode(errors="replace")


def _metrics(status: Status) -> Iterator[tuple[str, str, Iterable[_Sample]]]:
    is_training = status.state == "training"
    states: list[_Sample] = [({"state": state}, state == status.state) for state in get_args(JobState)]
    yield "job_state", "1 for the state that the job is in.", states
    yield "global_step", "The step that the job has reached. A rollback lowers it.", [({}, status.global_step)]
    yield "steps_per_second", "The job's recent speed.", [({}, status.steps_per_second * is_training)]
    yield "waiting_seconds", "How long workers have waited without a step being made.", [({}, status.waiting_seconds)]
    yield "record_timestamp_seconds", "When these figures were true, since 1970.", [({}, status.time)]
    yield from _metrics_of_tasks(status)
    yield "faults_total", "Deaths, errors and restarts, by task.", _faults(status)
    yield "alerts_total", "What the guards have found, by kind and by the worker that they name.", _alerts(status)


def _metrics_of_tasks(status: Status) -> Iterator[tuple[str, str, Iterable[_Sample]]]:
    is_training = status.state == "training"
    tasks = status.tasks
    yield (
        "task_info",
        "Always 1. The labels give each task's host and state.",
        [({"role": t.role, "index": t.index, "host": t.host, "state": t.state}, 1) for t in tasks],
    )
    yield (
        "task_up",
        "1 if the task is in a job that runs.",
        [({"role": t.role, "index": t.index}, t.connected and status.state in ("starting", "training")) for t in tasks],
    )
    for field, name, meaning, factor in (
        ("steps", "steps_total", "Steps since the worker joined the session.", 1),
        ("examples", "examples_total", "Examples since the worker joined the session.", 1),
        ("bytes_sent", "sent_bytes_total", "What the worker has sent since it joined the session.", 1),
        ("steps_per_second", "steps_per_second", "The worker's recent speed.", is_training),
    ):
        workers = (task for task in tasks if task.role == "worker")
        yield f"worker_{name}", meaning, [({"worker": t.index}, getattr(t, field) * factor) for t in workers]


def _faults(status: Status) -> list[_Sample]:
    """With zeros, since `increase` misses the rise with which a series begins."""
    counts = Counter(dict.fromkeys([("coordinator", 0), *((task.role, task.index) for task in status.tasks)], 0))
    counts.update({(total.role, total.index): total.count for total in status.totals if total.kind == "fault"})
    return [({"role": role, "index": index}, count) for (role, index), count in sorted(counts.items())]


def _alerts(status: Status) -> list[_Sample]:
    workers = [NOBODY, *(task.index for task in status.tasks if task.role == "worker")]
    counts = Counter({(kind, worker): 0 for kind in get_args(AlertKind) for worker in workers})
    counts.update({(total.kind, total.index): total.count for total in status.totals if total.kind != "fault"})
    return [
        ({"kind": kind, "worker": "none" if worker == NOBODY else worker}, count)
        for (kind, worker), count in sorted(counts.items())
    ]
