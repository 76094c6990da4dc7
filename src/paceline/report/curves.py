"""The sections that follow a run step by step: loss and metrics, throughput and staleness."""

from collections.abc import Callable, Sequence
from xml.etree.ElementTree import Element

from paceline.coordinator.history import History, Interval, Series, coarsened, merged
from paceline.report.chart import Axis, Line, Point, axis_of_counts, axis_of_values, chart
from paceline.report.formatting import counted, number, rate
from paceline.report.markup import folded, section, tag

_SMOOTH = 60
"""Points in a curve that is to show a trend."""
_UNFOLDED = 6
_COLOURS = ("second", "third", "fourth", "fifth")


def learning(history: History) -> Element | None:
    """The section with a chart for the loss and for each metric; None if there are no points."""
    by_name: dict[str, list[Series]] = {"loss": []}
    for series in history.series:
        if series.points:
            by_name.setdefault(series.name, []).append(series)
    evaluations = list(dict.fromkeys(series.evaluation for series in history.series if series.evaluation is not None))
    x = _steps(history)
    charts = []
    for name, group in by_name.items():
        lines = _loss(history.intervals) if name == "loss" else []
        for series in sorted(group, key=lambda series: series.evaluation is not None):
            if series.evaluation is None:
                lines.append(Line("training", "first", series.points))
            else:
                colour = _COLOURS[evaluations.index(series.evaluation) % len(_COLOURS)]
                lines.append(Line(series.evaluation, colour, series.points, dots=True))
        if lines:
            latest = ", ".join(f"{line.name} {number(line.points[-1][1])}" for line in lines if line.name)
            y = axis_of_values([value for line in lines for _, value in line.points])
            charts.append(chart(name, f"latest: {latest}", lines, x, y, "step"))
    if not charts:
        return None
    skipped = sum(interval.nonfinite for interval in history.intervals)
    note = "Each training point covers the steps since the one before. A pale line is the loss before smoothing."
    note += f" Skipped as not finite: {counted(skipped, 'gradient')}." * bool(skipped)
    first, rest = charts[:_UNFOLDED], charts[_UNFOLDED:]
    more = folded(counted(len(rest), "more metric"), tag("div.charts", *rest), False) if rest else None
    return section("Loss and metrics", note, tag("div.charts", *first), more)


def throughput(history: History) -> Element | None:
    """The section on examples and steps a second; None if no time was recorded."""
    intervals = [interval for interval in coarsened(history.intervals, _SMOOTH) if interval.seconds >= 1e-9]
    if not intervals:
        return None
    whole = merged(intervals)
    charts = []
    for unit in ("examples", "steps"):
        if getattr(whole, unit):
            points = [(interval.stop, getattr(interval, unit) / interval.seconds) for interval in intervals]
            mean = getattr(whole, unit) / whole.seconds
            y = axis_of_values([v for _, v in points], from_zero=True)
            line = Line("", "first", points)
            charts.append(chart(f"{unit} a second", f"mean {rate(mean)}", [line], _steps(history), y, "step"))
    note = "Of all workers together. A dip is a pause: the start, an evaluation, a checkpoint or a fault."
    return section("Throughput", note, tag("div.charts", *charts))


def staleness(history: History) -> Element | None:
    """The section on how old the applied gradients were; None if none was counted."""
    intervals = [interval for interval in coarsened(history.intervals, _SMOOTH) if interval.gradients]
    if not intervals:
        return None
    whole = merged(intervals)
    note = "How many updates behind the shared model a gradient was when it was applied."
    note += f" Turned away as too stale: {counted(whole.stale, 'gradient')}." * bool(whole.stale)
    if not whole.stalest:
        return section("Staleness", note, tag("p", "None: every applied gradient was of the newest weights."))
    lines = [
        Line("mean", "first", _points(intervals, lambda interval: interval.staleness / interval.gradients)),
        Line("most", "second", _points(intervals, lambda interval: interval.stalest)),
    ]
    detail = f"mean {rate(whole.staleness / whole.gradients)}, most {whole.stalest:,}"
    drawn = chart("updates behind", detail, lines, _steps(history), axis_of_counts(whole.stalest), "step")
    return section("Staleness", note, tag("div.charts", drawn))


def _steps(history: History) -> Axis:
    return axis_of_counts(max([history.step, *(series.points[-1][0] for series in history.series if series.points)]))


def _loss(intervals: list[Interval]) -> list[Line]:
    """A long run's is noisy, so it is drawn faintly, under its trend."""
    known = [interval for interval in intervals if interval.loss is not None]
    fine = _points(known, lambda interval: interval.loss or 0.0)
    if len(known) <= 2 * _SMOOTH:
        return [Line("training", "first", fine)] * bool(fine)
    trend = _points(coarsened(known, _SMOOTH), lambda interval: interval.loss or 0.0)
    return [Line("", "first.faint", fine), Line("training", "first", trend)]


def _points(intervals: Sequence[Interval], value: Callable[[Interval], float]) -> list[Point]:
    return [(interval.stop, value(interval)) for interval in intervals]
