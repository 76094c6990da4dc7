"""Line charts in inline SVG. Positions are percentages, so a chart takes any width and its text keeps its size."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from paceline.report.formatting import duration, number
from paceline.report.markup import legend, tag

Point = tuple[float, float]
_LARGEST = 1e100
_DOTTED_UP_TO = 40
_CLOCK_STEPS = (1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 10800, 21600, 43200, 86400)


@dataclass
class Line:
    """One curve of a chart. `colour` is a class in style.css."""

    name: str
    """For the legend; empty for none."""
    colour: str
    points: Sequence[Point]
    dots: bool = False


@dataclass
class Axis:
    """The range of one axis of a chart, and its labelled ticks."""

    low: float
    high: float
    ticks: list[tuple[float, str]]
    is_log: bool = False

    def position(self, value: float) -> float:
        """Where `value` lies along the axis, from 0 to 100."""
        scale: Callable[[float], float] = math.log if self.is_log else float
        value = min(max(value, self.low), self.high)
        return round(100 * (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low)), 2)


def axis_of_counts(high: float, low: float = 0) -> Axis:
    """A linear axis with ticks at whole numbers."""
    high = max(high, low + max(1, low * 1e-9))
    return Axis(low, high, _ticks(low, high, max(_round_step(high - low), 1), _short))


def axis_of_time(high: float) -> Axis:
    """An axis from 0 to `high` seconds, with ticks at round times."""
    high = max(high, 1e-3)
    fitting = (step for step in _CLOCK_STEPS if high / step <= 5)
    step = _round_step(high) if high < 3 else next(fitting, 0) or 86400 * _round_step(high / 86400)
    return Axis(0, high, _ticks(0, high, step, duration))


def axis_of_values(values: Sequence[float], from_zero: bool = False) -> Axis:
    """An axis that spans `values`. It is logarithmic where a linear one would show only the largest."""
    low, high = (min(max(value, -_LARGEST), _LARGEST) for value in (min(values), max(values)))
    if not from_zero and low > 1 / _LARGEST and high > 100 * low:
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        powers = range(first, last + 1, math.ceil((last - first) / 5))
        return Axis(10.0**first, 10.0**last, [(10.0**power, _short(10.0**power)) for power in powers], is_log=True)
    low = 0 if from_zero else low
    if high - low <= max(abs(high) * 1e-5, 1 / _LARGEST):
        margin = max(abs(high) / 10, 0 if abs(high) > 1 / _LARGEST else 1)
        low, high = low - margin * (not from_zero), high + margin
    step = _round_step(high - low)
    low, high = math.floor(low / step) * step, math.ceil(high / step) * step
    return Axis(low, high, _ticks(low, high, step, _short))


def chart(title: str, detail: str, lines: Sequence[Line], x: Axis, y: Axis, across: str, *marks: Element) -> Element:
    """A figure with its caption and legend. `across` names the horizontal axis, and `marks` go under the lines."""
    plot = tag("svg.plot", role="img", aria_label=f"{title} by {across}")
    for value, label in y.ticks:
        height = f"{100 - y.position(value):.2f}%"
        plot.append(tag("line.grid", x1=0, x2="100%", y1=height, y2=height))
        plot.append(tag("text.left", label, x=-8, y=height, dy=4))
    plot.extend(tag("text.below", label, x=f"{x.position(value)}%", y="100%", dy=18) for value, label in x.ticks)
    plot.extend(marks)
    for line in lines:
        points = " ".join(f"{x.position(a)},{100 - y.position(b):.2f}" for a, b in line.points)
        drawn = tag(f"polyline.{line.colour}", points=points)
        plot.append(tag("svg", drawn, viewBox="0 0 100 100", preserveAspectRatio="none", width="100%", height="100%"))
        if len(line.points) == 1 or (line.dots and len(line.points) <= _DOTTED_UP_TO):
            for a, b in line.points:
                hint = tag("title", f"{number(b)} at {across} {number(a)}")
                plot.append(
                    tag(f"circle.{line.colour}", hint, cx=f"{x.position(a)}%", cy=f"{100 - y.position(b):.2f}%", r=3)
                )
    names = dict.fromkeys((line.colour, line.name) for line in lines if line.name)
    return tag(
        "figure",
        tag("figcaption", tag("b", title), " ", tag("span", detail + " (log scale)" * y.is_log)),
        tag("div.frame", plot),
        tag("p.across", across),
        legend(names) if names else None,
    )


def _round_step(span: float) -> float:
    """1, 2 or 5 times a power of ten, such that at most five fit."""
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next((factor * power for factor in (1, 2, 5) if span / (factor * power) <= 5), 10 * power)


def _ticks(low: float, high: float, step: float, label: Callable[[float], str]) -> list[tuple[float, str]]:
    counts = range(math.ceil(low / step - 1e-6), math.floor(high / step + 1e-6) + 1)
    return [(count * step, label(count * step)) for count in counts]


def _short(value: float) -> str:
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if unit <= abs(value) < 1e12:
            return f"{value / unit:.6g}{suffix}"
    return f"{value:.6g}"
