"""Asynchronous training and backup workers, on real servers, against recordings of TensorFlow."""

import json
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import paceline
from maths import stragglers
from maths.jobs import Job, Layout
from maths.replay import replay

RECORDED = {
    case["name"]: case
    for file in ("async_ps.json", "sync_replicas.json")
    for case in json.loads((Path(__file__).parents[1] / "support" / "data" / file).read_text())["cases"]
}
LEFT_OUT = {
    "duplicate_rows_momentum": "PyTorch's SGD goes on moving the rows that a sparse gradient lacks.",
    "constant_2_of_2": "Spare tokens make TensorFlow drop fresh gradients.",
    "constant_2_of_3": "Spare tokens make TensorFlow drop fresh gradients.",
    "sparse_duplicates_raw": "A quirk: TensorFlow averages unsorted and repeated rows only in part.",
    "one_worker_counts_twice": "A quirk: a spare token lets one worker fill a whole update.",
}
REPLAYED = {name: case for name, case in RECORDED.items() if name not in LEFT_OUT}
# The strategy, and what becomes of a gradient that is four or more updates late.
STRAGGLING = {
    "async": (paceline.Async(), None),
    "bounded_staleness": (paceline.Async(max_staleness=2), "stale"),
    "backup_workers": (paceline.SyncReplicas(replicas_to_aggregate=2), "stale"),
}
LIMITS = (0, 2)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    @cache
    def run(workers):
        cases = {name: partial(replay, case) for name, case in REPLAYED.items() if case["workers"] == workers}
        if workers == 2:
            cases |= {f"limit_{limit}": partial(stragglers.fall_behind, limit) for limit in LIMITS}
        else:
            cases |= {name: partial(stragglers.straggle, how, 4) for name, (how, _) in STRAGGLING.items()}
        return Job(Layout(workers, 2), cases, tmp_path_factory.mktemp("reference"))

    return run


def test_only_quirks_spare_tokens_and_other_optimizers_are_left_out():
    assert set(LEFT_OUT) == {
        name
        for name, case in RECORDED.items()
        if case["quirk"] or case["params"].get("initial_tokens") or case["torch"].startswith("Differs")
    }


@pytest.mark.parametrize("name", REPLAYED)
def test_the_servers_go_through_the_values_that_tensorflow_recorded(job, name):
    case = REPLAYED[name]
    results = job(case["workers"]).results(name)
    for number, event in enumerate(case["events"]):
        if event["op"] == "compute":
            continue
        (worker,), expected = event["workers"], {"accepted": event.get("accepted", True)}
        weights = {variable: torch.tensor(value) for variable, value in event["server"].items()}
        if worker not in event.get("blocked", ()):
            expected |= {"global_step": event["global_step"], "server": weights}
        assert_close({number: results[worker][0][number]}, {number: expected}, rtol=0, atol=1e-5)
    for _, final in results:
        assert_close(final, weights, rtol=0, atol=1e-5)


@pytest.mark.parametrize("limit", LIMITS)
def test_a_gradient_is_dropped_only_when_it_is_older_than_max_staleness(job, limit):
    (prompt, weight), (late, same_weight) = job(2).results(f"limit_{limit}")
    assert prompt == [None] * 6
    assert late == [None if age <= limit else "stale" for age in range(4)]
    assert weight == same_weight == -6 - 100 * (limit + 1)


@pytest.mark.parametrize("name", STRAGGLING)
def test_with_a_slow_worker_each_example_is_in_exactly_one_update(job, name):
    results = job(3).results(name)
    assert results[-1][0][0][1] == STRAGGLING[name][1]

    updates = defaultdict(list)
    for numbers, reason, step in (step for steps, _, _ in results for step in steps):
        if reason is None:
            updates[step] += numbers
    assert sorted(number for numbers in updates.values() for number in numbers) == [*range(stragglers.EXAMPLES)]
    assert max(map(len, updates.values())) == stragglers.BATCH_SIZE

    expected = torch.zeros(stragglers.EXAMPLES, dtype=torch.float64)
    for numbers in updates.values():
        expected[numbers] = -1 / len(numbers)
    for _, tally, global_step in results:
        assert_close(tally, expected)
        assert global_step == len(updates)


@pytest.mark.parametrize("workers", [2, 3])
def test_the_job_ends_by_itself(job, workers):
    assert job(workers).failure is None
