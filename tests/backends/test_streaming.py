"""Fragments that are exchanged while training goes on, on real workers, against plain PyTorch."""

from contextlib import suppress

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import paceline
from maths import local, streaming
from maths.jobs import Job, Layout, Worker
from maths.streaming import PERIOD, Script

DILOCO = paceline.DiLoCo(2 * PERIOD, fragments=2)
SCRIPTS = {
    "two calls": Script(DILOCO, calls=2),
    "the paper's mixing": Script(paceline.DiLoCo(2 * PERIOD, fragments=2, local_share=0.25)),
    "one fragment": Script(paceline.ModelAverage(PERIOD, fragments=1)),
    "by hand": Script(DILOCO, by_hand=True),
    "break": Script(DILOCO, ends_at=2 * PERIOD + 1),
    "stop": Script(DILOCO, stop_at=3),
}


class Interrupted(Exception):
    pass


class InterruptAt(paceline.Hook):
    """Saves after three rounds, and then fails."""

    def between_steps(self, session):
        if session.global_step == 3:
            session.save()
            raise Interrupted


def stopped_and_resumed(worker):
    SCRIPTS["stop"](worker)
    return Script(DILOCO)(worker)


def failed_and_resumed(worker):
    net, optimizer = streaming.build()
    options = {"strategy": DILOCO, "directory": worker.folder / "run", "hooks": [InterruptAt()]}
    with suppress(Interrupted), paceline.Session(net, optimizer, **options) as session:
        Script(DILOCO, ends_at=99)._loop(session, net, worker, {})
    return Script(DILOCO)(worker)


def other_tensors(worker):
    """A pass writes a frozen parameter and registers a buffer, and a parameter begins to train on one worker."""
    net = nn.ParameterDict({name: torch.zeros(3) for name in ("trained", "written", "thawed")})
    net["written"].requires_grad_(False)
    strategy = paceline.ModelAverage(4, fragments=2)
    with paceline.Session(net, optim.SGD(net.parameters(), 1.0), strategy=strategy) as session:
        for step, _ in enumerate(session.batches(torch.arange(10 * worker.count), 1)):
            net["written"].data[worker.index] = step
            net.register_buffer("late", torch.tensor([float(step)]))
            session.update(net["trained"].sum() + (net["thawed"].sum() if step >= 7 and worker.index == 1 else 0))
    return dict(net.state_dict())


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    cases = SCRIPTS | {"stopped": stopped_and_resumed, "failed": failed_and_resumed, "others": other_tensors}
    cases["count"] = lambda worker: local.count_examples(paceline.ModelAverage(4, fragments=2), worker)
    cases["kill"] = Script(DILOCO, fault="step")
    return Job(Layout(3), cases, tmp_path_factory.mktemp("streaming"), min_workers=2)


def check(results, folder, strategy, drains=(), restarts=()):
    """The last round drains. Gives the plain centers, and the rows of all batches that count."""
    lives, rounds = streaming.noted(folder), results[0]["rounds"]
    centers = streaming.plain(strategy, lives, rounds, {*drains, rounds - 1}, restarts)
    for result in results:
        assert_close([result["weights"], result["saved"]], [results[0]["weights"]] * 2, rtol=0, atol=0)
        assert_same(result["weights"], centers[-1])
    return centers, sorted(row for batches, _ in lives for some in batches.values() for rows in some for row in rows)


def assert_same(weights, center):
    floats = [{name: value for name, value in each.items() if value.is_floating_point()} for each in (weights, center)]
    assert_close(*floats, rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", ["the paper's mixing", "one fragment", "by hand", "break", "stop"])
def test_the_closed_model_and_the_checkpoint_have_every_local_step(job, name):
    check(job.results(name), job.folder / name, SCRIPTS[name].strategy)


def test_each_call_ends_with_every_worker_at_the_center_and_evaluations_score_that(job):
    results = job.results("two calls")
    ends = results[0]["call ends"]
    centers, rows = check(results, job.folder / "two calls", DILOCO, drains=[ends[0] - 1])
    assert ends == [6, 12]  # 38 batches are five periods for three workers, and one more round drains.
    assert rows == sorted([*range(len(streaming.X))] * 2)
    for result in results:
        assert_same(result["after calls"][0], centers[ends[0] - 1])
        assert [loss for _, loss in result["scores"]] == pytest.approx([streaming.score(centers[n]) for n in (2, 8)])


def test_a_stopped_job_resumes_with_every_step_and_the_centers_momentum(job):
    _, rows = check(job.results("stopped"), job.folder / "stopped", DILOCO, drains=[2])
    assert rows == [*range(len(streaming.X))]


def test_a_checkpoint_from_within_a_call_resumes_from_the_center_and_says_what_that_lacks(job):
    results = job.results("failed", warning="written while fragments were being exchanged")
    check(results, job.folder / "failed", DILOCO, restarts=[2])


def test_writes_late_buffers_and_a_late_gradient_reach_the_center(job):
    for weights in job.results("others"):
        assert_close(weights["trained"], torch.full([3], -10.0))
        assert_close(weights["thawed"], torch.full([3], -1.0))
        assert_close(weights["late"], torch.tensor([9.0]))
        assert_close(weights["written"], torch.full([3], 9.0))


def test_every_example_reaches_the_center_through_a_break_and_hand_fed_steps(job):
    for _, weights, examples in job.results("count"):
        assert (weights < 0).all()
        assert examples == 8 * 3 + 50


def test_after_a_kill_the_survivors_sum_their_own_fragments_again(job):
    results = [torch.load(job.folder / "kill" / f"worker-{n}.pt", weights_only=False)["result"] for n in range(2)]
    _, rows = check(results, job.folder / "kill", DILOCO)
    assert streaming.noted(job.folder / "kill")[-1][1] == 2
    assert rows == [*range(len(streaming.X))]


def as_worker(script, folder):
    cluster = paceline.Cluster.detect()
    return script(Worker(cluster.index, cluster.num_workers, folder))


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "workers"), [("after Ready", 3), ("before Vote", 2), ("freeze", 3)])
def test_a_worker_that_was_lost_comes_back_in_the_middle_of_an_exchange(tmp_path, fault, workers):
    script = Script(DILOCO, fault=fault, comes_back=True)
    results = paceline.launch(as_worker, script, tmp_path, workers=workers, lease=3)
    check(results, tmp_path, DILOCO)
    assert len(streaming.noted(tmp_path)) == workers + 1


def test_a_lone_process_trains_plainly(tmp_path):
    net, optimizer = streaming.build()
    for rows in torch.arange(len(streaming.X)).split(streaming.BATCH):
        optimizer.zero_grad()
        streaming.loss_of(net, rows).backward()
        optimizer.step()
    assert_same(Script(DILOCO)(Worker(0, 1, tmp_path))["weights"], net.state_dict())
