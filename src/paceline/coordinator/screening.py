"""Turns away well-formed requests whose numbers would cost the state machine its memory or its time."""

import resource
from collections.abc import Iterable, Iterator

import msgspec

from paceline.protocol import messages as m
from paceline.protocol.coordinator.machine import Machine
from paceline.protocol.coordinator.tasks import MAX_TASKS
from paceline.protocol.journal import Progress
from paceline.settings import MAX_SLICES

MAX_COUNT = 2**56
"""Of steps, examples and bytes. MessagePack has room for the sum of many such."""
MAX_RUN = 65536
"""Of whatever the machine makes one by one: optimizers, local steps and skipped calls."""
MAX_PREFETCH = 4096
"""Batches to prefetch, which every assignment lists."""
MAX_TEXT = 1024
_FILES_EACH = 3
"""A task's connections: one for its requests, and one for each thread that makes an RPC."""
_OWN_FILES = 64
_MAX_PLANNED = 2**31
"""The numbers of their leases must fit 64 bits."""

_Range = tuple[str, int, int, int]
"""What it is, its value, and the least and the most that it may be."""


def refusal_of(request: m.Request, machine: Machine, job: str) -> m.Refused | None:
    """Why the machine must not see `request`, if it is of another job or asks for too much."""
    body = request.body
    if isinstance(body, m.Hello) and body.job and job and body.job != job:
        return m.Refused(
            "ClusterError",
            f"{body.role} {body.index} is of another job, {body.job[:200]!r}: this address belongs to "
            f"{job!r}. End the earlier job's tasks or use another port, and give all tasks of one job "
            "the same PACELINE_JOB.",
        )
    if refusal := _out_of_range(_ranges(body, machine)) or refusal_of_report(request.report):
        return refusal
    return _lack_of_files(body, machine) if isinstance(body, m.Hello) and request.sender not in machine.tasks else None


def refusal_of_report(report: m.PlanReport | None) -> m.Refused | None:
    """As `refusal_of`, for the report in a request or a heartbeat."""
    return _out_of_range(_ranges_of_report(report)) if report else None


def refusal_of_alert(alert: m.Alert) -> m.Refused | None:
    """As `refusal_of`. A long text is cut instead, since it may quote the script's own."""
    worker = ("the worker of an alert", alert.worker, m.NOBODY, MAX_TASKS - 1)
    return _out_of_range([worker, ("the step of an alert", alert.step, 0, MAX_COUNT)])


def _out_of_range(ranges: Iterable[_Range]) -> m.Refused | None:
    for what, value, least, most in ranges:
        if not least <= value <= most:
            text = f"The coordinator refused a request: {what} is {value}. Use {least} to {most}."
            return m.Refused("UsageError", text)
    return None


def _ranges_of_report(report: m.PlanReport) -> Iterator[_Range]:
    standing, usage = report.standing, report.usage
    yield "the number of batches under one plan", standing.batches, 0, _MAX_PLANNED
    for count in (standing.progress.step, standing.progress.examples, usage.steps, usage.examples):
        yield "a count in a report", count, 0, MAX_COUNT


def _lack_of_files(hello: m.Hello, machine: Machine) -> m.Refused | None:
    """Past the limit ZeroMQ accepts no connection, and says nothing."""
    tasks = max(hello.workers + hello.servers, len(machine.tasks) + 1)
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _OWN_FILES + _FILES_EACH * tasks
    if needed <= limit or limit == resource.RLIM_INFINITY or tasks > MAX_TASKS:  # The machine objects to the last.
        return None
    return m.Refused(
        "ClusterError",
        f"A job of {tasks} tasks needs {needed} open files in its coordinator, which may have {limit}. "
        "Raise the hard limit (`ulimit -Hn`) where the launcher or the chief starts, or use fewer tasks.",
    )


def _ranges(body: m.RequestBody, machine: Machine) -> Iterator[_Range]:
    match body:
        case m.Ready():
            yield "the number of examples in a step", body.examples, 0, MAX_COUNT
        case m.Next():
            yield from _ranges_of_next(body, machine)
        case m.Resume():
            yield "the number of a `batches` call", body.calls, 0, MAX_COUNT
        case m.FetchLog() if machine.servers:
            # Not the log's end: a server may be ahead of a coordinator that has lost its log, and must hear so.
            yield "a place in the servers' log", body.after, 0, MAX_COUNT
        case m.Hello():
            yield "a task's index", body.index, 0, MAX_TASKS - 1
            yield "a process id", body.pid, 0, 2**31 - 1
            yield "the length of a name", max(map(len, (body.host, body.address, body.local_to, body.job))), 0, MAX_TEXT
        case m.Open():
            mode = body.spec.mode
            yield "the number of optimizers", body.spec.optimizers, 0, MAX_RUN
            yield "the number of gradients in an update", 1 if mode.quorum is None else mode.quorum, 1, MAX_COUNT
            yield "the number of workers that share a model", mode.ranks, 0, MAX_TASKS
            yield "the size of a replica group", mode.group_size, min(mode.ranks, 1), mode.ranks
            yield "the number of local steps", 1 if mode.period is None else mode.period, 1, MAX_RUN
            yield "the number of slices", body.spec.slices, 0, MAX_SLICES
            yield "the number of a script's files", len(body.spec.program.code.files), 0, MAX_RUN
            yield from _ranges_of_journal(body.journal_copy.progress if body.journal_copy else None)
        case m.StateOffered():
            yield "the length of an address", len(body.address), 0, MAX_TEXT
        case m.Initialized():
            yield from _ranges_of_journal(body.progress)
        case m.Predict() if body.cursor is not None:
            yield "the number of a piece", body.cursor, 0, MAX_COUNT


def _ranges_of_next(body: m.Next, machine: Machine) -> Iterator[_Range]:
    run = machine.run
    if spec := body.data:
        yield "the batch size", spec.batch_size, 1, MAX_COUNT
        yield "the number of batches to prefetch", spec.lookahead, 0, MAX_PREFETCH
        yield "the length of the data", spec.length or 0, 0, MAX_COUNT
        yield "the number of epochs", spec.epochs or 0, 0, 2**63 - 1
        yield "the number of a `batches` call", spec.follows or 0, 0, MAX_COUNT
        if run and not run.stopped:
            # A coordinator that has lost its log does not know yet how far the scripts have come.
            margin = MAX_RUN if run.recovery.history else 16 * MAX_RUN
            yield "the number of a `batches` call", body.point.call, 1, len(run.progress.calls) + margin
    if body.exhausted and run and run.progress.calls and run.ledger.epoch == body.exhausted[0]:
        yield "the length of an epoch", body.exhausted[1], 0, run.ledger.position + 16 * MAX_RUN


def _ranges_of_journal(progress: Progress | None) -> Iterator[_Range]:
    if progress is not None:
        yield "the number of slices", progress.slices, 0, MAX_SLICES
        counts = msgspec.structs.replace(progress, torch_seed=None)  # A seed may take all 64 bits.
        yield from _counts(msgspec.to_builtins(counts, builtin_types=[bytes]))


def _counts(value: object) -> Iterator[_Range]:
    if isinstance(value, int):
        yield "a count in the journal", value, 0, 2**63 - 1
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _counts(item)
