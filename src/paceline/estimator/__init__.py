"""Training, evaluation, prediction and export from one object. See docs/estimator.md."""

from paceline.estimator.estimator import Estimator

__all__ = ["Estimator"]
