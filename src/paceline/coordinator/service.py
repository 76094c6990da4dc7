"""The coordinator's process: sockets, the clock and the disk around the state machine."""

import gc
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec
import zmq

from paceline.coordinator import rpcs as e
from paceline.coordinator.blobs import BlobStore
from paceline.coordinator.core import CoordinatorCore
from paceline.coordinator.event_log import EventLog
from paceline.coordinator.files import WITHOUT_SECRET, serve_file
from paceline.coordinator.screening import refusal_of, refusal_of_alert, refusal_of_report
from paceline.coordinator.stalls import StallWatch
from paceline.coordinator.traces import submit_trace
from paceline.errors import CheckpointError, UsageError
from paceline.protocol import messages as m
from paceline.protocol.coordinator import replica_groups
from paceline.protocol.coordinator.status import Status
from paceline.protocol.coordinator.tasks import MAX_TASKS
from paceline.settings import Settings, read_secret
from paceline.storage.archive import Archive
from paceline.tracing import phases
from paceline.transport import control
from paceline.transport.listener import Listener
from paceline.transport.liveness import Liveness, process_space
from paceline.transport.sockets import MAX_REQUEST, joined, split

_log = logging.getLogger("paceline")
_TICK = 0.025
_LEAVING_SECONDS = 2.0


class Service(CoordinatorCore):
    """The core behind a socket: it serves requests and RPCs, logs events, and watches the tasks' leases."""

    def __init__(self, listener: Listener, scratch: Path, settings: Settings, address: str = "", job: str = "") -> None:
        self._job = job
        self._events = EventLog(scratch / "events")
        super().__init__(self._events.recover(), address or listener.address, self._events.append)
        self._listener = listener
        self._settings = settings
        self._blobs = BlobStore(scratch)
        self._liveness = Liveness(settings.lease, lambda name: listener.send(name.encode(), b""), self._local_pid)
        self._stalls = StallWatch(settings, listener.send, self.note_alert)
        self._space = process_space()
        self._decoder: msgspec.msgpack.Decoder[e.Incoming] = msgspec.msgpack.Decoder(e.Incoming)
        self._encode = msgspec.msgpack.Encoder().encode
        # The archive may be a slow store, which must not hold up commits. Only this thread uses it meanwhile.
        self._archive_thread = ThreadPoolExecutor(1, "paceline-archive")
        self._file_threads = ThreadPoolExecutor(2, "paceline-files")
        self._pending: dict[Future[e.RpcResult], tuple[bytes, e.RpcRequest]] = {}
        self._reserved = {"worker": 0, "ps": 0}
        self._joiners = 0
        self._writing: Future[None] | None = None
        self._sampled = self._recorded = -self.record_every
        self._outline: object = None
        """What the record last said, apart from counts. When that changes it is written at once."""
        self._expecting_since = self._worker_seen_at = 0.0
        self._comparing = (0, 0.0)
        """The number of the latest comparison of replicas, and since when it has waited."""
        self.faults.keep_in(scratch / "faults")
        if self.machine.tasks:
            self.note_fault("coordinator", 0, "it was restarted")
            self.feed(m.Absent(-1))  # An event without effect, after which the core takes the lock again.

    def serve(self, until_over: bool) -> None:
        """Runs for ever under a launcher that will end it; with `until_over`, until no worker is to come."""
        # A large job's messages live for a step and hold no cycles. Searching them would cost a third more time.
        gc.set_threshold(200_000)
        self._listener.socket.rcvtimeo = int(_TICK * 1000)
        ticked = time.monotonic()
        while True:
            phases.enter("wait")
            try:
                peer, header, frames = self._listener.receive()
            except zmq.Again:
                pass
            else:
                phases.enter("decide")
                self.on_message(peer, header, frames)
            if self._pending:
                self._answer_finished_rpcs()
            if (now := time.monotonic()) - ticked >= _TICK:
                self.tick(now - ticked)
                ticked = now
                if until_over and self._is_over():
                    self.feed(m.JobOver())
                    if not self.machine.tasks:
                        break
        self.close()

    def close(self) -> None:
        """Waits for the background threads, and closes the event log."""
        self._archive_thread.shutdown()
        self._file_threads.shutdown()
        self._events.close()

    def status(self) -> Status:
        status = msgspec.structs.replace(super().status(), reserved=self._joiners)
        self._stalls.add_to(status, self.machine)
        return status

    def flush(self) -> None:
        self._archive_thread.submit(lambda: None).result()

    def on_message(self, peer: bytes, header: bytes, frames: list[zmq.Frame]) -> None:
        """Decodes, screens and handles one message, and sends whatever answers are due."""
        if peer.startswith(control.PREFIX):
            self._stalls.on_dump(peer, joined(b"", frames))
            return
        try:
            if len(header) + sum(map(len, frames)) > MAX_REQUEST:
                raise msgspec.DecodeError(f"it is longer than {MAX_REQUEST} bytes")
            message = self._decoder.decode(joined(header, frames))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            self._listener.send(peer, self._encode(e.RpcReply(m.UNNUMBERED, e.unreadable("The coordinator", error))))
            return
        if isinstance(message, e.RpcRequest):
            try:
                outcome = self._serve_rpc(peer, message)
            except Exception as error:
                outcome = self._refuse_and_recover(error)
            if outcome:
                self._send(peer, e.RpcReply(message.number, outcome))
        elif (name := message.sender if isinstance(message, m.Request) else message.task).encode() == peer:
            self._liveness.heard(name)
            if isinstance(message, m.Request) and (refusal := refusal_of(message, self.machine, self._job)):
                self._listener.send(peer, self._encode(m.Reply(message.number, refusal)))
            else:
                self.feed(message)

    def feed(self, event: m.Event) -> None:
        """Handles an event and sends the replies, once the event is in the log."""
        try:
            replies = self.handle(event)
        except Exception as error:
            if not isinstance(event, m.Request | m.LeftLoop):
                raise
            refusal = self._refuse_and_recover(error)
            replies = [(event.sender, m.Reply(event.number, refusal))] if isinstance(event, m.Request) else []
        if replies or not isinstance(event, m.Request):
            self._events.flush()
        for name, reply in replies:
            self._send(name.encode(), reply)

    def _send(self, peer: bytes, reply: m.Reply | e.RpcReply) -> None:
        self._listener.send(peer, *split(self._encode(reply)))

    def _refuse_and_recover(self, error: Exception) -> m.Refused:
        """An event on which the machine raised is not in the log, so the log gives the state from before it."""
        _log.exception("The coordinator refused a request that made no sense to it.")
        self.machine = self._events.recover()
        return m.Refused("JobError", f"The coordinator cannot follow this task: {error!r:.200}.")

    def _serve_rpc(self, peer: bytes, rpc: e.RpcRequest) -> e.RpcResult | None:
        """None if a thread works on it, and the answer is sent later."""
        match body := rpc.body:
            case e.AskWaitStatus():
                return self.wait_status(body, patience=3 * max(self._settings.lease, 2.0))
            case m.Heartbeat():
                if refusal := refusal_of_report(body.report):
                    return refusal
                self._liveness.heard(body.task)
                self.feed(body)
                return self.receipt_for(body)
            case e.Describe():
                return e.Described(self.status())
            case m.Absent() | m.Withdraw():
                self.feed(body)
            case e.Publish():
                if archive := self.archive_for(body):
                    self._pending[self._archive_thread.submit(_publish, archive, body)] = (peer, rpc)
                    return None
            case e.FileRequest() if not read_secret():
                return WITHOUT_SECRET
            case e.FileRequest():
                directories = [run.directory for run in self.machine.runs.values() if run.directory]
                self._pending[self._file_threads.submit(serve_file, body, directories)] = (peer, rpc)
                return None
            case e.GiveUp():
                self._give_up(body.text)
            case e.Locate():
                return self.locate(body.session)
            case e.Reserve() if self.machine.first:
                return self._reserve(self.machine.first, body.count, body.role)
            case e.Scored() | e.Placed():
                self.note(body)
            case m.Alert():
                if refusal := refusal_of_alert(body):
                    return refusal
                self.note_alert(body)
            case e.Whereabouts():
                self._stalls.on_whereabouts(body, self._liveness.now)
            case e.Strike() if name := self.machine.names.get(("worker", body.index)):
                self._stalls.order(self.machine.tasks[name].hello, body)
            case e.Clock():
                return e.Time(time.perf_counter())
            case m.Trace():
                self.feed(body)
                if body.on:
                    phases.record()
                else:
                    submit_trace(
                        lambda own: self._serve_rpc(b"", e.RpcRequest(0, own)) or e.Stored(), body.name, "coordinator"
                    )
            case e.Get() | e.Put():
                try:
                    if isinstance(body, e.Get):
                        return self._blobs.get(body)
                    self._blobs.put(body, len(self.machine.tasks))
                except UsageError as error:
                    return m.Refused("UsageError", str(error))
                except OSError as error:
                    text = f"The coordinator cannot use its scratch folder: {error}. Free some space, or set TMPDIR."
                    return m.Refused("ClusterError", text)
        return e.Stored()

    def _local_pid(self, name: str) -> int | None:
        hello = self.machine.tasks[name].hello
        return hello.pid if hello.local_to == self._space else None

    def tick(self, elapsed: float) -> None:
        """Does what depends on the clock: finds lost and overdue tasks, and writes the run's records."""
        for name, why in self._liveness.tick(
            elapsed, self.machine.tasks.keys(), self._listener.has_lost_a_connection()
        ):
            self.feed(m.Lost(name, why))
        now = self._liveness.now
        if evicted := self._stalls.tick(now, self.machine):
            self.feed(evicted)
        run = self.machine.run
        if any(task.hello.role == "worker" for task in self.machine.tasks.values()):
            self._worker_seen_at = now
        self._hurry_comparison(now)
        is_starting = run and (
            run.workers.expected or not run.recovery.initialized or replica_groups.missing_workers(run)
        )
        if not (run and is_starting and run.workers.members and run.recovery.initializer is None):
            self._expecting_since = now
        elif now - self._expecting_since > self._settings.patience:
            self._expecting_since = now
            self._on_overdue()
        if now - self._sampled >= 1:
            self._sampled = now
            status = self.sample()
            if self._writing and self._writing.done():
                writing, self._writing = self._writing, None
                if error := writing.exception():
                    self.feed(m.SessionFailed("CheckpointError", str(error)))
            outline = (status.state, [task.pid for task in status.tasks], self.faults.news, self._published)
            is_due = outline != self._outline or now - self._recorded >= self.record_every
            if self.archive and is_due and not self._writing:
                self._outline, self._recorded = outline, now
                self._writing = self._archive_thread.submit(self.write_records, self.archive, status)

    def use_directory(self, directory: str | None) -> list[tuple[str, m.Reply]]:
        replies = super().use_directory(directory)
        self._sampled = self._recorded = -self.record_every
        return replies

    def _answer_finished_rpcs(self) -> None:
        for future in [future for future in self._pending if future.done()]:
            peer, rpc = self._pending.pop(future)
            outcome = future.result()
            self._send(peer, e.RpcReply(rpc.number, outcome))
            if isinstance(rpc.body, e.Publish) and isinstance(outcome, e.Stored):
                self.feed(m.Published(rpc.body.manifest.step))
        self._listener.socket.rcvtimeo = 1 if self._pending else int(_TICK * 1000)

    def _reserve(self, first: m.Hello, count: int, role: str) -> e.RpcResult:
        known = (*self.machine.tasks.values(), *(departure.task for departure in self.machine.departed.values()))
        listed, tasks = (first.servers, "servers") if role == "ps" else (first.workers, "workers")
        start = max(listed, self._reserved[role], *(t.hello.index + 1 for t in known if t.hello.role == role))
        if not 0 < count <= MAX_TASKS - start:
            return m.Refused("ClusterError", f"{count} {tasks} cannot join: a job has at most {MAX_TASKS}. Add fewer.")
        self._reserved[role] = start + count
        settings = self._settings
        indices = list(range(start, start + count))
        self._joiners += count
        return e.Reservation(
            indices, first.workers, first.servers, first.copies, settings.strategy, self._job, settings.lease,
            first.evaluator, settings.stall_limit, settings.imports,
        )  # fmt: skip

    def _give_up(self, text: str) -> None:
        run = self.machine.latest
        if run and run.live:
            self.feed(m.SessionFailed("JobError", text))
            if run.spec.directory and run.directory:
                with suppress(CheckpointError):  # Another job may have the directory by now.
                    self.use_directory(run.directory)
                    self.use_directory(None)

    def _hurry_comparison(self, now: float) -> None:
        """A checkpoint waits for the other workers' weights for three leases, or briefly if its worker has to leave."""
        run = self.machine.run
        comparison = run.guards.comparison if run else None
        if run is None or comparison is None or comparison.is_at_gradients:
            return
        if comparison.number != self._comparing[0]:
            self._comparing = (comparison.number, now)
        is_leaving = any(run.workers.members[worker].is_leaving for worker in run.guards.asking)
        if now - self._comparing[1] > (_LEAVING_SECONDS if is_leaving else 3 * self._settings.lease):
            self._comparing = (comparison.number, now)
            self.feed(m.ComparisonOverdue(comparison.number))

    def _on_overdue(self) -> None:
        run, servers = self.machine.run, self.machine.servers
        waited = f"{self._settings.patience:g} s"
        assert run is not None and servers is not None
        if run.spec.mode.servers and servers.missing:
            text = f"ps {servers.missing[0]} has not come within {waited}. Start it, or raise PACELINE_PATIENCE."
            self.feed(m.SessionFailed("ClusterError", text))
        elif (absent := replica_groups.missing_workers(run)) and not (
            run.recovery.history or run.complete_groups(run.workers.members)
        ):
            text = f"Worker {absent[0]} has not come within {waited}, and this layout needs every worker."
            self.feed(m.SessionFailed("ClusterError", f"{text} Start it, or raise PACELINE_PATIENCE."))
        elif absent or run.workers.expected:
            for index in absent or run.workers.expected:
                _log.warning(
                    "Going on without worker %d, which has not come within %s. It may join later.", index, waited
                )
                self.note_fault("worker", index, f"it did not come within {waited}")
            self.feed(m.Absent(None))

    def _is_over(self) -> bool:
        """Every listed worker has finished, or none has been here for too long."""
        idle = self._liveness.now - self._worker_seen_at
        if not idle or self.machine.first is None:
            return idle > self._settings.patience
        gone = {d.task.hello.index: d for d in self.machine.departed.values() if d.task.hello.role == "worker"}
        if self.machine.run is None:
            last = self.machine.latest.progress.step if self.machine.latest else None
            # One that crashed early, or left before the last step, may return.
            done = {index for index, d in gone.items() if d.why == "finished" or (d.why, d.step) == ("left", last)}
            everyone = done.issuperset(range(self.machine.first.workers))
            # A launcher whose workers were too late to join has to hear that the job is over.
            if (everyone and (idle > 2 or not self._joiners)) or (self.machine.runs and idle > self._settings.lease):
                return True
        return idle > self._settings.patience


def _publish(archive: Archive, request: e.Publish) -> e.RpcResult:
    try:
        return e.Stored(archive.publish(request.manifest, request.retention))
    except CheckpointError as error:
        return m.Refused("CheckpointError", str(error))
