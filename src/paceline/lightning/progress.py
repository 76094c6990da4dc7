"""All that Lightning has counted, for a checkpoint and for a worker that joins."""

from dataclasses import fields
from typing import Any


class FitProgress:
    """An object of the session's `state`. It is always as of the last finished batch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._loop = trainer.fit_loop.epoch_loop
        self.is_in_batch = False
        """Lightning has begun a batch, and waits for its further slices or for it to come again."""

    def state_dict(self) -> dict[str, Any]:
        """The epoch is left out, since a restarted script counts that itself as it replays."""
        trainer, loop = self._trainer, self._loop
        return {
            "counts": [(each.total.completed, each.current.completed) for each in self._trackers()],
            "logged steps": loop._batches_that_stepped,  # noqa: SLF001
            "is last batch": loop.batch_progress.is_last_batch and not self.is_in_batch,
            "should stop": trainer.should_stop,
            "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
            "callbacks": {callback.state_key: callback.state_dict() for callback in trainer.callbacks},
            "metrics": dict(trainer.callback_metrics),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """It may come in the middle of a batch, if the job has gone on without this worker."""
        trainer, loop = self._trainer, self._loop
        self._set_counts(saved["counts"])
        loop._batches_that_stepped = saved["logged steps"]  # noqa: SLF001
        loop.batch_progress.is_last_batch = saved["is last batch"]
        trainer.should_stop = saved["should stop"]
        for config, state in zip(trainer.lr_scheduler_configs, saved["schedulers"], strict=True):
            config.scheduler.load_state_dict(state)
        for callback in trainer.callbacks:
            if state := saved["callbacks"].get(callback.state_key):
                callback.load_state_dict(state)
        device = trainer.strategy.root_device
        trainer.callback_metrics.update({name: value.to(device) for name, value in saved["metrics"].items()})
        if self.is_in_batch:
            batches, _, steps = self._trackers()
            batches.increment_ready()
            batches.increment_started()
            steps.increment_ready()
            batches.is_last_batch = batches.current.ready >= trainer.num_training_batches

    def drop_batch(self) -> None:
        """The batch that Lightning has begun will not come again."""
        self._loop.batch_progress.is_last_batch &= not self.is_in_batch
        self.is_in_batch = False
        self._set_counts([(each.total.completed, each.current.completed) for each in self._trackers()])

    def _trackers(self) -> list[Any]:
        loop = self._loop
        return [loop.batch_progress, loop.scheduler_progress, loop.automatic_optimization.optim_progress.optimizer.step]

    def _set_counts(self, counts: list[tuple[int, int]]) -> None:
        zeroings = self._loop.automatic_optimization.optim_progress.optimizer.zero_grad
        for tracker, pair in zip([*self._trackers(), zeroings], [*counts, counts[-1]], strict=True):
            for counter, count in zip((tracker.total, tracker.current), pair, strict=True):
                vars(counter).update({field.name: count for field in fields(counter)})
