"""A Keras model with dropout and BatchNormalization keeps its result through faults, on each backend."""

import pytest
import torch

from faults.job import back, gone
from faults.plan import At
from slicing.job import SlicedJob

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(
    scope="module",
    params=["torch", *(pytest.param(name, marks=pytest.mark.slow) for name in ("tensorflow", "jax"))],
)
def alone(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", request.param)
        patch.setenv("JAX_ENABLE_X64", "1")
        job = SlicedJob(tmp_path_factory.mktemp("keras"))
        yield job.run(["--workers", "1"], script="keras_scripts.alone", pause=0).results[0]


def assert_close(weights, expected):
    """On JAX and PyTorch, Keras rounds the moving statistics to float32, whatever the model's type."""
    for number, pair in enumerate(zip(weights, expected, strict=True)):
        torch.testing.assert_close(*pair, rtol=0, atol=1e-6 if number in (3, 4) else 1e-9)


def test_a_lone_process_runs_the_slices_in_turn_and_calls_back_once_for_each_batch(alone):
    weights, ends = alone["four"]
    assert_close(weights, alone["plain 4"])
    assert ends == 3 * list(range(7))


def test_a_lone_process_without_slices_resumes_with_the_masks_that_were_to_come(alone):
    torch.testing.assert_close(alone["resumed"], alone["whole"], rtol=0, atol=0)


@pytest.mark.slow
def test_a_kill_a_freeze_and_a_resume_on_other_workers_change_nothing(alone, tmp_path):
    job, options = SlicedJob(tmp_path), {"script": "keras_scripts.fit", "pause": 0.1}
    plan = [At(2, "SIGSTOP", worker=1), gone(3, "worker 1"), At(4, "SIGCONT", "worker 1", worker=0)]
    job.run(["--workers", "2", "--lease", "3", "--slices", "4"], plan, stop=9, **options)
    job.run(["--workers", "3", "--servers", "1"], [At(11, "SIGKILL", worker=0), back(15, "worker 0")], **options)
    assert len(job.results) == 3
    for weights, _ in job.results.values():
        assert_close(weights, alone["plain 4"])


@pytest.mark.slow
def test_without_slices_a_survivor_carries_both_and_the_weights_stay(alone, tmp_path):
    plan = [At(5, "SIGKILL", worker=1), back(10, "worker 1")]
    job = SlicedJob(tmp_path).run(["--workers", "2"], plan, script="keras_scripts.fit", pause=0.05)
    assert len(job.results) == 2
    for weights, _ in job.results.values():
        assert_close(weights, alone["plain 2"])


@pytest.mark.slow
def test_a_slow_worker_changes_no_weight(alone, tmp_path):
    job = SlicedJob(tmp_path).run(["--workers", "2", "--slices", "4"], script="keras_scripts.fit", slow=0.4, pause=0)
    assert len(job.results) == 2
    for weights, _ in job.results.values():
        assert_close(weights, alone["plain 4"])


@pytest.mark.slow
def test_a_masked_loss_keeps_the_result_of_plain_fit_through_a_kill(alone, tmp_path):
    plan = [At(5, "SIGKILL", worker=0), back(10, "worker 0")]
    job = SlicedJob(tmp_path).run(["--workers", "2"], plan, script="keras_scripts.masked", pause=0.05)
    assert len(job.results) == 2
    for ours, plain in job.results.values():
        torch.testing.assert_close(ours, plain, rtol=0, atol=1e-5)
