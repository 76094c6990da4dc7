"""`history.json`: how a run has gone, in a bounded size. docs/checkpoint-format.md describes the file.

These structs are a stored format: add fields with defaults, and rename none.
A field named `at`, `began` or `ended` is on the run's own clock, which leaves out the pauses between jobs.
"""

import math
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from paceline.coordinator.fault_log import MAX_ALERTS, least_missed
from paceline.errors import CheckpointError
from paceline.storage.archive import HISTORY, Archive

VERSION = 1
MAX_INTERVALS = 512
MAX_EVENTS = 300
MAX_SERIES = 64
MAX_POINTS = 256
MAX_PARAMETERS = 2000
MAX_TEXT = 400
MAX_LAYOUT = 20_000

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Seconds = Annotated[float, Meta(ge=0, le=1e15)]
Date = Annotated[float, Meta(ge=0, le=1e11)]


class Interval(Struct, omit_defaults=True):
    """The steps after `start`, up to and with `stop`."""

    start: Count
    stop: Count
    began: Seconds
    ended: Seconds
    seconds: Seconds = 0.0
    steps: Count = 0
    """Fewer than from `start` to `stop` if some went unrecorded."""
    examples: Count = 0
    loss: float | None = None
    gradients: Count = 0
    staleness: Count = 0
    """Summed over the gradients."""
    stalest: Count = 0
    stale: Count = 0
    nonfinite: Count = 0
    stalled: Seconds = 0.0
    """Of `seconds`, those in which a fault held training up."""


class Worker(Struct):
    """Totals over the gradients that were timed, which are those that no start or fault disturbed."""

    index: Count
    host: str = ""
    gradients: Count = 0
    examples: Count = 0
    data: Seconds = 0.0
    compute: Seconds = 0.0
    exchange: Seconds = 0.0
    waiting: Seconds = 0.0
    other: Seconds = 0.0

    @property
    def seconds(self) -> float:
        """All the time that was measured."""
        return self.data + self.compute + self.exchange + self.waiting + self.other


class Event(Struct, omit_defaults=True):
    """Something that happened to the run, for the report's timeline."""

    kind: str
    """One of start, resume, join, leave, fault, rollback, recovery, failure and finish; or an alert's kind."""
    at: Seconds
    time: Date
    step: Count
    who: str = ""
    text: str = ""
    steps: Count = 0
    """Those that a rollback abandoned."""
    seconds: Seconds = 0.0
    """What they had taken, or how long a recovery took."""


class AlertTotal(Struct):
    """How many alerts of one kind have named one worker, or with an empty `who`, none."""

    kind: str
    who: str
    count: Count = 0
    number: Count = 0
    """Of the latest, as its job counts them. A restarted coordinator tells by it how many were not written."""


class Series(Struct):
    """One metric's values, by step."""

    name: str
    evaluation: str | None = None
    """None for a metric of the training."""
    points: list[tuple[Count, float]] = []


class Locations(Struct):
    """Which tasks hold each parameter."""

    parameters: dict[str, list[str]] = {}
    omitted: Count = 0
    layout: str = ""


class History(Struct):
    """The whole file. `Recorder` adds to it, and `paceline report` reads it."""

    version: int = VERSION
    time: Date = 0.0
    at: Seconds = 0.0
    """With `time`, when it was written."""
    state: str = "open"
    """Then "finished", or "left" if the session was given up."""
    generation: Count = msgspec.field(default=0, name="era")
    """How often the session had been given a state. A restarted coordinator tells a rollback that it missed by it."""
    strategy: str = ""
    lockstep: bool = True
    servers: Count = 0
    listed: Count = 0
    """The workers that the job started with."""
    timed_since: Count = 0
    """The step at which the job took this shape, and `workers` began anew."""
    abandoned: Seconds = 0.0
    """What all abandoned steps had taken."""
    intervals: list[Interval] = []
    workers: list[Worker] = []
    series: list[Series] = []
    events: list[Event] = []
    omitted_events: Count = 0
    homes: Locations = msgspec.field(default_factory=Locations)
    alerts: list[Event] = []
    alert_totals: list[AlertTotal] = []

    @property
    def step(self) -> int:
        """The last step that is recorded."""
        return self.intervals[-1].stop if self.intervals else 0

    def add_interval(self, interval: Interval) -> int:
        """Appends an interval, and gives the number of steps that the next one should have."""
        self.intervals.append(interval)
        span = max(self.step - self.intervals[0].start, 1)
        if len(self.intervals) >= MAX_INTERVALS:
            self.intervals = coarsened(self.intervals, MAX_INTERVALS // 2)
        return -(-span // MAX_INTERVALS)

    def add_event(self, event: Event) -> None:
        """When there are too many, routine ones go first, and then the oldest."""
        self.events.append(event)
        if len(self.events) > MAX_EVENTS:
            routine = (at for at, old in enumerate(self.events[:-20]) if old.kind not in ("fault", "rollback"))
            del self.events[next(routine, 0)]
            self.omitted_events += 1

    def add_alert(self, alert: Event) -> None:
        """They have their own bound, so that a flood of them drops no event."""
        self.alerts.append(alert)
        if len(self.alerts) > MAX_ALERTS:
            del self.alerts[least_missed([(kept.kind, kept.who) for kept in self.alerts])]

    def add_point(self, evaluation: str | None, name: str, step: int, value: float) -> None:
        """A second point for a step replaces the first."""
        series = next((s for s in self.series if s.name == name and s.evaluation == evaluation), None)
        if not math.isfinite(value) or (series is None and len(self.series) >= MAX_SERIES):
            return
        if series is None:
            self.series.append(series := Series(name, evaluation))
        series.points = sorted((dict(series.points) | {step: value}).items())
        if len(series.points) > MAX_POINTS:
            first, span = series.points[0], series.points[-1][0] - series.points[0][0]
            latest = {(point[0] - first[0]) * (MAX_POINTS // 2) // span: point for point in series.points[1:]}
            series.points = [first, *latest.values()]

    def rewind(self, step: int) -> float:
        """Forgets what came after `step`, and gives the seconds that it had taken."""
        seconds = 0.0
        while self.intervals and self.intervals[-1].start >= step:
            seconds += self.intervals.pop().seconds
        if self.intervals and (whole := self.intervals[-1]).stop > step:
            # Its loss is partly that of abandoned steps, so only its speed is kept.
            share = (step - whole.start) / (whole.stop - whole.start)
            ended = whole.began + (whole.ended - whole.began) * share
            counts = (round(whole.steps * share), round(whole.examples * share))
            self.intervals[-1] = Interval(whole.start, step, whole.began, ended, whole.seconds * share, *counts)
            seconds += whole.seconds * (1 - share)
        for series in self.series:
            series.points = [point for point in series.points if point[0] <= step]
        self.abandoned += seconds
        self.timed_since = min(self.timed_since, step)
        return seconds


def coarsened(intervals: list[Interval], most: int) -> list[Interval]:
    """Merges neighbours, so that about `most` of much the same number of steps remain."""
    if len(intervals) <= most:
        return intervals
    first, span = intervals[0].start, max(intervals[-1].stop - intervals[0].start, 1)
    groups: dict[int, list[Interval]] = {}
    for interval in intervals:
        groups.setdefault((interval.start - first) * most // span, []).append(interval)
    return [merged(group) for group in groups.values()]


def merged(group: list[Interval]) -> Interval:
    """One interval that covers consecutive ones."""
    whole = Interval(group[0].start, group[-1].stop, group[0].began, group[-1].ended)
    for field in ("seconds", "steps", "examples", "gradients", "staleness", "stale", "nonfinite", "stalled"):
        setattr(whole, field, sum(getattr(part, field) for part in group))
    whole.stalest = max(part.stalest for part in group)
    losses = [(part.loss, part.steps) for part in group if part.loss is not None]
    if steps := sum(count for _, count in losses):
        whole.loss = sum(loss * (count / steps) for loss, count in losses)
    return whole


class DamagedHistory(CheckpointError):
    """As against one that cannot be reached, or is of a later format: it may be replaced."""


class _HistoryVersion(Struct):
    """The one field that every version of the file has."""

    version: int


def read_history(archive: Archive) -> History | None:
    """None if the directory has none. Raises if it is damaged, or of a later format."""
    if (data := archive.read_history()) is None:
        return None
    path = f"{archive.directory}/{HISTORY}"
    try:
        if (version := msgspec.json.decode(data, type=_HistoryVersion).version) > VERSION:
            raise CheckpointError(f"{path} has format {version}, and this Paceline reads {VERSION}. Upgrade Paceline.")
        history = msgspec.json.decode(data, type=History)
        steps = [step for interval in history.intervals for step in (interval.start, interval.stop)]
        if steps != sorted(steps):
            raise ValueError("its steps are out of order")
    except (ValueError, RecursionError) as error:
        raise DamagedHistory(f"{path} is damaged: {error}. A run that opens the directory begins it anew.") from None
    return history
