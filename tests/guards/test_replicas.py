"""A flipped bit in one worker's weights is found, named and repaired, and reaches no checkpoint."""

import pytest
import torch

import paceline
from guarding.job import LAYOUTS, GuardedJob
from guarding.train import plain, prepared
from paceline.protocol.comparison import ROTATION_STEPS

slow = pytest.mark.slow
LARGE = 1200
"""A width at which a step's sample is only a part of the weights."""


@pytest.fixture
def job(tmp_path):
    return GuardedJob(tmp_path)


def assert_checkpoints_are_clean(job, name):
    checkpoints = sorted((job.folder / name / "checkpoints").iterdir())
    assert len(checkpoints) > 1
    for checkpoint in checkpoints:
        model = prepared(job.cases[name])[0]
        with paceline.Session(model, checkpoint=checkpoint) as session:
            step = session.global_step
        torch.testing.assert_close(dict(model.state_dict()), plain(job.cases[name], step), rtol=0, atol=1e-9)


def assert_named(job, name, worker, step, within=0):
    (alert,) = job.alerts(name)
    assert (alert.kind, alert.worker) == ("replica", worker)
    assert "blocks.1.down.weight" in alert.text
    assert step <= alert.step <= step + within


def test_the_majority_wins(job):
    cases = {
        "small": {"epochs": 3, "faults": [["flip", 1, 5]]},
        "early": {"epochs": 3, "faults": [["early flip", 2, 6]]},
        "large": {"epochs": 28, "width": LARGE, "faults": [["flip", 2, 7]]},
        "saved": {"epochs": 3, "width": LARGE, "faults": [["flip", 0, 6]], "every": 3},
        "last": {"epochs": 2, "width": LARGE, "faults": [["flip", 0, 8]], "every": 5},
        "edited": {"epochs": 1, "chief edits": True},
    }
    job.train(LAYOUTS["three"], cases)
    for name, worker, step in (("small", 1, 5), ("early", 2, 6), ("saved", 0, 6), ("last", 0, 8)):
        job.assert_clean(name)
        assert_named(job, name, worker, step)
    assert_named(job, "large", 2, 7, within=ROTATION_STEPS)
    job.assert_replicas_equal("large")
    assert_checkpoints_are_clean(job, "saved")
    assert_checkpoints_are_clean(job, "last")
    job.assert_replicas_equal("edited")
    torch.testing.assert_close(job.weights("edited")[1]["head.weight"], 2 * plain(cases["edited"])["head.weight"])
    assert "restarting it" not in job.output


@slow
@pytest.mark.parametrize("layout", ["two", "shards", "stages"])
def test_two_replicas_end_with_the_clean_weights(job, layout):
    """A worker knows if a small model has changed since its update. With a large one, the job has to go back."""
    worker = 0 if layout == "two" else 1
    cases = {
        "small": {"epochs": 3, "faults": [["flip", worker, 5]]},
        "large": {"epochs": 4, "width": LARGE, "faults": [["flip", worker, 7]], "every": 3},
    }
    job.train(LAYOUTS[layout], cases)
    job.assert_clean("small")
    assert f"worker {worker} on" in job.output.partition("had other values")[0].rpartition("\n")[2]
    job.assert_clean("large")
    assert "goes back to its last checkpoint" in job.output
    assert_checkpoints_are_clean(job, "large")


@slow
def test_in_a_split_model_three_copies_outvote_the_fourth(job):
    job.train(LAYOUTS["split"], {"large": {"epochs": 3, "width": LARGE, "faults": [["flip", 2, 6]], "every": 3}})
    job.assert_clean("large")
    assert_named(job, "large", 2, 6)
    assert "restarting it" not in job.output


@slow
def test_with_servers_the_worker_is_named_and_pulls_the_weights_again(job):
    cases = {kind: {"epochs": 3, "faults": [[kind, 0, 5]], "reads weights": True} for kind in ("flip", "early flip")}
    job.train(LAYOUTS["sync"], cases)
    for name in cases:
        job.assert_clean(name)
        assert_named(job, name, 0, 5)
    totals = {torch.load(path)[1] for path in job.folder.glob("*/result-*")}
    assert max(totals) - min(totals) < 1e-9, "the state that a script computed from flipped weights is replaced too"
