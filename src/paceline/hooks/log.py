"""Shows how training goes."""

import os
import shutil
import sys
import time
from collections.abc import Mapping
from typing import Any

from paceline.session.hook import Hook, Step
from paceline.session.session import Session
from paceline.session.timer import Timer

_BAR = 20
_LABEL = 12
"""Columns that the launcher needs for the task's name."""


class Log(Hook):
    """Prints the mean loss, the metrics and the speed since its last line, and every evaluation.

    By default it prints every 10 s. On a terminal a progress bar is redrawn between the lines.
    """

    chief_only = True

    def __init__(self, every_steps: int | None = None, every_seconds: float | None = None) -> None:
        self._timer = Timer(every_steps, 10.0 if every_steps is None and every_seconds is None else every_seconds)
        self._redraw = Timer(None, 0.2)
        self._columns = self._drawn = 0
        self._total, self._count, self._skipped = 0.0, 0, 0

    def begin(self, session: Session) -> None:
        if columns := os.environ.get("PACELINE_TERMINAL"):
            self._columns = int(columns) - _LABEL
        elif sys.stderr.isatty():
            self._columns = shutil.get_terminal_size().columns - 1
        self._timer.start(session.global_step)
        self._start_window(session)

    def after_step(self, session: Session, step: Step) -> None:
        if step.reason == "nonfinite":
            self._skipped += 1
        if not step.applied:
            return
        self._total, self._count = self._total + step.loss, self._count + 1
        if self._timer.is_due(step.global_step):
            self._report(session)
        elif self._columns and self._redraw.is_due(0):
            line = f"{_bar(session)}{self._line(session, {})}"[: self._columns]
            print(line.ljust(self._drawn), end="\r", file=sys.stderr, flush=True)
            self._drawn = len(line)

    def after_evaluate(self, session: Session, name: str, scores: dict[str, Any]) -> None:
        self._print(f"step {session.global_step}  {name}: {_listed(scores)}")

    def end(self, session: Session) -> None:
        if self._count:
            self._report(session)

    def _start_window(self, session: Session) -> None:
        self._began = (time.monotonic(), session.global_step, session.examples)
        self._total, self._count, self._skipped = 0.0, 0, 0

    def _report(self, session: Session) -> None:
        self._print(self._line(session, session.training_metrics()))
        self._start_window(session)

    def _line(self, session: Session, metrics: dict[str, Any]) -> str:
        then, step, examples = self._began
        seconds = max(time.monotonic() - then, 1e-9)
        parts = [f"step {session.global_step}", _listed({"loss": self._total / self._count} | metrics)]
        parts.append(f"{max(session.global_step - step, 0) / seconds:.1f} steps/s")
        if session.examples > examples:
            parts.append(f"{(session.examples - examples) / seconds:.0f} examples/s")
        if self._skipped:
            parts.append(f"{self._skipped} skipped as not finite")
        return "  ".join(parts)

    def _print(self, line: str) -> None:
        if self._drawn:
            print(" " * self._drawn, end="\r", file=sys.stderr, flush=True)
            self._drawn = 0
        print(line, flush=True)


def _bar(session: Session) -> str:
    position = session.position
    if position is None:
        return ""
    if position.length is None:
        return f"epoch {position.epoch}  batch {position.done}  "
    filled = _BAR * position.done // position.length
    return f"epoch {position.epoch} [{'#' * filled:.<{_BAR}}] {position.done / position.length:4.0%}  "


def _listed(scores: Mapping[str, Any]) -> str:
    return "  ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in scores.items()
    )
