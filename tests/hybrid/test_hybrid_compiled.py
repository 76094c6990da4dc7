"""Compiled blocks under Hybrid. The oracle is plain PyTorch in one process, with nothing compiled."""

import re
import shutil
from functools import partial

import pytest
from torch.testing import assert_close

from cutting.compiling import Block, Borrowing, Hooked, Stack, Widening, in_session, refusal
from cutting.in_turn import assert_same, plain
from maths.jobs import Job, Layout
from paceline import Hybrid

pytestmark = pytest.mark.timeout(600)
ONE_GRAPH = {"fullgraph": True}
SHARD = Hybrid(shard=True)
# The model, the strategy, how its blocks are compiled, and the options of `in_session`.
QUICK = {
    "shard": (Stack, Hybrid(shard="*.mlp"), "wrapped", ONE_GRAPH),
    "stages": (Stack, Hybrid(stages=2, recompute=True), "in place", ONE_GRAPH),
    "split": (Stack, Hybrid(split="*.mlp"), "wrapped", {}),
}
TWO = {
    "shard in place": (Stack, SHARD, "in place", ONE_GRAPH),
    "shard a forward": (Stack, SHARD, "forward", ONE_GRAPH),
    "shard, recompute and offload": (Stack, Hybrid(shard=Block, recompute="*.mlp", offload=True), "wrapped", ONE_GRAPH),
    "offload": (Stack, Hybrid(offload=True), "in place", ONE_GRAPH),
    "recompute": (Stack, Hybrid(recompute=True), "in place", ONE_GRAPH),
    "stages by name": (Stack, Hybrid(stages="layers.2"), "wrapped", ONE_GRAPH),
    "unequal micro-batches": (
        Stack,
        Hybrid(stages=2, recompute=True, schedule="gpipe"),
        "wrapped",
        {"micro_batches": 3},
    ),
    "split in place": (Stack, Hybrid(split="*.mlp", recompute=True), "in place", {}),
    "split outputs": (Widening, Hybrid(split="layers"), "in place", {}),
    "hooks in stages": (Hooked, Hybrid(stages=2), "in place", {}),
    "hooks in wrapped stages": (Hooked, Hybrid(stages=2), "wrapped", {}),
    "hooks in shards": (Hooked, SHARD, "in place", {}),
    "a weight of another block": (Borrowing, SHARD, "wrapped", {}),
    "inductor": (Stack, SHARD, "in place", {"backend": "inductor", **ONE_GRAPH}),
}
FOUR = {
    "stages and shard": (Stack, Hybrid(stages=2, shard=True, recompute=True), "wrapped", ONE_GRAPH),
    "split and shard": (Stack, Hybrid(split="*.mlp", split_size=2, shard=True), "in place", {}),
    "stages and split": (Stack, Hybrid(stages=2, split="*.mlp"), "wrapped", {}),
}
if not shutil.which("g++"):
    del TWO["inductor"]
REFUSED = {
    "whole": (SHARD, "whole", {}, "torch.compile has wrapped as a whole.*compile its blocks"),
    "stage inside": (Hybrid(stages="layers.1.mlp"), "wrapped", {}, r"start inside layers\.1, .* compiled"),
    "one graph": (Hybrid(split="*.mlp"), "in place", ONE_GRAPH, r"layers\.0 is compiled with fullgraph=True"),
}
JOBS = {"quick": (2, QUICK), "two": (2, TWO), "four": (4, FOUR)}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    jobs = {}

    def run(key):
        workers, table = JOBS[key]
        cases = {name: partial(in_session, build=c[0], strategy=c[1], way=c[2], **c[3]) for name, c in table.items()}
        if key == "quick":
            cases |= {name: partial(refusal, strategy=c[0], way=c[1], **c[2]) for name, c in REFUSED.items()}
        if key not in jobs:
            jobs[key] = Job(Layout(workers), cases, tmp_path_factory.mktemp("compiled"))
        return jobs[key]

    return run


@pytest.mark.parametrize(
    ("key", "case"),
    [pytest.param(key, case, marks=[pytest.mark.slow] * (key != "quick")) for key in JOBS for case in JOBS[key][1]],
)
def test_compiled_blocks_give_one_processs_weights_and_are_compiled_once(job, key, case):
    workers, table = JOBS[key]
    build, _, _, options = table[case]
    results, expected = job(key).results(case), plain(build, workers, options.get("micro_batches", 1))
    assert_same(results, expected)
    assert_close(results[0]["saved"], expected["weights"], rtol=0, atol=1e-7)
    for result in results if "backend" not in options else ():
        graphs, runs = zip(*result["counts"][:3], strict=True)
        assert 0 < graphs[0] == graphs[1] == graphs[2]
        assert runs[2] - runs[1] == runs[1] - runs[0] > 0
        assert result["stays compiled"]
        if options.get("fullgraph"):
            assert graphs[0] == 1
            assert {"layer_norm", "linear", "gelu", "tanh"} <= result["graphs"][0]
        elif build is Stack:
            assert {"layer_norm", "tanh"} <= set().union(*result["graphs"][: graphs[0]])


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_compiled_is_refused_by_name(job, case):
    for text in job("quick").results(case):
        assert re.search(REFUSED[case][3], text)
