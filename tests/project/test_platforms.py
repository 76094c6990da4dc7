"""Other platforms than Linux on x86-64, as far as they can be imitated on it."""

import errno
import os
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from manual.pages import ROOT
from paceline.hybrid import transfer
from starting.tasks import SCRIPT, Tasks, assert_match_one_process

MACOS = {"PYTHONPATH": os.pathsep.join([str(Path(SCRIPT[1]).with_name("macos")), *sys.path]), "KERAS_BACKEND": "torch"}
RUN = [sys.executable, "-m", "paceline", "run", "--workers", 2, "--max-restarts", 0]
CUT = """
import copy, torch, paceline

torch.manual_seed(0)
model = torch.nn.Linear(600, 600)  # large enough to be gathered in a file
plain, data, loss = copy.deepcopy(model), torch.randn(2, 4, 600), torch.nn.functional.mse_loss
with paceline.Session(model, torch.optim.SGD(model.parameters(), 1.0), loss, directory="run") as session:
    for batch in session.batches(tuple(data), 4):
        session.step(*batch)
loss(plain(data[0]), data[1]).backward()
torch.testing.assert_close(model.weight, plain.weight - plain.weight.grad)
"""
FIT = """
import numpy as np

model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
model.compile(keras.optimizers.SGD(0.25), "mse")
with paceline.keras.distribute(model) as job:
    job.fit(np.ones((2, 1)), np.ones((2, 1)), verbose=0)
print(job.device, model.get_weights()[0].item())
"""


@pytest.fixture
def tasks(tmp_path):
    with Tasks(tmp_path) as started:
        yield started


@pytest.mark.parametrize(
    ("system", "machine", "expected"),
    [("linux", "x86_64", "tensorflow-cpu"), ("linux", "aarch64", "tensorflow"), ("darwin", "arm64", "tensorflow")],
)
def test_each_platform_asks_for_a_tensorflow_that_is_built_for_it(system, machine, expected):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    platform = {"sys_platform": system, "platform_machine": machine}
    listed = [Requirement(text) for texts in extras.values() for text in texts if text.startswith("tensorflow")]
    assert [each.name for each in listed if not each.marker or each.marker.evaluate(platform)] == [expected]


def test_windows_is_refused_by_name(tasks):
    script = "import sys; sys.platform = 'win32'; sys.modules['fcntl'] = None; import paceline"
    tasks.start([sys.executable, "-c", script]).wait_for("does not run on Windows").wait_for("WSL").finish(1)


@pytest.mark.parametrize("lacking", ["the system", "the file system"])
def test_a_cut_model_is_gathered_without_posix_fallocate(monkeypatch, lacking):
    def unsupported(*_):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(os, "posix_fallocate", unsupported, raising=False)
    if lacking == "the system":
        monkeypatch.delattr(os, "posix_fallocate")
    whole = torch.randn(600, 601)
    pieces = [((rows,), whole[rows]) for rows in (slice(0, 200), slice(200, 600))]
    assert torch.equal(transfer.joined_in_file((600, 601), whole.dtype, pieces), whole)


@pytest.mark.slow
@pytest.mark.parametrize(("servers", "strategy"), [(0, "allreduce"), (1, "sync")])
def test_a_job_on_macos(tasks, servers, strategy):
    task = tasks.start([*RUN, "--servers", servers, SCRIPT[1], "--directory", "run"], MACOS)
    assert_match_one_process([task], strategy)


@pytest.mark.slow
def test_hybrid_on_macos(tasks):
    (tasks.folder / "train.py").write_text(CUT)
    tasks.start([*RUN, "--strategy", "hybrid:shard=true", "train.py"], MACOS).finish()


@pytest.mark.slow
def test_keras_on_macos_trains_on_the_cpu(tasks):
    assert tasks.start([sys.executable, "-c", f"import paceline.keras, keras{FIT}"], MACOS).finish() == "cpu 0.5\n"


@pytest.mark.slow
def test_keras_on_another_device_is_told_how_to_leave_it(tasks):
    """The meta device stands in for Apple's, on which this build of PyTorch cannot make a tensor."""
    environ = {"KERAS_BACKEND": "torch", "KERAS_TORCH_DEVICE": "meta"}
    task = tasks.start([sys.executable, "-c", f"import keras, paceline{FIT}"], environ)
    task.wait_for("UsageError: Keras has put the model on meta").wait_for("KERAS_TORCH_DEVICE=cpu").finish(1)
