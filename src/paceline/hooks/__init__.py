"""Hooks for `Session(hooks=[...])`."""

from paceline.hooks.log import Log
from paceline.hooks.stop_at_step import StopAtStep
from paceline.session.checkpoint import Checkpoint
from paceline.session.hook import Hook

__all__ = ["Checkpoint", "Hook", "Log", "StopAtStep"]
