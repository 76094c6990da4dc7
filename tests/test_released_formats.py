"""A run's folder from each released format opens, whole. Never write these again: add one for a new format."""

import shutil
from pathlib import Path

from torch.testing import assert_close

from maths import tables
from maths.jobs import Worker
from paceline.coordinator.record import read_status


def test_a_run_in_format_1_resumes_to_the_result_of_plain_pytorch(tmp_path):
    shutil.copytree(Path(__file__).parent / "data" / "run-v1", tmp_path / "run")
    status = read_status(tmp_path / "run")
    assert (status.state, status.global_step) == ("finished", 5)
    resumed = tables.train("sparse_adam", Worker(0, 1, tmp_path))
    assert_close(resumed["closed"], tables.plain("sparse_adam", tables.initial())[0], rtol=1e-5, atol=1e-5)
    assert not list(tmp_path.glob("run/checkpoints/step-00000003-*")), "the first epoch was not trained again"
