"""Runs Lightning's epochs on a session's batches. One of Lightning's batches is one update, with all its slices."""

from collections.abc import Iterator
from typing import Any

from paceline.adapters.run import FrameworkRun
from paceline.adapters.session import FrameworkSession
from paceline.errors import UsageError
from paceline.lightning.progress import FitProgress


class EpochOver(Exception):
    """The epoch has ended while Lightning waited for a batch to come again."""


class SessionEpochs:
    """Takes the place of two methods of the fit loop, and of its data fetcher."""

    def __init__(self, trainer: Any, run: FrameworkRun, session: FrameworkSession, progress: FitProgress) -> None:
        self._trainer = trainer
        self._run = run
        self._session = session
        self._progress = progress
        self._fit_loop, self._loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._end_epoch = self._fit_loop.on_advance_end
        self._slices: Iterator[Any] = iter(())
        self._has_ended = False
        self.fetched = 0
        """Lightning adds to it."""

    @property
    def done(self) -> bool:
        """Whether the batch just fetched is the epoch's last."""
        return bool(self._loop.batch_progress.current.ready + 1 >= self._trainer.num_training_batches)

    def __iter__(self) -> "SessionEpochs":
        return self

    def __next__(self) -> tuple[Any, int, int]:
        data = self._next_slice()
        if self._loop.done:  # A restored state says so.
            raise StopIteration
        return data, self._loop.batch_idx + 1, 0

    def further_slice(self) -> Any:
        """Within a batch, on the device."""
        trainer, self._progress.is_in_batch = self._trainer, True
        try:
            data = trainer.precision_plugin.convert_input(self._next_slice())
        except StopIteration:
            raise EpochOver from None
        self._progress.is_in_batch = False
        data = trainer.lightning_module._on_before_batch_transfer(data, dataloader_idx=0)  # noqa: SLF001
        return trainer.strategy.batch_to_device(data, dataloader_idx=0)

    def advance(self) -> None:
        """One epoch's batches."""
        trainer, loop, session = self._trainer, self._loop, self._session
        loaders = self._fit_loop._combined_loader.flattened  # noqa: SLF001
        if len(loaders) > 1:
            raise UsageError("Paceline trains on one DataLoader. Pair or join the datasets in one Dataset.")
        if trainer.accumulate_grad_batches != 1:
            raise UsageError("accumulate_grad_batches has changed, and with it the global batch. Keep it the same.")
        session.skip_to(trainer.current_epoch)
        self._slices, self._has_ended = session.slices_of(loaders[0].whole), False
        try:
            loop.run(self)
        except EpochOver:
            self._progress.drop_batch()
        position = session.position
        if position and position.done == position.length:
            next(self._slices, None)  # The session is to end the epoch before Lightning does.
        self._slices = iter(())
        self._run.update_role()
        is_cut_short = session.should_stop or not session.is_live or loop.done
        if self._has_ended and not is_cut_short:
            self._after_last_batch()

    def on_advance_end(self) -> None:
        """An epoch that is replayed or cut short is only counted."""
        if self._session.is_live and not self._session.should_stop:
            self._end_epoch()
        elif self._session.should_stop:
            raise StopIteration
        else:
            self._fit_loop.epoch_progress.increment_processed()
            self._fit_loop.epoch_progress.increment_completed()
        self._session.end_epoch()
        self._run.update_role()

    def _next_slice(self) -> Any:
        try:
            return next(self._slices)
        except StopIteration:
            self._has_ended = True
            raise
        finally:
            self._run.update_role()

    def _after_last_batch(self) -> None:
        """Of a stream, whose end Lightning finds by reading ahead."""
        trainer, loop = self._trainer, self._loop
        loop.batch_progress.is_last_batch = True
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if trainer.val_check_batch == float("inf") and loop._should_check_val_epoch():  # noqa: SLF001
            trainer.validating = True
            loop._batches_that_stepped -= 1  # noqa: SLF001
            loop.val_loop.run()
            loop._batches_that_stepped += 1  # noqa: SLF001
            trainer.training = True
