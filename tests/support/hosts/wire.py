"""Both ends of Paceline's connections in the test's own process, and a relay that records what passes."""

import select
import socket
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest
import zmq

from paceline import addresses
from paceline.transport.listener import Listener

DEADLINE = 60


@contextmanager
def environment(secret=None, encryption=None):
    """Sockets read these variables as they are made."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PACELINE_SECRET", secret or "")
        patch.setenv("PACELINE_ENCRYPTION", encryption or "")
        yield


@contextmanager
def _running(turn):
    stop = threading.Event()

    def run():
        while not stop.is_set():
            turn()

    thread = threading.Thread(target=run, name="test-wire")
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextmanager
def echo(**variables):
    """A listener that answers each message with itself. Gives its address, and the headers that got through."""
    with environment(**variables):
        listener = Listener("127.0.0.1:*", 10)
    listener.socket.rcvtimeo, heard = 20, []

    def turn():
        with suppress(zmq.Again):
            peer, header, frames = listener.receive()
            heard.append(header)
            listener.send(peer, header, [frame.bytes for frame in frames])

    try:
        with _running(turn):
            yield listener.address, heard
    finally:
        listener.close()


@contextmanager
def recorder(target, hang_ups=0):
    """A TCP relay to `target`. Gives its address, and the bytes that each socket sent.

    It hangs up on its first few callers, as a proxy does whose target has not started.
    """
    with ExitStack() as stack:
        door, partners, sent = stack.enter_context(addresses.listen("127.0.0.1:0")), {}, {}

        def turn():
            nonlocal hang_ups
            for ready in select.select([door, *partners], [], [], 0.02)[0]:
                if ready is door:
                    near = stack.enter_context(door.accept()[0])
                    if (hang_ups := hang_ups - 1) >= 0:
                        near.close()
                        continue
                    far = stack.enter_context(socket.create_connection(addresses.split(target)))
                    partners.update({near: far, far: near})
                    continue
                with suppress(OSError):
                    if data := ready.recv(1 << 16):
                        sent.setdefault(ready, bytearray()).extend(data)
                        partners[ready].sendall(data)
                        continue
                del partners[ready]

        with _running(turn):
            yield addresses.join(*door.getsockname()), sent


def ask(channel, header, frames=()):
    """The header of the answer."""
    channel.send(header, frames)
    deadline = time.monotonic() + DEADLINE
    while not (answer := channel.receive()):
        assert time.monotonic() < deadline, "no answer came"
    channel.answered()
    return answer
