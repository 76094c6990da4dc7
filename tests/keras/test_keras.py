"""`paceline.keras.distribute` on each backend, against plain Keras.

A backend takes seconds to import, so one process or one job runs many cases. They are in keras_jobs/.
"""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from keras_jobs.running import SUPPORT, run_module
from paceline.keras.gpus import narrow

BACKENDS = ["torch", "tensorflow", "jax"]
ALONE = [
    case
    for module in ("alone", "outside", "tables")
    for case in re.findall(r"^def (\w+)\(folder\)", (SUPPORT / f"keras_jobs/{module}.py").read_text(), re.MULTILINE)
]

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    compiled = tmp_path_factory.mktemp("compiled")
    return lambda backend, *arguments: run_module(backend, compiled, *arguments)


def assert_close(ours, plain, tolerance=1e-4):
    if isinstance(plain, dict):
        assert ours.keys() == plain.keys()
        assert_close([ours[key] for key in plain], list(plain.values()), tolerance)
    elif isinstance(plain, list | tuple):
        for a, b in zip(ours, plain, strict=True):
            assert_close(a, b, tolerance)
    elif plain is not None:
        np.testing.assert_allclose(ours, plain, rtol=0, atol=tolerance)


def is_slow(backend, case):
    """Every case runs on torch. On the others, those that reach the backend's own code come first."""
    if "tensorflow" in case or case.startswith("tf_"):  # They would import TensorFlow beside torch.
        return (backend, case) != ("tensorflow", "warm_start_from_tensorflow")
    if case in ("compiled_by_xla", "unseeded_draws"):  # Their faults would be in TensorFlow's graphs.
        return backend != "tensorflow"
    return backend != "torch" and case not in (
        "fit_evaluate_predict_and_train_on_batch",
        "custom_train_step",
        "refusals_of_steps_and_metrics",
    )


@pytest.fixture(scope="module")
def lone(request, run, tmp_path_factory):
    """A folder with each backend's outcomes, from one process for all its cases that were selected."""
    selected = [item.callspec.params for item in request.session.items if item.function is test_alone]
    cases = {backend: [p["case"] for p in selected if p["backend"] == backend] for backend in BACKENDS[::-1]}
    folders = {backend: tmp_path_factory.mktemp(backend) for backend in cases if cases[backend]}
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda backend: run(backend, "keras_jobs", folders[backend], *cases[backend]), folders))
    return folders


@pytest.mark.parametrize(
    ("backend", "case"),
    [pytest.param(b, case, marks=[pytest.mark.slow] * is_slow(b, case)) for b in BACKENDS for case in ALONE],
)
def test_alone(lone, backend, case):
    if failure := (lone[backend] / f"{case}.txt").read_text():
        pytest.fail(failure, pytrace=False)


# Each runs under this strategy in the quick job, and under the other synchronous one in the slow job.
SYNCHRONOUS = {
    "everyday": "allreduce",
    "masks_and_weights": "allreduce",
    "schedule_clipping_and_decay": "sync",
    "other_optimizers": "sync",
    "chief_decides": "sync",
    "chief_stops_in_an_epoch": "allreduce",
    "own_batches": "allreduce",
    "sets_weights": "sync",
}
THE_OTHER = {"sync": "allreduce", "allreduce": "sync"}
EVERYTHING = [
    "killed:sync",  # First, so that the restarted workers have little to replay.
    *(f"{name}:{strategy}" for name, strategy in SYNCHRONOUS.items()),
    "new_data:sync",
    "own_schedule_and_step:sync",
    "mixed_precision:sync",
    "averaged_each_step:average:interval_steps=1",
    "fit_in_a_loop:async:max_staleness=3",
    "learns:async",
    "learns:agn:communication_period=2",
    "learns:allreduce:compression=bf16",
    "noise:allreduce",
    "different_weights:allreduce",
    "different_data:allreduce",
    "generator:allreduce",
    "stateful:allreduce",
    "constraint:sync",
    "resets_its_optimizer:sync",
    "optimizer_with_hidden_settings:sync",
    "optimizer_that_servers_lack:sync",
]
JOBS = {  # By backend, workers, servers and, where those do not tell two jobs apart, a name.
    ("torch", 3, 1): EVERYTHING,
    ("tensorflow", 2, 1): ["masks_and_weights:allreduce", "shuffled_tf_data:sync", "shards:allreduce"],
}
SLOW_JOBS = {
    ("torch", 3, 1, "repeats"): [
        "another_killed:allreduce",
        *(f"{name}:{THE_OTHER[strategy]}" for name, strategy in SYNCHRONOUS.items()),
        "learns:diloco:interval_steps=3",
        "learns:elastic:communication_period=2,moving_rate=0.3",
        "learns:sync:compression=int8",
    ],
    ("tensorflow", 2, 1, "repeats"): ["killed:sync", "noise:allreduce"],
    ("tensorflow", 2, 1, "data"): ["killed_on_cached_tf_data:allreduce", "shards:sync", "new_data:allreduce"],
    ("jax", 2, 1): ["killed:allreduce", "masks_and_weights:sync", "noise:allreduce"],
    ("torch", 2, 2): [
        "killed:allreduce",
        "fit_in_a_loop:async:max_staleness=3",
        *(f"{name}:sync" for name in ("everyday", "schedule_clipping_and_decay", "other_optimizers", "sets_weights")),
    ],
    ("tensorflow", 3, 1): ["killed:allreduce", "everyday:sync", "learns:agn:communication_period=2"],
    ("jax", 3, 1): ["killed:sync", "everyday:allreduce", "learns:agn:communication_period=2"],
}
REFUSALS = {
    "different_data": "MismatchError: .*examples unlike another worker's",
    "generator": "UsageError: .*Pass the function that makes it",
    "stateful": "UsageError: .*stateful=False",
    "constraint": "UsageError: .*kernel has a constraint.*AllReduce",
    "optimizer_with_hidden_settings": "UsageError: .*boost=2.0.*get_config",
    "optimizer_that_servers_lack": "UsageError: .*--import MODULE",
}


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
    elif name == "killed_on_cached_tf_data":
        assert (folder / "killed").exists() and "ours" in first
    elif name == "different_weights":
        assert all("other weights on worker" in outcome["error"] for outcome in outcomes[1:])
    elif name == "resets_its_optimizer":
        plain, (text,) = first["warnings"]
        assert not plain and "has set the optimizer's variable" in text
    elif name == "noise":
        assert len({tuple(outcome["mask"]) for outcome in outcomes}) == workers
    elif name == "fit_in_a_loop":
        assert_close([outcome["line"] for outcome in outcomes], [[3, -1]] * workers, 0.05)
        assert all(outcome["steps"] == [150, 150] for outcome in outcomes)
        assert sum(outcome["calls"] for outcome in outcomes) >= 150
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
def folder_of(run, tmp_path_factory):
    """Runs a job when it is first asked for, and once even if it fails."""
    folders = {}

    def launch(job):
        if job not in folders:
            backend, workers, servers, *_ = job
            folders[job], labels = tmp_path_factory.mktemp(backend), (JOBS | SLOW_JOBS)[job]
            flags = ["--workers", workers, "--servers", servers, "--max-restarts", 2]
            run(backend, "paceline", "run", *flags, SUPPORT / "keras_jobs/together.py", folders[job], *labels)
        return folders[job]

    return launch


@pytest.mark.parametrize(
    ("job", "label"),
    [
        pytest.param(job, label, id=f"{job[0]}-{job[1]}-{label}", marks=[pytest.mark.slow] * (job in SLOW_JOBS))
        for job, labels in (JOBS | SLOW_JOBS).items()
        for label in labels
    ],
)
def test_on_a_cluster(folder_of, job, label):
    check(folder_of(job) / label, workers=job[1])


@pytest.mark.parametrize("mode", ["validates", pytest.param("stops", marks=pytest.mark.slow)])
def test_an_evaluator_scores_the_checkpoints_and_ends_with_the_workers_results(run, tmp_path, mode):
    workers = 1 if mode == "validates" else 2
    script = SUPPORT / "keras_jobs/evaluated.py"
    run("torch", "paceline", "run", "--workers", workers, "--evaluator", "--max-restarts", 0, script, tmp_path, mode)
    chief, evaluator, plain = (
        torch.load(tmp_path / n, weights_only=False) for n in ("worker-0", "evaluator-0", "plain")
    )
    for ours, expected in zip(evaluator["jobs"], chief["jobs"], strict=True):
        assert_close(ours, expected, 1e-6)
    assert (chief["roles"], evaluator["roles"]) == ((True, 17), (False, 0))
    assert_close(evaluator["scored"], {step: plain[step] for step in evaluator["scored"]})
    assert max(evaluator["scored"]) == chief["jobs"][0]["step"] and not chief["scored"]
    assert list((tmp_path / "run/best/eval/checkpoints").iterdir())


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
