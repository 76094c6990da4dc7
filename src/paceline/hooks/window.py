"""What training has done since a hook last reported it."""

import time
from typing import Any

from paceline.hooks.base import HookSession
from paceline.step.result import Step


class Window:
    """The loss and the counts of the steps since the last report. `Log` and `Summaries` each have one."""

    def __init__(self) -> None:
        self.count = self.skipped = 0
        self._total = 0.0
        self._began = (time.monotonic(), 0, 0)

    def start(self, session: HookSession) -> dict[str, Any]:
        """Begins a new window, and gives the metrics of the one that ends."""
        self._began = (time.monotonic(), session.global_step, session.examples)
        self._total, self.count, self.skipped = 0.0, 0, 0
        return session.training_metrics(self)

    def add(self, step: Step) -> None:
        """Counts a step that was applied, or skipped as not finite."""
        self.skipped += step.reason == "nonfinite"
        if step.applied:
            self._total, self.count = self._total + step.loss, self.count + 1

    @property
    def loss(self) -> float:
        """The mean over the applied steps, of which there must be one."""
        return self._total / self.count

    def speeds(self, session: HookSession) -> tuple[float, float]:
        """Steps and examples a second, of all workers."""
        then, step, examples = self._began
        seconds = max(time.monotonic() - then, 1e-9)
        return max(session.global_step - step, 0) / seconds, max(session.examples - examples, 0) / seconds
