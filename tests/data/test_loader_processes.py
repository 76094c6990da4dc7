"""A DataLoader's processes last as long as they are needed, whatever signals the job gets, and no longer."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils import data as td

import paceline
from leftovers import marked
from starting.tasks import DEADLINE, Tasks
from starting.train import BATCH, EPOCHS, INPUTS, TARGETS, build, plain_weights

SCRIPT = [sys.executable, Path(__file__).parents[1] / "support" / "programs" / "loading.py"]
slow = pytest.mark.slow


@pytest.fixture
def tasks(tmp_path):
    with Tasks(tmp_path) as tasks:
        yield tasks


def assert_no_loader_is_left():
    deadline = time.monotonic() + DEADLINE
    while left := [process for process in marked(os.environ["TEST_MARK"]) if process.ppid() != os.getpid()]:
        assert time.monotonic() < deadline, left
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("what", "method"),
    [
        ("signals", "fork"),
        pytest.param("signals", "spawn", marks=slow),
        pytest.param("signals", "forkserver", marks=slow),
        pytest.param("signals in a child", "fork", marks=slow),
    ],
)
def test_they_outlive_signals_to_the_whole_job_and_end_quietly_at_exit(tasks, what, method):
    task = tasks.start([*SCRIPT, what, method])
    task.finish()
    assert task.log == ""
    assert_no_loader_is_left()


def test_one_that_is_stuck_ends_when_the_signal_kills_its_parent(tasks):
    task = tasks.start([*SCRIPT, "stuck", "fork"]).wait_for("stuck")
    os.killpg(task.process.pid, signal.SIGTERM)
    task.finish(status=-signal.SIGTERM)
    assert_no_loader_is_left()


@slow
def test_one_that_is_stuck_does_not_hang_the_exit(tasks):
    task = tasks.start([*SCRIPT, "stuck", "fork"]).wait_for("stuck")
    task.finish()
    assert "Traceback" not in task.log
    assert_no_loader_is_left()


class WithPids(td.Dataset):
    def __len__(self):
        return len(INPUTS)

    def __getitem__(self, index):
        return INPUTS[index], TARGETS[index], os.getpid()


def children():
    return {process.pid for process in multiprocessing.active_children()}


@pytest.mark.parametrize(("persistent", "processes"), [(True, 2), (False, 2 * EPOCHS)])
def test_persistent_workers_last_across_calls_until_the_session_closes(persistent, processes):
    (model, optimizer), before, pids = build(), children(), set()
    loader = td.DataLoader(WithPids(), BATCH, num_workers=2, persistent_workers=persistent)
    with paceline.Session(model, optimizer, F.mse_loss) as session:
        for _ in session.epochs(EPOCHS):
            for inputs, targets, readers in session.batches(loader):
                session.step(inputs, targets)
                pids.update(readers.tolist())
        assert children() - before == (pids if persistent else set())
    assert len(pids) == processes
    assert children() == before
    assert [value for weight in model.parameters() for value in weight.flatten().tolist()] == pytest.approx(
        plain_weights(), abs=1e-5
    )


def test_a_persistent_loader_may_be_evaluated_while_it_is_trained_on_and_ends_when_it_is_dropped():
    (model, optimizer), before, seen = build(), children(), []
    loader = td.DataLoader(td.TensorDataset(INPUTS, TARGETS), BATCH, num_workers=1, persistent_workers=True)
    with paceline.Session(model, optimizer, F.mse_loss) as session:
        for inputs, targets in session.batches(loader):
            session.step(inputs, targets)
            seen.append(inputs)
            assert session.evaluate(loader)["loss"] == pytest.approx(F.mse_loss(model(INPUTS), TARGETS).item())
            assert len(children() - before) == 1
        del loader
        assert children() == before
    assert_close(seen, list(INPUTS.split(BATCH)))
