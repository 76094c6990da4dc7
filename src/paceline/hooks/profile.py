"""Records what every task does for a few steps, on one time line."""

import logging
import time
from typing import Any

import msgspec
import torch

from paceline.errors import UsageError
from paceline.hooks.base import Hook, HookSession
from paceline.step.result import Step
from paceline.storage.folder import Folder, Location, attempt
from paceline.timer import positive
from paceline.tracing import MAX_SPANS, Span, phases

_log = logging.getLogger("paceline")
_WAIT_SECONDS = 10.0
_MARK = "paceline.profile"


class Profile(Hook):
    """Traces `steps` global steps, after `skip` to warm up, into a file that opens in Perfetto.

    The file is `path`, or `profile/step-N.json` in the directory. With `operators` it also has each
    worker's PyTorch operators, which slows those steps down.
    """

    def __init__(
        self, steps: int = 20, *, skip: int = 5, path: Location | None = None, operators: bool = False
    ) -> None:
        positive("steps", steps)
        positive("skip", skip, least=0)
        self._steps = steps
        self._skip = skip
        self._path = path
        self._operators = operators
        self._first: int | None = None
        self._state = "waiting"
        self._profiler: tuple[torch.profiler.profile, float] | None = None
        self._spans: dict[str, list[Span]] = {}
        self._deadline = 0.0

    def begin(self, session: HookSession) -> None:
        if self._path is None and session.store is None:
            raise UsageError('Profile has nowhere to write. Give it path="trace.json", or the Session a `directory`.')
        self._first = session.global_step + self._skip
        self._state = "waiting"
        self._spans = {}

    def before_step(self, session: HookSession) -> None:
        assert self._first is not None
        if self._state == "waiting" and session.global_step >= self._first:
            self._state = "recording"
            phases.record()
            self._set_tracing(session, on=True)
            if self._operators:
                self._profiler = (torch.profiler.profile(), 0.0)
                self._profiler[0].start()
                with torch.profiler.record_function(_MARK):
                    self._profiler = (self._profiler[0], time.perf_counter())

    def after_step(self, session: HookSession, step: Step) -> None:
        assert self._first is not None
        if self._state == "recording" and step.global_step >= self._first + self._steps:
            self._stop(session)
        if self._state == "collecting" and session.is_chief:
            self._collect(session)

    def end(self, session: HookSession) -> None:
        if self._state == "recording":
            self._stop(session)
        elif self._state == "waiting" and session.is_chief:
            _log.warning("Profile recorded nothing, as training ended within its first %d steps.", self._skip)
        while self._state == "collecting" and session.is_chief:
            time.sleep(0.05)
            self._collect(session)

    def _set_tracing(self, session: HookSession, on: bool) -> None:
        if session.is_chief and session.cluster.coordinator:
            session.telemetry.set_tracing(on)

    def _stop(self, session: HookSession) -> None:
        self._state = "collecting"
        self._deadline = time.monotonic() + _WAIT_SECONDS
        self._set_tracing(session, on=False)
        own = f"worker {session.cluster.index}"
        if session.cluster.coordinator:
            session.telemetry.hand_in_trace(own, self._operator_spans())
        else:
            self._spans[own] = (phases.take() or []) + self._operator_spans()

    def _operator_spans(self) -> list[Span]:
        if self._profiler is None:
            return []
        (profiler, marked), self._profiler = self._profiler, None
        profiler.stop()
        events = list(profiler.events() or ())[:MAX_SPANS]
        zero = marked - next(event.time_range.start for event in events if event.name == _MARK) / 1e6
        return [
            (f"{event.name} ({event.device_type.name})", zero + times.start / 1e6, zero + times.end / 1e6)
            for event in events
            if event.name != _MARK and (times := event.time_range)
        ]

    def _collect(self, session: HookSession) -> None:
        """Writes the file once every task has handed its part in, or has had its time to."""
        if session.cluster.coordinator:
            if session.telemetry.is_trace_written():  # by an earlier chief
                self._state = "written"
                return
            tasks = session.telemetry.traced_tasks()
            for task in set(tasks) - set(self._spans):
                if (spans := session.telemetry.trace_of(task)) is not None:
                    self._spans[task] = spans
            if missing := sorted(set(tasks) - set(self._spans)):
                if time.monotonic() < self._deadline:
                    return
                _log.warning("The profile lacks %s, which took no step in its time.", ", ".join(missing))
        self._state = "written"
        url = Folder.at(self._path or f"{session.store}/profile/step-{self._first}.json").url
        folder, _, name = url.rpartition("/")
        with attempt(f"write the profile {url}"):
            Folder.at(folder).create()
            Folder.at(folder).replace(name, msgspec.json.encode({"traceEvents": _events(self._spans)}))
        if session.cluster.coordinator:
            session.telemetry.mark_trace_written()
        _log.info("Wrote the profile %s. Open it in Perfetto.", url)
        self._spans = {}


def _events(spans: dict[str, list[Span]]) -> list[dict[str, Any]]:
    """In the Trace Event Format: a process for each task, with its phases on one thread and operators on others."""
    zero = min((began for own in spans.values() for _, began, _ in own), default=0.0)
    events: list[dict[str, Any]] = []
    for pid, task in enumerate(sorted(spans), 1):
        events.append({"name": "process_name", "ph": "M", "pid": pid, "args": {"name": task}})
        for name, began, ended in spans[task]:
            thread = 1 + name.endswith("(CPU)") + 2 * name.endswith("(CUDA)")
            start, length = round((began - zero) * 1e6), round((ended - zero) * 1e6) - round((began - zero) * 1e6)
            events.append({"name": name, "ph": "X", "pid": pid, "tid": thread, "ts": start, "dur": length})
    return events
