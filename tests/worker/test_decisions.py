"""What a script decides and does between its epochs holds through a restart and a resume."""

import random

import numpy as np
import pytest
import torch

import paceline
from faults.job import back
from faults.plan import At
from paceline.hooks import StopAtStep
from slicing import scripts
from slicing.job import SlicedJob, assert_same
from slicing.oracle import plain

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def job(tmp_path):
    return SlicedJob(tmp_path)


@pytest.mark.parametrize(
    ("flags", "at_top"),
    [
        ("--workers 2", False),
        pytest.param("--workers 2", True, marks=pytest.mark.slow),
        pytest.param("--workers 2 --servers 1", False, marks=pytest.mark.slow),
    ],
)
def test_a_restarted_worker_leaves_the_epochs_with_the_one_that_remembers(job, flags, at_top):
    job.run(flags.split(), [At(16, "SIGKILL", worker=0), back(18, "worker 0")], script="early_stopping", at_top=at_top)
    job.assert_ends_with(plain("images", 2, epochs=5))
    assert [job.about(index)["step"] for index in (0, 1)] == [35, 35]
    assert job.about(0)["begun"][-1] == 4


@pytest.mark.slow
def test_a_state_decides_after_every_worker_that_began_has_been_restarted(job):
    plan = [At(9, "SIGKILL", worker=0), back(10, "worker 0"), At(24, "SIGKILL", worker=1), back(25, "worker 1")]
    job.run(["--workers", "2"], plan, script="early_stopping", keeps_state=True, pause=0.05)
    job.assert_ends_with(plain("images", 2, epochs=5))


@pytest.mark.parametrize("at_top", [False, True])
@pytest.mark.parametrize(("keeps_state", "last_step"), [(True, 35), (False, 63)])
def test_a_new_launch_goes_on_unless_its_state_stops_it(tmp_path, at_top, keeps_state, last_step):
    options = {"at_top": at_top, "keeps_state": keeps_state, "directory": tmp_path, "slices": 2}
    assert scripts.early_stopping(**options)[1]["step"] == 35
    weights, about = scripts.early_stopping(**options)
    assert about["step"] == last_step
    assert_same(weights, plain("images", 2, epochs=last_step // 7))


@pytest.mark.parametrize("loop", ["epochs", "range"])
def test_a_replay_does_not_count_a_bad_epoch_twice(tmp_path, loop):
    options = {"keeps_state": True, "directory": tmp_path, "slices": 2, "loop": loop}
    assert scripts.early_stopping(stop=24, **options)[1]["step"] == 24
    assert scripts.early_stopping(**options)[1]["step"] == 35


@pytest.mark.parametrize("loop", ["epochs", "range"])
@pytest.mark.parametrize("stop", [2, 6, 8])
def test_a_lone_script_that_draws_when_an_epoch_opens_draws_the_same_after_a_resume(tmp_path, loop, stop):
    def train(**options):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        model, seen = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(1, 1)), []
        with paceline.Session(model, torch.optim.SGD(model.parameters(), 1e-3), **options) as session:
            for _ in session.epochs(3) if loop == "epochs" else range(3):
                order = torch.randperm(16)[:, None] + np.random.rand() + random.random()
                for rows in session.batches(order, 4, shuffle=False):
                    seen.append(rows.tolist())
                    session.update(model(rows).mean() * np.random.rand())
        return seen, model.state_dict()

    first, _ = train(directory=tmp_path, hooks=[StopAtStep(last_step=stop)])
    (rest, weights), (whole, expected) = train(directory=tmp_path), train()
    assert first + rest == whole
    assert_same(weights, expected)


def test_a_state_has_plain_attributes():
    state = paceline.State(best=0.5)
    state.history = [1]
    newer = paceline.State(best=1.0, added=2)
    newer.load_state_dict(state.state_dict())
    assert vars(newer) == {"best": 0.5, "history": [1], "added": 2}
    with pytest.raises(paceline.UsageError, match="state_dict"):
        paceline.State(state_dict={})


@pytest.mark.parametrize(
    "lost_at", [("stepped", 2), ("stepped", 6), ("stepped", 10), ("stepped", 12), ("opened", 8), ("closed", 8)], ids=str
)
@pytest.mark.parametrize("loop", ["epochs", "range"])
def test_opening_and_closing_code_counts_once_after_a_resume(tmp_path, loop, lost_at):
    with pytest.raises(InterruptedError):
        scripts.unfreezing(directory=tmp_path, loop=loop, lost_at=lost_at)
    assert_same(scripts.unfreezing(directory=tmp_path, loop=loop)[0], scripts.plain_unfreezing())


@pytest.mark.parametrize("loop", ["epochs", "range"])
def test_it_counts_once_after_a_stop_a_second_start_and_more_epochs(tmp_path, loop):
    stopped, _ = scripts.unfreezing(directory=tmp_path, loop=loop, stop=10)
    assert_same(scripts.unfreezing(directory=tmp_path, loop=loop, stop=10)[0], stopped)
    for epochs in (4, 4, 5):
        weights, _ = scripts.unfreezing(directory=tmp_path, loop=loop, epochs=epochs)
        assert_same(weights, scripts.plain_unfreezing(epochs))
        assert_same(paceline.load_weights(tmp_path), weights)


@pytest.mark.slow
def test_a_cut_model_that_goes_back_to_a_checkpoint_in_mid_epoch_counts_the_opening_code_once(job):
    flags = ["--workers", "2", "--strategy", "hybrid:shard"]
    job.run(flags, [At(11, "SIGKILL", worker=1)], script="unfreezing", every_steps=10)
    assert "Resuming at step 10" in job.output
    job.assert_ends_with(scripts.plain_unfreezing())


@pytest.mark.slow
def test_a_restarted_worker_and_a_resumed_job_open_an_epoch_on_the_jobs_state(job):
    plan = [At(8, "SIGKILL", worker=0), back(9, "worker 0")]
    job.run(["--workers", "2"], plan, script="unfreezing", stop=14, pause=0.1)
    assert "Traceback" not in job.output
    job.run(["--workers", "2"], script="unfreezing").assert_ends_with(scripts.plain_unfreezing())
