"""Samples and their ratios, as Markdown."""

import statistics
from collections.abc import Mapping, Sequence


def spread(samples: Sequence[float], form: str) -> str:
    """The median, then the lowest and highest."""
    if not samples:
        return "-"
    median = format(statistics.median(samples), form)
    return median if len(samples) == 1 else f"{median} ({min(samples):{form}} to {max(samples):{form}})"


def ratios(samples: Sequence[float], baseline: Sequence[float]) -> list[float]:
    """Round by round, so that a slow spell of the machine falls on both sides."""
    return [a / b for a, b in zip(samples, baseline, strict=True)] if samples and baseline else []


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if title:
        print(f"### {title}\n")
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in [header, ["-" * width for width in widths], *rows]:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")
    print(flush=True)


def print_figures(figures: Mapping[str, str], title: str = "") -> None:
    print_table(title, ["Figure", "Measured"], list(figures.items()))
