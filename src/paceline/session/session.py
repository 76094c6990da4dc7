"""The object that a training script talks to."""

import logging
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn, optim

from paceline import strategies
from paceline.cluster import Cluster
from paceline.coordinator.link import RetiredError
from paceline.data.sources import open_source
from paceline.errors import PacelineError, UsageError
from paceline.protocol import messages as m
from paceline.session import assembly, batch_norm, devices, losses
from paceline.session.checkpoint import with_checkpoint
from paceline.session.evaluation import Evaluation, Sharing, warn_of_own_copy
from paceline.session.feed import Feed, Position
from paceline.session.hook import Hook, Hooks, Step
from paceline.session.job import Job
from paceline.session.keeper import Keeper
from paceline.session.learner import Learner
from paceline.session.placement import Placement
from paceline.session.saving import Writer, named
from paceline.session.scores import Meter
from paceline.session.script import Script
from paceline.session.seat import Seat
from paceline.session.stepper import Stepper
from paceline.session.termination import Termination
from paceline.session.timer import positive
from paceline.storage.folder import Folder, Location
from paceline.strategies.base import Context, Strategy, Unavailable
from paceline.tensors import tree
from paceline.tensors.replica import Replica, SharedState

if TYPE_CHECKING:
    from torchmetrics import Metric

_log = logging.getLogger("paceline")


class Session:
    """Trains `model`, alone or together with the other workers of a job. See docs/session.md.

    with Session(model, optimizer, directory="runs/net") as session:
        for images, labels in session.batches(loader, epochs=10):
            session.update(F.cross_entropy(model(images), labels))
    """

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
        state: Mapping[str, Any] | None = None,
        clip_norm: float | None = None,
        micro_batches: int = 1,
        accumulate: int = 1,
        precision: str = "fp32",
        seed: int = 0,
        device: torch.device | str | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        self.cluster = cluster or Cluster.detect()
        if self.cluster.role == "ps":
            self.cluster.serve()
        self._job = job = Job.of(self.cluster)
        job.refuse_second_session()
        self.model, self.optimizers = model, assembly.listed(optimizer)
        assembly.check_model(model, self.optimizers)
        positive("clip_norm", clip_norm, whole=False)
        positive("micro_batches", micro_batches)
        positive("accumulate", accumulate)
        positive("seed", seed, least=0)
        chosen = strategies.choose(strategy, job.settings.strategy, self.cluster.num_servers)
        self.strategy = assembly.strategy_in_force(chosen, self.cluster, trains=bool(self.optimizers))
        self.directory = None if directory is None else Folder.at(directory).url
        writes_to = self.directory if self.optimizers else None
        all_hooks, retention = with_checkpoint([hooks] if isinstance(hooks, Hook) else list(hooks), bool(writes_to))
        self._hooks, self._half = Hooks(all_hooks), devices.half_dtype(precision)
        self._loss, self._metrics, self._seed = loss, metrics, seed
        self.device = devices.choose_device(device, model, self.cluster)
        replica = Replica(model, self.optimizers)
        if self.device.type != "cpu" or device is not None:
            for module in (model, loss, *(state or {}).values()):
                if isinstance(module, nn.Module):
                    module.to(self.device)
            replica = Replica(model, self.optimizers)
            replica.load(replica.export(with_optimizers=True, copy=False))  # The optimizers' state follows.
        script = Script(replica, assembly.listed(scheduler), state or {}, self._hooks, self.device)
        learner = Learner(model, replica, loss, Meter(metrics, self.device), micro_batches, self.device)
        self._training_meter = Meter(metrics, self.device)

        link, number = job.begin_session()
        engine = self.strategy.engine(Context(replica, link, self.cluster, job.settings, self.device, number))
        opening = assembly.opening(
            number, replica, self.strategy, self.cluster, self.device,
            copies=job.settings.copies, directory=writes_to, stateful=script.is_stateful,
            options={"seed": seed, "clip_norm": clip_norm, "precision": self._half, "state": sorted(state or {})},
        )  # fmt: skip
        self._link = link
        self._seat = Seat(
            opening, engine, script, self.directory, Writer(link, writes_to, retention) if writes_to else None
        )
        self._keeper, self._sharing = Keeper(self._seat), Sharing(self._seat)
        self._stepper = Stepper(self._seat, learner, accumulate, seed, self._fire, self._keeper.anchor)
        self._feed = Feed(self._seat, self._stepper, self._between_steps, seed)
        self._termination = Termination()
        self._placement: Placement | None = None
        self._undo = ExitStack()
        job.session = self
        try:
            self._open(chosen)
        except BaseException:
            self.abandon()
            raise

    @property
    def global_step(self) -> int:
        """Updates of the shared model."""
        return self._seat.step

    @property
    def local_step(self) -> int:
        """Steps that this worker has taken in this session, applied or not."""
        return self._stepper.local_step

    @property
    def examples(self) -> int:
        """Examples in all applied updates, of all workers."""
        return self._link.view.examples

    @property
    def position(self) -> Position | None:
        """How far the open `batches` call has come."""
        return self._feed.position

    @property
    def is_chief(self) -> bool:
        """Moves if the chief dies, and holds on exactly one worker after `close`."""
        return self._link.view.chief

    @property
    def should_stop(self) -> bool:
        return self._link.view.stop

    def request_stop(self, at_step: int = 0) -> None:
        """Ends the training on every worker: now, or once the global step has reached `at_step`."""
        self._check_open()
        self._seat.call(m.Stop(at_step))

    def batches(
        self, data: Any, batch_size: int | None = None, *, epochs: int | None = 1, shuffle: bool | None = None
    ) -> Iterator[Any]:
        """This worker's share of each batch of `batch_size` examples, on its device. See docs/data.md."""
        self._check_open()
        positive("epochs", epochs, least=0)
        dtype = self._stepper.float_dtype
        return self._feed.batches(
            open_source(data, batch_size, shuffle=shuffle, seed=self._seed, training=True, float_dtype=dtype),
            epochs,
        )

    def epochs(self, n: int) -> Iterator[int]:
        """Numbers up to `n`, from the first epoch whose body has not finished."""
        self._check_open()
        positive("The number of epochs", n, least=0)
        return self._feed.epochs(n)

    def step(self, inputs: Any, targets: Any = None) -> Step:
        """Forward pass, `loss` and `update`. A tuple of inputs goes by position and a mapping by keyword."""
        self._check_open()
        self._feed.refuse_skipped(inputs, targets)
        if self._stepper.held is None:
            self._between_steps()  # Only now has the script done what follows the last step.
        return self._stepper.step(inputs, targets)

    def update(self, loss: Tensor, weight: Any = None, *, optimizer: optim.Optimizer | None = None) -> Step:
        """Backward pass and exchange, as one transaction. `loss` is a mean, and `weight` says over how much."""
        self._check_open()
        only = None
        if optimizer is not None:
            only = tuple(number for number, own in enumerate(self.optimizers) if own is optimizer)
            if not only:
                raise UsageError("This optimizer is not the Session's. Pass all of them to Session(model, [a, b]).")
        step = self._stepper.update(
            losses.scalar(loss), None if weight is None else losses.checked_weight(weight), only
        )
        if self._stepper.held is None:
            self._between_steps()  # The next call will come after a forward pass, which is too late.
        return step

    def evaluate(
        self,
        data: Any,
        batch_size: int | None = None,
        metrics: "Mapping[str, Metric] | None" = None,
        *,
        model: nn.Module | None = None,
        fn: Callable[[nn.Module, Any], Any] | None = None,
        name: str = "eval",
    ) -> dict[str, Any]:
        """The loss and metrics over every example once. Whoever calls shares the work and gets the same."""
        self._check_open()
        meter, subject = (
            Meter(self._metrics if metrics is None else metrics, self.device),
            self.model if model is None else model,
        )

        def forward(module: nn.Module, inputs: Any) -> Any:
            with torch.autocast(self.device.type, self._half, enabled=self._half is not None):
                outputs = fn(module, inputs) if fn else losses.call_model(module, inputs)
            return devices.widen(outputs, self._half) if self._half else outputs

        source = open_source(
            data,
            batch_size,
            shuffle=False,
            seed=self._seed,
            training=False,
            float_dtype=self._stepper.float_dtype,
        )
        try:
            evaluation = Evaluation(
                self._seat,
                source,
                subject.to(self.device),
                subject is self.model,
                forward,
                self._loss,
                meter,
                self._stepper.to_device,
            )
            about = (
                name,
                source.fingerprint(0),
                source.batch_size,
                list(meter.metrics),
                subject is self.model,
                fn is None,
            )
            result = self._sharing.run(evaluation.task(repr(about)), self._stepper.hand_fed)
        finally:
            source.close()
        if result.own_copy:
            warn_of_own_copy()
        scores: dict[str, Any] = tree.loads(result.value)
        if not result.replayed:
            self._fire("after_evaluate", name, scores)
        return scores

    def training_metrics(self) -> dict[str, Any]:
        """The session's `metrics` over all workers' steps since the last call. Only the chief's hooks get them."""
        states = [tree.loads(state) for state in self._stepper.scores]
        self._stepper.scores.clear()
        return self._training_meter.compute(states)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the shared model's present weights, on the CPU, under the user's names."""
        seat, shared = self._seat, None
        while shared is None:
            live = self._job.session is self and not isinstance(seat.wait("look"), m.Closed)
            with suppress(Unavailable):
                shared = (
                    SharedState(tree.detach(seat.freeze(False)[0].weights), [])
                    if live and seat.terms.mode.quorum
                    else seat.replica.export(False)
                )
        return {**named(shared, seat.replica.inventory), **tree.detach(seat.replica.inventory.extra_state())}

    def save(self) -> str:
        """Writes a checkpoint now, and gives its path. Workers that call it together make one."""
        self._check_open()
        path = self._sharing.run(self._keeper.task(), self._stepper.hand_fed).value.decode()
        self._announce_saves()
        return path

    def request_save(self) -> None:
        """Has a checkpoint written in the background, at the next point between batches."""
        self._keeper.requested = True

    def placement(self) -> Placement:
        """Each worker's device, examples and bytes sent, and each parameter's home, as observed."""
        return self._placement or Placement.of(self._link.status(), self._seat.engine.homes())

    def close(self) -> None:
        """Waits for the other workers, saves, and leaves the final state in the model and optimizers."""
        if self._job.session is not self:
            return
        try:
            self._feed.leave()
            self._stepper.flush()
            self._fire("end")
            self._seat.wait("close")
            self._seat.step = self._link.view.step
            self._announce_saves()
            self._placement = self.placement()
        except BaseException:
            self.abandon()
            raise
        self._job.session, self._job.finished = None, True
        self._undo.close()

    def abandon(self, error: BaseException | None = None) -> None:
        """Leaves without waiting or saving; the other workers go on. An error inside `with` does this."""
        if self._job.session is not self:
            return
        self._job.session, self._job.finished, self._seat.idle = None, False, None
        with self._undo, suppress(PacelineError, RetiredError):
            self._feed.leave()
            if self._seat.writer:
                self._seat.writer.wait()
            self._link.leave(type(error).__name__ if error else "")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self.abandon(error)

    def _open(self, chosen: Strategy) -> None:
        seat, undo = self._seat, self._undo
        undo.callback(seat.engine.close)
        undo.callback(seat.release_held)
        undo.callback(seat.replica.release)
        seat.replica.guard()
        handles = devices.autocast_forward(self.model, self.device, self._half) if self._half else []
        if self.cluster.coordinator and seat.terms.mode.quorum is None:
            handles += batch_norm.synchronize(self.model, self._stepper.pool, self._stepper.unit)
        elif self.cluster.coordinator and any(isinstance(module, nn.SyncBatchNorm) for module in self.model.modules()):
            raise UsageError(f"SyncBatchNorm needs every worker in each step, unlike {self.strategy}. Use BatchNorm.")
        if self.optimizers and not self.cluster.is_chief:
            handles += devices.before_first_training_pass(self.model, self._stepper.decorrelate)
        for handle in handles:
            undo.callback(handle.remove)
        seat.open()
        if seat.writer:
            self._termination.install()
            undo.callback(self._termination.remove)
            seat.idle = self._leave_if_terminated
        if self.cluster.coordinator is None or self.strategy.name != chosen.name:
            notice = f", so the strategy {chosen} is plain training" if chosen != strategies.AllReduce() else ""
            if self.optimizers:
                _log.info("Training alone on %s%s.", self.device, notice)
        elif self.is_chief:
            _log.info("%s", self.placement().summary())
        self._fire("begin")

    def _check_open(self) -> None:
        if self._job.session is not self:
            raise UsageError("This Session is closed. Do this inside its `with` block, or open a new one.")

    def _fire(self, event: str, *arguments: object) -> None:
        view = self._link.view
        self._hooks.fire(event, self, view.chief if event == "end" else view.lead, *arguments)

    def _between_steps(self) -> None:
        if self._seat.writer and not self._stepper.is_accumulating:
            self._leave_if_terminated()
            self._keeper.between_steps()
            self._announce_saves()

    def _announce_saves(self) -> None:
        for path in self._seat.writer.published() if self._seat.writer else ():
            self._hooks.fire("after_save", self, True, path)

    def _leave_if_terminated(self) -> None:
        if self._termination.requested:
            self._seat.idle = None
            path = self._keeper.save_now()
            _log.info("Leaving at step %d after SIGTERM%s", self.global_step, f"; saved {path}" if path else ".")
            self.abandon()
            raise SystemExit(128 + signal.SIGTERM)
