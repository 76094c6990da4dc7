"""The object that a training script talks to."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from types import TracebackType
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor, nn, optim

from paceline import strategies
from paceline.checkpoint.warm_start import WarmStart
from paceline.cluster import Cluster
from paceline.coordinator.link import RetiredError
from paceline.data.sources import PersistentLoaders, Source, open_source
from paceline.errors import PacelineError, UsageError, public_name
from paceline.protocol import messages as m
from paceline.session import assembly, batch_norm, devices, losses
from paceline.session.checkpoint import with_checkpoint
from paceline.session.chronicle import Chronicle
from paceline.session.cut_learner import CutLearner
from paceline.session.feed import Feed, Position
from paceline.session.gate import Gate, is_other
from paceline.session.hook import Hook, Hooks, Step
from paceline.session.inference import Forward, Inference
from paceline.session.job import Job
from paceline.session.keeper import Keeper
from paceline.session.learner import Learner
from paceline.session.local_stepper import LocalStepper
from paceline.session.lookups import Lookups
from paceline.session.origin import Origin
from paceline.session.placement import Placement
from paceline.session.saving import named
from paceline.session.scores import Meter
from paceline.session.script import Script
from paceline.session.seat import Seat
from paceline.session.sharing import Sharing, Task
from paceline.session.stepper import Stepper
from paceline.session.succession import Succession
from paceline.session.timer import positive
from paceline.storage.folder import Location
from paceline.strategies.base import Context, Strategy, Unavailable
from paceline.strategies.center import LocalUpdates
from paceline.tensors import tree
from paceline.tensors.inventory import Inventory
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

    learner_type: ClassVar[type[Learner]] = Learner
    meter_type: ClassVar[type[Meter]] = Meter
    """With `learner_type`, the seam for another framework."""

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
        warm_start: WarmStart | Location | None = None,
        checkpoint: str | int | Location | None = None,
        clip_norm: float | None = None,
        micro_batches: int = 1,
        accumulate: int = 1,
        precision: str = "fp32",
        seed: int = 0,
        device: torch.device | str | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        self.model, self.optimizers = model, assembly.listed(optimizer)
        self.cluster = assembly.cluster_in_force(cluster or Cluster.detect(), trains=bool(self.optimizers))
        self._job = job = Job.of(self.cluster)
        job.refuse_second_session()
        assembly.check_model(model, self.optimizers)
        origin = Origin(model, warm_start, checkpoint)
        origin.check(trains=bool(self.optimizers))
        positive("clip_norm", clip_norm, whole=False)
        positive("micro_batches", micro_batches)
        positive("accumulate", accumulate)
        positive("seed", seed, least=0)
        chosen = strategies.choose(strategy, job.settings.strategy, self.cluster.num_servers)
        plan = None
        if isinstance(chosen, strategies.Hybrid):
            if self.learner_type is not Learner:
                raise UsageError("Hybrid cuts PyTorch modules, and cannot take a Keras model. Use another strategy.")
            plan = chosen.plan(model, self.optimizers, self.cluster.num_workers, seed)
        origin.maps = is_cut = bool(plan and plan.cuts)
        inventory = Inventory(model)
        inventory.name_tables(seed)
        self.strategy = assembly.strategy_in_force(
            chosen, self.cluster, bool(self.optimizers), list(inventory.table_names)
        )
        self.directory = assembly.directory_url(directory, job.settings.folder)
        writes = bool(self.directory and self.optimizers)
        all_hooks, retention = with_checkpoint([hooks] if isinstance(hooks, Hook) else list(hooks), writes)
        self._hooks, self._half = Hooks(all_hooks + [Chronicle(bool(metrics))] * writes), devices.half_dtype(precision)
        self._loss, self._metrics, self._seed = loss, metrics, seed
        self.device = devices.choose_device(device, model, self.cluster)
        replica = Replica(inventory, self.optimizers)
        if self.device.type != "cpu" or device is not None:
            assembly.place(model, [loss, *(state or {}).values()], plan, self.device)
            replica = Replica(model, self.optimizers)
            if not is_cut:
                replica.load(replica.export(with_optimizers=True, copy=False))  # The optimizers' state follows.
        is_local = isinstance(self.strategy, LocalUpdates)
        script = Script(replica, assembly.listed(scheduler), state or {}, self._hooks, self.device, is_local)
        meter, self._training_meter = self.meter_type(metrics, self.device), self.meter_type(metrics, self.device)

        link, number = self.link, self.number = job.begin_session(self.directory)
        engine = self.strategy.engine(Context(replica, link, self.cluster, job.settings, self.device, number, plan))
        learning = (model, replica, loss, meter, micro_batches, self.device)
        learner = CutLearner(engine.runner, *learning) if engine.runner else self.learner_type(*learning)
        opening = assembly.opening(
            number, replica, self.strategy, self.cluster, self.device,
            settings=job.settings, home=self.directory, stateful=script.is_stateful,
            options={"seed": seed, "clip_norm": clip_norm, "precision": self._half, "state": sorted(state or {})},
        )  # fmt: skip
        self._seat = Seat(opening, engine, script, origin, retention)
        self._succession = Succession(self._seat, self._hooks)
        self._seat.before_gathering = self._succession.take_over
        self._sharing = Sharing(self._seat)
        self._keeper = Keeper(self._seat, self._sharing, self._after_save, self._abandon)
        stepping = (self._seat, learner, accumulate, seed, self._fire, self._keeper.anchor)
        self._stepper = (
            LocalStepper(*stepping, clip_norm=clip_norm, scales_loss=self._half == torch.float16)
            if is_local
            else Stepper(*stepping)
        )
        self._gate, self._stops = Gate(self._send_stops), list[int]()
        self._feed = Feed(self._seat, self._stepper, self._between_steps, seed, self._gate)
        self._inference = Inference(self._seat, self._sharing, self._stepper, model, self._half, self._fire)
        self._placement: Placement | None = None
        self._last_view: m.View | None = None
        self._undo = ExitStack()
        self.persistent_loaders = self._undo.enter_context(closing(PersistentLoaders()))
        job.session = self
        try:
            with self._gate.entered():
                self._open(chosen)
        except BaseException:
            self._abandon()
            raise
        self._gate.caller = None

    @property
    def global_step(self) -> int:
        """Updates of the shared model; under a local-update strategy, exchanges."""
        return self._seat.step

    @property
    def local_step(self) -> int:
        """Steps that this worker has taken in this session, applied or not."""
        return self._stepper.local_step

    @property
    def examples(self) -> int:
        """Examples in all applied updates, of all workers."""
        return self._view.examples

    @property
    def position(self) -> Position | None:
        """How far the open `batches` call has come."""
        return self._feed.position

    @property
    def history(self) -> int:
        """Changes when the job goes back to a checkpoint."""
        return self._view.history

    @property
    def tally(self) -> list[float]:
        """The sum of the tallies of all applied updates in the open or last `batches` call."""
        return self._stepper.tally

    @property
    def scored_step(self) -> int:
        """The global step of the weights behind the latest evaluation."""
        return self._inference.scored_step

    @property
    def store(self) -> str | None:
        """A URL by which this worker reaches the directory, even if that is on another host's disk."""
        return self._seat.store.url if self.directory else None

    @property
    def is_save_due(self) -> bool:
        return self._keeper.requested

    @property
    def is_chief(self) -> bool:
        """Moves if the chief dies, and holds on exactly one worker after `close`."""
        return self._view.chief

    @property
    def should_stop(self) -> bool:
        return self._view.stop or any(at_step <= self.global_step for at_step in self._stops)

    @property
    def is_done_with(self) -> bool:
        """The script has used it, and not from another thread that still runs."""
        return self._gate.caller is not None and not is_other(self._gate.caller)

    def request_stop(self, at_step: int = 0) -> None:
        """Ends the training on every worker: now, or once the global step has reached `at_step`.

        Any thread or signal handler may call it. The other workers then hear of it at this one's next call.
        """
        self._check_open()
        self._stops.append(at_step)
        if self._gate.is_free:
            with self._gate.entered():
                pass

    def batches(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        epochs: int | None = 1,
        shuffle: bool | None = None,
        resume: bool = False,
    ) -> Iterator[Any]:
        """This worker's share of each batch of `batch_size` examples, on its device. See docs/data.md."""
        with self._call():
            positive("epochs", epochs, least=0)
            source = self._source(data, batch_size, shuffle, training=True)
            return self._gate.each(self._feed.batches(source, epochs, resume))

    def epochs(self, n: int) -> Iterator[int]:
        """Numbers up to `n`, from the first epoch whose body has not finished."""
        self._check_open()
        positive("The number of epochs", n, least=0)
        return self._gate.each(self._feed.epochs(n), of_data=False)

    def step(self, inputs: Any, targets: Any = None) -> Step:
        """Forward pass, `loss` and `update`. A tuple of inputs goes by position and a mapping by keyword."""
        with self._call(beside_a_loop=True):
            self._feed.refuse_skipped(inputs, targets)
            if self._stepper.held is None:
                self._between_steps()  # Only now has the script done what follows the last step.
            return self._stepper.step(inputs, targets)

    def update(self, loss: Tensor, weight: Any = None, *, optimizer: optim.Optimizer | None = None) -> Step:
        """Backward pass and exchange, as one transaction. `loss` is a mean, and `weight` says over how much."""
        with self._call(beside_a_loop=True):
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
        fn: Forward | None = None,
        name: str = "eval",
    ) -> dict[str, Any]:
        """The loss and metrics over every example once. Whoever calls shares the work and gets the same."""
        with self._call():
            meter = self.meter_type(self._metrics if metrics is None else metrics, self.device)
            source = self._source(data, batch_size, shuffle=False, training=False)
            return self._inference.evaluate(source, self._loss, meter, model, fn, name)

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
        with self._call():
            chosen = None if keys is None else [keys] if isinstance(keys, str) else list(keys)
            source = self._source(data, batch_size, shuffle=False, training=False)
            if folder := assembly.directory_url(to, self._job.settings.folder):
                inside = self.directory and f"{folder}/".startswith(f"{self.directory}/")
                folder = f"{self.store}{folder.removeprefix(self.directory or '')}" if inside else folder
                return self._inference.write(source, fn, chosen, single_examples, folder)
            return self._gate.each(self._inference.stream(source, fn, chosen, single_examples))

    def once(self, name: str, fn: Callable[[], Any]) -> Any:
        """Runs `fn` on one worker, the chief if it calls. All get its value, and so does a restarted script."""
        with self._call():
            task = Task(f"once {name}", 0, lambda: "", lambda _: tree.dumps(self._gate.lent()(fn)()), chief_first=True)
            return tree.loads(self._sharing.run(task, self._stepper.hand_fed).value)

    def training_metrics(self, reader: object = None) -> dict[str, Any]:
        """The session's `metrics` over all workers' steps since `reader` last asked. Only the chief gets them."""
        return self._training_meter.compute(self._stepper.take_scores(reader))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the shared model's present weights, on the CPU, under the user's names."""
        is_open = self._job.session is self
        with self._call() if is_open else nullcontext():
            return self._state_dict(is_open)

    def save(self) -> str:
        """Writes a checkpoint now, and gives its path. Workers that call it together make one."""
        with self._call(saves=True):
            path = self._sharing.run(self._keeper.task(), self._stepper.hand_fed).value.decode()
            self._keeper.announce()
            return path

    def request_save(self) -> None:
        """Has a checkpoint written in the background, at the next point between batches."""
        self._keeper.requested = True

    def expect_save(self) -> None:
        """Gets memory ready for a checkpoint that will be requested within seconds, which shortens its pause."""
        self._seat.engine.expect_snapshot()

    def placement(self) -> Placement:
        """Each worker's device, examples and bytes sent, and each parameter's home, as observed."""
        return self._placement or Placement.of(
            self.link.status(), self._seat.engine.homes(), self._seat.engine.drawing()
        )

    def close(self) -> None:
        """Waits for the other workers, saves, and leaves the final state in the model and optimizers."""
        if self._job.session is not self:
            return
        with self._gate.entered(beside_a_loop=True, saves=True):
            try:
                self._inference.leave()
                self._feed.leave()
                self._stepper.flush()
                self._fire("end")
                self._seat.wait("close")
                self._seat.step = self.link.view.step
                self._keeper.announce()
                self._placement = self.placement()
            except BaseException:
                self._abandon()
                raise
            self._job.session, self._job.finished = None, True
            self._undo.close()
        self._keeper.exit_if_terminated()

    def abandon(self, error: BaseException | None = None, *, everywhere: bool = False) -> None:
        """Leaves without waiting or saving, as an error inside `with` does.

        The other workers go on, unless `everywhere` makes them raise `error` too.
        """
        if self._job.session is self:
            self._stops.clear()
            with self._gate.entered(beside_a_loop=True):
                self._keeper.on_error(error)
                self._abandon(error, everywhere)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if error is None or isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self.abandon(error)

    @property
    def _view(self) -> m.View:
        """The link goes on to serve the next session."""
        return self._last_view or self.link.view

    def _open(self, chosen: Strategy) -> None:
        seat, undo = self._seat, self._undo
        undo.callback(lambda: setattr(self, "_last_view", self.link.view))
        undo.callback(seat.engine.close)
        undo.callback(seat.close)
        undo.callback(seat.replica.release)
        seat.replica.guard()
        if seat.terms.mode.servers and seat.replica.inventory.tables:
            lookups = Lookups(seat)
            for table in seat.replica.inventory.tables:
                table.remote = lookups
        if (plan := seat.engine.context.plan) and not plan.cuts:
            undo.callback(plan.recompute_whole_model())
        handles = devices.autocast_forward(self.model, self.device, self._half) if self._half else []
        mode = seat.terms.mode
        if self.cluster.coordinator and mode.quorum is None and not mode.period and not mode.ranks:
            handles += batch_norm.synchronize(self.model, self._stepper.pool, self._stepper.unit)
        elif self.cluster.coordinator and any(isinstance(module, nn.SyncBatchNorm) for module in self.model.modules()):
            raise UsageError(
                f"SyncBatchNorm needs every worker to run the model at once, unlike {self.strategy}. Use BatchNorm."
            )
        if self.optimizers and not self.cluster.is_chief:
            handles += devices.before_first_training_pass(self.model, self._stepper.decorrelate)
        for handle in handles:
            undo.callback(handle.remove)
        seat.open()
        self._keeper.open(undo)
        if self.cluster.coordinator is None or self.strategy.name != chosen.name:
            notice = f", so the strategy {chosen} is plain training" if chosen != strategies.AllReduce() else ""
            notice = ", so no part of the model is on another worker" if plan else notice
            notice += ", and global_step counts every step" * isinstance(chosen, LocalUpdates)
            if self.optimizers:
                _log.info("Training alone on %s%s.", self.device, notice)
        elif self.is_chief and self.optimizers:
            _log.info("%s", self.placement().summary())
        self._fire("begin")

    def _state_dict(self, is_open: bool) -> dict[str, Any]:
        seat, shared = self._seat, None
        while shared is None:
            if not is_open or isinstance(seat.wait("look"), m.Closed):
                shared = seat.replica.export(False)
            elif seat.terms.mode.quorum is None:
                shared = seat.engine.weights()
            else:
                with suppress(Unavailable):
                    shared = SharedState(
                        tree.detach({k: v for k, v in seat.freeze(False)[0].weights.items() if isinstance(v, Tensor)}),
                        [],
                    )
                    seat.step = self.link.view.step
        inventory = seat.replica.inventory
        shared.weights |= {table.name: table.state_dict()["weight"] for table in inventory.tables}
        return named(shared, inventory) | dict(tree.detach(inventory.extra_state()))

    def _abandon(self, error: BaseException | None = None, everywhere: bool = False) -> None:
        if self._job.session is not self:
            return
        self._job.session, self._job.finished, self._seat.idle = None, False, None
        with self._undo, suppress(PacelineError, RetiredError):
            self._feed.leave()
            if self._seat.writer:
                self._seat.writer.wait()
            if everywhere:
                kind = public_name(error) if isinstance(error, PacelineError) else "JobError"
                self.link.call(m.Fail(kind, str(error or f"Worker {self.cluster.index} gave the session up.")))
            self.link.leave(type(error).__name__ if error else "")

    def _check_open(self) -> None:
        if self._job.session is not self:
            raise UsageError("This Session is closed. Do this inside its `with` block, or open a new one.")

    @contextmanager
    def _call(self, *, beside_a_loop: bool = False, saves: bool = False) -> Iterator[None]:
        self._check_open()
        with self._gate.entered(beside_a_loop=beside_a_loop, saves=saves):
            self._inference.leave()
            self._stepper.settle()
            yield

    def _send_stops(self) -> None:
        while self._stops and self._job.session is self:
            self._seat.call(m.Stop(self._stops.pop()))

    def _source(self, data: Any, batch_size: int | None, shuffle: bool | None, training: bool) -> Source:
        dtype = self._stepper.float_dtype
        return open_source(
            data,
            batch_size,
            shuffle=shuffle,
            seed=self._seed,
            training=training,
            float_dtype=dtype,
            persistent=self.persistent_loaders,
        )

    def _fire(self, event: str, *arguments: object) -> None:
        if self._hooks:
            leading = self.link.view.chief if event == "end" else self.link.view.lead
            self._succession.before_hooks(leading)
            with self._gate.lent():
                self._hooks.fire(event, self, leading, *arguments)
            self._succession.after_hooks(leading)

    def _between_steps(self) -> None:
        if self._stepper.is_accumulating:
            return
        self._fire("between_steps")
        self._keeper.between_steps()

    def _after_save(self, path: str) -> None:
        self._succession.before_hooks(self.link.view.lead)
        with self._gate.lent():
            self._hooks.fire("after_save", self, True, path)
        self._succession.after_hooks(self.link.view.lead)
