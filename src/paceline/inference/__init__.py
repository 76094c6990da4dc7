"""Evaluation and prediction, which the workers that call them share."""
