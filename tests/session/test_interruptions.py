"""A session is called from signal handlers and other threads, and meets trouble beside its training."""

import copy
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import msgspec
import pytest
import torch
import torch.nn.functional as F

import paceline
from paceline import addresses
from paceline.coordinator import rpcs as e
from paceline.coordinator.client import CoordinatorClient
from paceline.coordinator.files import mark_of
from paceline.coordinator.recorder import Recorder
from paceline.coordinator.relay import find_directory
from paceline.coordinator.rpc_client import RpcClient
from paceline.protocol import messages as m
from paceline.settings import Settings
from paceline.storage.archive import Archive
from paceline.transport.listener import Listener
from paceline.transport.sockets import joined, split

DATA = (torch.ones(40, 2), torch.ones(40, 1))


def session_in(directory=None, loss=F.mse_loss):
    model = torch.nn.Linear(2, 1)
    return paceline.Session(model, torch.optim.SGD(model.parameters(), 0.1), loss, directory=directory)


def train(session):
    for x, y in session.batches(DATA, 4):
        session.step(x, y)


@pytest.fixture
def on_signal():
    """By default a signal whose handler the session does not put off."""
    yield lambda action, number=signal.SIGWINCH: signal.signal(number, lambda *_: action())
    for number in (signal.SIGWINCH, signal.SIGUSR1):
        signal.signal(number, signal.SIG_DFL)


def signalled_at(step, session, number=signal.SIGWINCH):
    """The signal arrives inside the optimizer's step."""

    def hook(*_):
        if session.global_step == step:
            signal.raise_signal(number)

    session.optimizers[0].register_step_pre_hook(hook)


def test_a_stop_from_a_signal_handler_takes_effect_after_the_step(on_signal):
    with session_in() as session:
        on_signal(session.request_stop)
        signalled_at(3, session)
        train(session)
    assert session.global_step == 4


@pytest.mark.parametrize("call", ["save", "state_dict", "close", "abandon"])
def test_a_handler_is_refused_in_the_middle_of_a_step_which_then_goes_on(tmp_path, on_signal, call):
    def refused():
        with pytest.raises(paceline.UsageError, match=r"middle of another call.*request_stop") as raised:
            getattr(session, call)()
        refusals.append(raised)

    with session_in(tmp_path) as session:
        refusals = []
        on_signal(refused)
        signalled_at(3, session)
        train(session)
    assert (len(refusals), session.global_step) == (1, 10)


def test_an_exit_from_a_handler_in_the_middle_of_an_update_is_told(tmp_path, on_signal):
    told = pytest.warns(paceline.PacelineWarning, match="middle of the update after step 3")
    with told, pytest.raises(SystemExit), session_in(tmp_path) as session:
        on_signal(sys.exit)
        signalled_at(3, session)
        train(session)


def test_a_schedulers_signal_waits_for_the_step_and_its_repeat_for_the_save(tmp_path, on_signal, monkeypatch):
    repeats, publish = [signal.SIGUSR1], Archive.publish

    def signalled_again(*arguments):
        while repeats:
            signal.raise_signal(repeats.pop())
        return publish(*arguments)

    monkeypatch.setattr(Archive, "publish", signalled_again)
    with pytest.raises(SystemExit), session_in(tmp_path) as session:
        plain = copy.deepcopy(session.model)
        on_signal(lambda: (session.save(), sys.exit(1)), signal.SIGUSR1)
        signalled_at(3, session, signal.SIGUSR1)
        train(session)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for _ in range(4):
        optimizer.zero_grad()
        F.mse_loss(plain(DATA[0]), DATA[1]).backward()
        optimizer.step()
    torch.testing.assert_close(dict(paceline.load_weights(tmp_path)), dict(plain.state_dict()))


def test_a_generator_of_batches_and_a_thread_for_each_epoch_may_call_the_session():
    def data():
        yield from [session.once("batch", lambda: DATA)] * 2

    def one_epoch():
        for x, y in session.batches(data):
            session.step(x, y)

    with session_in() as session, ThreadPoolExecutor(1) as pool:
        for _ in session.epochs(2):
            pool.submit(one_epoch).result()
    assert session.global_step == 4


def test_another_thread_may_ask_for_a_stop_but_not_evaluate_beside_the_loop():
    with session_in() as session, ThreadPoolExecutor(1) as pool:
        for x, y in session.batches(DATA, 4):
            if session.step(x, y).global_step == 3:
                with pytest.raises(paceline.UsageError, match="another thread"):
                    pool.submit(session.evaluate, DATA, 4).result()
                pool.submit(session.request_stop).result()
                assert session.should_stop
        assert session.global_step == 3
        assert pool.submit(session.evaluate, DATA, 4).result()["loss"] >= 0  # One after the other is fine.


def stop_while_waiting(folder):
    with session_in() as session:
        if session.cluster.index == 0:
            signal.signal(signal.SIGTERM, lambda *_: (session.request_stop(), (folder / "asked").touch()))
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGTERM)).start()
        while session.cluster.index and not (folder / "asked").exists():
            time.sleep(0.01)
        train(session)
    return session.global_step


@pytest.mark.slow
def test_a_stop_from_a_signal_handler_reaches_all_while_its_worker_waits(tmp_path):
    assert paceline.launch(stop_while_waiting, tmp_path, max_restarts=0) == [0, 0]


@pytest.mark.parametrize("method", ["__init__", "observe", "take", "encode", "end"])
def test_a_fault_in_the_history_never_touches_training(tmp_path, monkeypatch, caplog, method):
    monkeypatch.setattr(Recorder, method, lambda *_: 1 / 0)
    with session_in(tmp_path) as session:
        train(session)
        session.evaluate(DATA, 4)
    assert [manifest.step for manifest in Archive(str(tmp_path)).manifests()] == [10]
    assert "missing from `paceline report`" in caplog.text


def test_a_checkpoint_fetches_only_the_calls_that_are_new_and_still_holds_all(tmp_path, monkeypatch):
    sizes, call = [], CoordinatorClient.exchange

    def measured(link, body, idle=None, report=None):
        if isinstance((answer := call(link, body, idle, report)).body, m.SnapshotTaken):
            sizes.append(len(msgspec.msgpack.encode(answer)))
        return answer

    def run(calls):
        with session_in(tmp_path) as session:
            steps = []
            for _ in range(calls):
                train(session)
                steps.append(session.global_step)
                session.save()
        return steps

    monkeypatch.setattr(CoordinatorClient, "exchange", measured)
    assert run(12) == list(range(10, 130, 10))
    assert max(sizes[2:]) < 1.2 * sizes[2]
    assert run(13) == list(range(10, 140, 10))


def test_a_shared_directory_is_recognised_while_the_next_session_takes_its_lock(tmp_path):
    archive = Archive(str(tmp_path))
    archive.lock("")
    archive.unlock()
    os.utime(tmp_path / "lock.json", (0, 0))
    races = [lambda: (archive.lock(""), archive.unlock())]

    def locate(_):
        located = e.Located(str(tmp_path), mark_of(str(tmp_path)))
        while races:
            races.pop()()
        return located

    assert find_directory(locate, "localhost:1", str(tmp_path), 0).url == str(tmp_path)
    elsewhere = find_directory(lambda _: e.Located(str(tmp_path), "another host's"), "localhost:1", str(tmp_path), 0)
    assert elsewhere.url.startswith("paceline://")


def test_a_message_that_takes_longer_than_a_lease_arrives():
    """Heartbeats end a connection on which no whole frame has come for half a lease."""
    lease, data = 2, os.urandom(600_000)
    listener = Listener("127.0.0.1:*", lease, heartbeats=True)
    listener.socket.rcvtimeo = 10_000

    def carry(source, target):
        with suppress(OSError), source, target:
            while some := source.recv(4096):
                target.sendall(some)
                time.sleep(len(some) / 250_000)
            target.shutdown(socket.SHUT_RDWR)

    with closing(listener), socket.create_server(("127.0.0.1", 0)) as entrance, ThreadPoolExecutor(3) as pool:
        rpc_client = RpcClient(addresses.join(*entrance.getsockname()), Settings(lease=lease))
        answer = pool.submit(rpc_client.run_within, e.Put("state", "key", 0, data, True), 15)
        near, far = entrance.accept()[0], socket.create_connection(addresses.split(listener.address))
        pool.submit(carry, near, far.dup()), pool.submit(carry, far, near.dup())
        peer, header, frames = listener.receive()
        rpc = msgspec.msgpack.decode(joined(header, frames), type=e.RpcRequest)
        listener.send(peer, *split(msgspec.msgpack.encode(e.RpcReply(rpc.number, e.Stored()))))
        assert (rpc.body.data, answer.result()) == (data, e.Stored())
        rpc_client.close()
