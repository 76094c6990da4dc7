"""Samples and bars, as Markdown."""

import operator
import statistics
from collections.abc import Sequence

_RELATIONS = {"at least": operator.ge, "at most": operator.le, "above": operator.gt, "under": operator.lt}


def spread(samples: Sequence[float], form: str) -> str:
    """The median, then the lowest and highest."""
    if not samples:
        return "-"
    median = format(statistics.median(samples), form)
    return median if len(samples) == 1 else f"{median} ({min(samples):{form}} to {max(samples):{form}})"


def ratios(samples: Sequence[float], baseline: Sequence[float]) -> list[float]:
    """Round by round, so that a slow spell of the machine falls on both sides."""
    return [a / b for a, b in zip(samples, baseline, strict=True)] if samples and baseline else []


def bar(what: str, samples: Sequence[float], relation: str, limit: float, form: str) -> list[str]:
    """A row for `print_bars`, judged by the median."""
    verdict = "not measured"
    if samples:
        verdict = "met" if _RELATIONS[relation](statistics.median(samples), limit) else "**missed**"
    return [what, spread(samples, form), f"{relation} {limit:{form}}", verdict]


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if title:
        print(f"### {title}\n")
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in [header, ["-" * width for width in widths], *rows]:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")
    print(flush=True)


def print_bars(rows: Sequence[Sequence[str]], title: str = "") -> None:
    print_table(title, ["Figure", "Measured", "Bar", "Verdict"], rows)
