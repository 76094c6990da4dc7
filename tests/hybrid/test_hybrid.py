"""All that surrounds a step under Hybrid: batches by hand, scores, checkpoints, the meta device, errors and deaths."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import paceline
from cutting import lifecycle, models
from cutting.training import plain, plain_loss, plain_step, prepared, state_of
from launching.commands import PACELINE, Command
from maths.jobs import Job, Layout
from paceline import Hybrid
from paceline.hybrid.stage import schedule

pytestmark = pytest.mark.timeout(400)
close = partial(assert_close, atol=1e-5, rtol=1e-5)
PLANS = {"stages": Hybrid(stages=2), "split": Hybrid(split="head"), "shard": Hybrid(shard=True)}
HALVES = {"bf16": Hybrid(split=("blocks", "head")), "fp16": Hybrid(stages=2)}
ONE_OF_A_KIND = (
    "traffic moving meta_inits warm_meta_init meta_pipeline statistics not_finite too_large listeners refusals"
)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    cases = {name: getattr(lifecycle, name) for name in ONE_OF_A_KIND.split()}
    for name, plan in PLANS.items():
        cases[f"by hand {name}"] = partial(lifecycle.by_hand, strategy=plan)
        cases[f"handled {name}"] = partial(lifecycle.handled, strategy=plan)
        cases[f"scores {name}"] = partial(lifecycle.scores_and_rows, strategy=plan)
    cases |= {name: partial(lifecycle.half_precision, precision=name, strategy=plan) for name, plan in HALVES.items()}
    return Job(Layout(2), cases, tmp_path_factory.mktemp("hybrid"))


def assert_same_state(result, expected, **tolerance):
    for part in ("weights", "optimizer"):
        close(result[part], expected[part], **tolerance)


@pytest.mark.parametrize("plan", PLANS)
def test_batches_by_hand_are_joined_and_each_worker_gets_its_own_outputs(job, plan):
    model, optimizer, loss, _ = prepared("classifier")
    tops = [[], []]
    for step in range(4):
        batches = [[torch.from_numpy(part) for part in lifecycle.fed(index, step)] for index in range(2 - step // 2)]
        for own, (inputs, _) in zip(tops, batches, strict=False):
            own.append(model(inputs.float()).argmax(1))
        inputs, labels = map(torch.cat, zip(*batches, strict=True))
        plain_step(model, optimizer, loss, inputs.float(), labels.long())
    for result, own in zip(job.results(f"by hand {plan}"), tops, strict=True):
        assert_same_state(result, state_of(model, optimizer))
        close(result["tops"], own)
        assert ("stayed split" in (result["refusal"] or "")) == (plan == "split")


def test_placement_draws_the_layout_and_names_each_piece(job):
    stages, split = (job.results(f"by hand {plan}")[0]["placement"] for plan in ("stages", "split"))
    assert re.search(r"stage 0  \[worker 0\]  stem \.\. blocks\.\d\nstage 1  \[worker 1\]  .*head\n", str(stages))
    assert (stages.parameters["stem.weight"], stages.parameters["head.bias"]) == (["worker 0"], ["worker 1"])
    assert "[worker 0 | worker 1]\nsplit inside each [ ]: head" in str(split)
    assert split.parameters["head.weight"] == ["worker 0 (rows 0:2050)", "worker 1 (rows 2050:4099)"]
    assert split.parameters["stem.weight"] == ["every worker"]


@pytest.mark.parametrize("plan", PLANS)
def test_scores_predictions_and_weights_are_the_whole_models_whoever_asks(job, plan):
    model, _, loss, loader = prepared("classifier")
    inputs, labels = loader.dataset.tensors
    logits = model(inputs).detach()
    labels[::2] = logits.argmax(1)[::2]
    scores = {f"top{k}": (logits.topk(k).indices == labels[:, None]).any(1).float().mean().item() for k in (1, 3)}
    scores["loss"] = loss(logits, labels).item()
    chief, other = job.results(f"scores {plan}")
    for result in (chief, other):
        close(result["scores"], scores)
        close(result["first"], {name: scores[name] for name in ("loss", "top1")})
    close((torch.stack(chief["logits"]), torch.stack(chief["classes"])), (logits, logits.argmax(1)))
    close((other["alone"], other["called"], other["logits"]), (scores["loss"], logits[:3], []))
    close([other["state"], other["own state"]], [dict(model.state_dict())] * 2, atol=0, rtol=0)


@pytest.mark.parametrize("plan", PLANS)
def test_a_script_never_takes_a_piece_of_a_weight_for_the_whole(job, plan):
    model = prepared("tower")[0]
    expected = {name: (value * 2).clamp(-0.1, 0.1) for name, value in model.state_dict().items()}
    for weights, (copying, saving, reading), classes in job.results(f"handled {plan}"):
        close(weights, expected)
        assert "cannot be copied" in copying and "Use session.save()" in saving and classes == {nn.Parameter}
        if plan == "stages":
            assert "which has none of it, cannot read it" in reading
        else:
            close(reading, [expected[name].sum() for name, _ in model.named_parameters()])


def test_a_split_classifier_never_sends_its_logits(job):
    half_of_one_batchs_logits = 64 * models.CLASSES * 4 / 2
    assert all(0 < sent < half_of_one_batchs_logits / 10 for sent in job.results("traffic"))


def test_a_checkpoint_moves_between_layouts_and_to_other_strategies(job):
    epochs = len(lifecycle.MOVES)
    for result in job.results("moving"):
        assert result["step"] == 3 * epochs
        assert_same_state(result, plain("tower", "adam", epochs))
    run = job.folder / "moving" / "run"
    close(paceline.load_weights(run), plain("tower", "adam", epochs)["weights"])
    best = min(range(1, epochs + 1), key=lambda count: plain("tower", "adam", count)["loss"])
    close(paceline.load_weights(run / "best" / "eval"), plain("tower", "adam", best)["weights"])


def test_a_meta_model_gets_its_own_initializers_values_under_every_layout(job):
    ordinary = models.gpt2().state_dict()
    for first, *others in job.results("meta_inits"):
        for other in [first, *others]:
            close([other["first"], other["weights"]], [first["first"]] * 2, atol=0, rtol=0)
            assert {state["sum"].unique().item() for state in other["optimizer"].values()} == {0.5}
        for name, value in first["first"].items():  # GPT-2 scales its output projections down.
            close((value.mean(), value.std()), (ordinary[name].mean(), ordinary[name].std()), atol=0.004, rtol=0)
        assert not torch.equal(*(first["first"][f"transformer.h.{n}.mlp.c_fc.weight"] for n in (0, 1)))


def test_a_meta_model_is_warm_started_and_the_rest_initialized(job):
    for warm, fresh in job.results("warm_meta_init"):
        expected = dict(prepared("tower")[0].state_dict()) | {k: v for k, v in fresh["first"].items() if "head" in k}
        expected["stem.weight"][0] = fresh["first"]["stem.weight"][0]
        close(warm["weights"], expected, atol=0, rtol=0)


def test_a_meta_pipeline_is_evaluated_and_then_trained(job):
    for result in job.results("meta_pipeline"):
        model, optimizer, loss, loader = prepared("tower")
        model.load_state_dict(result["first"])
        close(result["score"], plain_loss(model, loss, loader))
        for batch in loader:
            plain_step(model, optimizer, loss, *batch)
        assert_same_state(result, state_of(model, optimizer))


def test_running_statistics_are_averaged_and_counted_once(job):
    model, _, _, loader = prepared("convolutions")
    mean = 0.1 * model[0](loader.dataset[:8][0]).mean((0, 2, 3))
    for buffers in job.results("statistics"):
        close((buffers["running_mean"], buffers["num_batches_tracked"].item()), (mean, 1))


@pytest.mark.parametrize("precision", HALVES)
def test_half_precision_stays_near_full_precision(job, precision):
    for result in job.results(precision):
        steps, (model, optimizer, loss, loader) = result["step"], prepared("tower")
        for batch in ([*loader] * 2)[6 - steps :]:  # The loss scale starts too high, and skips the first.
            plain_step(model, optimizer, loss, *batch)
        assert steps >= 4
        close(result["weights"], dict(model.state_dict()), atol=2e-3, rtol=0)
        assert not torch.equal(result["weights"]["head.weight"], model.head.weight)


def test_a_batch_that_is_not_finite_is_skipped_on_every_stage(job):
    for result in job.results("not_finite"):
        assert result["reason"] == "nonfinite"
        assert_same_state(result, plain("tower"))


def test_a_model_that_does_not_fit_is_left_to_the_chief_and_the_checkpoint(job):
    assert job.results("too_large", warning="does not fit") == [{"cpu"}, {"meta"}]
    close(paceline.load_weights(job.folder / "too_large"), plain("tower")["weights"])


def test_the_groups_listen_on_loopback_and_end_with_the_session(job):
    assert job.results("listeners") == [({"127.0.0.1"}, False)] * 2


@pytest.mark.parametrize(
    ("case", "text"),
    {
        "pattern": r"split has 'haed', which matches no module.*: head",
        "layout": r"2 workers cannot be arranged as 2 stages and a 2-way split.*stages=1, split_size=2; stages=2,",
        "one block": "cannot be cut into 2 stages",
        "no layer": r"blocks\.0\.norm \(LayerNorm\) cannot be split 2 ways",
        "compiled": "cannot cut a model that torch.compile has wrapped",
        "loose weights": "Most weights are used outside their blocks",
        "optimizer": "Adafactor may need the whole of stem.weight",
        "inside": "would start inside blocks.1, which has to stay whole",
        "side channel": "No stage can start at last, as an earlier module passes on a tensor.* that first keeps",
        "never called": "at unused, as the forward pass does not call it. Stages can start at blocks.0, blocks.1",
        "other order": "called head where that of the first batch called blocks.0",
        "update": r"Use session\.step",
        "one worker": r"Only worker 0 called a cut layer or read a cut weight, blocks\.0\.up",
    }.items(),
)
def test_what_cannot_work_is_refused_by_name_on_every_worker(job, case, text):
    for refusals in job.results("refusals"):
        assert re.search(text, refusals[case])


def test_options_are_read_as_people_type_them():
    assert Hybrid(shard_size=" 2") == Hybrid(shard=True, shard_size=2)
    with pytest.raises(paceline.UsageError, match="`shard` is False"):
        Hybrid(shard_size=2, shard=False)
    typed = paceline.strategies.choose(" Hybrid: Stages=2, split = *.attn, *.Mlp, Shard, schedule=GPipe,", "", 0)
    assert typed == Hybrid(stages="2", split=["*.attn", " *.Mlp"], shard=True, schedule="gpipe")
    assert str(typed) == "hybrid:stages=2,split=*.attn+*.Mlp,shard=True,schedule=gpipe"
    assert str(Hybrid(recompute=nn.Linear)) == "hybrid:recompute=Linear"
    for options in (
        {"stages": 0},
        {"split": 2},
        {"split_size": 2},
        {"shard": "1"},
        {"split": "2"},
        {"schedule": "zigzag"},
    ):
        with pytest.raises(paceline.UsageError, match=next(iter(options))):
            Hybrid(**options)


def test_a_meta_weight_that_nothing_initializes_is_named():
    with torch.device("meta"):
        model = nn.Sequential(nn.ParameterDict({"lonely": nn.Parameter(torch.ones(3))}))
    with pytest.raises(paceline.UsageError, match=r"0\.lonely is on the meta device, and nothing initializes it"):
        paceline.Session(model, strategy=Hybrid())


def test_recomputing_keeps_fewer_activations_and_the_same_dropout():
    def saved_and_weights(strategy):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 64), nn.Dropout(), nn.Linear(64, 8)) for _ in range(3)))
        saved = []
        with (
            paceline.Session(model, torch.optim.SGD(model.parameters(), 0.1), F.mse_loss, strategy=strategy) as session,
            torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t),
        ):
            session.step(torch.ones(100, 8), torch.zeros(100, 8))
        return sum(saved), model.state_dict(), [vars(module).get("forward") for module in model.modules()]

    ours, theirs = saved_and_weights(Hybrid(recompute=["0", "1", "2"])), saved_and_weights(None)
    assert ours[0] < theirs[0] / 4
    close(ours[1:], theirs[1:])


@pytest.mark.parametrize(("kind", "most"), [("1f1b", 3), ("gpipe", 8)])
def test_a_schedule_bounds_the_micro_batches_in_flight(kind, most):
    passes = list(schedule(kind, 2, 8))
    assert [n for forward, n in passes if forward] == [n for forward, n in passes if not forward] == list(range(8))
    assert torch.tensor([1 if forward else -1 for forward, _ in passes]).cumsum(0).max() == most


@pytest.mark.parametrize(
    ("flags", "faults"),
    [
        pytest.param(["--workers", 2, "--strategy", "hybrid:stages=2"], ["1:7:SIGKILL"], marks=pytest.mark.slow),
        pytest.param(
            ["--workers", 2, "--strategy", "hybrid:shard=true", "--lease", 2], ["1:4:SIGSTOP"], marks=pytest.mark.slow
        ),
        pytest.param(
            ["--workers", 4, "--strategy", "hybrid:split=blocks,split_size=2,shard=true", "--max-restarts", 1],
            ["0:1:SIGKILL", "3:9:SIGKILL"],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["a stage is killed", "a shard is frozen", "the chief and another are killed"],
)
def test_a_death_restarts_every_worker_with_the_same_result(tmp_path, flags, faults):
    command = Command([*PACELINE, "run", *flags, Path(lifecycle.__file__).with_name("train.py"), tmp_path, *faults])
    try:
        assert command.finish() == 0
    finally:
        command.close()
    assert all((tmp_path / fault).exists() for fault in faults)
    assert all(f"worker {index}: {len(faults)}" in command.output for index in range(flags[1]))
    assert "Resuming at step" in command.output
    for index in range(flags[1]):
        result, expected = torch.load(tmp_path / f"result-{index}"), plain("tower", "adam", 4)
        assert_same_state(result, expected)
        close(result["loss"], expected["loss"])
