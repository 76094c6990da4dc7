"""What `fit` cannot rebuild by running its callbacks again on the recorded logs."""

from typing import Any

from paceline.hooks.base import Hook


class FitMemory(Hook):
    """Holds the best weights and the last epoch's record. It is a hook so that checkpoints and new workers get them."""

    def __init__(self) -> None:
        self.best: dict[tuple[int, int, int], list[Any]] = {}
        """`best_weights`, by the number of the fit, of the callback and of the epoch."""
        self.last: dict[tuple[int, int, int], dict[str, Any]] = {}
        """The latest epoch's record, by fit, epoch and step. The journal of a finished run has forgotten it."""

    def keep_best(self, fit: int, callback: int, epoch: int, weights: list[Any]) -> None:
        """Keeps an EarlyStopping's best weights, in place of its earlier ones and those of other fits."""
        others = {key: kept for key, kept in self.best.items() if key[0] == fit and key[1] != callback}
        self.best = others | {(fit, callback, epoch): weights}

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "last": self.last} if self.best or self.last else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.last = state["best"], state["last"]
