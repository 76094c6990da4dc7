"""All that a Trainer has counted, for a checkpoint and for a worker that joins."""

import json
import time
from typing import Any

from transformers.trainer_callback import ExportableState

_OF_STATE = (
    "epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history", "best_metric", "best_global_step",
    "best_model_checkpoint",
)  # fmt: skip
"""The rest of TrainerState follows from the arguments, which a later launch may change."""
_OF_TRAINER = ("_total_loss_scalar", "_globalstep_last_logged", "current_flos")


class TrainerProgress:
    """An object of the session's `state`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.first_step = trainer.state.global_step
        self.began = time.time()
        self.grad_norm: float | None = None
        self.learning_rate: float | None = None
        """With `grad_norm`, of the latest update, for the next log."""

    def state_dict(self) -> dict[str, Any]:
        """As JSON where the Trainer's own checkpoint is, since logs may hold NumPy's numbers."""
        trainer, state = self._trainer, self._trainer.state
        return {
            "state": json.dumps({name: getattr(state, name) for name in _OF_STATE}, default=_plain),
            "trainer": {name: getattr(trainer, name, 0) for name in _OF_TRAINER},
            "loss": float(getattr(trainer, "_tr_loss", 0.0)),
            "scheduler": trainer.lr_scheduler.state_dict(),
            "callbacks": [callback.state()["attributes"] for callback in self._exportable()],
            "has stopped early": trainer.control.should_training_stop and state.global_step < state.max_steps,
            "own": (self.first_step, time.time() - self.began, self.grad_norm, self.learning_rate),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """In place, since callbacks hold on to the Trainer's objects."""
        trainer = self._trainer
        vars(trainer.state).update(json.loads(saved["state"]))
        vars(trainer).update(saved["trainer"])
        if (loss := getattr(trainer, "_tr_loss", None)) is not None:
            loss.fill_(saved["loss"])
        trainer.lr_scheduler.load_state_dict(saved["scheduler"])
        for callback, attributes in zip(self._exportable(), saved["callbacks"], strict=False):
            vars(callback).update(attributes)
        is_done = trainer.state.global_step >= trainer.state.max_steps
        trainer.control.should_training_stop = saved["has stopped early"] or is_done
        self.first_step, seconds, self.grad_norm, self.learning_rate = saved["own"]
        self.began = time.time() - seconds

    def _exportable(self) -> list[Any]:
        return [each for each in self._trainer.callback_handler.callbacks if isinstance(each, ExportableState)]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
