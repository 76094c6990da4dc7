"""Takes the model, the script's state and the journal at one step, for a checkpoint or an evaluation."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import msgspec

from paceline.protocol import messages as m
from paceline.protocol.exceptions import EvictedError, Unavailable
from paceline.protocol.journal import JournalDelta, Progress
from paceline.protocol.worker.hook_state import HookHandover
from paceline.protocol.worker.membership import Membership
from paceline.protocol.worker.ports import Operation, Ports, Shared, TrainingState, do

Purpose = Literal["copy", "checkpoint", "final"]
"""Of a snapshot. A copy has every tensor itself. For a checkpoint, or a session's final one, others may write some."""


class KeptCopy(NamedTuple):
    """The servers' state at a step, from which they are filled again if one dies before the next."""

    step: int
    shared: Shared


class _EncodedJournal:
    """The progress for checkpoints. A job may take one each epoch, so a past call is fetched and encoded only once."""

    def __init__(self, incarnation: str) -> None:
        self.incarnation = incarnation
        """A coordinator that has lost its log numbers histories anew, so a copy ends with its incarnation."""
        self.told = (0, 0, 0)
        self._copy: Progress | None = None

    def update(self, delta: JournalDelta, history: int) -> Progress:
        """The whole progress, whose calls are good only for counting and encoding."""
        encoded: list[Any] = [msgspec.Raw(msgspec.msgpack.encode(call)) for call in delta.progress.calls]
        delta = msgspec.structs.replace(delta, progress=msgspec.structs.replace(delta.progress, calls=encoded))
        copy = self._copy = delta.applied_to(self._copy)
        assert copy is not None
        self.told = (history, len(copy.calls), len(copy.results))
        return msgspec.structs.replace(copy, calls=copy.calls.copy(), results=copy.results.copy())


class Saving:
    """Snapshots and checkpoints. Taking one raises Unavailable while the job recovers."""

    def __init__(self, membership: Membership, handover: HookHandover, ports: Ports) -> None:
        self._membership = membership
        self._handover = handover
        self._ports = ports
        self._journal = _EncodedJournal("")
        self.is_requested = False
        self.is_expected = False
        """A checkpoint will be requested after the next update, if that is applied."""
        self.kept: KeptCopy | None = None

    @property
    def compares_weights(self) -> bool:
        """A checkpoint is of this worker's replica, which other workers should have too."""
        mode = self._membership.spec.mode
        return self._ports.checks.is_on and mode.slices_batches and not (mode.servers or self._ports.is_alone)

    def request(self) -> None:
        """Asks for a checkpoint at the next point between steps. Any thread or signal handler may."""
        self.is_requested = True

    def take_expectation(self) -> bool:
        """For one gradient: whether the other workers should wait after its update, to compare weights."""
        is_expected, self.is_expected = self.is_expected, False
        return (is_expected or self.is_requested) and self.compares_weights and bool(self._membership.spec.directory)

    def keep(self, copy: KeptCopy | None) -> None:
        """Replaces or drops the kept copy."""
        self.kept = copy

    def expect_snapshot(self) -> Operation[None]:
        """Gets the memory ready for a checkpoint that will come within seconds."""
        mode = self._membership.spec.mode
        yield from do(self._ports.model.expect_snapshot)
        if mode.servers and not mode.is_local:
            with suppress(EvictedError):  # The next request will hear so too.
                yield from self._membership.request(m.PrepareSnapshot())

    def snapshot(self, with_optimizers: bool) -> Operation[tuple[Shared, Progress]]:
        """The shared state and the progress at one step."""
        read, progress = yield from self._take_snapshot(with_optimizers)
        return (yield from do(read)), progress

    def gather(
        self, purpose: Purpose = "copy", is_between_steps: bool = False
    ) -> Operation[Callable[[], TrainingState]]:
        """Fixes the whole state as of now. Any thread may fetch it, which may raise Unavailable too."""
        script = self._ports.script
        yield from self._handover.take_over()
        script.undo_replayed_edits()
        if purpose != "copy" and self.compares_weights:
            compared = yield from self._membership.call(m.Compare(is_between_steps))
            if isinstance(compared, m.Compared) and compared.is_void:
                raise Unavailable
        read, progress = yield from self._take_snapshot(with_optimizers=True, purpose=purpose)
        if not self._membership.view.current:
            raise Unavailable
        script.advance(progress.updates)
        progress.loops = dict(script.loops)  # Other workers may have finished an epoch that this one has not.
        captured = script.capture(self._membership.point)
        return lambda: TrainingState(read(), captured, progress)

    def save_now(self) -> Operation[str]:
        """The checkpoint's path; empty if the state cannot be had just now."""
        if self._membership.spec.directory and self._membership.view.current:
            with suppress(Unavailable, EvictedError):
                fetch = yield from self.gather("checkpoint")
                return (yield from do(self._ports.storage.write, (yield from do(fetch))))
        return ""

    def save_if_due(self) -> Operation[None]:
        """Between steps: starts a checkpoint that a hook or a server has asked for."""
        if self._membership.view.save:  # A server is about to stop, and waits for this.
            yield from self.start(anchor=False)
            yield from do(self._ports.storage.wait_for_writer)
        elif self.is_requested:
            self.is_requested = not (yield from self.start(anchor=False))

    def start(self, anchor: bool) -> Operation[bool]:
        """Begins a checkpoint in the background, and says whether it could."""
        storage = self._ports.storage
        yield from do(storage.wait_for_writer)  # First, so that there are never two copies.
        with suppress(Unavailable):
            # The job may have to go back to an anchor at once, so that must not depend on the servers any longer.
            fetch = yield from self.gather("copy" if anchor else "checkpoint", is_between_steps=True)
            state = (yield from do(fetch)) if anchor else None
            yield from do(storage.write_in_background, lambda: state or fetch(), anchor)
            return True
        return False

    def _take_snapshot(
        self, with_optimizers: bool, purpose: Purpose = "copy"
    ) -> Operation[tuple[Callable[[], Shared], Progress]]:
        ports, kept = self._ports, self.kept
        # A server keeps one snapshot for each worker, and one of its tables.
        yield from do(ports.storage.wait_for_writer, only_fetch=not (with_optimizers and ports.has_remote_tables))
        if self._journal.incarnation != ports.host.name:
            self._journal = _EncodedJournal(ports.host.name)
        request = m.TakeSnapshot(kept.step if kept else None, with_optimizers, self._journal.told)
        taken = yield from self._membership.call(request)
        if not (isinstance(taken, m.SnapshotTaken) and taken.delta and self._journal.incarnation == ports.host.name):
            raise Unavailable
        progress = self._journal.update(taken.delta, self._membership.view.history)
        if kept and kept.step == progress.step:
            shared = ports.model.with_edits(kept.shared)
            return lambda: shared, progress
        if purpose != "copy" and self._membership.spec.directory:
            return (yield from do(ports.model.snapshot_for_checkpoint, progress.step, purpose == "final")), progress
        return (yield from do(ports.model.snapshot, with_optimizers)), progress
