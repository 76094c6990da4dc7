"""The strategy. Lightning sees one device on each worker, and the session does the rest."""

import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torchmetrics import Metric

from paceline.adapters.global_batches import WithLength, global_loader, length_of
from paceline.adapters.run import FrameworkRun, checked_options
from paceline.adapters.session import FrameworkSession
from paceline.cluster import Cluster
from paceline.errors import UsageError
from paceline.lightning import logs
from paceline.lightning.epochs import SessionEpochs
from paceline.lightning.progress import FitProgress
from paceline.step.devices import choose_device

_SHARD = "For a model that fits no device, use PacelineStrategy(paceline=dict(strategy=paceline.Hybrid(shard=...)))."


_REFUSED = {
    "LearningRateFinder": "Its trial steps would become part of the run. Tune with a Trainer that lacks this strategy.",
    "BatchSizeFinder": "Its trial steps would become part of the run. Tune with a Trainer that lacks this strategy.",
    "GradientAccumulationScheduler": "The global batch is fixed for the run. Set accumulate_grad_batches.",
    "StochasticWeightAveraging": "It adds an epoch that makes no update. Use the callback WeightAveraging.",
}
_due: WeakKeyDictionary[nn.Module, Callable[..., Any]] = WeakKeyDictionary()
"""The step that a module's next call stands for. It is kept here, since callbacks copy the module."""


def _forward(module: nn.Module, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return _due.pop(module, forward)(*arguments, **options)


class _TrainingLoader(WithLength):
    """Lightning reads its length and its attributes, and the session reads the loader of global batches."""

    def __init__(self, loader: Any, whole: Any) -> None:
        super().__init__(loader, length_of(whole))
        self.whole = whole

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class PacelineStrategy(SingleDeviceStrategy):  # type: ignore[misc]
    """`paceline` holds a Session's options."""

    strategy_name = "paceline"

    def __init__(self, paceline: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self._options = checked_options(paceline)
        self._cluster: Cluster = self._options.get("cluster") or Cluster.detect()
        self._run: FrameworkRun | None = None
        self._epochs: SessionEpochs | None = None
        self._undo = ExitStack()
        self._device: torch.device | None = None
        self._slice: Any = None
        self._set_rank(self._cluster.is_chief)

    @property
    def session(self) -> FrameworkSession | None:
        """Of the latest `fit`, for `gather` in a loss, say."""
        return self._run.session if self._run else None

    @property
    def root_device(self) -> torch.device:
        if self._device is None:
            asked = "cpu" if isinstance(self.accelerator, CPUAccelerator) else self.accelerator.name()
            self._device = choose_device(asked, nn.Module(), self._cluster)
        return self._device

    @property
    def is_global_zero(self) -> bool:
        return bool(self.global_rank == 0)

    @property
    def handles_gradient_accumulation(self) -> bool:
        return True

    def setup_environment(self) -> None:
        super().setup_environment()
        trainer, module = self.lightning_module.trainer, self.lightning_module
        connector = trainer._data_connector  # noqa: SLF001
        self._replace(connector, "prepare_data", self._cluster.chief_first()(connector.prepare_data))
        if trainer.state.fn != "fit":
            return
        if not module.automatic_optimization or is_overridden("backward", module, LightningModule):
            raise UsageError(
                "Manual optimization and an own `backward` cannot be run again for a further slice or after a death. "
                "Use automatic optimization, or write the loop with paceline.Session."
            )
        for name in {kind.__name__ for each in trainer.callbacks for kind in type(each).__mro__} & _REFUSED.keys():
            raise UsageError(f"{name} cannot be honoured under Paceline. {_REFUSED[name]}")
        folder = None if trainer.fast_dev_run else trainer.default_root_dir
        self._run = FrameworkRun(self._options, folder, self._show_role, partial(logs.versions_of, trainer.loggers))
        logs.set_versions(trainer.loggers, self._run.first_launch.log_versions)
        self._show_role(self._run.is_main)
        self._fold_accumulation(trainer)

    def process_dataloader(self, dataloader: Any) -> Any:
        if not (self._run and self.lightning_module.trainer.training):
            return dataloader
        return _TrainingLoader(dataloader, global_loader(dataloader, self._run.workers, self._accumulate))

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        if trainer.state.fn != "fit" or self._run is None:
            return
        run, module, checkpoints = self._run, self.lightning_module, trainer._checkpoint_connector  # noqa: SLF001
        if not run.is_resumed:  # Otherwise the run's own checkpoint is at least as new as a `ckpt_path`.
            checkpoints.restore_training_state()
        checkpoints._loaded_checkpoint = {}  # noqa: SLF001
        self._replace(module, "forward", partial(_forward, module, module.forward))
        progress = FitProgress(trainer)
        has_scaler = getattr(self.precision_plugin, "scaler", None) is not None
        session = run.open(
            module, self.optimizers, self._accumulate, {"lightning": progress}, clip_norm=None,
            precision="fp16" if has_scaler else "fp32", device=self.root_device,
        )  # fmt: skip
        self._on_sigterm = signal.getsignal(signal.SIGTERM)
        self._logs = logs.BatchLogs(module, session.warn_once, has_peers=self._cluster.num_workers > 1)
        self._epochs = SessionEpochs(trainer, run, session, progress)
        self._replace(trainer.fit_loop, "advance", self._epochs.advance)
        self._replace(trainer.fit_loop, "on_advance_end", self._epochs.on_advance_end)
        loop = trainer.fit_loop.epoch_loop
        monitored = loop._get_monitor_value  # noqa: SLF001
        self._replace(loop, "_get_monitor_value", lambda name: self.broadcast(monitored(name)))
        self._replace(self.precision_plugin, "clip_gradients", self._clip_gradients)
        connector = trainer._logger_connector  # noqa: SLF001
        self._replace(connector, "log_metrics", partial(self._log_metrics, connector.log_metrics))
        for metric in module.modules():
            if isinstance(metric, Metric):  # Hybrid has a default process group, over which they would add up.
                self._replace(metric, "distributed_available_fn", bool)

    def on_train_start(self) -> None:
        if self.session and self.session.directory:  # Lightning's handler would leave without a checkpoint.
            signal.signal(signal.SIGTERM, self._on_sigterm)

    def training_step(self, batch: Any, *more: Any) -> Any:
        assert self.session is not None
        trainer = self.lightning_module.trainer
        arguments = (batch if self._slice is None else self._slice, *[trainer.fit_loop.batch_idx][: len(more)])
        with self._logs.held_back(self.session.slice_size):
            self._output = self._through_forward(super().training_step, *arguments)
        return self._output

    def validation_step(self, *arguments: Any) -> Any:
        return self._through_forward(super().validation_step, *arguments)

    def backward(self, closure_loss: Tensor, optimizer: Any, *arguments: Any, **options: Any) -> Tensor:
        assert self.session is not None
        output, self._output = self._output if isinstance(self._output, Mapping) else {"loss": self._output}, None
        Precision.pre_backward(self.precision_plugin, closure_loss, self.lightning_module)
        self.session.offer(output["loss"], output.get("weight"), self._logs.tally())
        Precision.post_backward(self.precision_plugin, closure_loss, self.lightning_module)
        return closure_loss.detach()

    def optimizer_step(self, optimizer: Any, closure: Any, model: Any = None, **options: Any) -> Any:
        run, session = self._run, self.session
        assert run and session and self._epochs
        try:
            while True:
                before, loss = session.last_step, closure()
                if session.is_shown:
                    self.precision_plugin._after_closure(self.lightning_module, optimizer)  # noqa: SLF001
                    optimizer.step()
                if session.last_step is before and session.is_last_slice:  # `training_step` has returned None.
                    return loss
                if session.last_step is not before and (step := session.outcome()):
                    run.update_role()
                    self._logs.release(step)
                    return loss
                vars(closure).update(_zero_grad_fn=None)
                self._slice = self._epochs.further_slice()
        finally:
            self._slice = None

    def all_gather(self, tensor: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if self.session and self.session.is_open and self.session.is_before_backward:
            raise UsageError("In training_step, use self.trainer.strategy.session.gather in place of all_gather.")
        return tensor

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """The chief's value, if that is a plain one. So workers agree on which files exist, and on a score."""
        if self.session and self.session.is_open and isinstance(obj, bool | str | Tensor):
            chosen = self.session.on_chief("broadcast", lambda: obj)[1]
            return obj if chosen is None else chosen
        return obj

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return bool(self.broadcast(bool(decision)))

    def optimizer_state(self, optimizer: Any) -> Any:
        with self.session.whole_optimizers() if self.session else nullcontext():
            return super().optimizer_state(optimizer)

    def save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        self._on_main("save", partial(super().save_checkpoint, *arguments, **options))
        if (session := self.session) and session.is_open and session.directory and self.is_global_zero:
            session.request_save()

    def remove_checkpoint(self, filepath: Any) -> None:
        self._on_main("remove", partial(super().remove_checkpoint, filepath))

    def on_train_end(self) -> None:
        self._close()

    def on_exception(self, exception: BaseException) -> None:
        if self._run:
            self.lightning_module.trainer._signal_connector.teardown()  # noqa: SLF001
            self._run.abandon(exception)

    def teardown(self) -> None:
        self._close()
        self._undo.close()
        super().teardown()

    def _close(self) -> None:
        if self._run and self.session and self.session.is_open:
            self.lightning_module.trainer._signal_connector.teardown()  # noqa: SLF001
            self._run.close()

    def _replace(self, owner: Any, name: str, value: Any) -> None:
        """Until the end of this `fit`."""
        self._undo.enter_context(mock.patch.object(owner, name, value))

    def _fold_accumulation(self, trainer: Any) -> None:
        """A window of batches becomes one, so the settings that count batches count windows."""
        self._accumulate = trainer.accumulate_grad_batches
        self._replace(trainer, "accumulate_grad_batches", 1)
        for name in ("limit_train_batches", "val_check_interval"):
            if type(count := getattr(trainer, name)) is int and not trainer.fast_dev_run:
                if count % self._accumulate:
                    raise UsageError(f"{name} is {count}. Use a multiple of accumulate_grad_batches.")
                self._replace(trainer, name, count // self._accumulate)

    def _through_forward(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """The session finds a pass by the call of the model, which a step need not make."""
        if not (self.session and self.session.is_open):
            return method(*arguments)
        _due[self.lightning_module] = method
        return self.lightning_module(*arguments)

    def _clip_gradients(self, optimizer: Any, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm") -> None:
        assert self.session is not None
        parameters = list(self.precision_plugin.main_params(optimizer))
        if clip_val > 0 and gradient_clip_algorithm == "norm":
            self.session.clip_grad_norm(parameters, clip_val)
        elif clip_val > 0 and self.session.hides_gradient:
            raise UsageError('Under Hybrid no worker has the whole gradient. Use gradient_clip_algorithm="norm".')
        elif clip_val > 0:
            nn.utils.clip_grad_value_(parameters, clip_val)

    def _log_metrics(self, log_metrics: Callable[..., None], metrics: Any, step: int | None = None) -> None:
        if metrics and self.lightning_module.trainer.loggers:
            action = partial(log_metrics, metrics, step)
            if not self._on_main("log", action):
                action()

    def _on_main(self, name: str, action: Callable[[], Any]) -> bool:
        if self._run:
            return self._run.on_main(name, action)
        action()
        return True

    def _show_role(self, is_main: bool) -> None:
        self._set_rank(is_main)
        trainer = self.lightning_module.trainer
        for logger in trainer.loggers if is_main else ():
            logs.take_over(logger)

    def _set_rank(self, is_main: bool) -> None:
        self.global_rank = rank_zero_only.rank = int(not is_main)


def adopted(options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a `lightning.Trainer` under `paceline run --adopt`."""
    strategy = options.get("strategy", "auto")
    if isinstance(strategy, PacelineStrategy):
        return options
    is_plain = strategy.startswith(("auto", "ddp")) if isinstance(strategy, str) else type(strategy) is DDPStrategy
    if not is_plain:
        name = strategy if isinstance(strategy, str) else type(strategy).__name__
        raise UsageError(f"The strategy {name} distributes the model, which Paceline does itself. {_SHARD}")
    return options | {"strategy": PacelineStrategy(), "devices": 1, "num_nodes": 1}
