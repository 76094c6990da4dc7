"""Hooks for `Session(hooks=[...])`. See docs/hooks.md."""

from paceline.hooks.base import Hook
from paceline.hooks.checkpoint import Checkpoint
from paceline.hooks.early_stopping import EarlyStopping
from paceline.hooks.evaluate import Evaluate
from paceline.hooks.keep_best import KeepBest
from paceline.hooks.log import Log
from paceline.hooks.profile import Profile
from paceline.hooks.skip_spikes import SkipSpikes
from paceline.hooks.stop_at_step import StopAtStep
from paceline.hooks.stop_on_nan import StopOnNan
from paceline.hooks.summaries import Summaries

__all__ = [
    "Checkpoint",
    "EarlyStopping",
    "Evaluate",
    "Hook",
    "KeepBest",
    "Log",
    "Profile",
    "SkipSpikes",
    "StopAtStep",
    "StopOnNan",
    "Summaries",
]
