"""Skips the updates whose loss or gradient norm is an outlier."""

import math
from collections import deque
from typing import Any

from paceline.hooks.base import Hook, HookSession
from paceline.step.result import Step
from paceline.timer import positive

_FEWEST = 16
"""Updates to see before any is judged, unless the window is shorter."""
_LEAST_SPREAD = 0.01
"""Of the mean. Without it, any change after a run of equal values would be an outlier."""
_RECORDS = 1000


class SkipSpikes(Hook):
    """Skips an update whose loss or norm is `sigmas` standard deviations above the mean of the last `window`.

    `skipped` lists the latest 1,000, each with its step, loss, norm and examples. It changes the maths.
    """

    def __init__(self, sigmas: float = 6, window: int = 128) -> None:
        positive("sigmas", "None" if sigmas is None else sigmas, whole=False)
        positive("window", "None" if window is None else window, least=2)
        self._sigmas = sigmas
        self._losses: deque[float] = deque(maxlen=window)
        self._norms: deque[float] = deque(maxlen=window)
        self._fewest = min(window, _FEWEST)
        self._limits = (math.inf, math.inf)
        self.skipped: list[dict[str, Any]] = []

    def before_step(self, session: HookSession) -> None:
        self._limits = self._limit(self._losses), self._limit(self._norms)
        session.limit_updates(*self._limits)

    def after_step(self, session: HookSession, step: Step) -> None:
        if step.reason not in (None, "skipped") or step.grad_norm is None:
            return
        # A spike counts as if it were at the limit: it cannot hide the next, and a lasting rise is soon accepted.
        self._losses.append(min(step.loss, self._limits[0]))
        self._norms.append(min(step.grad_norm, self._limits[1]))
        if step.reason and (step.loss > self._limits[0] or step.grad_norm > self._limits[1]):
            self._record(session, step)

    def state_dict(self) -> dict[str, Any]:
        return {"losses": list(self._losses), "norms": list(self._norms), "skipped": self.skipped}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses = deque(state["losses"], self._losses.maxlen)
        self._norms = deque(state["norms"], self._norms.maxlen)
        self.skipped = list(state["skipped"])

    def _limit(self, values: deque[float]) -> float:
        if len(values) < self._fewest:
            return math.inf
        mean = math.fsum(values) / len(values)
        spread = max(math.dist(values, [mean] * len(values)) / math.sqrt(len(values) - 1), _LEAST_SPREAD * abs(mean))
        return mean + self._sigmas * spread if spread else math.inf

    def _record(self, session: HookSession, step: Step) -> None:
        examples, cluster = session.batch_examples, session.cluster
        is_shared = session.strategy.mode(cluster.num_workers, cluster.num_servers).slices_batches
        record = {"step": step.global_step, "loss": step.loss, "grad_norm": step.grad_norm}
        self.skipped = [*self.skipped[1 - _RECORDS :], record | {"examples": examples and examples.to_dict()}]
        if session.is_chief or not is_shared:
            session.telemetry.send_alert(
                "spike",
                f"SkipSpikes skipped the update after step {step.global_step}, of {examples or 'a batch fed by hand'}: "
                f"its loss is {step.loss:.3g} and its norm {step.grad_norm:.3g}, where the limits are "
                f"{self._limits[0]:.3g} and {self._limits[1]:.3g}.",
            )
