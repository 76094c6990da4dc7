"""The Session of a Keras model, which keeps its tensors and the variables that the script sees in step.

While Paceline's code runs ("inside"), the mirror holds the weights. While the script's runs ("outside"), the
variables hold copies, and `enter` finds whatever the script did to them. The model computes with such edits from then
on, but they become the shared weights only when training goes on: a restarted script sets weights that the job has
long since trained further.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from types import TracebackType
from typing import Any, Self

from torch import Tensor, nn

from paceline.cluster import Cluster
from paceline.data import batch
from paceline.data.randomness import derive_seed
from paceline.errors import MismatchError, PacelineWarning, UsageError
from paceline.hooks.base import Hook
from paceline.keras import backends, checks, guards
from paceline.keras.compiled import REOPEN_REMEDY, CompiledOptimizer
from paceline.keras.evaluator import EvaluatorFeed
from paceline.keras.executor import KerasExecutor, KerasMeter
from paceline.keras.layer_state import DerivedConstants, named_layers
from paceline.keras.memory import FitMemory
from paceline.keras.mirror import Mirror, same
from paceline.keras.noise import KerasGenerators
from paceline.keras.optimizer import KerasOptimizer
from paceline.keras.saved_names import saved_names
from paceline.keras.slot_edits import warning_of_assignments
from paceline.keras.steps import Predict, SliceGradients, Steps, overrides, predictor
from paceline.keras.tally import added
from paceline.protocol.exceptions import Unavailable
from paceline.session.framework import Framework
from paceline.session.options import SessionOptions
from paceline.session.runtime import Runtime
from paceline.session.session import Session, is_clean_exit
from paceline.step.result import Step
from paceline.strategies import Strategy
from paceline.worker.driver import run
from paceline.worker.weights import dense_snapshot, set_weights

_EDITS_BESIDE_TABLES = (
    "The model's weights were set during a job whose servers hold a table, and cannot be sent to them. "
    "Set them before `distribute`, or after the job has closed."
)


class KerasSession:
    """Hooks get this object. Its `model` is the mirror, and `keras_model` the user's.

    It holds a Session, `inner`, which answers for every member that is not defined here.
    """

    def __init__(
        self,
        model: Any,
        strategy: Strategy | str | None,
        options: Mapping[str, Any],
        evaluate_for_hook: Callable[..., dict[str, Any]],
    ) -> None:
        checks.check_options(options)
        self._evaluate_for_hook = evaluate_for_hook
        cluster = options.get("cluster") or Cluster.detect()
        if cluster.role == "ps":
            cluster.serve()
        self.keras_model = model
        self.backend = backends.current()
        checks.check_model(model, cluster, self.backend)
        self.mirror = Mirror(model, self.backend, overrides(model, "train_step"), partial(saved_names, model))
        self._constants = DerivedConstants(model, self.mirror)
        self.compiled: CompiledOptimizer | None = None
        if options.get("checkpoint") is None:
            checks.check_optimizer(model, options)
            self.compiled = CompiledOptimizer(model, self.mirror, self.backend.mode(model))
        self._wrapped: list[KerasOptimizer] = self.compiled.optimizers if self.compiled else []
        self.memory = FitMemory()
        self.seed = options.get("seed", 0)
        self.edits: list[Tensor] | None = None
        """The weights that the script has set, until training goes on."""
        self.reached: float = 0
        """The global step at which the script's last training ended."""
        self.was_stopped = False
        """A stop has ended `fit`. A resume goes on from the trained weights, not from the average or the best."""
        self._is_outside = False
        self._steps: tuple[object, Steps] | None = None
        self._predict: Predict | None = None
        self._undo = ExitStack()
        self._unread: dict[object, list[float]] = {}
        hooks = [given] if isinstance(given := options.get("hooks", ()), Hook) else list(given)
        self._has_own_hooks = any(not type(hook).__module__.startswith("paceline.") for hook in hooks)
        self.evaluator: EvaluatorFeed | None = None
        if self.compiled and options.get("directory") is not None:
            hooks.append(evaluator := EvaluatorFeed(cluster, options["directory"]))
            self.evaluator = self._undo.enter_context(closing(evaluator))
        hooks = [self.memory, guards.SameTables(model), *hooks]
        options = {**options, "cluster": cluster, "hooks": hooks, **self._from_optimizer(options)}
        self._generators = KerasGenerators(model, self.backend)
        executor = partial(KerasExecutor, self._compute_gradients)
        optimizers = self.compiled.for_session if self.compiled else []
        device = self.backend.read(model.weights[0]).device
        self._runtime = Runtime(
            self.mirror.module,
            SessionOptions(optimizers, strategy=strategy, device=device, **options),
            Framework(executor, KerasMeter, self._around_hooks, self._generators, lambda _: named_layers(model)),
            owner=self,
        )
        self._protocol = self._runtime.protocol
        self.inner = Session.of(self._runtime)
        try:
            self._runtime.open()
            self._attach()
        except BaseException as error:
            self.abandon(error)
            raise

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self.close() if is_clean_exit(error) else self.abandon(error)

    @property
    def weights(self) -> list[Tensor]:
        """What the model computes with."""
        return self.edits or self.mirror.tensors

    @property
    def is_past(self) -> bool:
        """The job has trained on from this point of the script, which is being replayed."""
        return self._protocol.view.step > self.reached

    @property
    def call_number(self) -> int:
        """Of the latest `batches` call. One on new data leaps over the calls of earlier launches."""
        return self._protocol.membership.point.call

    def check_open(self) -> None:
        """Raises UsageError once the job is closed."""
        if not self._runtime.is_open:
            raise UsageError("This job is closed. Do this inside its `with` block, or call the model's own method.")

    def enter(self) -> None:
        """Takes over from the script's code, and notes any weights or learning rates that it has set."""
        if self._is_outside:
            self._is_outside = False
            if edits := self.mirror.edited(self.weights):
                self.edits = None if all(map(same, edits, self.mirror.tensors)) else edits
            if self.compiled:
                self.compiled.take_rates()

    def leave(self) -> None:
        """Hands over to the script's code, with the model's variables and the optimizer's state up to date."""
        if not self._is_outside:
            self.refresh()
            self.mirror.show(self.weights)
            if self.compiled:
                self.compiled.count(self._protocol.view.step, self._optimizes_on_servers)
            self._is_outside = True

    def refresh(self) -> None:
        """Before the model is used: brings what its layers have derived from their weights up to date."""
        if self._constants.refresh(self.weights):
            self._predict = None
            if self._steps:
                self._steps[1].compile()

    def outputs(self, data: Any) -> Any:
        """The model's predictions for one batch."""
        self.refresh()
        self.mirror.module()
        self._predict = self._predict or predictor(self.keras_model, self.mirror, self.backend)
        return self._predict(self.weights, data)

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Calls `enter` for the block, and `leave` after it if the script's code was running before."""
        was_outside = self._is_outside
        self.enter()
        try:
            yield
        finally:
            if was_outside:
                self.leave()

    def steps(self, kind: str, sample: Callable[[], Any]) -> Steps:
        """The model's steps as it is compiled now, ready for "train" or "test". `sample` gives a batch if needed."""
        compilation = self.keras_model._loss_tracker  # noqa: SLF001
        if self._steps is None or self._steps[0] is not compilation:
            first = self._runtime.step_driver.to_device(sample())
            self._steps = (compilation, Steps(self.keras_model, self.mirror, self.backend, first))
        if self._steps[1].needs_dry_run(kind):
            self._steps[1].dry_run(kind, self._runtime.step_driver.to_device(sample()))
        if len(self.keras_model.weights) != len(self.mirror.variables) + len(self.mirror.tables):
            raise UsageError(
                f"The model has gained weights since the job opened. Call it on a batch first. {REOPEN_REMEDY}"
            )
        return self._steps[1]

    def resume_training(self, together: bool) -> None:
        """Checks what the script has changed since it last trained, and shares any weights that it has set.

        `together` says that every worker's script comes to this point.
        """
        if self.compiled is None:
            raise UsageError("A job with `checkpoint` only reads. To train from one, pass it as warm_start.")
        self.compiled.check_unchanged()
        self._schedule_tables()
        if together and self.inner.cluster.coordinator:
            own = batch.digest(self.edits)
            if self.inner.once("weights", lambda: own) != own and self._protocol.is_active and not self.is_past:
                raise MismatchError(
                    f"The script has set other weights on worker {self.inner.cluster.index} than on the chief. "
                    "Set the same ones on every worker, or set them before `distribute`."
                )
        if self.edits and not self.is_past:
            self.share_edits(together)
        self.edits = None

    def share_edits(self, together: bool = False) -> None:
        """Makes the weights that the script has set the job's."""
        assert self.edits
        if self.inner.strategy.name == "allreduce":
            with self._runtime.setup.replica.writes.overlooking():
                self.mirror.load(self.edits)
            self._runtime.setup.replica.buffers.remember()
        elif self._runtime.setup.has_remote_tables:
            raise UsageError(_EDITS_BESIDE_TABLES)
        elif not together and self.inner.cluster.num_workers > 1:
            raise UsageError(
                f"The model's weights were set while other workers may be in a step, which {self.inner.strategy.name} "
                "cannot honour. Set them between epochs, without local_data; or use AllReduce."
            )
        elif self._protocol.is_active:
            weights = {name: edit.cpu() for name, edit in zip(self.mirror.names, self.edits, strict=True)}
            set_weights(self._protocol, self._runtime.model_state, weights)
        self.edits = None

    def feed(self, data: Any) -> Step:
        """Takes a step on a batch of this worker's own."""
        step = self.inner.step(data)
        self.reached = math.inf
        return step

    def anyone(self, flag: bool) -> bool:
        """Whether `flag` is set on any of the workers that have just taken a synchronous step together."""
        return bool(self._all_reduce("stop", [float(flag)])[0]) if self._slices_batches else flag

    def catch_up(self) -> None:
        """Gives a restarted worker the job's state, if the job is at this point too."""
        if not self._protocol.is_active and not self.is_past:
            run(self._protocol.look())

    def fetch_slots(self) -> None:
        """Brings the optimizer's variables from the servers, for `model.save` and for moving averages."""
        if self._optimizes_on_servers and self._protocol.is_active and not self.is_past:
            with suppress(Unavailable):
                if self.mirror.tables:  # Servers would keep a copy of their rows too, for each worker.
                    self._runtime.model_state.load(dense_snapshot(self._protocol)[0])
                else:
                    self._runtime.model_state.load(run(self._protocol.saving.snapshot(with_optimizers=True))[0])

    def evaluate(self, data: Any, batch_size: int | None = None, metrics: Any = None, **options: Any) -> dict[str, Any]:
        """For hooks. `data` is what `validation_data` may be, and the scores are those of Keras's `evaluate`."""
        if metrics is not None or options.get("model") is not None or options.get("fn") is not None:
            raise UsageError("A Keras model is evaluated as it was compiled. Leave out metrics, model and fn.")
        with self.inside():
            return self._evaluate_for_hook(self, data, batch_size, options.get("name", "eval"))

    def add_up(self, source: Any, test: Callable[[nn.Module, Any], Any], logs: Any, name: str) -> dict[str, Any]:
        """Shares an evaluation whose `test` gives a batch's tally."""
        edited = None if self.edits is None else self.mirror.module_with(self.edits)
        return self.inner.evaluate(source, None, logs, model=edited, fn=test, name=name)

    def training_metrics(self, reader: object = None) -> dict[str, Any]:
        """The Keras metrics over the steps since `reader` last asked, without the loss."""
        sums, self._unread[reader] = self._unread.get(reader), []
        logs = self._steps[1].logs("train", sums) if sums and self._steps else {}
        return {name: value for name, value in logs.items() if name != "loss"}

    def state_dict(self) -> dict[str, Any]:
        """The shared weights, or in their place those that the script has set."""
        with self.inside():
            shared = self.inner.state_dict()
            return shared | {
                n: t.to("cpu", copy=True) for n, t in zip(self.mirror.names, self.edits or (), strict=False)
            }

    def save(self) -> str:
        """Writes a checkpoint, and gives its path."""
        with self.inside():
            return self.inner.save()

    def close(self) -> None:
        """Closes the Session, and leaves the final weights in the Keras model."""
        if not self._runtime.is_open:
            self._undo.close()
            return
        self.enter()
        try:
            is_at_rest = self.inner.strategy.name == "allreduce" or not self._protocol.loops.hand_fed
            if (edits := self.edits) and self.compiled and is_at_rest and not (self.is_past or self.was_stopped):
                if self._runtime.setup.has_remote_tables:
                    warnings.warn(f"{_EDITS_BESIDE_TABLES} No checkpoint has them.", PacelineWarning, stacklevel=2)
                else:
                    self.share_edits(together=True)  # So that the last checkpoint has them.
                    self.edits = edits if not self._protocol.is_active else None
            self.evaluator.finish(self.inner) if self.evaluator else self.inner.close()
        except BaseException as error:
            self.inner.abandon(error)
            raise
        finally:
            self._undo.close()
            self.leave()

    def abandon(self, error: BaseException | None = None, *, everywhere: bool = False) -> None:
        """As `Session.abandon`."""
        with self._undo:
            self.inner.abandon(error, everywhere=everywhere)

    def _from_optimizer(self, options: Mapping[str, Any]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if self.compiled and self.compiled.scale_ratio:
            found["precision"] = "fp16"  # For the job's loss scale. Keras does the casting.
        if self.compiled and self.compiled.clip_norm:
            if options.get("clip_norm") is not None:
                raise UsageError("The optimizer has global_clipnorm, and distribute has clip_norm. Keep one of them.")
            found["clip_norm"] = self.compiled.clip_norm
        return found

    @property
    def _optimizes_on_servers(self) -> bool:
        return self.inner.strategy.name in ("sync", "async")

    def _attach(self) -> None:
        mode = self._protocol.mode
        index_of = self._runtime.setup.replica.inventory.index_of
        self._indices = [index_of.get(id(tensor), -1) for tensor in self.mirror.tensors]
        has_peers = self.inner.cluster.coordinator is not None
        self._slices_batches = has_peers and self.inner.strategy.name in ("allreduce", "sync") and mode.is_lockstep
        self._changes_gradients = self._runtime.options.clip_norm is not None or bool(
            getattr(self.inner.strategy, "compression", None)
        )
        if self.compiled and self.inner.strategy.name != "allreduce":
            self.compiled.check_runs_without_allreduce()
        self._unshared = guards.UnsharedBuffers(self.keras_model, has_peers, self.inner.directory is not None)
        guards.check_tables(self.keras_model, self.inner)
        if self.compiled:
            self._undo.enter_context(guards.refusing_plain_training(self.keras_model))
        if self._optimizes_on_servers and self._protocol.mode.servers:
            slots = [variable for optimizer in self._wrapped for variable in optimizer.state_variables()]
            self._undo.enter_context(warning_of_assignments(slots, lambda: self._is_outside))
        if index := self.inner.cluster.index:  # For the script's own calls of the model, as it seeds all alike.
            self._generators.seed(derive_seed("worker", self._generators.first_seed(), index))
        self.leave()

    def _compute_gradients(self, data: Any, size: int, loss_scale: float) -> SliceGradients:
        assert self._steps and self.compiled
        if self.inner.strategy.name != "allreduce":
            self.compiled.count(self._protocol.view.step, self._optimizes_on_servers)
            for optimizer in self._wrapped:
                if optimizer.has_own_schedule:
                    optimizer.take_rate(of_schedule=True)
        self._schedule_tables()
        ratio = self.compiled.scale_ratio
        part = self._runtime.transaction.part
        all_reduce = self._sum_divisors if self._slices_batches or (part and part.batch.slices > 1) else None
        self.refresh()
        computed = self._steps[1].compute_gradients(data, size, ratio and ratio * loss_scale, all_reduce)
        self._constants.after_pass(self.mirror.tensors)
        self._unshared.check()
        computed.gradients = {
            self._indices[at]: gradient.clone() if self._changes_gradients else gradient
            for at, gradient in computed.gradients.items()
        }
        return computed

    def _schedule_tables(self) -> None:
        if self.compiled:
            self.compiled.schedule_tables(self._protocol.view.step, self._optimizes_on_servers)

    def _sum_divisors(self, own: list[float]) -> list[float]:
        if self._runtime.transaction.join_slices("The loss is masked, or is no mean over examples"):
            return own
        return self._all_reduce("the loss's divisors", own)

    def _all_reduce(self, key: str, numbers: list[float]) -> list[float]:
        return run(self._protocol.commits.share_numbers(key, [float(number) for number in numbers])).values

    @contextmanager
    def _around_hooks(self, event: str, arguments: tuple[object, ...]) -> Iterator[None]:
        if event == "after_step" and isinstance(step := arguments[0], Step) and step.applied and step.tally:
            self._unread = {reader: added(sums, step.tally) for reader, sums in self._unread.items()}
        if event == "after_step":  # A worker that sits the next step out sends its rates too.
            self._schedule_tables()
        if not self._has_own_hooks or self._is_outside or event == "with_scores":
            yield
            return
        had_edits = self.edits is not None
        self.leave()  # A user's hook may use the Keras model.
        try:
            yield
        finally:
            self.enter()
        if self.edits and not had_edits and event in ("before_step", "after_step", "between_steps"):
            self.share_edits()
