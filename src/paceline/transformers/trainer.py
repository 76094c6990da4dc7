"""The Trainer, whose loop over an epoch takes its batches from a session. One turn of it is one update."""

import logging
import math
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from accelerate.state import PartialState
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.optimization import GreedyLR
from transformers.trainer import Trainer as Stock
from transformers.trainer_callback import ExportableState

from paceline.adapters import one_process
from paceline.adapters.global_batches import WithLength, global_loader, length_of
from paceline.adapters.run import FrameworkRun, checked_options
from paceline.adapters.session import FrameworkSession
from paceline.cluster import Cluster
from paceline.errors import UsageError
from paceline.step.result import Step
from paceline.transformers.progress import TrainerProgress

_log = logging.getLogger("paceline")
_REFUSED = {
    "auto_find_batch_size": "would give each worker a batch size of its own",
    "enable_jit_checkpoint": "saves on SIGTERM, which Paceline does itself",
    "ignore_data_skip": "would train on some examples twice after a resume",
}


class Trainer(Stock):  # type: ignore[misc]
    """Takes the arguments of `transformers.Trainer`, and a Session's options in `paceline`.

    For one of its subclasses, derive from both: `class Mine(paceline.transformers.Trainer, Seq2SeqTrainer)`.
    """

    accelerator: Any
    control: Any
    _paceline: Mapping[str, Any] = {}
    _run: FrameworkRun | None = None

    def __init__(self, *arguments: Any, paceline: Mapping[str, Any] | None = None, **options: Any) -> None:
        self._paceline = checked_options(paceline)
        super().__init__(*arguments, **options)

    @property
    def session(self) -> FrameworkSession | None:
        """Of the latest `train`, for `gather` in a loss, say."""
        return self._run.session if self._run else None

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        one_process.refuse_conflicts(
            deepspeed=args.deepspeed, fsdp=args.fsdp, parallelism_config=args.parallelism_config
        )
        for name, why in _REFUSED.items():
            if getattr(args, name):
                raise UsageError(f"{name} {why}. Leave it out.")
        if args.optim.endswith(("lomo", "layerwise")):
            raise UsageError(f"optim={args.optim.value!r} steps during the backward pass, on one worker's gradient.")
        cluster = self._paceline.get("cluster") or Cluster.detect()
        device = one_process.become_one_process(cluster, args.use_cpu)
        args._setup_devices, args._n_gpu = device, min(args.n_gpu, 1)  # noqa: SLF001
        one_process.show_role(cluster.is_chief)
        super().create_accelerator_and_postprocess()
        args.distributed_state = PartialState()
        self.accelerator.scaler = None  # The session has one loss scale for all workers.

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *arguments: Any, **options: Any) -> Any:
        if trial is not None:
            raise UsageError("hyperparameter_search would choose other trials on each worker. Run a job for each.")
        self._has_begun = False
        run = self._run = FrameworkRun(self._paceline, self.args.output_dir, self._show_role)
        self._show_role(run.is_main)
        if run.is_resumed:
            if isinstance(resume_from_checkpoint, str | os.PathLike) and run.is_main:
                _log.info("The run in %s goes on from its own newest checkpoint.", run.directory)
            resume_from_checkpoint = None
        try:
            return super().train(resume_from_checkpoint, trial, *arguments, **options)
        except BaseException as error:
            run.abandon(error)
            raise
        finally:
            self.accelerator.__dict__.pop("backward", None)

    def get_total_train_batch_size(self, args: Any) -> int:
        return int(super().get_total_train_batch_size(args)) * (self._run.workers if self._run else 1)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        assert self._run is not None
        accumulate = args.gradient_accumulation_steps
        if args.accelerator_config.split_batches:
            raise UsageError("split_batches is not supported. Give per_device_train_batch_size for one device.")
        self._loader = global_loader(getattr(dataloader, "base_dataloader", dataloader), self._run.workers, accumulate)
        updates = length_of(self._loader)
        return super().set_initial_training_values(args, WithLength(dataloader, updates and updates * accumulate))

    def log(self, *arguments: Any, **options: Any) -> None:
        self._on_main_first("log", partial(super().log, *arguments, **options))

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        assert self._run is not None
        model, train_dataloader = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        args, optimizer = self.args, self.optimizer
        while hasattr(optimizer, "gradient_state"):  # Accelerate's wrapper
            optimizer = optimizer.optimizer
        self._progress = TrainerProgress(self)
        self._run.open(
            model, [optimizer], args.gradient_accumulation_steps, {"trainer": self._progress},
            clip_norm=args.max_grad_norm if args.max_grad_norm > 0 else None,
            precision="fp16" if args.fp16 and args.device.type != "cpu" else "fp32", device=args.device,
        )  # fmt: skip
        self.accelerator.backward = self._backward
        return model, train_dataloader

    def _run_epoch(
        self, model: nn.Module, epoch: int, num_update_steps_per_epoch: int, epochs_trained: int,
        steps_trained_in_current_epoch: int, trial: Any, ignore_keys_for_eval: Any, start_time: float, **_: Any,
    ) -> None:  # fmt: skip
        run, session, args, progress = self._run, self.session, self.args, self._progress
        assert run and session
        self._has_begun = True

        def log_save_evaluate() -> None:
            self._maybe_log_save_evaluate(
                self._tr_loss, progress.grad_norm, model, trial, epoch, ignore_keys_for_eval, start_time,
                learning_rate=progress.learning_rate,
            )  # fmt: skip

        skipped = steps_trained_in_current_epoch // args.gradient_accumulation_steps * (epoch == epochs_trained)
        session.skip_to(epoch, skipped)
        is_under_way = False
        for inputs in session.slices_of(self._loader):
            run.update_role()
            if self.control.should_training_stop:  # A restored state says so.
                break
            if not is_under_way:
                self.control = self.callback_handler.on_step_begin(args, self.state, self.control)
            step = self._train_slice(session, model, inputs)
            if is_under_way := step is None:
                continue
            assert step and session.position
            self._count(step, model, epoch + session.position.done / num_update_steps_per_epoch)
            run.update_role()
            self.control = self.callback_handler.on_step_end(args, self.state, self.control)
            log_save_evaluate()
            if self.control.should_epoch_stop or self.control.should_training_stop:
                break
        run.update_role()
        if session.should_stop:
            self.control.should_training_stop = True
        elif session.is_live:
            self.control = self.callback_handler.on_epoch_end(args, self.state, self.control)
            log_save_evaluate()
        elif not self.control.should_training_stop:
            self.state.epoch = max(self.state.epoch, epoch + 1)
        session.end_epoch()
        run.update_role()

    def _train_slice(self, session: FrameworkSession, model: nn.Module, inputs: Any) -> Step | None:
        """Gives the batch's Step once that is decided."""
        args, state = self.args, self.state
        # The loss is then a mean over this slice's labels, which the session weighs by their count.
        self._labels = self._get_num_items_in_batch([inputs], args.device)
        self.current_gradient_accumulation_steps = 1
        tokens = state.num_input_tokens_seen
        self._track_num_input_tokens(inputs)
        self._tally = [float(self.floating_point_ops(inputs)), float(state.num_input_tokens_seen - tokens)]
        state.num_input_tokens_seen, before = tokens, session.last_step
        self.accelerator.sync_gradients = session.is_last_slice
        self.training_step(model, inputs, self._labels)
        if session.is_shown:
            self.control = self.callback_handler.on_pre_optimizer_step(args, state, self.control)
            self.optimizer.step()
            if session.outcome():
                self.control = self.callback_handler.on_optimizer_step(args, state, self.control)
        elif session.last_step is before:
            raise UsageError("training_step has not called self.accelerator.backward(loss), so nothing is trained.")
        elif not session.is_last_slice:
            self.control = self.callback_handler.on_substep_end(args, state, self.control)
        return session.outcome()

    def _backward(self, loss: Tensor, **_: Any) -> None:
        assert self.session is not None
        self.session.offer(loss, tally=self._tally, labels=self._labels)

    def _count(self, step: Step, model: nn.Module, epoch: float) -> None:
        """What the Trainer does after the optimizer's step, with the figures of the whole batch."""
        state, progress = self.state, self._progress
        if math.isfinite(step.loss) or not self.args.logging_nan_inf_filter:
            self._tr_loss += step.loss
        else:
            self._tr_loss += self._tr_loss / (1 + state.global_step - self._globalstep_last_logged)
        flos, tokens = step.tally or (0, 0)
        self.current_flos += flos
        state.num_input_tokens_seen += int(tokens)
        progress.grad_norm, progress.learning_rate = step.grad_norm, self._get_learning_rate()
        if step.applied and not isinstance(self.lr_scheduler, ReduceLROnPlateau | GreedyLR):
            self.lr_scheduler.step()
        model.zero_grad()
        state.global_step += 1
        state.epoch = epoch

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self._on_main_first("save", partial(super()._save_checkpoint, model, trial))
        if (session := self.session) and session.is_open and session.directory and session.is_chief:
            session.request_save()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self.args.should_save and self.session:
            with self.session.whole_optimizers():
                super()._save_optimizer_and_scheduler(output_dir)
        elif self.args.should_save:
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.should_save:
            super()._save_rng_state(output_dir)

    def _finalize_training(self, trial: Any, num_train_samples: int, start_time: float) -> Any:
        assert self._run is not None
        self._run.close()
        self._initial_global_step = self._progress.first_step
        return super()._finalize_training(trial, num_train_samples, self._progress.began)

    def _on_main_first(self, name: str, action: Any) -> None:
        """The other workers run it too, as the Trainer's other processes do, which keeps their state alike."""
        if not (self._run and self._run.on_main(name, action)):
            action()

    def _show_role(self, is_main: bool) -> None:
        one_process.show_role(is_main)
        self.state.is_world_process_zero = self.state.is_local_process_zero = is_main
        if is_main and self._has_begun:
            self._start_reporting()

    def _start_reporting(self) -> None:
        """The library's progress bar and integrations set themselves up only on the main process."""
        for callback in self.callback_handler.callbacks:
            if type(callback).__module__.startswith("transformers.") and not isinstance(callback, ExportableState):
                vars(callback).update({"_initialized": False} if hasattr(callback, "_initialized") else {})
                callback.on_train_begin(
                    self.args, self.state, self.control, model=self.model, processing_class=self.processing_class
                )
