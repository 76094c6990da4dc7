"""A pull that goes with the gradient in shared memory. The real client and store run in one thread."""

import copy
import gc
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from paceline.protocol import messages as m
from paceline.server import client as client_module
from paceline.server import messages as s
from paceline.server.client import ShardClient, ShardLost
from paceline.server.store import ShardStore
from paceline.settings import Settings
from paceline.tensors import placement
from paceline.tensors.compression import Traffic
from paceline.tensors.replica import Replica
from paceline.transport.shared_memory import PipeReader, PipeWriter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the shared memory")


class Job:
    """One worker and one server, and a plain twin of the model. `asked` lists the worker's requests."""

    def __init__(self, monkeypatch):
        torch.manual_seed(0)
        self.model = nn.Linear(3, 2)
        self.plain = copy.deepcopy(self.model)
        self.plain_optimizer = torch.optim.SGD(self.plain.parameters(), 0.1, momentum=0.9)
        self.replica = Replica(self.model, [torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9)])
        self.store, self.asked, self.gradients = ShardStore("ps", 1, 0), [], 0
        shard_map = SimpleNamespace(generation=1, version=1, names=["ps"], addresses=["-"], holders=[[0]], filling=[[]])
        self.status = SimpleNamespace(wanted=True, shard_map=shard_map)
        access = SimpleNamespace(name="w", view=self.status, wait_status=lambda: self.status)
        monkeypatch.setattr(client_module, "ShardConnection", self._connect)
        shards = placement.place(self.replica.inventory.entries, 1, range(2))
        self.client = ShardClient(self.replica, access, Settings(), shards, None, Traffic())
        self.client.install(self.replica.export(True), False, 0)
        self.pull(is_committed=False)
        self.asked.clear()

    def _connect(self, *_):
        answers = []

        def send(body, frames=(), index=0):
            self.asked.append(type(body))
            request = s.ShardRequest("ps", "w", next(numbers), 1, index, 0, body)
            answers.append(self.store.answer(request, frames)[0])

        numbers = iter(range(1, 100))
        return SimpleNamespace(send=send, wait=lambda _: answers.pop(), close=lambda: None)

    def stage(self, skipped=frozenset()):
        self.gradients += 1
        for parameter in self.plain.parameters():
            parameter.grad = torch.randn_like(parameter)
        self.client.stage(self.gradients, dict(enumerate(p.grad for p in self.plain.parameters())), {}, skipped)

    def commit(self):
        self.store.apply(m.Commit([m.CommitPart("w", self.gradients, 1.0)], (0,), self.replica.rates(), 1.0))
        self.plain_optimizer.step()

    def pull(self, skipped=frozenset(), is_committed=True):
        self.client.pull(self.store.index, skipped, is_committed)

    def assert_has_the_plain_weights(self):
        assert_close(self.model.state_dict(), self.plain.state_dict())


@pytest.fixture
def job(monkeypatch):
    return Job(monkeypatch)


def test_steps_need_no_request(job):
    for _ in range(3):
        job.stage()
        job.commit()
        job.pull()
        job.assert_has_the_plain_weights()
    assert not job.asked


def test_a_dropped_gradient_changes_nothing_and_the_next_one_counts(job):
    job.stage()
    job.store.apply(m.Drop("w", job.gradients))
    job.pull(is_committed=False)
    job.assert_has_the_plain_weights()
    job.stage()
    job.commit()
    job.pull()
    job.assert_has_the_plain_weights()
    assert job.asked == [s.Pull]


def test_a_worker_asks_again_if_the_log_has_gone_further(job):
    job.stage()
    job.commit()
    other = [torch.ones_like(parameter) for parameter in job.plain.parameters()]
    frames = [gradient.numpy().tobytes() for gradient in other]
    job.store.answer(s.ShardRequest("ps", "other", 1, 1, 0, 0, s.StageGradient(1, [0, 1], [], False)), frames)
    job.store.apply(m.Commit([m.CommitPart("other", 1, 1.0)], (0,), job.replica.rates(), 1.0))
    job.plain.weight.grad, job.plain.bias.grad = other
    job.plain_optimizer.step()
    job.pull()
    job.assert_has_the_plain_weights()


def test_a_worker_asks_again_if_it_wants_other_tensors(job):
    job.stage(skipped={0})
    job.commit()
    job.pull()
    job.assert_has_the_plain_weights()


def test_the_weights_in_the_block_are_never_taken_for_a_gradient(job):
    job.stage()
    job.commit()
    with pytest.raises(LookupError, match="not staged"):
        job.commit()


def test_the_wait_ends_when_the_server_is_lost(job):
    job.stage()
    job.status.shard_map = SimpleNamespace(generation=2)
    with pytest.raises(ShardLost):
        job.pull()
    job.assert_has_the_plain_weights()


def test_a_server_outlives_its_worker_and_leaves_no_pipe_open():
    gc.collect()
    before = set(os.listdir("/proc/self/fd"))
    reader = PipeReader()
    assert PipeWriter.open(os.getpid(), (reader.address[0], reader.address[1] + 1)) is None
    writer = PipeWriter.open(os.getpid(), reader.address)
    writer.send(1)
    writer.send(2)
    assert (reader.latest(0), reader.latest(0)) == (2, None)
    del reader
    for number in range(10_000):  # More than a pipe holds.
        writer.send(number)
    del writer
    assert set(os.listdir("/proc/self/fd")) <= before
