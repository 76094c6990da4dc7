"""The object that a training script talks to."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from types import TracebackType
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor, nn, optim

from paceline.checkpoint.warm_start import WarmStart
from paceline.cluster import Cluster
from paceline.data.examples import Examples
from paceline.data.sources import Source, open_source
from paceline.errors import UsageError
from paceline.hooks.base import Hook
from paceline.inference.inference import Forward
from paceline.placement import Placement
from paceline.protocol.worker.work import SharedTask
from paceline.session.framework import Framework
from paceline.session.gate import is_other
from paceline.session.options import OMITTED, OMITTED_SEED, SessionOptions
from paceline.session.runtime import Runtime
from paceline.session.setup import directory_url
from paceline.state import State
from paceline.step import losses
from paceline.step.executor import Executor
from paceline.step.loader import Position
from paceline.step.metrics import Meter
from paceline.step.result import Step
from paceline.storage.folder import Location
from paceline.strategies import Strategy
from paceline.tensors import tree
from paceline.timer import positive
from paceline.worker.checkpoint_writer import named
from paceline.worker.driver import run
from paceline.worker.weights import get_weights

if TYPE_CHECKING:
    from torchmetrics import Metric


class Session:
    """Trains `model`, alone or together with the other workers of a job. See docs/session.md.

    with Session(model, optimizer, directory="runs/net") as session:
        for images, labels in session.batches(loader, epochs=10):
            session.update(F.cross_entropy(model(images), labels))
    """

    learner_type: ClassVar[type[Executor]] = Executor
    meter_type: ClassVar[type[Meter]] = Meter
    """With `learner_type`, for a subclass that computes gradients or metrics in its own way."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer | Sequence[optim.Optimizer] | None = None,
        loss: losses.LossFunction | None = None,
        *,
        strategy: Strategy | str | None = None,
        directory: Location | None = None,
        hooks: Iterable[Hook] = (),
        metrics: "Mapping[str, Metric] | None" = None,
        scheduler: Any = None,
        state: Mapping[str, Any] | State | None = None,
        warm_start: WarmStart | Location | None = None,
        checkpoint: str | int | Location | None = None,
        clip_norm: float | None = OMITTED,
        micro_batches: int = 1,
        accumulate: int = 1,
        precision: str = "fp32",
        seed: int = OMITTED_SEED,
        device: torch.device | str | None = None,
        cluster: Cluster | None = None,
        slices: int | None = None,
    ) -> None:
        options = SessionOptions(
            optimizer, loss, strategy, directory, hooks, metrics, scheduler, state, warm_start, checkpoint,
            None if clip_norm is OMITTED else clip_norm, micro_batches, accumulate, precision, seed, device, cluster,
            slices, states_clip_norm=clip_norm is not OMITTED,
        )  # fmt: skip
        self._bind(Runtime(model, options, Framework(self.learner_type, self.meter_type), owner=self))
        self._runtime.open()

    @classmethod
    def of(cls, runtime: Runtime) -> Self:
        """For another framework's session, which builds and opens the runtime itself."""
        session = cls.__new__(cls)
        Session._bind(session, runtime)
        return session

    @property
    def global_step(self) -> int:
        """Updates of the shared model; under a local-update strategy, exchanges."""
        return self._protocol.membership.step

    @property
    def local_step(self) -> int:
        """Steps that this worker has taken in this session, applied or not."""
        return self._runtime.transaction.local_step

    @property
    def last_step(self) -> Step | None:
        """What came of the latest `step`, `update`, or `backward` with its `optimizer.step()`."""
        return self._runtime.transaction.last_step

    @property
    def examples(self) -> int:
        """Examples in all applied updates, of all workers."""
        return self._protocol.view.examples

    @property
    def position(self) -> Position | None:
        """How far the open `batches` call has come."""
        return self._runtime.loader.position

    @property
    def history(self) -> int:
        """Changes when the job goes back to a checkpoint."""
        return self._protocol.view.history

    @property
    def tally(self) -> list[float]:
        """The sum of the tallies of all applied updates in the open or last `batches` call."""
        return self._runtime.transaction.tally

    @property
    def scored_step(self) -> int:
        """The global step of the weights behind the latest evaluation."""
        return self._runtime.inference.scored_step

    @property
    def store(self) -> str | None:
        """A URL by which this worker reaches the directory, even if that is on another host's disk."""
        return self._runtime.run_directory().url if self.directory else None

    @property
    def batch_examples(self) -> Examples | None:
        """Which examples the whole batch in progress has; None outside `batches`."""
        return self._runtime.loader.examples(whole=True)

    @property
    def is_save_due(self) -> bool:
        """A checkpoint was requested, and has not begun yet."""
        return self._protocol.saving.is_requested

    @property
    def is_chief(self) -> bool:
        """Moves if the chief dies, and holds on exactly one worker after `close`."""
        return self._protocol.view.chief

    @property
    def is_leader(self) -> bool:
        """Chief-only hooks run here: on the chief, unless it sits steps out, or is closing while others do more."""
        return self._protocol.view.leader

    @property
    def is_active(self) -> bool:
        """This worker has the job's present state, unlike a restarted script that is still catching up."""
        return self._protocol.is_active

    @property
    def should_stop(self) -> bool:
        """Some worker has requested a stop, and its step has come."""
        return self._protocol.view.stop or any(at_step <= self.global_step for at_step in self._runtime.posted_stops)

    @property
    def is_done_with(self) -> bool:
        """The script has used it, and not from another thread that still runs."""
        caller = self._runtime.gate.caller
        return caller is not None and not is_other(caller)

    def request_stop(self, at_step: int = 0) -> None:
        """Ends the training on every worker: now, or once the global step has reached `at_step`.

        Any thread or signal handler may call it. The other workers then hear of it at this one's next call.
        """
        self._runtime.check_open()
        self._runtime.posted_stops.append(at_step)
        if self._runtime.gate.is_free:
            with self._runtime.gate.entered():
                pass

    def batches(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        epochs: int | None = 1,
        shuffle: bool | None = None,
        resume: bool = False,
        version: str | None = None,
    ) -> Iterator[Any]:
        """This worker's slices of each batch of `batch_size` examples, on its device. See docs/data.md."""
        with self._runtime.call():
            positive("epochs", epochs, least=0)
            source = self._source(data, batch_size, shuffle, training=True)
            return self._runtime.gate.each(self._runtime.loader.batches(source, epochs, resume, version))

    def epochs(self, n: int) -> Iterator[int]:
        """Numbers up to `n`, from the first epoch whose body has not finished."""
        self._runtime.check_open()
        positive("The number of epochs", n, least=0)
        return self._runtime.gate.each(self._runtime.epoch_numbers.below(n), of_data=False)

    def step(self, inputs: Any, targets: Any = None) -> Step:
        """Forward pass, `loss` and `update`. A tuple of inputs goes by position and a mapping by keyword."""
        runtime = self._runtime
        with runtime.call(beside_a_loop=True):
            runtime.loader.refuse_skipped(inputs, targets)
            if runtime.transaction.part is None:
                runtime.between_steps()  # Only now has the script done what follows the last step.
            return runtime.step_driver.step(inputs, targets)

    def update(self, loss: Tensor, weight: Any = None, *, optimizer: optim.Optimizer | None = None) -> Step:
        """Backward pass and exchange, as one transaction. `loss` is a mean, and `weight` says over how much."""
        runtime = self._runtime
        with runtime.call(beside_a_loop=True):
            step = runtime.step_driver.update(*self._checked(loss, weight, optimizer))
            if runtime.transaction.part is None:
                runtime.between_steps()  # The next call will come after a forward pass, which is too late.
            return step

    def backward(self, loss: Tensor, weight: Any = None, *, optimizer: optim.Optimizer | None = None) -> None:
        """In place of `loss.backward()`, in a loop that calls `optimizer.step()` itself. See docs/own-loop.md."""
        runtime = self._runtime
        with runtime.call(beside_a_loop=True):
            runtime.take_optimizer_steps()
            runtime.own_loop.backward(*self._checked(loss, weight, optimizer))

    def gather(self, tensor: Tensor) -> Tensor:
        """The rows of all slices, in the batch's order, with gradients. A model or a loss may call it too."""
        with self._runtime.sharing_values() as is_in_step:
            return self._runtime.sharing.gather(tensor) if is_in_step else tensor

    def reduce(self, value: Any, op: str = "sum") -> Any:
        """The "sum", "mean", "min" or "max" of a number or small tensor, over the workers in this step."""
        with self._runtime.sharing_values() as is_in_step:
            return self._runtime.sharing.reduce(value, op) if is_in_step else value

    def evaluate(
        self,
        data: Any,
        batch_size: int | None = None,
        metrics: "Mapping[str, Metric] | None" = None,
        *,
        model: nn.Module | None = None,
        fn: Forward | None = None,
        name: str = "eval",
    ) -> dict[str, Any]:
        """The loss and metrics over every example once. Whoever calls shares the work and gets the same."""
        runtime = self._runtime
        with runtime.call():
            meter = runtime.framework.meter(runtime.options.metrics if metrics is None else metrics, self.device)
            source = self._source(data, batch_size, shuffle=False, training=False)
            return runtime.inference.evaluate(source, runtime.options.loss, meter, model, fn, name)

    def predict(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        fn: Forward | None = None,
        to: Location | None = None,
        keys: str | Iterable[str] | None = None,
        single_examples: bool = True,
    ) -> Iterator[Any]:
        """The outputs in input order, for the chief; the other workers share the work and get none.

        Work goes on as the result is read. With `to`, it is all done and written before this returns.
        """
        runtime = self._runtime
        with runtime.call():
            chosen = None if keys is None else [keys] if isinstance(keys, str) else list(keys)
            source = self._source(data, batch_size, shuffle=False, training=False)
            if folder := directory_url(to, runtime.setup.process.settings.folder):
                inside = self.directory and f"{folder}/".startswith(f"{self.directory}/")
                folder = f"{self.store}{folder.removeprefix(self.directory or '')}" if inside else folder
                return runtime.inference.write(source, fn, chosen, single_examples, folder)
            return runtime.gate.each(runtime.inference.stream(source, fn, chosen, single_examples))

    def once(self, name: str, fn: Callable[[], Any]) -> Any:
        """Runs `fn` on one worker, the chief if it calls. All get its value, and so does a restarted script."""
        with self._runtime.call():
            task = SharedTask.of(f"once {name}", lambda _: tree.dumps(self._runtime.gate.lent()(fn)()))
            return tree.loads(run(self._protocol.share_work(task)).value)

    def training_metrics(self, reader: object = None) -> dict[str, Any]:
        """The session's `metrics` over all workers' steps since `reader` last asked. Only the chief gets them."""
        return self._runtime.training_meter.compute(self._runtime.transaction.exchange.take_scores(reader))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the shared model's present weights, on the CPU, under the user's names."""
        runtime, replica = self._runtime, self._runtime.setup.replica
        with runtime.call() if runtime.is_open else nullcontext():
            shared = get_weights(self._protocol, runtime.model_state) if runtime.is_open else replica.export(False)
            shared.weights.update({table.name: table.state_dict()["weight"] for table in replica.inventory.tables})
            return named(shared, replica.inventory) | dict(tree.detach(replica.inventory.extra_state()))

    def save(self) -> str:
        """Writes a checkpoint now, and gives its path. Workers that call it together make one."""
        with self._runtime.call(saves=True):
            if not (self.directory and self.optimizers):
                raise UsageError('There is nowhere to save. Give the Session a directory="runs/name" and an optimizer.')
            path = run(self._protocol.save())
            self._runtime.checkpointer.announce()
            return path

    def request_save(self) -> None:
        """Has a checkpoint written in the background, at the next point between batches."""
        self._protocol.saving.request()

    def expect_save(self, *, after_this_step: bool = False) -> None:
        """Gets ready for a checkpoint that will be requested within seconds, which shortens its pause."""
        if after_this_step:
            self._protocol.saving.is_expected = True
        else:
            run(self._protocol.saving.expect_snapshot())

    def limit_updates(self, loss: float = math.inf, grad_norm: float = math.inf) -> None:
        """From now on an update is skipped if its loss or its norm is above these. Call it alike on every worker."""
        self._runtime.checks.limits = (float(loss), float(grad_norm))

    def placement(self) -> Placement:
        """Each worker's device, examples and bytes sent, and each parameter's home, as observed."""
        return self._runtime.placement()

    def close(self) -> None:
        """Waits for the other workers, saves, and leaves the final state in the model and optimizers."""
        self._runtime.close()

    def abandon(self, error: BaseException | None = None, *, everywhere: bool = False) -> None:
        """Leaves without waiting or saving, as an error inside `with` does.

        The other workers go on, unless `everywhere` makes them raise `error` too.
        """
        self._runtime.abandon(error, everywhere)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self.close() if is_clean_exit(error) else self.abandon(error)

    def _bind(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._protocol = runtime.protocol
        self.model = runtime.setup.model
        self.optimizers = runtime.setup.optimizers
        self.cluster = runtime.setup.cluster
        self.strategy = runtime.setup.strategy
        self.directory = runtime.setup.directory
        self.device = runtime.setup.device
        self.link = runtime.client
        self.number = runtime.number
        self.telemetry = runtime.telemetry
        self.persistent_loaders = runtime.persistent_loaders

    def _checked(
        self, loss: Tensor, weight: Any, optimizer: optim.Optimizer | None
    ) -> tuple[Tensor, float | None, tuple[int, ...] | None]:
        only = tuple(number for number, own in enumerate(self.optimizers) if own is optimizer)
        if optimizer is not None and not only:
            raise UsageError("This optimizer is not the Session's. Pass all of them to Session(model, [a, b]).")
        return losses.scalar(loss), None if weight is None else losses.checked_weight(weight), only or None

    def _source(self, data: Any, batch_size: int | None, shuffle: bool | None, training: bool) -> Source:
        return open_source(
            data, batch_size, shuffle=shuffle, seed=self._runtime.options.seed, training=training,
            float_dtype=self._runtime.step_driver.float_dtype, persistent=self.persistent_loaders,
        )  # fmt: skip


def is_clean_exit(error: BaseException | None) -> bool:
    """Whether a `with` block that ends so should close its session, and not abandon it."""
    return error is None or isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)
