"""Many light tasks in this process, each with its own ZeroMQ connection to a coordinator in another."""

import resource
import secrets
import selectors
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil
import zmq

from benchmarks.job import PATIENCE, JobError
from benchmarks.light_tasks import Script
from paceline import addresses
from paceline.protocol import messages as m
from paceline.transport.sockets import endpoint, open_socket

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(m.Reply).decode
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


@dataclass(eq=False)
class Task:
    name: str
    script: Script
    socket: zmq.SyncSocket
    number: int = 0


class Crowd:
    def __init__(self, scratch: Path, lease: float, files: str = "1024:") -> None:
        """`files` is the coordinator's `soft:hard` limit on open files. Most systems start a process with 1,024."""
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        with addresses.listen("127.0.0.1:0") as port:
            self.address = addresses.join(*port.getsockname())
            limited = ["env", f"PACELINE_LEASE={lease}", "prlimit", f"--nofile={files}"]
            options = ["--fd", str(port.fileno()), "--scratch", str(scratch)]
            self.coordinator = psutil.Popen(
                [*limited, sys.executable, "-m", "paceline.coordinator", *options],
                pass_fds=[port.fileno()],
                stdin=subprocess.DEVNULL,
            )
        self.received = 0
        """Bytes of replies."""
        self._lease = lease
        self._context = zmq.SyncContext()
        self._context.set(zmq.MAX_SOCKETS, most // 2)
        self._selector = selectors.DefaultSelector()  # ZeroMQ's own poller visits every socket each time.
        self._due: dict[Task, None] = {}

    def __enter__(self) -> "Crowd":
        return self

    def __exit__(self, *_: object) -> None:
        self.coordinator.kill()
        self.coordinator.wait(PATIENCE)
        self._selector.close()
        self._context.destroy(linger=0)

    @property
    def alive(self) -> int:
        return len(self._selector.get_map())

    def start(self, script: Script) -> Task:
        socket = open_socket(self._context, zmq.DEALER, self.address, self._lease, heartbeats=True)
        task = Task(secrets.token_hex(6), script, socket)
        socket.routing_id = task.name.encode()
        socket.connect(endpoint(self.address))
        self._selector.register(socket.fd, selectors.EVENT_READ, task)
        self._resume(task, None)
        self._due[task] = None
        return task

    def end(self, task: Task) -> None:
        """Closes its connection without a word, as the kernel does for a process that is killed."""
        self._selector.unregister(task.socket.fd)
        task.socket.close()

    def run_until(self, what: str, condition: Callable[[], bool]) -> float:
        """Gives the seconds that it took."""
        began = time.monotonic()
        while not condition():
            if self._due:
                self._attend(next(iter(self._due)))
                continue
            self._due = dict.fromkeys(key.data for key, _ in self._selector.select(0.05))
            if self.coordinator.poll() is not None or time.monotonic() - began > PATIENCE:
                raise JobError(f"the coordinator exited or the deadline passed before {what}")
        return time.monotonic() - began

    def _attend(self, task: Task) -> None:
        """A socket's descriptor signals only a change, so the task stays due until nothing is left to read."""
        del self._due[task]
        if task.socket.closed or not task.socket.get(_EVENTS) & _POLLIN:
            return
        if data := b"".join(task.socket.recv_multipart()):  # An empty message is a probe.
            self.received += len(data)
            self._resume(task, _decode(data))
        self._due[task] = None

    def _resume(self, task: Task, reply: m.Reply | None) -> None:
        try:
            body = task.script.send(reply)
        except StopIteration:
            self.end(task)
        else:
            task.number += 1
            task.socket.send(_encode(m.Request(task.name, task.number, body)))
