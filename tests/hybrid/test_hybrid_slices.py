"""Models whose result depends on the slices, under Hybrid. The oracle is plain PyTorch that runs them in turn."""

from functools import partial

import pytest
import torch

from cutting import extras, overlap, paths
from cutting.in_turn import assert_same, in_session, plain, prepared
from faults.plan import At
from maths.jobs import Job, Layout
from paceline import Hybrid
from slicing import oracle
from slicing.job import SlicedJob

pytestmark = pytest.mark.timeout(600)
SHARD = Hybrid(shard=True)
BRANCHES = ("*.router", "*.branches")
STAGES = Hybrid(stages=2)
EXTRAS = (extras.InAttributes, extras.Sometimes, extras.InContainers, extras.InATotal, extras.InAnArgument)
THOROUGH = {"micro_batches": 2, "evaluates": True}
# The model, the strategy, and the options of `in_session`.
TWO = {
    "drawn layers": (paths.Drawn, SHARD, {}),
    "drawn layers in micro-batches": (paths.Drawn, SHARD, {"micro_batches": 2, "slices": 3}),
    "drawn layers by update": (paths.Drawn, SHARD, {"by_update": True, "slices": 3}),
    "drawn layers without a forward": (paths.Wandering, SHARD, {"by_update": True, "slices": 3}),
    "drawn layers recomputed": (paths.Drawn, Hybrid(shard=True, recompute=True, offload=True), {}),
    "drawn layers recomputed inside": (paths.Drawn, Hybrid(shard=True, recompute="layers.*.0"), {}),
    "the model's own checkpointing": (paths.Checkpointing, SHARD, {}),
    "early exits": (paths.Exiting, SHARD, {"evaluates": True}),
    "routing between sharded modules": (paths.Routed, Hybrid(shard=BRANCHES, recompute=True), {"evaluates": True}),
    "routing inside a sharded module": (paths.Routed, SHARD, {}),
    "drawn layers before a split head": (paths.Drawn, Hybrid(split="head"), {}),
    "dropout in stages": (paths.Noisy, Hybrid(stages=2, recompute=True), {"slices": 3}),
    "a gradient penalty": (paths.Penalized, SHARD, {}),
    **{f"{build.__name__} in stages": (build, STAGES, THOROUGH) for build in EXTRAS},
    **{f"{build.__name__} recomputed": (build, Hybrid(stages=2, recompute=True), {}) for build in EXTRAS},
    **{f"{build.__name__} sharded": (build, Hybrid(shard=True, recompute=True), {}) for build in EXTRAS},
}
FOUR = {
    "drawn layers": (paths.Drawn, Hybrid(shard=True, recompute=True), {}),
    "drawn layers without a forward": (paths.Wandering, SHARD, {"by_update": True, "slices": 6}),
    "drawn layers before a split head": (paths.Drawn, Hybrid(shard=True, split="head", split_size=2), {}),
    "a clamp of a prefetched weight": (overlap.Clamping, Hybrid(shard=True, split="head", split_size=2), {}),
    "routing in stages": (paths.Routed, Hybrid(stages=2, shard=BRANCHES), {"evaluates": True, "micro_batches": 2}),
    "routing in gpipe": (paths.Routed, Hybrid(stages=2, shard=BRANCHES, schedule="gpipe"), {"slices": 5}),
    **{f"{build.__name__} in four stages": (build, Hybrid(stages=4, schedule="gpipe"), THOROUGH) for build in EXTRAS},
    "InAttributes in split stages": (extras.InAttributes, Hybrid(stages=2, split="*.branches"), THOROUGH),
    "Mixtral in four stages": (extras.Mixtral, Hybrid(stages=4), THOROUGH),
    "Mixtral in sharded stages": (extras.Mixtral, Hybrid(stages=2, shard=True, recompute=True), THOROUGH),
}
CASES = {2: TWO, 4: FOUR}
OTHERS = {
    2: {
        "whole weights": paths.most_whole_weights,
        "unlike splits": paths.unlike_splits,
        "own terms": extras.own_terms,
        "under way": overlap.under_way,
    },
    4: {"unlike splits": partial(paths.unlike_splits, split_size=2, shard=True)},
}
MARKS = {2: [], 4: [pytest.mark.slow]}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    jobs = {}

    def run(workers):
        cases = {name: partial(in_session, build=c[0], strategy=c[1], **c[2]) for name, c in CASES[workers].items()}
        if workers not in jobs:
            jobs[workers] = Job(Layout(workers), cases | OTHERS[workers], tmp_path_factory.mktemp("hybrid"))
        return jobs[workers]

    return run


@pytest.mark.parametrize(
    ("workers", "case"),
    [pytest.param(workers, case, marks=MARKS[workers]) for workers in CASES for case in CASES[workers]],
)
def test_a_layout_gives_the_weights_of_one_process_with_the_same_slices(job, workers, case):
    build, _, options = CASES[workers][case]
    shared = {name: options[name] for name in ("micro_batches", "evaluates") if name in options}
    assert_same(job(workers).results(case), plain(build, options.get("slices", workers), **shared))


def test_after_a_pipelines_step_the_attributes_hold_the_terms_of_a_workers_own_examples(job):
    model, _, (inputs, _) = prepared(extras.InContainers)
    for index, (first, second) in enumerate(job(2).results("own terms")):
        model.through(inputs[index::2])
        torch.testing.assert_close(first, torch.stack(model.terms[-4:]))
        assert len(second) == 4


@pytest.mark.parametrize(
    ("workers", "strategy"),
    [
        pytest.param(3, "shard=true", marks=pytest.mark.slow),
        pytest.param(3, "recompute=true", marks=pytest.mark.slow),
        pytest.param(4, "shard=true,recompute=true", marks=pytest.mark.slow),
        pytest.param(4, "stages=2", marks=pytest.mark.slow),
        pytest.param(4, "stages=2,shard=true", marks=pytest.mark.slow),
        pytest.param(4, "split=Linear,split_size=2", marks=pytest.mark.slow),
        (2, "shard=true"),
    ],
)
def test_four_slices_with_dropout_and_a_kill_end_with_the_undisturbed_weights(tmp_path, workers, strategy):
    flags = ["--workers", str(workers), "--slices", "4", "--strategy", f"hybrid:{strategy}"]
    options = {"script": "classify", "form": "step", "largest": 6, "pause": 0, "epochs": 2, "save_every": 3}
    job = SlicedJob(tmp_path).run(flags, [At(8, "SIGKILL", worker=1)], timeout=400, **options)
    job.assert_ends_with(oracle.plain("images", 4, epochs=2), workers)
    has_replicas = "shard" not in strategy
    assert ("Resuming at step" in job.output) != has_replicas


def test_only_one_blocks_weights_are_whole_at_a_time(job):
    assert job(2).results("whole weights") == [[1] * 12] * 2


def test_while_a_block_computes_the_next_weights_and_the_last_gradients_are_under_way(job):
    for _, second_step in job(2).results("under way"):
        assert second_step == [
            ("forward", 0, {("weights", 1)}),
            ("forward", 1, {("weights", 2)}),
            ("forward", 2, {("weights", 3)}),
            ("forward", 3, set()),
            ("backward", 3, {("weights", 2)}),
            ("backward", 2, {("weights", 1), ("gradients", 3)}),
            ("backward", 1, {("weights", 0), ("gradients", 2)}),
            ("backward", 0, {("gradients", 1)}),
            ("end", None, set()),
        ]


@pytest.mark.parametrize("workers", [pytest.param(workers, marks=MARKS[workers]) for workers in CASES])
def test_different_paths_through_split_layers_are_refused_by_name(job, workers):
    for other_layers, fewer_layers in job(workers).results("unlike splits"):
        assert "worker 0 is at layers.0.0, worker 1 is at layers.2.0" in other_layers
        assert "worker 0 is at layers.2.0, worker 1 is at layers.1.4" in fewer_layers
