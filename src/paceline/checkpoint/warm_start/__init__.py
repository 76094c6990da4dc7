"""Starts a model from weights that were trained elsewhere."""

from paceline.checkpoint.warm_start.loading import WarmStart
from paceline.checkpoint.warm_start.report import Report

__all__ = ["Report", "WarmStart"]
