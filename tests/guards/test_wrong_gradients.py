"""A wrong gradient is computed again and never applied, and its worker is named."""

import random

import pytest

from guarding.job import LAYOUTS, GuardedJob
from guarding.train import ODD_EXAMPLE

slow = pytest.mark.slow


@pytest.fixture(
    scope="module",
    params=["two", *(pytest.param(name, marks=slow) for name in ("three", "tcp", "sync", "shards", "stages", "split"))],
)
def job(request, tmp_path_factory):
    """The culprit is the last worker, which computes the loss in a pipeline. An eviction ends its script."""
    flags = LAYOUTS.get(request.param, [*LAYOUTS["two"], "--transport", "tcp"])
    draw, culprit = random.Random(request.param), int(flags[1]) - 1
    steps, width = sorted(draw.sample(range(1, 15), 3)), 40_000 if request.param == "tcp" else 14
    cases = {
        "healthy": {"epochs": 3},
        "once": {"epochs": 4, "faults": [["scale", culprit, steps[0]], ["nan", culprit, steps[1]]], "width": width},
        "own loop": {"epochs": 4, "faults": [["scale", culprit, 0], ["nan", culprit, steps[2]]]},
        "spike": {"epochs": 2, "odd": 1e5},
        "nan data": {"epochs": 2, "odd": "nan"},
        "always": {"epochs": 4, "faults": [["always nan", culprit, steps[0]]]},
    }
    cases["own loop"]["own loop"] = request.param != "stages"  # A pipeline runs the forward pass itself.
    job = GuardedJob(tmp_path_factory.mktemp("job")).train(flags, cases)
    job.culprit, job.shares_passes = culprit, request.param in ("stages", "split")
    return job


def assert_names_the_culprit(job, alerts):
    for alert in alerts:
        assert f"worker {job.culprit} on " in alert.text
        assert alert.worker == (-1 if job.shares_passes else job.culprit)
        assert "worker 0" not in alert.text


def test_a_healthy_run_raises_no_alert(job):
    job.assert_clean("healthy")
    assert not job.alerts("healthy")


@pytest.mark.parametrize("case", ["once", "own loop"])
def test_a_gradient_that_is_wrong_once_leaves_no_trace_and_its_worker_is_named(job, case):
    job.assert_clean(case)
    alerts = job.alerts(case)
    assert [(alert.kind, alert.step) for alert in alerts] == [("wrong", f[2]) for f in job.cases[case]["faults"]]
    assert_names_the_culprit(job, alerts)


@pytest.mark.parametrize("case", ["spike", "nan data"])
def test_an_odd_example_is_named_and_no_worker_is_blamed(job, case):
    job.assert_clean(case)
    alerts = job.alerts(case)
    assert {(alert.kind, alert.worker) for alert in alerts} == {("data", -1)}
    assert any(str(ODD_EXAMPLE) in alert.text.partition("It is of")[2] for alert in alerts)


def test_a_worker_that_keeps_giving_nan_is_evicted_and_no_example_is_lost(job):
    job.assert_clean("always")
    assert job.culprit not in job.weights("always")
    assert_names_the_culprit(job, [alert for alert in job.alerts("always") if alert.kind == "wrong"])
    assert job.culprit in [alert.worker for alert in job.alerts("always") if alert.kind == "evicted"]
    assert f"worker {job.culprit} was evicted" in job.output
    assert "restarting it" not in job.output


@slow
def test_a_death_in_the_middle_of_a_check_changes_nothing(tmp_path):
    case = {"epochs": 3, "faults": [["scale", 2, 4], ["kill", 0, 4]], "every": 3}
    job = GuardedJob(tmp_path).train(LAYOUTS["three"], {"killed": case})
    job.assert_clean("killed")
    assert "worker 0 was killed" in job.output
    assert all(alert.worker == 2 for alert in job.alerts("killed"))
