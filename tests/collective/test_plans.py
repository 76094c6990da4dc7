"""A steady step needs nothing of the coordinator, waits once for the device, and keeps no copy of the gradient."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from maths import planned
from maths.jobs import Job, Layout, Worker
from paceline.collective.combining import NetworkCombiner
from paceline.collective.group import Collective, CollectiveFailed
from paceline.protocol import messages as m

LOOPS = {
    "batches": ({}, {"Ballot": 1}),
    "files": ({"source": "files"}, {"Ballot": 1}),
    "by hand": ({"source": "hand"}, {"Ballot": 1}),
    "own steps": ({"steps_itself": True}, {"Ballot": 1, "Choice": 1}),
    "SyncBatchNorm": ({"norm": nn.SyncBatchNorm}, {"Ballot": 1, "Numbers": 2}),
    "cut": ({"strategy": "hybrid:shard=true"}, {"CollectiveRequest": 1, "Arrival": 1, "Ballot": 1}),
}
COUNTED = {"BatchNorm": {"norm": nn.BatchNorm1d}, "int8": {"strategy": "allreduce:compression=int8"}}
close = partial(assert_close, atol=1e-9, rtol=1e-7)


@pytest.fixture(scope="module", params=[Layout(3, 0, "tcp"), pytest.param(Layout(2), marks=pytest.mark.slow)], ids=str)
def job(request, tmp_path_factory):
    cases = {name: partial(planned.train, **options) for name, (options, _) in LOOPS.items()}
    cases |= {name: partial(planned.train, around=planned.CountReads, **options) for name, options in COUNTED.items()}
    cases |= {"frozen": planned.without_the_coordinator, "copies": planned.copies_of_a_gradient}
    cases["in turns"] = planned.in_turns
    return Job(request.param, cases, tmp_path_factory.mktemp("plans"))


@pytest.mark.parametrize("loop", LOOPS)
def test_the_workers_decide_steady_steps_among_themselves(job, loop):
    options, expected = LOOPS[loop]
    for outcome, messages, _ in job.results(loop):
        close(outcome, planned.plain(nn.BatchNorm1d if "norm" in options else nn.Identity))
        assert messages == expected


def test_they_decide_further_updates_on_a_batch_too(job):
    for weights, points in job.results("in turns"):
        close(weights, planned.plain_in_turns())
        assert points == dict.fromkeys(["before Ballot", "after Ballot"], 2 * len(planned.WATCHED))


def test_training_goes_on_while_the_coordinator_is_frozen(job):
    for outcome, _, _ in job.results("frozen"):
        close(outcome, planned.plain())


@pytest.mark.parametrize("case", COUNTED)
def test_a_step_waits_once_for_the_device(job, case):
    if job.layout.transport == "tcp":  # Shared memory is for CPUs alone.
        assert job.results(case)[0][2] == {"tolist": len(planned.WATCHED)}
    else:
        assert job.results(case)[0][2]["tolist"] >= len(planned.WATCHED)


def test_a_lone_step_waits_once_for_the_device():
    _, _, reads = planned.train(Worker(0, 1, None), norm=nn.BatchNorm1d, around=planned.CountReads)
    assert reads == {"tolist": len(planned.WATCHED)}


def test_the_sum_replaces_a_workers_own_gradient(job):
    for extra in job.results("copies"):
        assert len(extra) > 40 and not any(extra)


class Blobs:
    """The coordinator's store, for ranks that are threads."""

    def __init__(self):
        self.kept, self.found, self._lock = {}, Counter(), threading.Lock()

    def put(self, kind, key, data):
        self.kept[key] = data

    def get(self, kind, key):
        with self._lock:
            self.found[key] += (data := self.kept.get(key)) is not None
        return data


def in_a_group(size, work):
    blobs, cpu = Blobs(), torch.device("cpu")
    ranks = [Collective(blobs, 0, m.Group(1, "a", size, rank), "127.0.0.1", cpu, lease=30) for rank in range(size)]
    try:
        with ThreadPoolExecutor(size) as threads:
            return list(threads.map(work, ranks, timeout=100)), blobs.found.total()
    finally:
        for rank in ranks:
            rank.close()


def summed(collective):
    collective.start_sum(ones := torch.ones(100), lambda: True)
    collective.finish(lambda: True)
    return ones[0].item()


def test_a_group_forms_in_linear_time():
    (_, few), (sums, many) = in_a_group(4, summed), in_a_group(16, summed)
    assert sums == [16] * 16
    assert 0 < many <= 4 * few


@pytest.mark.parametrize("size", [2, 3, 6, 7, 8])
def test_every_rank_gets_the_same_merger_in_rank_order_however_long_the_messages(size):
    def vote(collective):
        combiner, rank = NetworkCombiner(collective, lambda: True), collective.rank
        combiner.post(m.Ballot(True, weight=1.0, scores=[bytes([rank]) * (1 << 22 if rank < 2 else 1)]))
        total = combiner.result(lambda: True)
        combiner.post(m.Numbers("key" if rank else "other", "sum", [1.0]))
        mismatch = combiner.result(lambda: True)
        combiner.close()
        return total.weight, [score[0] for score in total.scores], mismatch

    assert in_a_group(size, vote)[0] == [(size, list(range(size)), m.Mismatch())] * size


def test_a_group_is_deleted_though_its_sum_waits_without_a_timeout_for_a_frozen_rank():
    have_closed = threading.Barrier(3)

    def give_up(collective):
        summed(collective)
        if collective.rank < 2:
            collective.wait_for_slow_ranks(True)
            collective.start_sum(torch.ones(100), lambda: True)
            with pytest.raises(CollectiveFailed):
                collective.finish(lambda: False)
            collective.close()
        have_closed.wait(30)
        dropping = [thread for thread in threading.enumerate() if thread.name == "paceline-drop-group"]
        for thread in dropping:
            thread.join(30)
        return any(thread.is_alive() for thread in dropping)

    assert in_a_group(3, give_up)[0] == [False] * 3
