"""A stock script for Trainer, Accelerate or Lightning ends as it does in one plain process, whatever happens."""

import os
import subprocess
import sys
from functools import cache

import pytest

from faults.job import back
from faults.plan import At
from frameworks import common
from frameworks.job import AdoptedJob, alone, assert_near, one_line, script_of
from starting.network import CONTAINER, needs_namespaces

slow = pytest.mark.slow
FRAMEWORKS = ("trainer", "accelerate", "lightning")
each = pytest.mark.parametrize("framework", FRAMEWORKS)
pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return cache(lambda framework, **options: alone(framework, tmp_path_factory.mktemp("stock"), **options))


def kill(victim, point="body", step=3):
    return [At(step, "SIGKILL", worker=victim, point=point), back(9, f"worker {victim}")]


def restarts(job):
    return [line for line in job.output.splitlines() if "restarts of" in line]


@each
@pytest.mark.parametrize(("victim", "point"), [(0, "stepped"), pytest.param(1, "body", marks=slow)])
def test_a_kill_changes_neither_the_weights_nor_the_files(tmp_path, stock, framework, victim, point):
    job = AdoptedJob(tmp_path, framework).train(kill(victim, point, step=4))
    job.assert_as(stock(framework))
    assert restarts(job) == [f"[paceline] restarts of worker {victim}: 1"]
    assert "PacelineWarning" not in job.output


@slow
@each
def test_with_dropout_it_ends_as_without_a_kill(tmp_path, framework):
    calm = AdoptedJob(tmp_path / "calm", framework).train(dropout=0.2)
    job = AdoptedJob(tmp_path / "killed", framework).train(kill(0), dropout=0.2)
    job.assert_as((*calm.results[0], calm.files))


@slow
@each
def test_a_run_that_is_stopped_in_mid_epoch_goes_on_with_more_workers(tmp_path, stock, framework):
    job = AdoptedJob(tmp_path, framework)
    job.train(
        [At(8, "SIGTERM", "launcher", worker=0, point="stepped"), At(8, "hold the GIL", "1", 0, "stepped")], status=143
    )
    assert not job.results
    job.train(workers=3).assert_as(stock(framework), workers=3)
    assert "Resuming at step" in job.output
    assert "gets no work" not in job.output


@slow
@each
def test_a_sharded_model_survives_a_kill(tmp_path, stock, framework):
    flags = ["--strategy", "hybrid:shard=GPT2Block"]
    job = AdoptedJob(tmp_path, framework).train(kill(1, step=7)[:1], flags=flags)
    job.assert_as(stock(framework), files=False)  # The steps since the last checkpoint are logged again.


@slow
def test_a_restarted_script_whose_counter_lags_does_not_train_on_alone(tmp_path, stock):
    job = AdoptedJob(tmp_path, "accelerate").train(kill(1), last_step=14)
    job.assert_as(stock("accelerate", last_step=14))


@slow
@each
@needs_namespaces
def test_under_torchrun_the_framework_does_not_distribute_by_itself(tmp_path, stock, framework):
    job = AdoptedJob(tmp_path, framework)
    script = ["-m", "paceline.adapters.adopt", *job.prepare(framework=framework, batch=common.GLOBAL_BATCH // 2)]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    cut_off = [*CONTAINER, "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]  # Its store listens widely.
    subprocess.run(
        [*cut_off, *torchrun, *script], check=True, timeout=300, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    job.assert_as(stock(framework))


ACCUMULATION = {
    "trainer": "gradient_accumulation_steps",
    "accelerate": "accumulate",
    "lightning": "accumulate_grad_batches",
}


@each
@pytest.mark.filterwarnings("error::paceline.PacelineWarning")
@pytest.mark.parametrize("batch", [8, 1])
def test_alone_and_with_accumulation_it_is_the_stock_framework_on_the_global_batch(tmp_path, stock, framework, batch):
    accumulation = {ACCUMULATION[framework]: common.GLOBAL_BATCH // batch}
    assert_near(alone(framework, tmp_path, batch, **accumulation, **one_line(framework)), stock(framework))


@each
def test_a_stop_and_a_resume_alone(tmp_path, stock, framework):
    from paceline.hooks import StopAtStep

    directory = tmp_path / "run"
    alone(framework, tmp_path, **one_line(framework, directory=directory, hooks=[StopAtStep(last_step=9)]))
    weights, _, (saved, _) = alone(framework, tmp_path, **one_line(framework, directory=directory))
    assert_near((weights, saved), (stock(framework)[0], stock(framework)[2][0]))


@pytest.mark.parametrize(
    ("framework", "resume"),
    [
        ("trainer", "checkpoint-8"),
        ("accelerate", 8),
        ("lightning", "lightning_logs/version_0/checkpoints/epoch=1-step=12.ckpt"),
    ],
)
def test_a_checkpoint_of_the_stock_framework_is_taken_up(tmp_path, stock, framework, resume):
    alone(framework, tmp_path)
    resume = str(tmp_path / resume) if framework != "accelerate" else resume
    weights, _ = script_of(framework).train(common.nothing, tmp_path, 8, resume=resume, **one_line(framework))
    assert_near(weights, stock(framework)[0])
