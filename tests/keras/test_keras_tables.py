"""`paceline.keras.Embedding` on 2 workers and a server, against plain Keras. test_keras.py has the lone cases."""

import pytest
import torch

from keras_jobs.running import SUPPORT, run_module

CASES = ["killed", "everyday", "own_optimizer", "traffic", "open_ids"]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module", params=["torch", "tensorflow", "jax"])
def folder(request, tmp_path_factory):
    folder, compiled = tmp_path_factory.mktemp(request.param), tmp_path_factory.mktemp("compiled")
    flags = ["--workers", 2, "--servers", 1, "--max-restarts", 1]
    script = SUPPORT / "keras_jobs/tables_together.py"
    run_module(request.param, compiled, "paceline", "run", *flags, script, folder, *CASES)
    return folder


def outcomes(folder):
    return [torch.load(folder / f"worker-{index}", weights_only=False) for index in range(2)]


@pytest.mark.parametrize("case", [case for case in CASES if case != "traffic"])
def test_every_worker_ends_with_the_results_of_plain_keras(folder, case):
    plain = torch.load(folder / case / "plain", weights_only=False)
    for ours in outcomes(folder / case):
        torch.testing.assert_close(ours, plain, rtol=0, atol=1e-5)
    assert case != "killed" or (folder / case / "killed").exists()


def test_a_step_sends_only_the_rows_that_it_uses(folder):
    for outcome in outcomes(folder / "traffic"):
        assert 8 * 8 * 4 <= outcome["bytes"] < 2000
        assert outcome["touched"] == 32 and outcome["losses"][-1] < outcome["losses"][0] / 2
