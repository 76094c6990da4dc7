"""Carries out the commands that a worker gets between steps.

Starting, resuming, joining, joining again, going back to a checkpoint and closing all come down to these.
"""

from collections.abc import Callable
from functools import partial

from paceline.errors import JobError, RestartRequired
from paceline.protocol import messages as m
from paceline.protocol.journal import Progress
from paceline.protocol.worker.commits import Commits
from paceline.protocol.worker.membership import Membership
from paceline.protocol.worker.ports import Operation, Ports, Shared, do
from paceline.protocol.worker.saving import KeptCopy, Saving


class Recovery:
    """`WorkerProtocol.next` hands each command to this."""

    def __init__(self, membership: Membership, commits: Commits, saving: Saving, ports: Ports) -> None:
        self._membership = membership
        self._commits = commits
        self._saving = saving
        self._ports = ports
        self._spec = membership.spec
        self._sat_out: int | None = None
        """The last step that it followed without a gradient, after which it had the model at least."""
        self._has_final = False
        self._is_torn = False
        """A transfer into its own weights has begun, and none has ended since."""

    def carry_out(self, command: m.Answer, report: m.Next) -> Operation[None]:
        """Writes into `report`, the next request, what the coordinator must hear of it."""
        membership, storage = self._membership, self._ports.storage
        match command:
            case m.Reduce():
                yield from self._commits.sit_out(command)
                self._sat_out = membership.view.step
            case m.Initialize():
                progress = yield from self._initialize(command.step)
                yield from membership.request(m.Initialized(command.command_id, progress))
                membership.count_load()
            case m.CopyServerState():
                if command.resizes:  # The servers may still be writing a checkpoint.
                    yield from do(storage.wait_for_writer)
                shared, progress = yield from self._saving.snapshot(with_optimizers=True)
                yield from do(storage.keep_tables, shared, progress.step)
                self._saving.keep(KeptCopy(progress.step, shared))
                report.done = command.command_id
            case m.SendState():
                yield from self._send_state(command)
            case m.LoadState():
                membership.count_load()
                yield from self._load_state(command, report)

    def finalize(self) -> Operation[m.Answer]:
        """On the chief, once all workers are closing: saves the final state where the others can get it."""
        ports, where = self._ports, ""
        if not ports.is_alone or self._spec.directory or self._spec.mode.is_sharded:
            ports.script.finish()
            state = yield from do((yield from self._saving.gather("final")))
            state.progress.forget_last_results()
            if not self._membership.view.stop:
                state.progress.finished_at = state.progress.step
            where = yield from do(ports.storage.leave_final, state)
        closed = yield from self._membership.request(m.Finish(where))
        self._has_final = not ports.has_remote_tables
        return closed

    def load_final(self, closed: m.Closed, is_closing: bool = False) -> Operation[None]:
        """Ends with the chief's state, unless this worker has that already."""
        mode = self._spec.mode
        is_synced = mode.slices_batches and self._membership.view.current
        is_whole = yield from do(self._ports.model.make_whole)
        if not (is_whole and (self._has_final or (is_synced and not mode.servers))):
            yield from do(self._ports.storage.load_final, closed.where, not is_synced, is_closing)
            self._has_final = True

    def _initialize(self, step: int | None) -> Operation[Progress | None]:
        """From the best source that there is. Gives None if that loses no step."""
        ports, kept = self._ports, self._saving.kept
        if kept and kept.step == step:
            yield from do(ports.model.initialize, kept.shared)
            return None
        if step is not None and self._membership.has_state_of(step) and not (self._spec.mode.servers or self._is_torn):
            return None
        if self._spec.directory:
            yield from do(ports.storage.wait_for_writer)
            if step is not None and step == self._sat_out and not (yield from do(ports.storage.newest)):
                self._warn_of_missed_steps()
                return None
        shared, progress = (yield from do(ports.storage.load_newest, step)) or (yield from self._start_afresh(step))
        if self._spec.stateful and ports.script.has_passed_resume_point(self._membership.point):
            raise RestartRequired(
                f"The job went back to the checkpoint of step {progress.step}, whose `state` lacks what this script "
                "has done after that `batches` call. Start the script again; it will resume from there."
            )
        self._saving.keep(None)
        if self._spec.mode.anchored:
            self._saving.keep(KeptCopy(progress.step, ports.storage.own_state() if shared is None else shared))
        yield from do(ports.model.initialize, shared)
        self._is_torn = False
        ports.script.hold_weights()
        return progress

    def _start_afresh(self, step: int | None) -> Operation[tuple[Shared | None, Progress]]:
        """Only a worker whose model is still the script's own can."""
        if self._has_final:
            raise JobError(
                "This Session had closed, and the coordinator has lost its record of that. Start the whole job again."
            )
        synced_step = self._membership.synced_step
        # Out of lockstep a pull may bring later weights than the view's, and a new coordinator cannot say if it did.
        may_be_trained = step is None and synced_step is not None and not self._spec.mode.is_lockstep
        if synced_step or may_be_trained or self._is_torn or (step and self._membership.loads):
            if self._spec.directory:
                raise RestartRequired(
                    f"The job has to go back from step {step or synced_step}, and no checkpoint is complete yet. Start "
                    "the script again; it will train from the beginning."
                )
            lost = "A server" if self._spec.mode.servers else "Every worker that had the model"
            raise JobError(
                f"{lost} was lost after step {step or synced_step}, and there is no checkpoint to go back "
                "to. Give the Session a `directory`; with servers, `--copies 2` also avoids the loss."
            )
        if step:
            self._ports.host.warn(f"Every worker was lost at step {step} with no checkpoint, so training starts again.")
        yield from do(self._ports.storage.start_afresh)
        return None, Progress(updates=[0] * self._spec.optimizers, torch_seed=self._spec.torch_seed)

    def _send_state(self, command: m.SendState) -> Operation[None]:
        membership, ports, script = self._membership, self._ports, None
        membership.mark_synced()
        if command.is_donor:
            ports.script.undo_replayed_edits()
            script = ports.script.capture(membership.point, for_peer=True)
        yield from self._serve(command.command_id, partial(ports.peers.offer, command, script, membership.point.after))

    def _serve(self, transfer: int, offer: Callable[[], str]) -> Operation[None]:
        """Peers read this worker's memory until the coordinator answers."""
        try:
            address = yield from do(offer)
            yield from self._membership.request(m.StateOffered(transfer, address), interruptible=True)
        finally:
            self._ports.peers.withdraw()

    def _may_overwrite(self, command: m.LoadState) -> bool:
        """Whether the job could do nothing with this worker's weights, should the senders die half-way."""
        is_of_use = self._membership.view.step in (0, self._membership.synced_step, self._sat_out)
        return not (is_of_use or command.has_model or self._spec.mode.servers or self._spec.mode.is_sharded)

    def _load_state(self, command: m.LoadState, report: m.Next) -> Operation[None]:
        self._saving.keep(None)
        if command.transfer is not None:
            peers, in_place = self._ports.peers, self._may_overwrite(command)
            if in_place:
                self._is_torn, self._sat_out = True, None
            if (fetched := (yield from do(peers.fetch, command, in_place))) is None:
                return
            if command.relays:
                yield from self._serve(command.transfer, partial(peers.relay, command.transfer, fetched))
            report.needs_model = yield from do(peers.load, fetched, command.is_early)
            self._is_torn = False
        elif self._spec.stateful and self._membership.synced_step is not None:
            self._warn_of_missed_steps()
        elif self._spec.stateful:
            self._ports.host.warn(
                "No worker that had this job's `state` and hook states is left, so they start afresh. "
                "Give the Session a `directory`."
            )
        report.done = command.command_id

    def _warn_of_missed_steps(self) -> None:
        self._ports.host.warn(
            f"This worker has had no slice since step {self._membership.synced_step or 0}, and those that had one "
            f"are lost. The model goes on from step {self._membership.view.step}; `state` and hook states lack what "
            "the script did to them in between."
        )
