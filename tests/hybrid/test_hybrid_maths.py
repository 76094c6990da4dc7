"""Each part of Hybrid, and their pairs, against plain PyTorch in one process."""

from functools import partial

import pytest

from cutting.training import assert_equals_plain, in_session, plain
from maths.jobs import Job, Layout
from paceline import Hybrid

GPT2_LAYERS = ("*.attn", "*.mlp", "lm_head")
# The problem, the strategy, the largest share of the weights that a worker may hold, and the Session's options.
ALONE = {
    "cuts are ignored": ("tower", Hybrid(stages=2, split="head", recompute=True), 1, {}),
    "offload": ("tower", Hybrid(offload=True), 1, {"optimizer": "adam"}),
    "offload by update": ("gpt2", Hybrid(offload=True, recompute="GPT2Block"), 1, {"by_update": True}),
}
TWO = {
    "stages by cost": ("tower", Hybrid(stages=2), 0.6, {"micro_batches": 2, "optimizer": "adam"}),
    "stages by name": ("tower", Hybrid(stages="blocks.3", schedule="gpipe"), 0.8, {"accumulate": 2}),
    "a stage inside a block": ("tower", Hybrid(stages="blocks.2.down"), 0.7, {}),
    "stages of convolutions": ("convolutions", Hybrid(stages=["4"]), 0.8, {}),
    "split blocks": ("tower", Hybrid(split="blocks"), 0.65, {"optimizer": "adam"}),
    "split by update": ("classifier", Hybrid(split=("head", "Residual")), 0.55, {"by_update": True}),
    "split classifier": ("classifier", Hybrid(split="head"), 0.55, {"micro_batches": 2}),
    "split experts": ("mixture", Hybrid(split="*.experts"), 0.7, {"optimizer": "adam"}),
    "split attention and words": ("encoder", Hybrid(split=("words", "encoder")), 0.6, {}),
    "shard": ("tower", Hybrid(shard=True), 0.55, {"optimizer": "adam", "micro_batches": 2}),
    "shard by update": ("tower", Hybrid(shard="blocks", recompute="*.up"), 0.6, {"by_update": True}),
    "shard experts": ("mixture", Hybrid(shard=True, offload=True), 0.6, {"optimizer": "adam"}),
    "shard beside a sparse table": ("encoder", Hybrid(shard=True), 0.65, {}),
    "unruly stages": ("unruly", Hybrid(stages="rnn"), 1, {}),
    "unruly split": ("unruly", Hybrid(split=("words", "places")), 0.8, {}),
    "unruly shard": ("unruly", Hybrid(shard=True), 0.6, {"by_update": True}),
    "penalized split": ("penalized", Hybrid(split="blocks"), 0.65, {}),
    "recompute": ("convolutions", Hybrid(recompute=True), 1, {}),
    "gpt2 stages": ("gpt2", Hybrid(stages=2, recompute=True), 0.6, {"micro_batches": 2}),
    "gpt2 split": ("gpt2-shifted", Hybrid(split=GPT2_LAYERS, recompute="*.mlp"), 0.6, {}),
    "gpt2 shard": ("gpt2", Hybrid(shard=True), 0.55, {}),
    "mixtral split": ("mixtral", Hybrid(split="model.layers"), 0.65, {}),
}
FOUR = {
    "pipeline x replicate": ("tower", Hybrid(stages=2), 0.6, {}),
    "split x replicate": ("classifier", Hybrid(split="head", split_size=2), 0.55, {}),
    "pipeline x split": ("classifier", Hybrid(stages="blocks.2", split=("blocks", "head")), 0.55, {}),
    "four stages": ("tower", Hybrid(stages=4), 0.4, {"micro_batches": 2}),
    "pipeline x shard": ("tower", Hybrid(stages=2, shard=True), 0.35, {"optimizer": "adam"}),
    "split x shard": ("classifier", Hybrid(split=("blocks", "head"), split_size=2, shard=True), 0.3, {}),
    "unruly split x shard": ("unruly", Hybrid(split=("words", "places"), split_size=2, shard=True), 0.45, {}),
    "experts four ways": ("mixture", Hybrid(split="*.experts"), 0.55, {}),
}
GPT2_PAIRS = {
    "pipeline x replicate": Hybrid(stages=2),
    "split x replicate": Hybrid(split=GPT2_LAYERS, split_size=2),
    "pipeline x split": Hybrid(stages=2, split=GPT2_LAYERS),
}
RESNET_PARTS = {
    "stages": Hybrid(stages=2),
    "split": Hybrid(split="classifier"),
    "shard": Hybrid(shard=True),
    "recompute and offload": Hybrid(recompute=True, offload=True),
}
RESNET_PAIRS = {
    "pipeline x replicate": Hybrid(stages=2),
    "split x replicate": Hybrid(split="classifier", split_size=2),
    "pipeline x split": Hybrid(stages="resnet.encoder.stages.3", split="classifier"),
}
ONCE = {"epochs": 1}
JOBS = {
    "alone": (0, ALONE),
    "two": (2, TWO),
    "four": (4, FOUR),
    "two slow": (2, {f"resnet50 {name}": ("resnet50", plan, 1, ONCE) for name, plan in RESNET_PARTS.items()}),
    "four slow": (
        4,
        {f"gpt2 {name}": ("gpt2", plan, 0.6, {"micro_batches": 2}) for name, plan in GPT2_PAIRS.items()}
        | {f"resnet50 {name}": ("resnet50", plan, 0.9, ONCE) for name, plan in RESNET_PAIRS.items()},
    ),
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    jobs = {}

    def run(key):
        workers, cases = JOBS[key]
        runs = {name: partial(in_session, name=c[0], strategy=c[1], **c[3]) for name, c in cases.items()}
        if key not in jobs:
            jobs[key] = Job(Layout(workers), runs, tmp_path_factory.mktemp("hybrid"))
        return jobs[key]

    return run


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("key", "case"),
    [pytest.param(key, case, marks=[pytest.mark.slow] * ("slow" in key)) for key in JOBS for case in JOBS[key][1]],
)
def test_a_layout_equals_plain_pytorch_and_holds_only_its_part(job, key, case):
    problem, _, largest_share, options = JOBS[key][1][case]
    results = job(key).results(case)
    expected = plain(problem, **{name: options[name] for name in ("optimizer", "epochs") if name in options})
    assert_equals_plain(results, expected)
    assert max(result["held"] for result in results) <= largest_share
