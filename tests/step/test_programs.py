"""Whole training programs, on two workers and a server, against the same programs in plain PyTorch."""

import re
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from transformers import GPT2LMHeadModel

import paceline
from programs import classifiers, generators
from programs.classifiers import REMEDIED, UNSOUND
from programs.runner import launch_cases, weights_of

SYNCHRONOUS = ["sync", "allreduce"]
NEW_WORK = {"nothing": [], "step": ["begin", 2], "evaluate": ["begin", "own"], "predict": ["begin", "predict"]}
ROUNDING = {"rtol": 1e-4, "atol": 1e-5}
each_strategy = pytest.mark.parametrize("strategy", SYNCHRONOUS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("programs")


@pytest.fixture(scope="module", autouse=True)
def on_the_cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(scope="module")
def ran(folder, on_the_cpu):
    """Each case's outcome on each worker."""
    cases = {"plateau": classifiers.plateau_as_scheduler, "labels": generators.labels_without_a_loss}
    for strategy in SYNCHRONOUS:
        here = folder / strategy
        cases |= {
            ("everyday", strategy): partial(classifiers.everyday, strategy, here / "everyday"),
            ("modes", strategy): partial(classifiers.modes, strategy),
            ("short", strategy): partial(classifiers.short_batch, strategy),
            ("language", strategy): partial(generators.language_model, strategy, here),
            ("gan", strategy): partial(generators.gan, strategy, here / "gan"),
            ("rows", strategy): partial(classifiers.some_rows, strategy, 5, micro_batches=3),
            ("by hand", strategy): partial(classifiers.by_hand, strategy),
            ("same seed", strategy): partial(classifiers.by_hand, strategy, same_seed=True),
        }
        for then in NEW_WORK:
            marker = folder / f"closing-{strategy}-{then}"
            cases["late", strategy, then] = partial(classifiers.late_for_the_last_evaluation, strategy, marker, then)
    for strategy in [*SYNCHRONOUS, "async"]:
        for through_data in (False, True):
            cases["clamp", strategy, through_data] = partial(classifiers.clamped, strategy, through_data)
    cases |= {("unsound", name): partial(classifiers.with_loss, name) for name in UNSOUND}
    cases |= {("remedied", name): partial(classifiers.with_loss, name, remedied=True) for name in REMEDIED}
    cases["bf16"] = partial(generators.language_model, None, folder / "bf16", "bf16")
    cases["rows", "async"] = partial(classifiers.some_rows, paceline.Async(), 61)
    return launch_cases(cases, workers=2, servers=1)


def quiet(outcomes):
    """The workers' results, from a program that deserves no warning."""
    values = [outcome.value for outcome in outcomes]
    assert [outcome.warnings for outcome in outcomes] == [[]] * len(outcomes)
    return values


def warnings_of(outcomes):
    assert [outcome.failure for outcome in outcomes] == [""] * len(outcomes)
    return [warning for outcome in outcomes for warning in outcome.warnings]


@each_strategy
def test_the_everyday_loop_ends_with_the_plain_weights_average_and_rate(ran, strategy):
    expected, _, _ = classifiers.plain_everyday()
    assert expected["rate"] < 0.1
    for state, _ in quiet(ran["everyday", strategy]):
        assert_close(state, expected, **ROUNDING)


@each_strategy
def test_the_chief_alone_logs_the_loss_and_accuracy_of_all_workers(ran, strategy):
    (_, printed), (_, printed_by_other) = quiet(ran["everyday", strategy])
    _, steps, scores = classifiers.plain_everyday()
    windows = torch.tensor(steps).view(3, 5, 3).sum(1).tolist()
    lines = re.findall(r"^step (\d+)  loss (\S+)  acc (\S+)  .*examples/s$", printed, re.MULTILINE)
    assert [int(step) for step, _, _ in lines] == [5, 10, 15]
    for (_, loss, accuracy), (losses, right, examples) in zip(lines, windows, strict=True):
        assert (float(loss), float(accuracy)) == pytest.approx((losses / 5, right / examples), rel=1e-3)
    assert [float(loss) for loss in re.findall(r"eval: loss (\S+)", printed)] == pytest.approx(scores, 1e-3)
    assert printed_by_other == ""


@each_strategy
@pytest.mark.parametrize("then", NEW_WORK)
def test_a_worker_stands_in_for_a_closing_chief_only_for_what_the_chief_has_not_seen(ran, strategy, then):
    assert [outcome.value for outcome in ran["late", strategy, then]] == [["begin", 1, "shared"], NEW_WORK[then]]


@pytest.mark.slow
@pytest.mark.parametrize("servers", [0, 1])
def test_a_restarted_worker_ends_with_the_survivors_rate_and_average(tmp_path, servers):
    results = paceline.launch(classifiers.everyday, None, tmp_path / "run", tmp_path / "died", servers=servers)
    assert (tmp_path / "died").exists()
    for state, _ in results:
        assert_close(state, classifiers.plain_everyday()[0], **ROUNDING)


def test_a_plateau_scheduler_is_refused_and_sent_to_state(ran):
    for outcome in ran["plateau"]:
        assert re.search(r"UsageError: ReduceLROnPlateau .*state=", outcome.failure)


@each_strategy
def test_modes_change_only_inside_evaluate(ran, strategy):
    frozen_layer, all_eval = (True, False), (False, False)
    for rounds in quiet(ran["modes", strategy]):
        assert [stepped for stepped, _, _ in rounds] == [frozen_layer, frozen_layer, all_eval]
        assert [after for _, _, after in rounds] == [frozen_layer, frozen_layer, all_eval]
    assert set().union(*(seen for o in ran["modes", strategy] for _, seen, _ in o.value)) == {all_eval}


@each_strategy
def test_a_short_batch_goes_to_fewer_workers_so_that_batch_norm_can_run(ran, strategy):
    (sizes, step, weights), (other_sizes, other_step, other_weights) = quiet(ran["short", strategy])
    assert sorted(sizes + other_sizes) == [3, 3, 4, 4, 4, 4]
    assert step == other_step == weights["1.num_batches_tracked"] == 4
    assert_close(weights, other_weights, rtol=0, atol=0)


@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize("strategy", ["sync", "async"])
def test_a_clamp_that_servers_would_overwrite_is_not_silent(ran, strategy, through_data):
    warnings = warnings_of(ran["clamp", strategy, through_data])
    assert warnings
    assert all("0.weight" in warning and "AllReduce" in warning for warning in warnings)


@pytest.mark.parametrize("through_data", [False, True])
def test_a_clamp_under_allreduce_works_as_in_plain_pytorch(ran, through_data):
    for weights in quiet(ran["clamp", "allreduce", through_data]):
        assert_close(weights, classifiers.plain_epoch(clamp=True), **ROUNDING)


@pytest.mark.parametrize("name", UNSOUND)
def test_a_loss_whose_slices_do_not_add_up_is_warned_of_once(ran, name):
    warnings = warnings_of(ran["unsound", name])
    assert 1 <= len(warnings) <= 2
    assert all("(mean, weight)" in warning for warning in warnings)


@pytest.mark.parametrize("name", REMEDIED)
def test_the_remedy_in_that_warning_gives_the_plain_weights(ran, name):
    for weights in quiet(ran["remedied", name]):
        assert_close(weights, classifiers.plain_epoch(UNSOUND[name]), **ROUNDING)


@each_strategy
def test_the_language_model_is_weighted_by_tokens_even_where_a_slice_has_none(ran, strategy):
    for weights, steps, _ in quiet(ran["language", strategy]):
        assert_close((weights, steps), generators.plain_language_model(), **ROUNDING)


@each_strategy
def test_exactly_one_worker_saves_a_model_that_transformers_loads(ran, folder, strategy):
    (saved,) = (folder / strategy).glob("tuned-*")
    loaded = GPT2LMHeadModel.from_pretrained(saved)
    assert_close(weights_of(loaded), generators.plain_language_model()[0], **ROUNDING)


def test_the_language_model_in_bf16_stays_near_full_precision(ran):
    for weights, steps, dtypes in quiet(ran["bf16"]):
        assert dtypes == {torch.bfloat16}
        assert_close((weights, steps), generators.plain_language_model(), rtol=0.02, atol=0.005)


def test_ignored_labels_without_a_loss_are_refused_with_the_function_to_use(ran):
    for message in quiet(ran["labels"]):
        assert "return out.loss, (labels[:, 1:] != -100).sum()" in message


@each_strategy
def test_the_gan_takes_two_global_steps_a_batch_and_saves_between_batches(ran, folder, strategy):
    first, second = results = quiet(ran["gan", strategy])
    assert not any(torch.equal(*pair) for pair in zip(first[1], second[1], strict=True))
    history = generators.plain_gan([torch.cat(pair) for pair in zip(first[1], second[1], strict=True)])
    for weights, _, step in results:
        assert step == 12
        assert_close(weights, history[-1], **ROUNDING)
    saved = {int(path.name.split("-")[1]): path for path in (folder / strategy / "gan").rglob("step-*")}
    assert any(0 < step < 12 for step in saved)
    for step in saved.keys() - {0}:
        assert step % 2 == 0
        assert_close(paceline.load_weights(saved[step]), history[step // 2 - 1], **ROUNDING)


def test_some_rows_train_asynchronously_up_to_the_exact_step(ran):
    first, second = results = quiet(ran["rows", "async"])
    assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    for result in results:
        assert result["step"] == 61
        assert result["accuracy"] > 0.9
        assert (result["weights"]["w"][16:] == 0.01).all()


def test_placement_shows_where_the_rows_live_and_who_trained_them(ran):
    for result in quiet(ran["rows", "async"]):
        workers = result["placement"].workers
        assert sum(worker.examples for worker in workers) == 61 * 100
        assert all(worker.bytes_sent > 0 for worker in workers if worker.examples)
        assert re.search(r"^worker 1 .* cpu ", result["printed"], re.MULTILINE)
        assert re.search(r"^w +(ps|server) 0", result["printed"], re.MULTILINE)


@each_strategy
def test_an_input_without_a_batch_axis_passes_whole_into_each_micro_batch(ran, strategy):
    for result in quiet(ran["rows", strategy]):
        assert_close(result["weights"], classifiers.plain_rows(5), **ROUNDING)


@each_strategy
def test_numpy_batches_fed_by_hand_are_converted_and_joined(ran, strategy):
    for result in quiet(ran["by hand", strategy]):
        assert_close(result, classifiers.plain_by_hand(workers=2), **ROUNDING)


@each_strategy
def test_identical_first_batches_are_warned_of(ran, strategy):
    warnings = warnings_of(ran["same seed", strategy])
    assert 1 <= len(warnings) <= 2
    assert all("same first batch" in warning for warning in warnings)
