"""The Keras examples, started as their docstrings say, learn and show what they claim."""

import re
import sys
from pathlib import Path

import pytest

from starting.tasks import Tasks, free_addresses

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def tasks(tmp_path):
    with Tasks(tmp_path) as tasks:
        yield tasks


@pytest.mark.slow
def test_fit_in_a_loop_raises_the_global_step_when_started_with_flags(tasks):
    server, *workers = free_addresses(3)
    script = [sys.executable, EXAMPLES / "keras_fit_loop.py", "--steps", 400]
    hosts = [f"--ps_hosts={server}", f"--worker_hosts={','.join(workers)}"]
    started = [
        tasks.start([*script, *hosts, f"--job_name={role}", f"--task_index={index}"], {"KERAS_BACKEND": "torch"})
        for role, index in (("worker", 0), ("worker", 1), ("ps", 0))
    ]
    chief, other, served = (task.finish() for task in started)
    assert served == ""
    assert not any("PacelineWarning" in task.log for task in started)

    # Under Async either worker may take most of the steps.
    seen = [[int(step) for step in re.findall(r"global step (\d+)  loss", printed)] for printed in (chief, other)]
    assert all(steps == sorted(steps) for steps in seen)
    assert len({*seen[0], *seen[1]}) >= 6 and max(seen[0] + seen[1]) >= 300
    ((slope, intercept, last),) = re.findall(r"y = (\S+) x (\S+) at global step (\d+)", chief + other)
    assert (float(slope), float(intercept)) == pytest.approx((3, -1), abs=0.05)
    assert int(last) == 400


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "servers"), [("torch", 1), ("tensorflow", 0), ("jax", 0)])
def test_the_bayesian_lstm_learns_on_two_workers_that_draw_different_noise(tasks, backend, servers):
    launcher = [sys.executable, "-m", "paceline", "run", "--max-restarts", 0, "--workers", 2, "--servers", servers]
    job = tasks.start([*launcher, EXAMPLES / "keras_bayesian_lstm.py"], {"KERAS_BACKEND": backend})
    printed = job.finish()
    print(printed)
    assert "PacelineWarning" not in job.log

    calm, noisy = (
        dict(re.findall(rf"worker (\d), logits {kind} noise: (.*)", printed)) for kind in ("without", "with")
    )
    assert calm["0"] == calm["1"]
    assert len({calm["0"], noisy["0"], noisy["1"]}) == 3
    examples = dict(re.findall(r"worker (\d) .* steps  ([\d,]+) examples", printed))
    assert sum(int(examples[worker].replace(",", "")) for worker in "01") == 12 * 1437
    assert len(re.findall(rf"layers\.\d\.spread .*{'ps 0' if servers else 'every worker'}", printed)) == 2
    (accuracy,) = re.findall(r"test accuracy (\S+)", printed)
    assert float(accuracy) >= 0.9
