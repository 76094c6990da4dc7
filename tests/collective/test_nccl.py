"""Two ranks on NCCL, through deaths and errors. Without a GPU, Gloo stands in with NCCL's traits."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from cutting import training
from faults.job import Job, back
from faults.plan import At
from launching.commands import PACELINE, Command
from maths import jobs
from paceline import Hybrid
from programs import on_gpu

slow = pytest.mark.slow
TWO = ["--workers", "2"]
PLANS = {
    "stages": ("tower", Hybrid(stages=2)),
    "split": ("tower", Hybrid(split="blocks")),
    "shard": ("tower", Hybrid(shard=True)),
    "offload": ("tower", Hybrid(shard=True, offload=True)),
}
close = partial(assert_close, check_device=False, rtol=1e-4, atol=2e-5)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    cases = {name: partial(on_gpu.on_nccl, name) for name in on_gpu.ON_NCCL}
    cases |= {name: partial(on_gpu.cut_on_nccl, *plan) for name, plan in PLANS.items()}
    return jobs.Job(jobs.Layout(2), cases, tmp_path_factory.mktemp("nccl"))


@pytest.mark.xdist_group("cases")
@pytest.mark.parametrize("name", on_gpu.ON_NCCL)
def test_sums_give_the_weights_of_plain_pytorch(cases, name):
    for result, groups in cases.results(name):
        assert groups[0] == 2
        close(result["weights"], on_gpu.plain(name, 2))


@pytest.mark.xdist_group("cases")
@pytest.mark.parametrize("plan", PLANS)
def test_a_cut_model_gives_the_weights_of_plain_pytorch(cases, plan):
    for result, has_used_nccl in cases.results(plan):
        assert has_used_nccl == torch.cuda.is_available()
        close(result["weights"], training.plain(PLANS[plan][0])["weights"])


def test_a_peer_may_die_while_the_group_connects_and_in_a_sum(job):
    plan = [
        At(0, "SIGKILL", worker=1, point="connect"),
        back(3, "worker 1"),
        At(12, "SIGKILL", worker=1),
    ]
    job.run(TWO, plan, nccl=True).assert_unharmed()
    assert job.about(0)["first_step"] == 0, "it kept its process"
    assert "restarts of worker 1: 2\n" in job.output


@slow
def test_a_peer_that_is_slow_for_longer_than_any_timeout_ends_nobody(job):
    job.run([*TWO, "--lease", "2"], [At(6, "hold the GIL", "16", worker=1)], nccl=True).assert_unharmed()
    assert "restart" not in job.output
    assert job.output.count("an NCCL group of 2") >= 2


@slow
def test_a_frozen_peer_is_left_behind(job):
    plan = [At(6, "SIGSTOP", worker=1), At(12, "SIGCONT", "worker 1", worker=0), back(13, "worker 1")]
    job.run([*TWO, "--lease", "4"], plan, nccl=True).assert_unharmed()
    assert job.about(0)["first_step"] == 0


def test_the_librarys_own_error_is_shown_and_tcp_avoids_it(job, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "missing0")
    job.run(TWO, nccl=True, status=1)
    assert "no socket interface found" in job.output.partition("The job failed")[2].lower()
    job.run([*TWO, "--transport", "tcp"], nccl=True).assert_unharmed()
    assert "an NCCL group" not in job.output


@pytest.mark.parametrize(
    ("strategy", "fault"),
    [("hybrid:stages=2", "0:5:SIGKILL"), ("hybrid:split=blocks", "1:5:abort")],
    ids=["a stage is killed", "a sum is aborted"],
)
def test_a_cut_model_neither_waits_for_a_broken_operation_nor_uses_its_result(tmp_path, strategy, fault):
    environ = os.environ | {"TEST_NCCL": "1"} | ({"CUDA_VISIBLE_DEVICES": ""} if "abort" in fault else {})
    script = Path(training.__file__).with_name("train.py")
    command = Command([*PACELINE, "run", *TWO, "--strategy", strategy, script, tmp_path, fault], env=environ)
    try:
        assert command.finish() == 0
    finally:
        command.close()
    assert ("Resuming at step" in command.output) == ("abort" not in fault), "an aborted sum only repeats the step"
    for index in range(2):
        close(torch.load(tmp_path / f"result-{index}")["weights"], training.plain("tower", "adam", 4)["weights"])
