"""A server's process: it follows the coordinator's log, and answers workers between records."""

import importlib
import logging
import os
import signal
import socket
import threading
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count

import msgspec
import torch
import zmq

from paceline.cluster import Cluster, share_cores
from paceline.coordinator.remote import RemoteClient
from paceline.coordinator.rpcs import unreadable
from paceline.coordinator.traces import submit_trace
from paceline.errors import PacelineError, UsageError
from paceline.protocol import messages as m
from paceline.protocol.exceptions import EvictedError
from paceline.server import messages as s
from paceline.server.connection import ShardConnection
from paceline.server.rows import read_pieces
from paceline.server.saver import Saver
from paceline.server.shard import Shard
from paceline.server.store import ShardStore
from paceline.settings import Settings
from paceline.tensors.tables.rows import RowsLost
from paceline.termination import ENDINGS
from paceline.tracing import phases
from paceline.transport.channel import TICK
from paceline.transport.listener import Listener
from paceline.transport.liveness import process_space

_log = logging.getLogger("paceline")
_DRAIN_SECONDS = 60
_MAX_WAITING = 65536


def serve(cluster: Cluster, settings: Settings) -> None:
    """Serves until the job is over. After SIGTERM it waits until its shards are safe, and exits with status 143."""
    if cluster.role != "ps" or cluster.coordinator is None:
        raise UsageError("This task is not a server of any job. Start it with `paceline serve --coordinator ADDRESS`.")
    for module in filter(None, map(str.strip, settings.imports.split(","))):
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise UsageError(
                f"--import {module} failed: {error}. Give a module that this server can import."
            ) from error
    if threads := share_cores(cluster):
        torch.set_num_threads(threads)
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports for seconds; let that not stall a job.
    listener = Listener(cluster.listen_address, settings.lease)
    hello = m.Hello(
        "ps", cluster.index, cluster.num_workers, cluster.num_servers, settings.copies,
        socket.gethostname(), os.getpid(), cluster.advertised(listener.address), process_space(),
        job=cluster.job, evaluator=cluster.has_evaluator,
    )  # fmt: skip
    cluster.await_coordinator_name()
    service = ServerService(listener, RemoteClient(cluster.coordinator, hello, settings), cluster.coordinator, settings)
    try:
        service.run()
    finally:
        service.close()
    if service.draining_since:
        raise SystemExit(128 + signal.SIGTERM)


class ServerService:
    """One server's sockets and threads, around its `ShardStore`."""

    def __init__(self, listener: Listener, client: RemoteClient, coordinator: str, settings: Settings) -> None:
        self._listener = listener
        self._client = client
        self._settings = settings
        self.store = ShardStore("", 0, 0)
        self._decode = msgspec.msgpack.Decoder(s.ShardRequest).decode
        self._encode = msgspec.msgpack.Encoder().encode
        self._waiting: dict[tuple[str, int], tuple[bytes, s.ShardRequest, list[zmq.Frame]]] = {}
        self._copier = ThreadPoolExecutor(thread_name_prefix="paceline-copy-shard")
        self._copies: dict[Future[Shard | None], tuple[int, int]] = {}
        self._saver = Saver(client, coordinator)
        self._numbers = count(1)
        self._broken = False
        self.draining_since = 0.0

    def run(self) -> None:
        """Joins the job and serves until it may go. If it is evicted, it joins again."""
        self._client.enter()
        if threading.current_thread() is threading.main_thread():
            for number in ENDINGS:
                if number == signal.SIGTERM or signal.getsignal(number) == signal.SIG_DFL:  # Not under nohup.
                    signal.signal(number, self._start_draining)
        while True:
            try:
                return self._serve()
            except EvictedError:
                _log.warning("The job went on without this server. It joins again, empty.")
                self._client.enter()

    def close(self) -> None:
        """Gives up copies and saves that are under way, and leaves the job."""
        self.store.drop_shards()
        self._copier.shutdown()
        self._saver.close()
        self._client.close(finished=False)
        self._listener.close()

    @property
    def _drain_seconds(self) -> float:
        """An added server waits until its share has been copied, which takes longer than a checkpoint's pause."""
        hello = self._client.hello
        return max(_DRAIN_SECONDS, self._settings.patience * (0 < hello.servers <= hello.index))

    def _start_draining(self, *_: object) -> None:
        self.draining_since = time.monotonic()

    def _serve(self) -> None:
        view = self._client.view
        assert view.shard_map is not None
        self.store = ShardStore(self._client.name, view.shard_map.generation, view.index)
        poller = zmq.Poller()
        poller.register(self._client.channel.socket, zmq.POLLIN)
        poller.register(self._listener.socket, zmq.POLLIN)
        self._fetch()
        told_draining = False
        checked = 0.0
        while True:
            phases.enter("wait")
            for ready, _ in poller.poll(int(TICK * 1000)):
                if ready is self._listener.socket:
                    self.on_request(*self._listener.receive())
                elif reply := self._client.take():
                    if isinstance(reply.body, m.Exit):
                        return
                    self._on_records(reply.body)
            if (now := time.monotonic()) - checked >= TICK:
                checked = now
                self._client.channel.check_connection()
                self._client.check()
                for peer, request, saved in self._saver.finished():
                    self.store.remember(request, (saved, ()))
                    self._listener.send(peer, self._encode(s.ShardReply(request.number, saved)))
                if self._finish_copies() or (self.draining_since and not told_draining):
                    told_draining = bool(self.draining_since)
                    self._fetch()
                if self.draining_since and now - self.draining_since > self._drain_seconds:
                    return

    def _fetch(self) -> None:
        store = self.store
        self._client.send(m.FetchLog(store.index, store.measured, store.filled, bool(self.draining_since)))

    def _on_records(self, answer: m.Answer) -> None:
        if not isinstance(answer, m.Records):
            raise EvictedError
        store = self.store
        for record in answer.records[store.index + 1 - answer.first :]:
            phases.enter("apply")
            if isinstance(record, m.Trace):
                task = f"ps {self._client.hello.index}"
                phases.record() if record.on else submit_trace(self._client.rpc, record.name, task)
            self._broken &= not isinstance(record, m.Reset)
            if self._broken:
                store.skip()
                continue
            try:
                store.apply(record)
            except Exception:
                self._fail()
            if isinstance(record, m.CopyShard) and record.target == store.name:
                future = self._copier.submit(self._copy, store, record, store.generation, store.index)
                self._copies[future] = (record.shard, store.index)
        for key in [key for key, (_, request, _) in self._waiting.items() if store.is_due(request)]:
            self._answer(*self._waiting.pop(key))
        self._fetch()

    def _fail(self) -> None:
        """An update is committed but applied on some shards only, so nothing here may be used or saved."""
        self._broken = True
        self.store.drop_shards()
        text = f"ps {self._client.hello.index} could not apply an update:\n{traceback.format_exc()}"
        self._client.call(m.Fail("UsageError", text + "Use an optimizer that can take this model's gradients."))

    def on_request(self, peer: bytes, header: bytes, frames: list[zmq.Frame]) -> None:
        """Answers a request now, or keeps it until the log has come as far as it asks."""
        try:
            request = self._decode(header)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            self._listener.send(peer, self._encode(s.ShardReply(m.UNNUMBERED, unreadable("A server", error))))
            return
        if self.store.is_due(request):
            self._answer(peer, request, frames)
        elif len(self._waiting) < _MAX_WAITING:
            self._waiting[request.task, request.shard] = (peer, request, frames)

    def _answer(self, peer: bytes, request: s.ShardRequest, frames: list[zmq.Frame]) -> None:
        phases.enter("answer")
        try:
            if pieces := self.store.to_save(request):
                self._saver.start(peer, request, pieces)
            outgoing = self.store.answer(request, frames)
        except Exception as error:
            text = str(error) if isinstance(error, PacelineError) else f"A server refused a request: {error!r}."
            outgoing = m.Refused(type(error).__name__, text), ()
        if outgoing:
            # Live weights are copied as they are queued, since the next commit may come before they are sent.
            is_live = isinstance(outgoing[0], s.Pulled)
            self._listener.send(
                peer, self._encode(s.ShardReply(request.number, outgoing[0])), outgoing[1], copy=is_live
            )

    def _copy(self, store: ShardStore, order: m.CopyShard, generation: int, record: int) -> Shard | None:
        """On another thread, so that training goes on. It only reads `store`."""

        def is_wanted() -> bool:
            filling = store.filling.get(order.shard)
            return store is self.store and filling is not None and filling.record == record

        connection = ShardConnection(
            order.address, order.source, store.name, generation, order.shard, self._numbers, self._settings
        )
        try:
            connection.send(s.Read(), index=record)
            answer = connection.wait(is_wanted)
            if not isinstance(answer, s.Install):
                return None
            shard = Shard(answer, connection.channel.receive_rest(), record)
            for number, table in enumerate(shard.tables):
                for piece in read_pieces(connection, s.Snapshotted(store.name, record, number), is_wanted):
                    table.write(piece)
            connection.send(s.Release())
            connection.wait(is_wanted)
            return shard
        except RowsLost:
            return None
        finally:
            connection.close()

    def _finish_copies(self) -> bool:
        done = [future for future in self._copies if future.done()]
        for future in done:
            shard, record = self._copies.pop(future)
            if copy := future.result():
                self.store.finish_filling(shard, record, copy)
        return bool(done)
