"""The hook that tells the coordinator what only workers know of a run. A session that saves always has one."""

import math
import numbers
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paceline.coordinator.history import MAX_LAYOUT, MAX_PARAMETERS, MAX_TEXT
from paceline.hooks.base import Hook, HookSession
from paceline.step.result import Step

_SHARE = 0.005
"""Of the chief's time, the most that goes to computing and sending metrics."""
_ALLOWANCE = 0.1
"""Seconds beyond that share, so that a short run has curves too."""
_PLACEMENT_SECONDS = 60.0
_MOST_SCORES = 24


class ReportHook(Hook):
    """Sends training metrics, evaluations and the placement, for `paceline report`. It keeps no state."""

    chief_only = True

    def __init__(self, has_torchmetrics: bool) -> None:
        self._has_torchmetrics = has_torchmetrics  # Filters hold for every thread, so they change only if need be.
        self._began = self._due = self._placed = self._spent = 0.0
        self._history = 0
        self._has_steps = False

    def begin(self, session: HookSession) -> None:
        self._began = time.monotonic()
        self._history = session.history
        session.training_metrics(self)  # From now on they are kept for this reader.
        self._send_placement(session)

    def after_step(self, session: HookSession, step: Step) -> None:
        self._has_steps |= step.applied
        if step.applied and (began := time.monotonic()) >= self._due:
            self._send_metrics(session)
            if began - self._placed > _PLACEMENT_SECONDS:
                self._send_placement(session)
            now = time.monotonic()
            self._spent += now - began
            affordable = self._began + (self._spent - _ALLOWANCE) / _SHARE
            self._due = max(now + min((now - self._began) / 25, 10.0), affordable)

    def with_scores(self, session: HookSession, name: str, scores: dict[str, Any], model: nn.Module, step: int) -> None:
        session.telemetry.send_scores(step, _text(name), _numbers(scores))

    def end(self, session: HookSession) -> None:
        if self._has_steps:
            self._send_metrics(session)
        self._send_placement(session)

    def _send_metrics(self, session: HookSession) -> None:
        values: dict[str, float] = {}
        # The script did not ask for these. So a metric that has too few examples yet must not raise or warn,
        # and one that draws random numbers must not change the training.
        quiet = warnings.catch_warnings(action="ignore") if self._has_torchmetrics else nullcontext()
        with suppress(Exception), quiet, torch.random.fork_rng(devices=[]):
            values = _numbers(session.training_metrics(self))
        if values and session.history == self._history:  # Otherwise some are of abandoned steps.
            session.telemetry.send_scores(session.global_step, None, values)
        self._history = session.history
        self._has_steps = False

    def _send_placement(self, session: HookSession) -> None:
        placement = session.placement()
        self._placed = time.monotonic()
        locations = {_text(name): locations for name, locations in islice(placement.parameters.items(), MAX_PARAMETERS)}
        layout = _text(placement.layout, MAX_LAYOUT)
        session.telemetry.send_placement(locations, len(placement.parameters), layout)


def _numbers(scores: Mapping[str, Any]) -> dict[str, float]:
    """Plain scores come before those for each class, which are named as in "f1/2"."""
    found = sorted(_leaves(scores), key=lambda leaf: len(leaf[0]))
    return {_text("/".join(path)): value for path, value in found[:_MOST_SCORES]}


def _leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], float]]:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist() if value.ndim <= 1 and math.prod(value.shape) <= _MOST_SCORES else None
    if isinstance(value, list | tuple) and len(value) <= _MOST_SCORES:
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, (*path, str(key)))
    elif isinstance(value, numbers.Real):
        yield path, float(value)


def _text(name: object, most: int = MAX_TEXT) -> str:
    return str(name)[:most].encode(errors="backslashreplace").decode()
