"""Shows how training goes."""

import os
import shutil
import sys
from collections.abc import Mapping
from typing import Any

from paceline.hooks.base import Hook, HookSession
from paceline.hooks.values import OwnValues, Values
from paceline.hooks.window import Window
from paceline.step.result import Step
from paceline.timer import Timer

_BAR = 20
_LABEL = 12
"""Columns that the launcher needs for the task's name."""


class Log(Hook):
    """Prints the mean loss, the metrics, `values` and the speed since its last line; evaluations; and predictions.

    By default it prints every 10 s. On a terminal a progress bar is redrawn between the lines.
    """

    chief_only = True

    def __init__(
        self, every_steps: int | None = None, every_seconds: float | None = None, *, values: Values | None = None
    ) -> None:
        self._timer = Timer(every_steps, 10.0 if every_steps is None and every_seconds is None else every_seconds)
        self._rows = Timer(None, every_seconds or 10.0)
        self._redraw = Timer(None, 0.2)
        self._values = OwnValues(values)
        self._window = Window()
        self._columns = self._drawn = 0
        self._unreported = ""

    def begin(self, session: HookSession) -> None:
        if columns := os.environ.get("PACELINE_TERMINAL"):
            self._columns = int(columns) - _LABEL
        elif sys.stderr.isatty():
            self._columns = shutil.get_terminal_size().columns - 1
        self._timer.start(session.global_step)
        self._rows.start(0)
        self._window.start(session)

    def after_step(self, session: HookSession, step: Step) -> None:
        self._window.add(step)
        if not step.applied:
            return
        if self._timer.is_due(step.global_step):
            self._report(session)
        elif self._columns and self._redraw.is_due(0):
            loss = _listed({"loss": self._window.loss})
            self._draw(f"{_position(session)}step {session.global_step}  {loss}  {self._speed(session)}")

    def after_evaluate(self, session: HookSession, name: str, scores: dict[str, Any]) -> None:
        self._print(f"step {session.scored_step}  {name}: {_listed(scores)}")

    def after_predict(self, session: HookSession, rows: int, total: int | None) -> None:
        self._unreported = f"predicted {rows} rows" if total is None else f"predicted {rows} of {total} rows"
        if rows == total or self._rows.is_due(0):
            self._print(self._unreported)
            self._unreported = ""
        elif self._columns and self._redraw.is_due(0):
            self._draw(f"{_bar(rows, total) if total else ''}{self._unreported}")

    def end(self, session: HookSession) -> None:
        if self._window.count:
            self._report(session)
        if self._unreported:
            self._print(self._unreported)
            self._unreported = ""

    def _report(self, session: HookSession) -> None:
        loss = self._window.loss
        speed = self._speed(session)
        values = {"loss": loss} | self._window.start(session) | self._values.read(session)
        self._print(f"step {session.global_step}  {_listed(values)}  {speed}")

    def _speed(self, session: HookSession) -> str:
        steps, examples = self._window.speeds(session)
        parts = [f"{steps:.1f} steps/s"]
        if examples:
            parts.append(f"{examples:.0f} examples/s")
        if self._window.skipped:
            parts.append(f"{self._window.skipped} skipped as not finite")
        return "  ".join(parts)

    def _draw(self, line: str) -> None:
        line = line[: self._columns]
        print(line.ljust(self._drawn), end="\r", file=sys.stderr, flush=True)
        self._drawn = len(line)

    def _print(self, line: str) -> None:
        if self._drawn:
            print(" " * self._drawn, end="\r", file=sys.stderr, flush=True)
            self._drawn = 0
        print(line, flush=True)


def _position(session: HookSession) -> str:
    position = session.position
    if position is None:
        return ""
    if position.length is None:
        return f"epoch {position.epoch}  batch {position.done}  "
    return f"epoch {position.epoch} {_bar(position.done, position.length)}"


def _bar(done: int, total: int) -> str:
    return f"[{'#' * (_BAR * done // total):.<{_BAR}}] {done / total:4.0%}  "


def _listed(scores: Mapping[str, Any]) -> str:
    return "  ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in scores.items()
    )
