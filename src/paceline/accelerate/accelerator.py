"""The Accelerator. The loop is the script's, so further slices and retries are turns without `sync_gradients`."""

import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate.accelerator import Accelerator as Stock
from accelerate.utils import recursively_apply
from torch import Tensor, nn

from paceline.accelerate.prepared import PreparedLoader, PreparedOptimizer, PreparedScheduler
from paceline.adapters import one_process
from paceline.adapters.run import FrameworkRun, checked_options
from paceline.adapters.session import FrameworkSession
from paceline.cluster import Cluster
from paceline.errors import PacelineWarning, UsageError
from paceline.tensors.modes import keeping_buffers, own_generator

_CONFLICTS = (
    "deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin", "megatron_lm_plugin", "torch_tp_plugin",
    "parallelism_config",
)  # fmt: skip
_PLACE = "paceline.json"
"""In a folder of `save_state`: the epochs that were finished, and the global step."""
_NOT_TRAINING = (
    "`backward` was called outside a loop over a training DataLoader. Pass that loader to `prepare`, before any other; "
    "or call model.train() before its loop."
)
_COUNTERS_LAG = (
    "This worker writes the run's files from now on, and its script has not seen {} of the run's steps. So a counter "
    "in a plain variable, such as `completed_steps`, is too low. Use accelerator.global_step, or keep it in a "
    "paceline.State that is passed to register_for_checkpointing."
)
_COUNTERS_RUN_AHEAD = (
    "This worker takes further turns of the loop for one update, as after a death, and the script never reads "
    "accelerator.sync_gradients. So a counter of its turns, such as `completed_steps`, runs ahead, and a `break` by it "
    "ends the training too early. Count only if sync_gradients, or use accelerator.global_step."
)


class Accelerator(Stock):  # type: ignore[misc]
    """Takes the arguments of `accelerate.Accelerator`, and a Session's options in `paceline`."""

    scaler: Any

    def __init__(self, *arguments: Any, paceline: Mapping[str, Any] | None = None, **options: Any) -> None:
        settings = checked_options(paceline)
        one_process.refuse_conflicts(**{name: options.get(name) for name in _CONFLICTS})
        one_process.become_one_process(settings.get("cluster") or Cluster.detect(), bool(options.get("cpu")))
        self._is_one_process = True
        super().__init__(*arguments, **options)
        if self.mixed_precision == "fp8":
            raise UsageError('mixed_precision="fp8" keeps scales for each process. Use "bf16" or "fp16".')
        self._precision, self.scaler = "fp16" if self.scaler else "fp32", None
        self._start_trackers: Callable[[], None] | None = None
        self._is_training = False
        """The latest loop was over training data."""
        self._is_idle = False
        """The present turn is of an epoch that has no batch left."""
        self._has_asked = False
        """The script reads `sync_gradients`."""
        self._first_epoch = self._steps_seen = self._turns_of_batch = 0
        self._run = FrameworkRun(settings, self.project_dir, one_process.show_role)
        one_process.show_role(self._run.is_main)
        self._is_one_process = False

    @property
    def session(self) -> FrameworkSession | None:
        """It opens with the first loop over training data."""
        return self._run.session

    @property
    def global_step(self) -> int:
        """The run's updates. Unlike a counter of the script's, it is right after a death or a resume."""
        return self.session.global_step if self.session else self._steps_seen

    @property
    def num_processes(self) -> int:
        """The workers of the first launch, on which the global batch and the schedule depend."""
        return 1 if self._is_one_process else self._run.workers

    @property
    def process_index(self) -> int:
        return 0 if self._is_one_process else self._run.cluster.index

    @property
    def sync_gradients(self) -> bool:
        """Whether this turn makes an update."""
        self._has_asked = True
        return self._syncs

    @sync_gradients.setter
    def sync_gradients(self, value: bool) -> None:
        self._syncs = value

    @property
    def _syncs(self) -> bool:
        return bool(self.gradient_state.sync_gradients)

    @_syncs.setter
    def _syncs(self, value: bool) -> None:
        self.gradient_state.sync_gradients = value

    def prepare_data_loader(self, data_loader: Any, *arguments: Any, **options: Any) -> PreparedLoader:
        if self.split_batches:
            raise UsageError("split_batches is not supported. Give the DataLoader the batch size for one device.")
        self._is_one_process = True
        try:
            plain = super().prepare_data_loader(data_loader, *arguments, **options)
        finally:
            self._is_one_process = False
        prepared = PreparedLoader(plain, self._turns, self._run.workers, self.gradient_accumulation_steps)
        prepared.expect(is_training=len(self._dataloaders) == 1)
        return prepared

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        if not isinstance(optimizer, PreparedOptimizer):
            if self.session:
                raise UsageError("Training has begun, so no optimizer can be added. Prepare all before the first loop.")
            self._optimizers.append(optimizer := PreparedOptimizer(optimizer, self._take_step))
        return optimizer

    def prepare_scheduler(self, scheduler: Any) -> Any:
        own = [each for each in self._optimizers if getattr(scheduler, "optimizer", None) in (each, each.optimizer)]
        prepared = PreparedScheduler(
            scheduler, own or self._optimizers, self.step_scheduler_with_optimizer, processes=self._run.workers
        )
        self._schedulers.append(prepared)
        return prepared

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        if not (isinstance(dataloader, PreparedLoader) and dataloader.is_for_training):
            return super().skip_first_batches(getattr(dataloader, "loader", dataloader), num_batches)
        accumulate = self.gradient_accumulation_steps
        rest = PreparedLoader(dataloader.loader, self._turns, self._run.workers, accumulate, num_batches)
        rest.expect(is_training=True)
        return rest

    def accumulate(self, *models: nn.Module) -> AbstractContextManager[None]:
        return nullcontext()

    def backward(self, loss: Tensor, *, weight: Any = None, optimizer: Any = None, **options: Any) -> None:
        """`weight` and `optimizer` are as in `Session.backward`."""
        if options:
            raise UsageError(f"`backward` does not take {', '.join(options)}. Add the losses, and pass their sum.")
        if self._is_idle:
            return
        if not (self._is_training and self.session and self.session.slice_size):
            raise UsageError(_NOT_TRAINING)
        self.session.offer(loss, weight, optimizer=getattr(optimizer, "optimizer", optimizer))
        self._syncs = self.session.is_shown or self.session.outcome() is not None

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """The session shows them unscaled."""

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        if self.session is None:
            raise UsageError(_NOT_TRAINING)
        return self.session.clip_grad_norm(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        if self.session and self.session.hides_gradient:
            raise UsageError("Under Hybrid no worker has the whole gradient. Use clip_grad_norm_.")
        if self._syncs and not self.optimizer_step_was_skipped:
            super().clip_grad_value_(parameters, clip_value)

    def gather(self, tensor: Any) -> Any:
        return recursively_apply(self._gathered, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        return self.gather(input_data) if self._is_shared else super().gather_for_metrics(input_data, use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduced(own: Tensor) -> Tensor:
            rows = self._gathered(own[None], own.dim())
            results = {"sum": rows.sum(0), "mean": rows.sum(0) / len(rows), "max": rows.amax(0)}
            return results.get(reduction, own) * scale

        return recursively_apply(reduced, tensor, error_on_other_type=True) if self._is_shared else tensor

    def main_process_first(self) -> AbstractContextManager[None]:
        return self._run.cluster.chief_first() if self.session is None else nullcontext()

    local_main_process_first = main_process_first

    def on_main_process(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments, **options: function(*arguments, **options) if self.is_main_process else None

    on_local_main_process = on_main_process

    def init_trackers(self, *arguments: Any, **options: Any) -> None:
        """On another worker than the main one, they start if it takes that role."""
        self._start_trackers = partial(super().init_trackers, *arguments, **options)
        if self.is_main_process:
            self._have_trackers()

    def log(self, values: dict[str, Any], step: int | None = None, **options: Any) -> None:
        stock_log = super().log

        def log() -> None:
            self._have_trackers()
            stock_log(values, step, **options)

        if self.log_with and (self._syncs or not self._is_training):  # Not again for further slices.
            self._run.on_main("log", log)

    def save_state(self, output_dir: Any = None, *arguments: Any, **options: Any) -> Any:
        save, session = partial(super().save_state, output_dir, *arguments, **options), self.session
        iteration = self.project_configuration.iteration
        is_numbered = self.project_configuration.automatic_checkpoint_naming
        folder = Path(self.project_dir, "checkpoints", f"checkpoint_{iteration}") if is_numbered else Path(output_dir)

        def write() -> None:
            if session and session.is_open and session.directory and not session.is_within_update:
                session.save()  # First, so that the script never resumes from further on than the run.
            if is_numbered and folder.is_dir():  # A worker has died in the middle of it.
                folder.replace(folder.with_name(f"replaced_{folder.name}"))
            with session.whole_optimizers() if session else nullcontext():
                save()
            (folder / _PLACE).write_text(json.dumps({"epochs": self._finished_epochs, "step": self.global_step}))

        self._run.on_main("save_state", write)
        self.project_configuration.iteration = iteration + 1
        return folder

    def load_state(self, input_dir: Any = None, *arguments: Any, **options: Any) -> None:
        """Before training, it also tells where the script means to go on."""
        if input_dir is None and self.project_configuration.automatic_checkpoint_naming:
            folders = Path(self.project_dir, "checkpoints").glob("checkpoint_*")
            input_dir = str(max(folders, key=lambda folder: int(folder.name.rpartition("_")[2])))
        with self._as_main_process():  # Its generators' file is the only one.
            super().load_state(input_dir, *arguments, **options)
        if self.session is None and (place := Path(input_dir, _PLACE).expanduser()).exists():
            saved = json.loads(place.read_text())
            self._first_epoch, self._steps_seen = saved["epochs"], saved["step"]

    def end_training(self) -> None:
        if self.session and self.session.is_open:
            self.session.end_epoch()
        self._run.close()
        for tracker in self.trackers:
            tracker.finish()

    @property
    def _is_shared(self) -> bool:
        """The script's values are of this worker's slices, and not of all the data."""
        return self._is_training and not self._is_idle and self.session is not None and self.session.is_open

    @property
    def _finished_epochs(self) -> int:
        if self.session is None:
            return self._first_epoch
        position = self.session.position
        return self.session.epochs_begun - bool(position and position.done != position.length)

    def _turns(self, loader: PreparedLoader) -> Iterator[Any]:
        has_closed = self.session is not None and not self.session.is_open
        is_for_training = loader.is_for_training or any(model.training for model in self._models)
        self._is_training = bool(self._optimizers) and is_for_training and torch.is_grad_enabled() and not has_closed
        loader.expect(self._is_training)
        if not self._is_training:
            yield from loader.loader
            return
        session = self.session or self._open()
        session.end_epoch()
        epoch = max(self._first_epoch, session.epochs_begun)
        session.skip_to(epoch, loader.skipped // self.gradient_accumulation_steps)
        is_empty = True
        try:
            for data in session.slices_of(loader.whole):
                self._is_training, self._syncs, is_empty = True, session.is_last_slice, False
                self._run.update_role()
                self._check_counters(session)
                yield data
            self._run.update_role()
            if is_empty:
                yield from self._idle_turn(loader, session)
        finally:
            self._syncs, self._is_idle = True, False

    def _idle_turn(self, loader: PreparedLoader, session: FrameworkSession) -> Iterator[Any]:
        """It trains nothing. The code after a loop reads its variables, such as the last loss."""
        self._syncs, self._is_idle = False, True
        with keeping_buffers(session.model), own_generator(self.device):
            yield from islice(loader.loader, 1)

    def _open(self) -> FrameworkSession:
        models = [self.unwrap_model(model, keep_fp32_wrapper=True) for model in self._models]
        model = models[0] if len(models) == 1 else nn.ModuleList(models)
        state = {f"scheduler {number}": each.scheduler for number, each in enumerate(self._schedulers)}
        state |= {f"registered {number}": each for number, each in enumerate(self._custom_objects)}
        return self._run.open(
            model, [each.optimizer for each in self._optimizers], self.gradient_accumulation_steps,
            state | {"saves": _SaveCount(self.project_configuration)}, clip_norm=None, precision=self._precision,
            device=self.device,
        )  # fmt: skip

    def _take_step(self, step_optimizer: Callable[[], None]) -> bool:
        if self.session is None:
            raise UsageError(_NOT_TRAINING)
        if self._is_idle:
            return False
        step_optimizer()
        step = self.session.outcome()
        self._syncs = step is not None or self.session.is_shown
        self._turns_of_batch *= step is None
        self._steps_seen += bool(step and step.applied)
        self._run.update_role()
        return step is not None and not step.applied

    def _check_counters(self, session: FrameworkSession) -> None:
        self._turns_of_batch += 1
        if self._turns_of_batch > self.gradient_accumulation_steps and not self._has_asked:
            session.warn_once(_COUNTERS_RUN_AHEAD)
        if self.is_main_process and (missed := session.global_step - self._steps_seen) > 0:
            self._steps_seen = session.global_step
            warnings.warn(_COUNTERS_LAG.format(missed), PacelineWarning, stacklevel=3)

    def _gathered(self, own: Tensor, axes: int | None = None) -> Tensor:
        """A loss or a score is for the log. Anything else before `backward` may enter the loss, so must be whole."""
        session, rows = self.session, own.detach() if own.dim() else own.detach()[None]
        if not (session and self._is_shared):
            return rows
        is_for_the_log = own.is_floating_point() and (own.dim() if axes is None else axes) <= 1
        if is_for_the_log or not session.is_before_backward or self.gradient_accumulation_steps > 1:
            return session.meet(rows)
        return session.gather(rows)

    def _have_trackers(self) -> None:
        start, self._start_trackers = self._start_trackers, None
        if start:
            start()

    @contextmanager
    def _as_main_process(self) -> Iterator[None]:
        one_process.show_role(True)
        try:
            yield
        finally:
            one_process.show_role(self._run.is_main)


class _SaveCount:
    """The number in the name of the next folder of `save_state`, as an object of the session's `state`."""

    def __init__(self, configuration: Any) -> None:
        self._configuration = configuration

    def state_dict(self) -> dict[str, int]:
        return {"iteration": self._configuration.iteration}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._configuration.iteration = state["iteration"]
