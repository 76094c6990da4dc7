"""`paceline.keras.distribute` on each backend, against plain Keras.

A backend takes seconds to import, so one process or one job runs many cases. They are in keras_jobs/.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from paceline.keras.gpus import narrow

TESTS = Path(__file__).parent
BACKENDS = ["torch", "tensorflow", "jax"]
ALONE = re.findall(r"^def (\w+)\(folder\)", (TESTS / "keras_jobs/alone.py").read_text(), re.MULTILINE)

pytestmark = pytest.mark.timeout(900)


def run(backend, *arguments):
    environ = os.environ | {"KERAS_BACKEND": backend, "PYTHONPATH": str(TESTS), "TF_CPP_MIN_LOG_LEVEL": "2"}
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(
        command, env=environ, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=800
    )
    print(done.stdout)
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout


def assert_close(ours, plain, tolerance=1e-4):
    if isinstance(plain, dict):
        assert ours.keys() == plain.keys()
        assert_close([ours[key] for key in plain], list(plain.values()), tolerance)
    elif isinstance(plain, list | tuple):
        for a, b in zip(ours, plain, strict=True):
            assert_close(a, b, tolerance)
    elif plain is not None:
        np.testing.assert_allclose(ours, plain, rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def lone(tmp_path_factory):
    """The folder of a backend's process, which runs when it is first asked for."""
    folders = {}

    def folder_of(backend):
        if backend not in folders:
            folders[backend] = tmp_path_factory.mktemp(backend)
            run(backend, "keras_jobs", folders[backend], *ALONE)
        return folders[backend]

    return folder_of


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", ALONE)
def test_alone(lone, backend, case):
    if failure := (lone(backend) / f"{case}.txt").read_text():
        pytest.fail(failure, pytrace=False)


BOTH = ["sync", "allreduce"]
EVERY_BACKEND = [
    "killed:sync",  # First, so that the restarted worker has little to replay.
    "everyday:allreduce",
    "masks_and_weights:sync",
    "schedule_clipping_and_decay:sync",
    "noise:allreduce",
]
ONE_BACKEND = [
    "another_killed:allreduce",
    "everyday:sync",
    "masks_and_weights:allreduce",
    "schedule_clipping_and_decay:allreduce",
    *(f"{name}:{strategy}" for name in ("chief_decides", "own_batches", "other_optimizers") for strategy in BOTH),
    "own_schedule_and_step:sync",
    "mixed_precision:sync",
    "sets_weights:allreduce",
    "fit_in_a_loop:async",
    "learns:async",
    "different_data:allreduce",
    "generator:allreduce",
    "stateful:allreduce",
    "constraint:sync",
    "optimizer_with_hidden_settings:sync",
    "optimizer_that_servers_lack:sync",
]
JOBS = {
    ("torch", 3): [EVERY_BACKEND[0], ONE_BACKEND[0], *EVERY_BACKEND[1:], *ONE_BACKEND[1:]],
    ("tensorflow", 3): EVERY_BACKEND,
    ("jax", 3): EVERY_BACKEND,
}
REFUSALS = {
    "different_data": "MismatchError: .*examples unlike another worker's",
    "generator": "UsageError: .*Pass the function that makes it",
    "stateful": "UsageError: .*stateful=False",
    "constraint": "UsageError: .*kernel has a constraint.*AllReduce",
    "optimizer_with_hidden_settings": "UsageError: .*boost=2.0.*get_config",
    "optimizer_that_servers_lack": "UsageError: .*--import MODULE",
}


def launch(folder, backend, workers, labels):
    flags = ["--workers", workers, "--servers", 1, "--max-restarts", 2]
    return run(backend, "paceline", "run", *flags, TESTS / "keras_jobs/together.py", folder, *labels)


def check(folder, workers):
    name, _, strategy = folder.name.partition(":")
    outcomes = [torch.load(folder / f"worker-{index}", weights_only=False) for index in range(workers)]
    first = outcomes[0]
    if "ours" in first:
        plain = torch.load(folder / "plain", weights_only=False)
        for outcome in outcomes:
            assert_close(outcome["ours"], plain, outcome.get("tolerance", 1e-4))
            assert outcome["step"] == plain[-1]
        assert len(first["examples"]) == workers
    if name in REFUSALS:
        assert all(re.match(REFUSALS[name], outcome["error"]) for outcome in outcomes), outcomes
    elif name == "everyday":
        assert_close(np.load(folder / "rows-ours.npy"), np.load(folder / "rows-plain.npy"))
        assert sum(first["examples"]) == 2 * 43 + 2 * 20 and min(first["examples"]) > 0
    elif name.endswith("killed"):
        assert (folder / "killed").exists() and len(plain[0][0]["loss"]) == 5
        assert_close(*(np.loadtxt(folder / f"{who}.csv", delimiter=",", skiprows=1) for who in ("ours", "plain")))
        saved = [sorted(path.name.split("-")[1] for path in folder.glob(f"{who}-*.keras")) for who in ("ours", "plain")]
        assert saved[0] == saved[1] == ["1.keras"]
    elif name == "noise":
        assert len({tuple(outcome["mask"]) for outcome in outcomes}) == workers
    elif name == "fit_in_a_loop":
        assert_close([outcome["line"] for outcome in outcomes], [[3, -1]] * workers, 0.05)
        assert all(outcome["steps"] == [150, 150] for outcome in outcomes)
        assert 150 <= sum(outcome["calls"] for outcome in outcomes) <= 150 + workers
    elif name == "learns":
        for outcome in outcomes:
            assert outcome["losses"][1] < 0.8 * outcome["losses"][0]
            assert outcome["history"] == first["history"] and len(first["history"]["accuracy"]) == 3
            assert first["history"]["loss"][-1] < first["history"]["loss"][0]
            assert_close(outcome["weights"], first["weights"], 0)
        assert strategy != "async" or first["steps"] == [90, 90]
    else:
        assert "ours" in first


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folders = {}

    def folder_of(backend, workers):
        if (backend, workers) not in folders:
            folders[backend, workers] = tmp_path_factory.mktemp(backend)
            launch(folders[backend, workers], backend, workers, JOBS[backend, workers])
        return folders[backend, workers]

    return folder_of


@pytest.mark.parametrize(("backend", "workers", "label"), [(*job, label) for job in JOBS for label in JOBS[job]])
def test_on_a_cluster(jobs, backend, workers, label):
    check(jobs(backend, workers) / label, workers)


def test_importing_paceline_imports_no_backend():
    script = "import sys, paceline; paceline.keras.distribute; print({'keras', 'tensorflow', 'jax'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=200).strip() == "set()"


@pytest.mark.parametrize(
    ("role", "rank", "visible", "expected"),
    [("worker", 1, None, "1"), ("worker", 3, None, "1"), ("worker", 1, "4, GPU-ab,", "GPU-ab"), ("ps", 0, "0,1", "")],
)
def test_a_task_sees_only_its_own_gpu(role, rank, visible, expected):
    environ = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    narrow(environ, SimpleNamespace(coordinator="127.0.0.1:1", role=role, local_rank=rank), gpus=2)
    assert environ == {
        "CUDA_VISIBLE_DEVICES": expected,
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    }
