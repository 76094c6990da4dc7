"""Draws each entry's time and bytes to the target."""

import statistics
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.link.recipes import BITS_PER_SECOND, ROUND_TRIP, TARGET
from benchmarks.link.results import Result

_OURS, _PEERS = "#2b6cb0", "#dd8452"


def draw(results: Mapping[str, Result], path: Path) -> None:
    """The ending of `path` chooses the format."""
    drawn = [(name, result) for name, result in results.items() if result.ends]
    drawn.sort(key=lambda item: (bool(item[1].misses), statistics.median(item[1].figures("seconds"))))
    figure = Figure(figsize=(9, 1.6 + 0.28 * len(drawn)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, key, unit, label in zip(
        panels, ("seconds", "bytes"), (1, 1e6), ("Seconds", "Megabytes on the link"), strict=True
    ):
        for name, result in drawn:
            value = statistics.median(result.figures(key)) / unit
            colour = _PEERS if result.recipe.is_peer else _OURS
            bars = panel.barh(name, value, color=colour, edgecolor="white", hatch="///" if result.misses else None)
            panel.bar_label(bars, [f"{'over ' * bool(result.misses)}{value:,.1f}"], padding=3, fontsize=8)
        panel.set_xlabel(label)
        panel.margins(x=0.2, y=0.02)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    legend = [Patch(color=_OURS, label="Paceline"), Patch(color=_PEERS, label="PyTorch")]
    if any(result.misses for _, result in drawn):
        legend.append(Patch(facecolor="grey", edgecolor="white", hatch="///", label="Stopped at its cap"))
    figure.legend(handles=legend, loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(
        f"To {TARGET} test accuracy on Fashion-MNIST, at {1000 * ROUND_TRIP:.0f} ms round trip and "
        f"{BITS_PER_SECOND / 1e6:.0f} Mbit/s"
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
