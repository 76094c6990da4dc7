"""Training on a GPU gives what plain PyTorch gives there, under every strategy.

Without a GPU the same programs run on the CPU, on fewer clusters.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import paceline
from programs import on_gpu
from programs.on_gpu import EPOCHS, EXAMPLES, GPU, HALVES, RECIPES, plain, plain_scores, train
from programs.runner import launch_cases, run_cases

# With one worker, async has no staleness, and so has the maths of one process too.
CLUSTERS = {
    "alone": None,
    "allreduce": {"workers": 2},
    "sync": {"workers": 2, "servers": 1},
    "sync-tcp": {"workers": 2, "servers": 1, "transport": "tcp"},
    "async": {"workers": 1, "servers": 1, "strategy": "async"},
    "async-tcp": {"workers": 1, "servers": 1, "strategy": "async", "transport": "tcp"},
}
if GPU == "cpu":
    CLUSTERS = {name: CLUSTERS[name] for name in ("alone", "sync")}
FULL = [name for name, recipe in RECIPES.items() if recipe.precision == "fp32"]
ROUNDING = {"rtol": 1e-4, "atol": 2e-5}


def is_run(cluster, name):
    if name == "compiled":
        return cluster == "alone" or (GPU == "cuda" and cluster in ("allreduce", "sync"))
    return not (name == "sync_batch_norm" and cluster.startswith("async"))


def pairs(names):
    return [(cluster, name) for cluster in CLUSTERS for name in names if is_run(cluster, name)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cuda")


@pytest.fixture(scope="module")
def jobs(folder):
    """All run at once, since each spends most of its time starting CUDA and compiling."""
    cases = {}
    for cluster in CLUSTERS:
        shared = {"device": f"{GPU}:0"} if cluster == "allreduce" else {}  # Gloo, however many GPUs there are.
        cases[cluster] = {name: partial(train, name, **shared) for name in RECIPES if is_run(cluster, name)}
        cases[cluster]["travel"] = partial(on_gpu.travel, folder / cluster)
    cases["sync"]["two_async"] = partial(train, "fused_adam", 12, strategy="async")
    with ThreadPoolExecutor(len(CLUSTERS) + 1) as pool:
        started = {c: pool.submit(launch_cases, cases[c], **CLUSTERS[c]) for c in CLUSTERS if CLUSTERS[c]}
        started["killed"] = pool.submit(paceline.launch, on_gpu.train_through_a_death, folder / "died")
        alone = {name: [outcome] for name, outcome in run_cases(cases["alone"]).items()}
    return lambda name: alone if name == "alone" else started[name].result()


@pytest.mark.parametrize(("cluster", "name"), pairs(FULL))
def test_the_weights_and_buffers_are_those_of_plain_pytorch(jobs, cluster, name):
    outcomes = jobs(cluster)[name]
    for outcome in outcomes:
        assert_close(outcome.value["weights"], plain(name, len(outcomes)), **ROUNDING)
        assert outcome.warnings == []


@pytest.mark.parametrize(("cluster", "name"), pairs(["momentum", "batch_norm", "sparse"]))
def test_evaluate_gives_the_scores_of_the_trained_model(jobs, cluster, name):
    for outcome in jobs(cluster)[name]:
        assert outcome.value["scores"] == pytest.approx(plain_scores(name, outcome.value["weights"]), 1e-4)


@pytest.mark.parametrize(("cluster", "name"), pairs(HALVES))
def test_half_precision_follows_plain_autocast_and_keeps_full_weights(jobs, cluster, name):
    for outcome in jobs(cluster)[name]:
        result = outcome.value
        overflowed = [number for number, reason in enumerate(result["reasons"]) if reason == "nonfinite"]
        assert len(overflowed) <= (2 if name == "fp16" else 0)
        assert result["computed"] == {(GPU, HALVES[name])}
        tolerance = 4 * torch.finfo(HALVES[name]).eps
        assert_close(result["weights"], plain(name, skipped=overflowed), rtol=0, atol=tolerance)


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_the_default_device_is_the_gpu_and_placement_says_so(jobs, cluster):
    results = [outcome.value for outcome in jobs(cluster)["momentum"]]
    for index, result in enumerate(results):
        workers = result["placement"].workers
        assert result["computed"] == {(GPU, torch.float32)}
        assert result["left_on"] == {GPU}
        assert {worker.index: worker.device for worker in workers}[index] == str(result["device"])
        assert sum(worker.examples for worker in workers) == EPOCHS * EXAMPLES


def test_two_asynchronous_workers_learn_and_end_with_one_model(jobs):
    first, second = (outcome.value for outcome in jobs("sync")["two_async"])
    assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert plain_scores("fused_adam", first["weights"])["accuracy"] > 0.8


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_a_checkpoint_moves_from_the_gpu_to_the_cpu_and_back(jobs, cluster):
    for outcome in jobs(cluster)["travel"]:
        assert [leg["left_on"] for leg in outcome.value] == [{GPU}, {"cpu"}, {GPU}]
        assert [len(leg["reasons"]) for leg in outcome.value] == [3, 3, 3]
        assert_close(outcome.value[-1]["weights"], plain("fused_adam"), **ROUNDING)


def test_a_killed_worker_leaves_the_result_unchanged(jobs, folder):
    survivor, restarted = jobs("killed")
    assert (folder / "died").exists()
    assert_close(survivor["weights"], plain("fused_adam"), **ROUNDING)
    assert_close(restarted["weights"], survivor["weights"], rtol=0, atol=0)


def test_a_missing_gpu_is_an_error_that_names_it():
    missing = f"cuda:{torch.cuda.device_count()}"
    with pytest.raises(paceline.UsageError, match=missing):
        paceline.Session(on_gpu.mlp(), device=missing)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_workers_with_a_gpu_each_give_the_weights_of_plain_pytorch():
    names = [name for name in FULL if name != "compiled"]
    for name, outcomes in launch_cases({name: partial(train, name) for name in names}, workers=2).items():
        assert [outcome.value["device"].index for outcome in outcomes] == [0, 1]
        for outcome in outcomes:
            assert_close(outcome.value["weights"], plain(name, 2), **ROUNDING)
