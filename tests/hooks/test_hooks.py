"""The hooks in one process, against plain PyTorch and TensorBoard's own readers."""

import math
import re
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassRecall

import paceline
from lifecycle.kit import (
    BATCH,
    TRAIN,
    VALID,
    CrashAt,
    Crashed,
    curves,
    network,
    open_session,
    plain,
    saved,
    scores_of,
    steps_in,
    train,
)
from paceline import CheckpointError, DivergedError, PacelineWarning, UsageError
from paceline.checkpoint import best
from paceline.checkpoint.contents import Contents
from paceline.checkpoint.select import locate
from paceline.hooks import Checkpoint, EarlyStopping, Evaluate, KeepBest, Log, StopOnNan, Summaries

PLAIN = plain(30)


class Dictated(MeanMetric):
    """Its value is one column of the targets."""

    def __init__(self, column):
        super().__init__(nan_strategy="disable")
        self.column = column

    def update(self, outputs, targets):
        super().update(targets[:, self.column])


def judged(directory, hooks, scores):
    """Takes a step and evaluates for each of `scores`, which are "a" or ("a", "b"). Gives the last step."""
    metrics = {"a": Dictated(0), "b": Dictated(-1)}
    with open_session(directory, *hooks, loss=None, metrics=None) as session:
        for score in scores:
            if session.should_stop:
                break
            inputs, labels = (column[session.global_step % 10 * BATCH :][:BATCH] for column in TRAIN)
            session.update(F.cross_entropy(session.model(inputs), labels))
            session.evaluate((VALID[0][:1], torch.tensor([score], dtype=torch.float32).view(1, -1)), 1, metrics)
    return session.global_step


class Heard(paceline.Hook):
    def __init__(self):
        self.scores = []

    def after_evaluate(self, session, name, scores):
        self.scores.append((session.scored_step, scores))


@pytest.mark.parametrize(("steps", "expected"), [(10, [4, 8, 10]), (8, [4, 8])])
def test_evaluate_scores_each_multiple_and_the_end_once(steps, expected):
    heard = Heard()
    train(open_session(None, Evaluate(VALID, 16, every_steps=4), heard), steps)
    assert [step for step, _ in heard.scores] == expected
    for step, scores in heard.scores:
        assert scores == pytest.approx(scores_of(PLAIN[step]["weights"]), abs=1e-6)


def test_evaluate_by_the_clock():
    heard = Heard()
    train(open_session(None, Evaluate(VALID, 16, every_seconds=1e-9), heard), 3)
    assert [step for step, _ in heard.scores] == [1, 2, 3]


def test_the_best_of_an_average_has_the_models_own_names_and_the_last_update(tmp_path):
    net = network()
    average = AveragedModel(net)
    hooks = Evaluate(VALID, 16, model=average, every_steps=5), KeepBest()
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.5)
    with open_session(tmp_path, *hooks, model=net, optimizer=optimizer, state={"average": average}) as session:
        for batch in session.batches(TRAIN, BATCH, shuffle=False):
            session.step(*batch)
            average.update_parameters(net)
    mean = {name: sum(PLAIN[step]["weights"][name] for step in range(1, 11)) / 10 for name in net.state_dict()}
    assert_close(saved(tmp_path / "best/eval")[10][1], mean)


@pytest.mark.parametrize(
    ("by", "keep", "scores", "kept"),
    [
        ("a", 1, [1, 3, 2, 3], [2]),
        (" -a ", 2, [2, 1, 3, 0, 5], [2, 4]),
        (("a", "-b"), 1, [(1, 0), (2, 5), (2, 4), (2, math.nan), (1, -9)], [3]),
        ("a, -b,", 1, [(2, 5), (2, 4)], [2]),
        ("a", 3, [math.nan, 1, math.nan], [2]),
        ("a", 1, [1, math.inf, 2], [2]),
        (lambda scores: scores["a"] * scores["b"], 1, [(1, 5), (3, 3), (8, 1)], [2]),
    ],
)
def test_keep_best_keeps_the_weights_of_the_winners(tmp_path, by, keep, scores, kept):
    judged(tmp_path, [KeepBest(by, keep=keep), Checkpoint(every_steps=1, keep=1)], scores)
    held = saved(tmp_path / "best/eval")
    assert list(held) == kept
    for step in kept:
        assert_close(held[step][1], PLAIN[step]["weights"])


def test_a_restart_does_not_forget_the_best_even_if_no_checkpoint_followed_it(tmp_path):
    with pytest.raises(Crashed):
        judged(tmp_path, [KeepBest("a"), CrashAt(3)], [1, 9, 2])
    assert not saved(tmp_path)
    judged(tmp_path, [KeepBest("a")], [3, 4, 5])
    ((manifest, weights),) = saved(tmp_path / "best/eval").values()
    assert manifest["scores"] == {"a": 9, "b": 9}
    assert_close(weights, PLAIN[2]["weights"])
    with pytest.raises(UsageError, match=r"best by a, and this KeepBest goes by -b"):
        judged(tmp_path, [KeepBest("-b")], [1])


def test_writers_at_once_leave_the_best_and_a_repeat_changes_nothing(tmp_path):
    def offer(step):
        return best.offer(tmp_path, "eval", Contents(step, {"w": torch.tensor(step)}, {}), {}, [step % 7], "a", 2)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(offer, [*range(10), *range(10)]))
    ranked = best.ranked(tmp_path)
    assert [paceline.load_weights(url)["w"].item() for url, _ in ranked[:2]] == [6, 5]
    assert offer(6) is offer(1) is None
    assert best.ranked(tmp_path) == ranked


def test_locate_finds_checkpoints_as_people_name_them(tmp_path):
    with pytest.raises(CheckpointError, match="no checkpoint in"):
        locate(tmp_path)
    judged(tmp_path, [KeepBest("a"), Checkpoint(every_steps=1, keep=2)], [9, 1, 1, 1])
    third = locate(tmp_path, 3)
    named = {"latest": 4, " Best": 1, "best:eval": 1, "3": 3, 1: 1, third: 3, third.split("/")[-1]: 3, tmp_path: 4}
    for which, step in named.items():
        assert_close(paceline.load_weights(locate(tmp_path, which)), PLAIN[step]["weights"])
    for which in (2, "-1", "newest", "best:test"):
        with pytest.raises(CheckpointError, match="It has steps 3, 4; the best of 'eval' at step 1"):
            locate(tmp_path, which)
    for which in (None, True, 1.5, " ", "best:../x"):
        with pytest.raises(UsageError):
            locate(tmp_path, which)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: KeepBest("loss"), 'Use "-loss"'),
        (lambda: EarlyStopping(("a", "loss")), 'Use "-loss"'),
        (lambda: KeepBest(()), "by is"),
        (lambda: KeepBest("-"), "by is"),
        (lambda: KeepBest(keep=0), "keep is 0"),
        (lambda: KeepBest(name="a/b"), "cannot name a folder"),
        (lambda: EarlyStopping(patience=None), "patience"),
        (lambda: EarlyStopping(min_delta=-1), "min_delta"),
        (lambda: Evaluate(VALID, every_steps=0), "every_steps"),
        (lambda: Log(values={"gain": 3}), r"values\['gain'\] is not a function"),
        (lambda: open_session(None, KeepBest()), "directory"),
        (lambda: open_session(None, Summaries()), "directory"),
        (lambda: judged(None, [EarlyStopping("dice")], [1]), "no score 'dice'.*a, b"),
        (lambda: judged(None, [EarlyStopping(lambda scores: scores["dice"])], [1]), "no score 'dice'.*a, b"),
        (lambda: judged(None, [EarlyStopping(lambda scores: None)], [1]), "returned None"),
    ],
)
def test_bad_arguments_are_refused_by_name(make, message):
    with pytest.raises(UsageError, match=message):
        make()


def test_a_judge_of_an_evaluation_that_never_came_says_so(tmp_path):
    with pytest.warns(PacelineWarning, match=r"'valid', but there were only \['eval'\]"):
        judged(tmp_path, [KeepBest("a", name="valid")], [1])


@pytest.mark.parametrize(
    ("options", "scores", "stop"),
    [
        ({"patience": 2}, [1, 0, 2, 2, math.nan, 9], 5),
        ({"patience": 2, "min_delta": 0.5}, [1, 1.3, 1.6, 1.9, 2.0, 9], 5),
        ({"patience": 0}, [1, 2, 2, 9], 3),
    ],
)
def test_early_stopping_counts_evaluations_since_the_best_in_each_new_run(options, scores, stop):
    hook = EarlyStopping("a", **options)
    assert [judged(None, [hook], scores) for _ in range(2)] == [stop, stop]


def test_early_stopping_remembers_across_runs_and_stays_stopped_until_given_more_patience(tmp_path):
    assert judged(tmp_path, [EarlyStopping("a", patience=3)], [5, 1, 2]) == 3
    assert judged(tmp_path, [EarlyStopping("a", patience=3)], [3, 4, 4]) == 4
    assert judged(tmp_path, [EarlyStopping("a", patience=3)], [9, 9]) == 4
    assert judged(tmp_path, [EarlyStopping("a", patience=5)], [4, 4, 4, 4]) == 6


def spoiled(value):
    """A loss that is `value` from its sixth step on."""

    def loss(outputs, targets):
        return F.cross_entropy(outputs, targets) + (value if torch.equal(targets, TRAIN[1][40:48]) else 0)

    return loss


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_stop_on_nan_raises_and_leaves_the_last_good_checkpoint(tmp_path, value):
    with pytest.raises(DivergedError, match=f"loss is {value} after step 5"):
        train(open_session(tmp_path, StopOnNan(), Checkpoint(every_steps=2, keep=1), loss=spoiled(value)), 10)
    assert list(saved(tmp_path)) == [4]
    assert_close(paceline.load_weights(tmp_path), PLAIN[4]["weights"])


def test_stop_on_nan_can_stop_instead(tmp_path):
    with pytest.warns(PacelineWarning, match="loss is inf after step 5"):
        train(open_session(tmp_path, StopOnNan(fail=False), loss=spoiled(math.inf)), 10)
    assert_close(paceline.load_weights(tmp_path), PLAIN[5]["weights"])


@pytest.mark.parametrize("every_steps", [1, 2])
def test_weights_that_overflowed_never_replace_a_good_checkpoint(tmp_path, every_steps):
    class Overflow(paceline.Hook):
        def before_step(self, session):
            if session.global_step == 2:
                session.optimizers[0].param_groups[0]["lr"] = math.inf

    with pytest.raises(DivergedError, match=r"0\.weight is not finite at step 3"):
        train(open_session(tmp_path, Overflow(), StopOnNan(), Checkpoint(every_steps, keep=1)), 3)
    assert_close(paceline.load_weights(tmp_path), PLAIN[2]["weights"])


def test_a_loss_scale_overflow_and_a_batch_with_no_weight_are_not_divergence():
    net = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(net.parameters(), 1e-3)
    with paceline.Session(net, optimizer, precision="fp16", hooks=[StopOnNan()]) as session:
        reasons = [session.update(10 * net(TRAIN[0]).mean()).reason for _ in range(8)]
        assert session.update(net(TRAIN[0][:0]).mean(), weight=0).reason == "nonfinite"
    assert (reasons[0], reasons[-1]) == ("nonfinite", None)


def test_summaries_and_log_each_report_their_own_window(tmp_path, capsys):
    values = {"bias": lambda session: session.model[2].bias[0]}
    metrics = {"recall": MulticlassRecall(3, average=None)}
    hooks = Log(every_steps=3, values=values), Summaries(every_steps=4, values=values)
    evaluations = Evaluate(VALID, 16, every_steps=6), Evaluate(VALID, 16, metrics=metrics, name="train")
    train(open_session(tmp_path, *hooks, *evaluations), 10)

    def mean(key, first, last):
        return sum(PLAIN[step][key] for step in range(first, last + 1)) / (last - first + 1)

    written = curves(tmp_path / "summaries/train")
    for key in ("loss", "accuracy"):
        assert dict(written[key]) == pytest.approx({4: mean(key, 1, 4), 8: mean(key, 5, 8), 10: mean(key, 9, 10)})
    assert dict(written["bias"]) == pytest.approx({s: PLAIN[s]["weights"]["2.bias"][0].item() for s in (4, 8, 10)})
    assert dict(written["learning_rate"]) == pytest.approx({4: 0.1, 8: 0.1, 10: 0.1})
    assert all(value > 0 for _, value in written["steps_per_second"])
    expected = {step: scores_of(PLAIN[step]["weights"])["loss"] for step in (6, 10)}
    assert dict(curves(tmp_path / "summaries/eval")["loss"]) == pytest.approx(expected)
    assert set(curves(tmp_path / "summaries/eval_train")) == {"loss", "recall/0", "recall/1", "recall/2"}
    printed = re.search(r"step 6  loss (\S+)  accuracy (\S+)  bias (\S+)", capsys.readouterr().out).groups()
    expected = mean("loss", 4, 6), mean("accuracy", 4, 6), PLAIN[6]["weights"]["2.bias"][0].item()
    assert tuple(map(float, printed)) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("store", ["disk", "memory"])
def test_summaries_have_no_step_twice_after_a_restart_and_none_of_the_lost_history(tmp_path, store):
    directory = tmp_path / "run" if store == "disk" else f"memory://{secrets.token_hex(4)}"

    def run(every, *more):
        hooks = Summaries(every), Evaluate(VALID, 16, every_steps=every), Checkpoint(every_steps=10), KeepBest()
        train(open_session(directory, *hooks, *more), 20)

    with pytest.raises(Crashed):
        run(3, CrashAt(19))
    run(6)
    run(6)
    if store == "memory":
        fsspec.filesystem("memory").get(directory, str(tmp_path / "run"), recursive=True)
        fsspec.filesystem("memory").rm(directory, recursive=True)
    for name in ("train", "eval"):
        assert steps_in(tmp_path / "run/summaries" / name) == [3, 6, 9, 12, 18, 20]
    assert_close(saved(tmp_path / "run/best/eval")[20][1], PLAIN[20]["weights"])


def test_a_folder_that_cannot_take_summaries_or_the_best_does_not_end_training(tmp_path):
    (tmp_path / "summaries").touch()
    (tmp_path / "best").touch()
    with pytest.warns(PacelineWarning) as caught:
        train(open_session(tmp_path, Summaries(2), Evaluate(VALID, 16), KeepBest()), 4)
    assert {str(warning.message)[:19] for warning in caught} == {"Cannot write summar", "The best checkpoint"}
    assert list(saved(tmp_path)) == [4]


def test_a_checkpoint_in_memory_that_was_got_ready_has_the_weights_of_its_step(tmp_path):
    """The second layer is as large as the first, so their blocks could be mixed up or used twice."""

    def build():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(600, 600), torch.nn.Linear(600, 600))
        return model, torch.optim.SGD(model.parameters(), 0.1, 0.9)

    (model, optimizer), (twin, plain), expected = build(), build(), []
    hooks = [paceline.hooks.Checkpoint(every_steps=3, keep=None)]
    with paceline.Session(model, optimizer, directory=tmp_path, hooks=hooks) as session:
        for _ in range(7):
            session.update(model(torch.ones(600)).mean())
            plain.zero_grad()
            twin(torch.ones(600)).mean().backward()
            plain.step()
            expected.append({name: value.clone() for name, value in twin.state_dict().items()})
    for step in (3, 6):
        (path,) = tmp_path.glob(f"checkpoints/step-{step:08d}-*")
        torch.testing.assert_close(paceline.load_weights(path), expected[step - 1])
    assert "paceline-spare" not in [thread.name for thread in threading.enumerate()]
