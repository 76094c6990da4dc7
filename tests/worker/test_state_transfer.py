"""State goes from worker to worker: real sockets, and real processes that die in the middle."""

import socket
import threading
from contextlib import ExitStack, closing

import pytest
import torch

from faults import large
from faults.job import Job, back, gone
from faults.plan import At
from paceline.errors import ClusterError
from paceline.protocol.view import WaitStatus
from paceline.tensors import pieces
from paceline.worker import state_receiver
from paceline.worker.state_receiver import StateReceiver
from paceline.worker.state_sender import StateSender

REJOIN = [At(3, "SIGKILL", worker=2), gone(4, "worker 2"), back(5, "worker 2")]


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_GUARDS", "off")  # They would repair the replicas before the transfer meets them.
    job = Job(tmp_path)
    job.script = large.__file__
    return job


def assert_as_in_one_process(job, workers):
    results, expected = job.results, large.plain()
    for index in workers:
        torch.testing.assert_close(results[index][0], expected, rtol=0, atol=1e-5)


def test_a_worker_joins_from_two_senders_and_gets_the_donors_tensor_where_they_differ(job):
    job.run(["--workers", "3"], REJOIN)
    assert_as_in_one_process(job, [0, 1, 2])
    assert job.about(0)["sent"] and job.about(1)["sent"]
    assert [job.about(index)["unused"] for index in range(3)] == [[1, 1], [2, 2], [1, 1]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "victim", "point", "donor"),
    [("SIGKILL", 0, "send piece", 1), ("SIGSTOP", 1, "send piece", 0), ("SIGKILL", 2, "load piece", 0)],
)
def test_a_death_or_a_freeze_in_the_middle_of_a_join_leaves_the_result_unchanged(job, action, victim, point, donor):
    job.run(["--workers", "3"], [*REJOIN, At(5, action, worker=victim, point=point)])
    survivors = [index for index in range(3) if index != victim]
    assert_as_in_one_process(job, survivors)
    assert victim == 2 or job.about(2)["unused"] == [donor + 1] * 2


def odd_tensors():
    torch.manual_seed(0)
    return [
        torch.randn(3000, 2000),
        torch.randn(700, 900).t(),
        torch.randn(2, 9, 300, 301).to(memory_format=torch.channels_last),
        torch.randn(1_000_001).bfloat16()[::2],
        torch.randn(5, 1).expand(5, 100_000),
        torch.randn(200_000, dtype=torch.complex64).conj(),
        torch.tensor(True),
        torch.empty(0, 3),
        *torch.arange(3000),
    ]


@pytest.fixture
def serving():
    with ExitStack() as stack:

        def serve(tensors):
            sender = StateSender("127.0.0.1", 1.0, "transfer", b"header", tensors)
            return stack.enter_context(closing(sender)).address

        yield serve


def fetch(tensors, sources, alive, transfer="transfer"):
    """Copies of `tensors`, which all `sources` have; None if they cannot be had."""
    targets = [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in tensors]
    with closing(StateReceiver(transfer, sources, 0.1, lambda: WaitStatus(True, senders=list(alive)))) as receiver:
        assert set(receiver.headers().values()) == {b"header"}
        is_whole = receiver.fill(targets, [dict.fromkeys(sources, index) for index in range(len(tensors))])
    return targets if is_whole else None


def test_tensors_of_any_strides_arrive_whole_and_have_the_hash_of_their_copies(serving):
    tensors = odd_tensors()
    sources = [serving(tensors), serving(tensors)]
    copies = fetch(tensors, sources, sources)
    assert all(map(torch.equal, copies, tensors))
    assert list(map(pieces.digest, copies)) == list(map(pieces.digest, tensors))


@pytest.mark.parametrize("senders", [1, 2])
def test_what_a_stuck_sender_owes_comes_from_another_or_the_transfer_fails(serving, senders):
    tensors, released, stuck = odd_tensors(), threading.Event(), []
    sources = [serving(tensors) for _ in range(senders)]
    alive = list(sources)

    class Stuck(list):
        def __getitem__(self, index):
            stuck.append(alive.pop(0) if not stuck else None)
            released.wait(30)
            return super().__getitem__(index)

    sources[0] = alive[0] = serving(Stuck(tensors))
    try:
        copies = fetch(tensors, sources, alive)
    finally:
        released.set()
    assert stuck
    assert copies is None if senders == 1 else all(map(torch.equal, copies, tensors))


def test_a_sender_of_another_state_and_one_that_cannot_be_reached_are_named(serving, monkeypatch):
    address = serving([])
    with pytest.raises(ClusterError, match=f"{address}.*sends another state"):
        fetch([], [address], [address], transfer="another")
    monkeypatch.setattr(state_receiver, "_LEAST_PATIENCE", 0.0)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(ClusterError, match=f"{address}.*out of reach.*PACELINE_HOST"):
            fetch([], [address], [address])


def test_a_sender_admits_only_those_with_the_jobs_secret(serving, monkeypatch):
    monkeypatch.setenv("PACELINE_SECRET", "the job's own secret")
    tensors = [torch.arange(10)]
    sources = [serving(tensors)]
    assert torch.equal(fetch(tensors, sources, sources)[0], tensors[0])
    monkeypatch.setenv("PACELINE_SECRET", "another job's secret")
    monkeypatch.setattr(state_receiver, "_LEAST_PATIENCE", 30.0)
    with pytest.raises(ClusterError, match="turned this one away"):
        fetch(tensors, sources, sources)
