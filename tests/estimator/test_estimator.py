"""The Estimator in one process, against plain PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import paceline
from lifecycle.kit import (
    BATCH,
    TRAIN,
    VALID,
    CrashAt,
    Crashed,
    model_fn,
    network,
    outputs_of,
    plain,
    saved,
    scores_of,
    steps_in,
)
from paceline import CheckpointError, DivergedError, Estimator, PacelineWarning, UsageError
from paceline.estimator.training import TrainingCall
from paceline.hooks import Checkpoint, EarlyStopping, KeepBest, Log, StopAtStep, StopOnNan, Summaries

PLAIN = plain(40)


def train(directory, **options):
    """Gives the step reached, whose weights must be those of one unbroken run."""
    Estimator(model_fn, directory).train(TRAIN, BATCH, shuffle=False, **options)
    step, (_, weights) = saved(directory).popitem()
    assert_close(weights, PLAIN[step]["weights"])
    return step


def test_steps_are_additional_and_max_steps_and_epochs_absolute(tmp_path):
    calls = [{"steps": 3}, {"steps": 3}, {"max_steps": 6}, {"max_steps": 4}, {}, {}, {"max_steps": 13}]
    calls += [{"epochs": 2}, {"epochs": 2}, {"epochs": 1}, {"steps": 2}, {"epochs": 3, "steps": 99}]
    calls += [{"hooks": [StopAtStep(33)]}]
    assert [train(tmp_path, **call) for call in calls] == [3, 6, 6, 6, 10, 10, 13, 20, 20, 20, 22, 30, 33]


def test_a_restart_does_not_count_steps_twice(tmp_path):
    assert train(tmp_path, steps=3) == 3
    with pytest.raises(Crashed):
        train(tmp_path, steps=10, hooks=[Checkpoint(every_steps=2), CrashAt(9)])
    assert train(tmp_path, steps=10) == 13
    assert train(tmp_path, steps=10) == 23


def test_a_restarted_script_passes_the_calls_that_it_had_finished(tmp_path, monkeypatch):
    monkeypatch.setattr("__main__.__file__", "train.py", raising=False)  # A runner's process may have no script.

    def script(*hooks):
        TrainingCall.calls.pop(str(tmp_path), None)  # As in a new process.
        for _ in range(3):
            Estimator(model_fn, tmp_path).train(TRAIN, BATCH, steps=5, hooks=[Checkpoint(every_steps=1), *hooks])
        return max(saved(tmp_path))

    with pytest.raises(Crashed):
        script(CrashAt(13))
    assert script() == 15
    assert script() == 30


def test_it_logs_writes_summaries_and_stops_on_nan_unless_given_its_own_hooks(tmp_path, capsys):
    train(tmp_path / "a", steps=4)
    assert steps_in(tmp_path / "a/summaries/train") == [4]
    assert capsys.readouterr().out.count("loss") == 1
    estimator = Estimator(model_fn, tmp_path / "b", hooks=[Log(every_steps=1)])
    estimator.train(TRAIN, BATCH, steps=4, hooks=[Summaries(2), Checkpoint(every_steps=1, keep=2)])
    assert steps_in(tmp_path / "b/summaries/train") == [2, 4]
    assert capsys.readouterr().out.count("loss") == 4
    assert list(saved(tmp_path / "b")) == [3, 4]
    poisoned = (TRAIN[0] * math.nan, TRAIN[1])
    with pytest.raises(DivergedError):
        estimator.train(poisoned, BATCH, steps=4)
    with pytest.warns(PacelineWarning, match="loss is nan"):
        estimator.train(poisoned, BATCH, steps=4, hooks=[StopOnNan(fail=False)])
    assert list(saved(tmp_path / "b")) == [3, 4]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Its best is the worst, which is not its latest."""
    estimator = Estimator(model_fn, tmp_path_factory.mktemp("run"), hooks=[KeepBest(lambda scores: scores["loss"])])
    options = {"max_steps": 12, "every_steps": 4, "shuffle": False, "hooks": [Checkpoint(every_steps=8)]}
    return estimator, estimator.train_and_evaluate(TRAIN, VALID, BATCH, **options), options


def expected_at(step):
    return pytest.approx(scores_of(PLAIN[step]["weights"]) | {"global_step": step}, abs=1e-6)


def test_a_finished_run_takes_no_further_step_and_gives_the_same_scores(trained):
    estimator, scores, options = trained
    assert scores == expected_at(12)
    assert estimator.train_and_evaluate(TRAIN, VALID, BATCH, **options) == scores
    assert steps_in(f"{estimator.directory}/summaries/eval") == [4, 8, 12]


@pytest.mark.parametrize(("checkpoint", "step"), [("latest", 12), ("best", 4), (8, 8)])
def test_evaluate_predict_and_export_use_the_checkpoint_that_is_named(trained, tmp_path, checkpoint, step):
    estimator, weights = trained[0], PLAIN[step]["weights"]
    assert estimator.evaluate(VALID, 5, checkpoint=checkpoint) == expected_at(step)
    assert steps_in(f"{estimator.directory}/summaries/eval") == [4, 8, 12]
    rows = estimator.predict(VALID[0], 5, checkpoint=checkpoint)
    assert_close(torch.stack(list(rows)), outputs_of(weights, VALID[0]))
    estimator.export(tmp_path / "net.safetensors", checkpoint=checkpoint)
    assert_close(load_file(tmp_path / "net.safetensors"), weights)


def test_scoring_a_test_set_leaves_the_best_alone(trained):
    estimator = trained[0]
    estimator.evaluate((VALID[0], (VALID[1] + 1) % 3), 5, checkpoint=8)
    assert list(saved(f"{estimator.directory}/best/eval")) == [4]


def test_predict_takes_keys_batches_hooks_and_a_folder(trained, tmp_path, capsys):
    class Progress(paceline.Hook):
        def after_predict(self, session, rows, total):
            self.last = rows, total

    estimator, hook, expected = trained[0], Progress(), outputs_of(PLAIN[12]["weights"], VALID[0])
    options = {"fn": lambda net, x: {"logits": net(x), "x": x}, "keys": ["logits"], "single_examples": False}
    batches = list(estimator.predict(VALID[0], 16, hooks=[hook], **options))
    assert_close(batches, [{"logits": part} for part in expected.split(16)])
    assert hook.last == (37, 37)
    assert capsys.readouterr().out.splitlines()[-1] == "predicted 37 of 37 rows"
    estimator.predict(VALID[0], 16, to=tmp_path / "rows")
    assert_close(torch.stack(list(paceline.read_predictions(tmp_path / "rows"))), expected)


def test_a_prediction_that_is_left_unfinished_blocks_nothing_and_never_ends_short_in_silence(trained):
    estimator = trained[0]
    next(estimator.predict(VALID[0], 5))
    first, second = estimator.predict(VALID[0], 5), estimator.predict(VALID[0], 5)
    next(first)
    assert len(list(second)) == 37
    with pytest.raises(UsageError, match="has ended this prediction"):
        next(first)


def test_early_stopping_ends_an_open_ended_run_for_good(tmp_path):
    loaders = [DataLoader(TensorDataset(*data), size) for data, size in ((TRAIN, BATCH), (VALID, 16))]
    for _ in range(2):
        hooks = [EarlyStopping(lambda scores: scores["loss"], patience=2)]
        scores = Estimator(model_fn, tmp_path).train_and_evaluate(*loaders, every_steps=5, hooks=hooks)
        assert scores == expected_at(15)


def test_a_warm_start_is_for_a_run_without_a_checkpoint_and_never_stands_in_for_one(trained, tmp_path):
    estimator = Estimator(model_fn, tmp_path, params={"lr": 0.0}, warm_start=trained[0].directory)
    for call in (estimator.evaluate, estimator.predict):
        with pytest.raises(CheckpointError, match="no checkpoint"):
            call(VALID, 5)
    with pytest.raises(CheckpointError, match="no checkpoint"):
        estimator.export(tmp_path / "net.safetensors")
    assert_close(saved(estimator.train(TRAIN, BATCH, steps=1).directory)[1][1], PLAIN[12]["weights"])
    with pytest.raises(CheckpointError, match="KeepBest"):
        estimator.evaluate(VALID, 5, checkpoint="best")


@pytest.mark.parametrize(
    ("function", "options", "call", "message"),
    [
        (model_fn, {}, {"steps": 1, "max_steps": 1}, "not both"),
        (model_fn, {}, {"steps": 0}, "steps is 0"),
        (model_fn, {}, {"every_steps": "5"}, "every_steps is '5'"),
        (model_fn, {}, {"hooks": [KeepBest("dice")]}, "no score 'dice'.*loss, accuracy"),
        (model_fn, {}, {"hooks": [Log]}, "is not a hook"),
        (model_fn, {"clip": 1.0}, {}, "`clip`.*clip_norm"),
        (model_fn, {"loss": None}, {}, "Both model_fn and"),
        (network, {}, {}, r"model_fn\(params\)"),
        (lambda params: network(), {}, {}, "returned a Sequential"),
        (lambda params: {"model": network()}, {}, {}, "no `optimizer`"),
    ],
)
def test_mistakes_are_refused_before_the_first_step(tmp_path, function, options, call, message):
    with pytest.raises(UsageError, match=message):
        Estimator(function, tmp_path, **options).train_and_evaluate(TRAIN, VALID, BATCH, **call)
    assert not list(tmp_path.iterdir())


def test_keep_best_without_an_evaluation_warns(tmp_path):
    with pytest.warns(PacelineWarning, match="Use train_and_evaluate"):
        train(tmp_path, steps=1, hooks=[KeepBest()])


def test_the_default_hooks_and_keep_best_take_an_embedding_table(tmp_path):
    def table_fn(params):
        table = paceline.Embedding(80, 3)
        return {"model": table, "optimizer": torch.optim.SGD(table.parameters(), 1.0), "loss": F.cross_entropy}

    data, estimator = (torch.arange(80), TRAIN[1]), Estimator(table_fn, tmp_path)
    scores = estimator.train_and_evaluate(data, data, BATCH, epochs=2, every_steps=10, hooks=[KeepBest()])
    rows = torch.stack(list(estimator.predict(data[0], BATCH, checkpoint="best")))
    assert F.cross_entropy(rows, data[1]).item() == pytest.approx(scores["loss"])


def test_a_table_with_open_ids_is_exported_as_its_touched_rows(tmp_path):
    def table_fn(params):
        table = paceline.Embedding(None, 3)
        return {"model": table, "optimizer": torch.optim.SGD(table.parameters(), 1.0), "loss": F.cross_entropy}

    ids, estimator = torch.arange(80) << 50, Estimator(table_fn, tmp_path / "run")
    estimator.train((ids, TRAIN[1]), BATCH, epochs=2)
    with pytest.raises(UsageError, match="sparse=True"):
        estimator.export(tmp_path / "table")
    exported = load_file(estimator.export(tmp_path / "table", sparse=True))
    assert_close(exported["weight.ids"], ids)
    assert_close(exported["weight.rows"], torch.stack(list(estimator.predict(ids, BATCH))))
