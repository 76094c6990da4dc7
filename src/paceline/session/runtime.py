"""Builds the parts of one session on one worker, opens them, and closes them."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from paceline.backends.base import Context
from paceline.backends.servers.lookups import Lookups
from paceline.check.way import Way
from paceline.checkpoint.piece_writer import PieceWriter
from paceline.coordinator.relay import RunDirectory, find_directory
from paceline.data import batch
from paceline.data.sources import PersistentLoaders
from paceline.errors import JobError, PacelineError, UsageError
from paceline.hooks.base import Hooks
from paceline.hooks.checkpoint import with_checkpoint
from paceline.hooks.report import ReportHook
from paceline.hybrid.calls import Collectives, ForwardAndLoss
from paceline.inference.inference import Inference
from paceline.placement import Placement
from paceline.protocol.worker.ports import Ports, TrainingState
from paceline.protocol.worker.protocol import WorkerProtocol
from paceline.session import setup
from paceline.session.checked import checked_options, step_recorder
from paceline.session.framework import Framework
from paceline.session.gate import Gate
from paceline.session.hook_runner import HookRunner
from paceline.session.leaving import leave_session
from paceline.session.options import SessionOptions, listed
from paceline.step import batch_norm, devices, losses
from paceline.step.checks import StepChecks
from paceline.step.epochs import EpochNumbers
from paceline.step.executor import Executor
from paceline.step.loader import Loader
from paceline.step.local_transaction import LocalTransaction
from paceline.step.own_loop import OwnLoop
from paceline.step.padded_labels import takes_labels
from paceline.step.seeding import Seeding
from paceline.step.sharded_executor import ShardedExecutor
from paceline.step.sharing import Sharing
from paceline.step.step_driver import StepDriver
from paceline.step.transaction import Transaction
from paceline.tensors.step_calls import redirect_step
from paceline.worker.checkpoint_writer import CheckpointWriter
from paceline.worker.checkpointer import Checkpointer
from paceline.worker.driver import Host, run
from paceline.worker.generators import ScriptGenerators
from paceline.worker.heartbeats import Heartbeats
from paceline.worker.replayed_weights import ReplayedBuffers, ReplayedWeights
from paceline.worker.schedulers import Schedulers
from paceline.worker.shutdown import Shutdown
from paceline.worker.state_store import StateStore
from paceline.worker.state_transfer import PeerState
from paceline.worker.telemetry import Telemetry
from paceline.worker.user_state import UserState

_log = logging.getLogger("paceline")


class Runtime:
    """What `Session` and other frameworks' sessions delegate to.

    `owner` is the object that the script has: hooks get it, and it is closed at exit.
    """

    def __init__(self, model: nn.Module, options: SessionOptions, framework: Framework, owner: Any) -> None:
        way = Way.of_this_process() if listed(options.optimizer) else None
        self.options = options = checked_options(options, way) if way else options
        self.framework = framework
        self._owner = owner
        is_pytorch = framework.executor is Executor
        self.setup = prepared = setup.prepare(model, options, is_pytorch, framework.modules(model))
        writes = bool(prepared.directory and prepared.replica.optimizers)
        hooks, retention = with_checkpoint(options.listed_hooks(), writes)
        self._recorder = step_recorder(way, prepared, is_pytorch, self.gather_state) if way else None
        self._hooks = Hooks([*hooks, *[ReportHook(bool(options.metrics))] * writes, *filter(None, [self._recorder])])
        mode = prepared.mode
        follows_edits = writes and is_pytorch  # A Keras job keeps the script's edits apart by itself.
        weights = ReplayedWeights(
            prepared.replica,
            lambda: self.model_state.editable() if follows_edits else nullcontext(False),
            is_whole=follows_edits and not (mode.servers or mode.is_local or mode.is_sharded),
        )
        if follows_edits and mode.servers and not mode.is_local:
            weights = ReplayedBuffers(prepared.replica)
        generators = ScriptGenerators(prepared.device, framework.generators, prepared.cluster.num_workers == 1)
        self._schedulers = Schedulers(listed(options.scheduler), prepared.replica)
        self.script = UserState(
            prepared.replica,
            self._schedulers,
            options.objects,
            self._hooks,
            mode.is_local,
            weights,
            generators,
        )
        meter = framework.meter(options.metrics, prepared.device)
        self.training_meter = framework.meter(options.metrics, prepared.device)

        self.client, self.number = prepared.process.begin_session(prepared.directory)
        self.run_directory = cache(self._find_directory)
        self.telemetry = Telemetry(self.client, self.number)
        self._pieces = self._piece_writer() if writes else None
        self.backend = prepared.strategy.backend(self._context())
        self.model_state = self.backend.state
        self._writer = CheckpointWriter(self.client, self.run_directory, retention) if writes else None
        self._shutdown = Shutdown(self.client, prepared.mode, is_alone=prepared.cluster.coordinator is None)
        self._heartbeats = Heartbeats(self.client, is_alone=prepared.cluster.coordinator is None)
        self.checks = StepChecks(self.model_state, mode, lambda: self.protocol.membership.loads)
        self.protocol = self._worker_protocol()

        self.gate = Gate(self._send_stops, prepared.process.loops.add)
        self._hook_runner = HookRunner(self._hooks, owner, self.protocol, self.gate, framework)
        self.checkpointer = Checkpointer(self.protocol, self._writer, self._shutdown, self._hook_runner.after_save)
        executor = partial(ShardedExecutor, self.backend.runner) if self.backend.runner else framework.executor
        self.transaction = self._transaction(executor(model, self.backend, options.loss, meter, options.micro_batches))
        self.step_driver = StepDriver(self.protocol, self.transaction)
        self.own_loop = OwnLoop(self.protocol.membership, self.transaction, self.step_driver, options.states_clip_norm)
        self.sharing = Sharing(self.protocol, self.transaction, self.step_driver.summing)
        self._takes_steps = False
        self.loader = Loader(
            self.protocol, self.transaction, options.seed, self.step_driver.to_device, self.between_steps,
            self.gate.lent, self._on_slice,
        )  # fmt: skip
        self.epoch_numbers = EpochNumbers(self.protocol, self.loader, self.transaction)
        self.inference = Inference(
            self.protocol, self.backend, model, prepared.half, self.step_driver.to_device, self._hook_runner.fire,
            self.checkpointer.leave_if_overdue, self.transaction.seeding,
        )  # fmt: skip
        self._undo = ExitStack()
        self.persistent_loaders = self._undo.enter_context(closing(PersistentLoaders()))
        self.is_open = False
        self.posted_stops: list[int] = []
        """Any thread or signal handler may add to it. They are sent at the start of the next call."""
        self._final_placement: Placement | None = None

    def open(self) -> None:
        """Joins the other workers, gets the first weights, and begins the hooks."""
        self.is_open = True
        self.setup.process.open_session(self._owner)
        try:
            with self.gate.entered():
                self._attach_to_model()
                run(self.protocol.open())
                self._observe_passes()
                if self._writer:
                    self._shutdown.install()
                    self._undo.callback(self._shutdown.remove)
                if self.setup.replica.optimizers and (notice := self.setup.notice_if_alone()):
                    _log.info("%s", notice)
                elif self.setup.replica.optimizers and self.protocol.view.chief:
                    _log.info("%s", self.placement().summary())
                self._hook_runner.fire("begin")
        except BaseException:
            self._give_up()
            raise
        self.gate.forget_caller()

    def check_open(self) -> None:
        """Raises after `close` or `abandon`."""
        if not self.is_open:
            raise UsageError("This Session is closed. Do this inside its `with` block, or open a new one.")

    def call(self, *, beside_a_loop: bool = False, saves: bool = False) -> AbstractContextManager[None]:
        """Around each call of the script's. It ends what earlier ones have left open."""
        self.check_open()
        if self.transaction.offered and not beside_a_loop:
            raise UsageError(
                "The Session cannot take this call between `backward` and optimizer.step(), while the other workers "
                "wait for the update. Make it after the step."
            )
        return self.gate.entered(beside_a_loop=beside_a_loop, saves=saves, first=self._end_earlier_calls)

    @contextmanager
    def sharing_values(self) -> Iterator[bool]:
        """Around `gather` and `reduce`. False within `evaluate` and `predict`, whose batches are whole."""
        self.check_open()
        if self.gate.is_inside:
            yield self.transaction.is_in_passes
        else:
            with self.gate.entered(beside_a_loop=True):
                yield True

    def take_optimizer_steps(self) -> None:
        """From now on the script's `optimizer.step()` commits what `own_loop` has offered, and no longer raises."""
        replica = self.setup.replica
        for number, optimizer in enumerate(() if self._takes_steps else replica.optimizers):
            self._undo.enter_context(redirect_step(optimizer, partial(self._step, number), lambda: replica.is_applying))
        self._takes_steps = True

    def between_steps(self) -> None:
        """Runs the hooks and the checkpoints that wait for the script to have done all that follows a step."""
        if not self.transaction.is_open:
            self._hook_runner.fire("between_steps")
            self.checkpointer.between_steps()
            if (faults := self.setup.process.faults).due:
                faults.inject(self.setup.model, self.protocol.view.step)

    def gather_state(self) -> TrainingState:
        """All that a checkpoint would hold now."""
        return run(self.protocol.saving.gather())()

    def placement(self) -> Placement:
        """After `close`, as it was then."""
        state = self.model_state
        if self._final_placement is None and self.is_open:
            self._heartbeats.send_now()
        return self._final_placement or Placement.of(self.client.status(), state.locations(), state.drawing())

    def close(self) -> None:
        """Waits for the other workers, saves, and leaves the final state in the model and optimizers."""
        if not self.is_open:
            return
        with self.gate.entered(beside_a_loop=True, saves=True):
            try:
                self.inference.leave()
                self.loader.leave()
                self.transaction.flush()
                self.script.close()
                self._hook_runner.fire("end")
                if self._writer and not self.protocol.view.chief:
                    self._store.residuals.hand_in()
                run(self.protocol.close())
                self.checkpointer.announce()
                self._final_placement = self.placement()
            except BaseException:
                self._give_up()
                raise
            self.is_open = False
            self.setup.process.close_session(finished=True)
            self._undo.close()
        self._shutdown.exit_if_received()
        if self._recorder:
            raise SystemExit(0)  # Only the first session that trains is checked.

    def abandon(self, error: BaseException | None, everywhere: bool) -> None:
        """Leaves without waiting. It saves only if SIGTERM has caused the error."""
        if self.is_open:
            self.posted_stops.clear()
            with self.gate.entered(beside_a_loop=True):
                if self._shutdown.explains(error):
                    run(self.protocol.work.leave())
                self._give_up(error, everywhere)

    def _context(self) -> Context:
        prepared = self.setup
        to_device = partial(batch.to_device, device=prepared.device, float_dtype=torch.get_default_dtype())
        return Context(
            prepared.replica, self.client, prepared.cluster, prepared.process.settings, prepared.device, self.number,
            lambda path: self.run_directory().on_coordinator(path),
            prepared.plan,
            Collectives(
                run=lambda request, work: run(self.protocol.operations.run(request, work)),
                announce_pieces=lambda: run(self.protocol.operations.announce_pieces()),
                fail=lambda error: run(self.protocol.membership.fail(error)),
            ),
            ForwardAndLoss(
                partial(losses.call_model, prepared.model), partial(losses.weighted_loss, self.options.loss), to_device
            ),
            self._pieces,
        )  # fmt: skip

    def _piece_writer(self) -> PieceWriter:
        return PieceWriter(
            self.client if self.setup.cluster.coordinator else None,
            lambda: self.run_directory().url,
            self.setup.replica.frozen,
        )

    def _worker_protocol(self) -> WorkerProtocol:
        prepared = self.setup
        opening = prepared.opening(self.number, self.script.is_stateful, self.framework.generators.first_seed())
        self._store = StateStore(
            opening, self.model_state, self.script, prepared.initial_state, self.run_directory, self._writer
        )
        ports = Ports(
            Host(self.client, self._heartbeats, self._shutdown, self._exit),
            self.backend, self.model_state, self.script, self._store,
            PeerState(opening, self.model_state, self.script), self.checks,
            is_alone=prepared.cluster.coordinator is None,
            has_remote_tables=prepared.has_remote_tables,
            chief_hooks_keep_state=self._hooks.chief_keeps_state,
        )  # fmt: skip
        return WorkerProtocol(opening, ports)

    def _transaction(self, executor: Executor) -> Transaction:
        options, device, has_peers = self.options, self.setup.device, self.setup.cluster.num_workers > 1
        seeding = Seeding(options.seed, self.protocol.membership, device, self.framework.generators, has_peers)
        common = (self.protocol, executor, options.accumulate, seeding, self.checks, self._hook_runner.fire)
        if not self.setup.mode.is_local:
            return Transaction(*common)
        scales_loss = self.setup.half == torch.float16
        return LocalTransaction(*common, script=self.script, clip_norm=options.clip_norm, scales_loss=scales_loss)

    def _find_directory(self) -> RunDirectory:
        """Only for a session with a directory, once it is being initialized."""
        own, coordinator = self.setup.directory, self.setup.cluster.coordinator
        assert own is not None
        found = coordinator and find_directory(self.client.rpc, coordinator, own, self.number)
        return found or RunDirectory(own, own)

    def _attach_to_model(self) -> None:
        """Whatever this does to the user's objects is undone at the end."""
        prepared, undo = self.setup, self._undo
        model, replica, cluster = prepared.model, prepared.replica, prepared.cluster
        undo.callback(self._heartbeats.close)
        if responder := prepared.process.responder:
            undo.enter_context(responder.watching(lambda: self.gate.thread, self._waits_on_gpu))
        undo.callback(self.backend.end)
        undo.callback(self._store.close)
        if self._pieces:
            undo.callback(self._pieces.close)
        undo.callback(self.protocol.saving.keep, None)
        undo.callback(replica.release)
        replica.guard()
        undo.enter_context(self._schedulers.guard())
        if prepared.has_remote_tables:
            look, snapshot = self.protocol.look, self.protocol.saving.snapshot
            lookups = Lookups(self.model_state, lambda: run(look()), lambda: run(snapshot(with_optimizers=True))[0])
            for table in replica.inventory.tables:
                table.connect(lookups)
        if prepared.plan and not prepared.plan.cuts:
            undo.callback(prepared.plan.recompute_whole_model())
        handles = devices.autocast_forward(model, prepared.device, prepared.half) if prepared.half else []
        if cluster.coordinator and prepared.mode.slices_batches and not prepared.mode.is_sharded:
            handles += batch_norm.synchronize(model, self.step_driver.summing)
        elif cluster.coordinator and any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
            raise UsageError(
                f"SyncBatchNorm needs every worker to run the model at once, unlike {prepared.strategy}. Use BatchNorm."
            )
        if replica.optimizers and not cluster.is_chief:
            handles += devices.before_first_training_pass(model, self.step_driver.before_first_pass)
        for handle in handles:
            undo.callback(handle.remove)

    def _waits_on_gpu(self) -> bool:
        """A cut model's GPU waits for its peers by itself, and the script then blocks wherever it reads a result."""
        device = self.setup.device
        return self.setup.mode.is_sharded and device.type == "cuda" and not torch.cuda.default_stream(device).query()

    def _observe_passes(self) -> None:
        """Once the session is open, since a checkpoint may bring a count of slices."""
        prepared = self.setup
        is_shared = prepared.cluster.coordinator is not None or self.protocol.view.slices > 1
        if prepared.replica.optimizers and is_shared and not prepared.mode.is_sharded:
            prepared.replica.track_writes()
        if prepared.replica.writes.is_on or prepared.replica.is_deferred or takes_labels(prepared.model):
            for handle in devices.before_each_pass(prepared.model, self.step_driver.before_pass):
                self._undo.callback(handle.remove)

    def _step(self, number: int) -> None:
        with self.call(beside_a_loop=True):
            self.own_loop.step(number)
            if self.transaction.part is None:
                self.between_steps()

    def _on_slice(self, data: Any, is_from_file: bool) -> None:
        self.step_driver.labels.see(data)
        if self._recorder:
            self._recorder.on_slice(data, is_from_file)

    def _end_earlier_calls(self) -> None:
        self.inference.leave()
        self.transaction.send_leftovers()

    def _send_stops(self) -> None:
        while self.posted_stops and self.is_open:
            run(self.protocol.stop(self.posted_stops.pop()))

    def _exit(self, checkpoint: str) -> None:
        received = self._shutdown.received
        assert received is not None
        self._give_up()
        saved = f"; saved {checkpoint}" if checkpoint else "."
        _log.info("Leaving at step %d after %s%s", self.protocol.view.step, received.name, saved)
        self._shutdown.exit_if_received()

    def _give_up(self, error: BaseException | None = None, everywhere: bool = False) -> None:
        if not self.is_open:
            return
        self.is_open = False
        self.setup.process.close_session(finished=False)
        with self._undo, suppress(PacelineError):
            self.loader.leave(by_error=error is not None)
            self._store.wait_for_writer()
            if everywhere:
                text = str(error or f"Worker {self.setup.cluster.index} gave the session up.")
                run(self.protocol.membership.fail(error if isinstance(error, PacelineError) else JobError(text)))
            is_alone = self.setup.cluster.coordinator is None
            leave_session(self.client, self.protocol.membership, self.loader.failures, error, is_alone)
