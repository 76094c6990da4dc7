"""Ends a run that has diverged."""

import math
import warnings

import torch

from paceline.errors import DivergedError, PacelineWarning
from paceline.hooks.base import Hook, HookSession
from paceline.hybrid.guards import piece
from paceline.hybrid.meta_init import is_blank
from paceline.step.result import Step

_REMEDY = "Lower the learning rate, set `clip_norm`, or check the data."


class StopOnNan(Hook):
    """Raises `DivergedError` on every worker when a loss is NaN or infinite; with `fail=False`, warns and stops.

    Parameters that an update has made NaN or infinite always raise, as saving them would push out a good
    checkpoint. A gradient that overflows under a finite loss is only skipped, which is how fp16 finds its scale.
    """

    def __init__(self, *, fail: bool = True) -> None:
        self._fail = fail
        self._exempt: set[str] = set()

    def begin(self, session: HookSession) -> None:
        self._exempt = set(_not_finite(session))  # Some models keep -inf in a parameter on purpose.

    def after_step(self, session: HookSession, step: Step) -> None:
        if step.reason != "nonfinite" or math.isfinite(step.loss) or not step.weight:
            return
        finding = f"The loss is {step.loss} after step {step.global_step}"
        if self._fail:
            _diverge(session, finding)
        warnings.warn(f"{finding}, so training stops there. {_REMEDY}", PacelineWarning, stacklevel=2)
        session.request_stop()

    def between_steps(self, session: HookSession) -> None:
        if session.is_save_due:
            self._check_parameters(session)

    def end(self, session: HookSession) -> None:
        if session.local_step:
            self._check_parameters(session)

    def _check_parameters(self, session: HookSession) -> None:
        if names := [name for name in _not_finite(session) if name not in self._exempt]:
            _diverge(session, f"The parameter {names[0]} is not finite at step {session.global_step}")


def _not_finite(session: HookSession) -> list[str]:
    here = [(name, piece(value)) for name, value in session.model.named_parameters() if not value.is_meta]  # No tables.
    here = [(name, value) for name, value in here if not is_blank(value)]
    return [name for name, value in here if not torch.isfinite(value).all()]


def _diverge(session: HookSession, finding: str) -> None:
    kept = f" The checkpoints in {session.directory} are untouched." if session.directory else ""
    error = DivergedError(f"{finding}: training has diverged. {_REMEDY}{kept}")
    session.abandon(error, everywhere=True)
    raise error
