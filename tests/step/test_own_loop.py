"""A loop that calls `backward`, clips and steps gives what plain PyTorch gives, and so do `gather` and `reduce`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import paceline
from faults.job import back
from faults.plan import At
from maths.jobs import Job, Layout
from slicing import own_loops
from slicing.job import SlicedJob, assert_same
from slicing.own_loops import RECIPES, Recipe, plain

slow = pytest.mark.slow
SHARING = ("contrastive", "own_rows", "statistics")


def trained(worker, name, **options):
    return own_loops.train(name=name, **options)


def refused(worker, body, **options):
    own = Recipe()
    kinds = (paceline.UsageError, paceline.MismatchError)
    with pytest.raises(kinds) as caught, paceline.Session(own.model, own.optimizers, **options) as session:
        for a, b in session.batches(own.data, 10):
            body(worker, session, own, own.loss(session, a, b))
    return str(caught.value)


def only_one_steps(worker, session, own, loss):
    session.backward(loss)
    if worker.index:
        own.optimizers[0].step()
    own.model.zero_grad()


def edits_differ(worker, session, own, loss):
    session.backward(loss)
    own.left[0].weight.grad.mul_(worker.index + 1)
    own.optimizers[0].step()


def only_one_gathers(worker, session, own, loss):
    session.update(session.gather(loss[None]).mean() if worker.index else loss)


def adds_noise(worker):
    own = Recipe()
    with paceline.Session(own.model, own.optimizers) as session:
        for a, b in session.batches(own.data, 10):
            session.backward(own.loss(session, a, b))
            own.left[0].bias.grad += torch.randn(6)
            own.optimizers[0].step()
    return own.model.state_dict()


def saves_once(worker):
    own = Recipe()
    with paceline.Session(own.model, own.optimizers, directory=worker.folder / "run") as session:
        return session.once("copy", lambda: (paceline.load_weights(session.save()), session.state_dict()))


def fed_by_hand(worker):
    own = RECIPES["contrastive"]()
    scheduler = own_loops.schedule(own)
    with paceline.Session(own.model, own.optimizers, scheduler=scheduler) as session:
        for whole in own_loops.Plain().batches(own.data, 10, epochs=3):
            a, b = (column.tensor_split(worker.count)[worker.index] for column in whole)
            session.backward(own.loss(session, a, b), weight=len(a))
            own.edit()
            own.optimizers[0].step()
    return own.model.state_dict()


ON_ALL = {name: partial(trained, name=name) for name in RECIPES}
ON_ALL |= {f"{name}, 4 slices": partial(trained, name=name, slices=4) for name in ("clips", "skips", "contrastive")}
ON_ALL["clips, accumulating"] = partial(trained, name="clips", accumulate=2)
MISTAKES = {body.__name__: partial(refused, body=body) for body in (only_one_steps, edits_differ, only_one_gathers)}
ON_SERVERS = {
    "clips": partial(trained, name="clips", clip_norm=0.3),
    "unclipped": partial(trained, name="unclipped", clip_norm=None),
    "contrastive": partial(trained, name="contrastive", clip_norm=0.3),
    "unstated": partial(refused, body=only_one_steps),
}


@pytest.fixture(scope="module", params=[Layout(0), Layout(2), pytest.param(Layout(3, 0, "tcp"), marks=slow)], ids=str)
def job(request, tmp_path_factory):
    cases = ON_ALL | {"noise": adds_noise, "by hand": fed_by_hand, "once": saves_once}
    cases |= MISTAKES if request.param.launched else {}
    return Job(request.param, cases, tmp_path_factory.mktemp("own-loop"))


@pytest.mark.parametrize("case", ON_ALL)
def test_the_weights_and_the_count_of_steps_are_plain_pytorchs(job, case):
    expected, steps = plain(case.partition(",")[0])
    assert 0 < steps < 15 if case.startswith("skips") else steps == 15
    for weights, about in job.results(case):
        assert_same(weights, expected)
        assert about["step"] == steps


def test_batches_fed_by_hand_are_gathered_in_the_order_of_the_workers(job):
    for weights in job.results("by hand"):
        assert_same(weights, plain("contrastive")[0])


def test_the_function_of_once_may_save_and_read_the_weights(job):
    for both in job.results("once"):
        assert_same(both, 2 * [Recipe().model.state_dict()])


def test_noise_that_the_script_adds_to_the_gradient_is_the_same_on_all_workers(job):
    first, *others = job.results("noise")
    assert (first["left.0.bias"] - Recipe().left[0].bias).abs().max() > 0.2
    for weights in others:
        assert_close(weights, first, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("case", "text"),
    [
        ("only_one_steps", "called optimizer.step() and worker"),
        ("edits_differ", "changed the gradient in different ways"),
        ("only_one_gathers", "not all workers took part in the `gather` of worker 1"),
    ],
)
def test_workers_that_disagree_are_named(job, case, text):
    for message in job.results(case) if job.layout.launched else ():
        assert text in message


def test_with_servers_the_clipping_must_be_stated(tmp_path):
    job = Job(Layout(2, 1), ON_SERVERS, tmp_path)
    for name in ("clips", "unclipped", "contrastive"):
        for weights, _ in job.results(name):
            assert_same(weights, plain(name)[0])
    assert all("clip_norm=None" in message for message in job.results("unstated"))


@pytest.mark.parametrize(
    ("name", "point", "victim", "is_retried"),
    [
        ("clips", "shown", 1, False),
        ("contrastive", "after AllReduceStats", 0, True),
        pytest.param("clips", "shown", 0, False, marks=slow),
        pytest.param("clips", "after StepChoice", 0, False, marks=slow),
        pytest.param("clips", "body", 1, True, marks=slow),
        pytest.param("contrastive", "body", 1, True, marks=slow),
        pytest.param("statistics", "body", 0, True, marks=slow),
    ],
)
def test_a_kill_changes_nothing_and_a_gradient_that_was_shown_is_committed(tmp_path, name, point, victim, is_retried):
    job, survivor = SlicedJob(tmp_path), 1 - victim
    plan = [At(2, "SIGKILL", worker=victim, point=point), back(7, f"worker {victim}")]
    job.run(["--workers", "2"], plan, script="own_loops.train", name=name)
    job.assert_ends_with(plain(name)[0])
    assert ("retry" in job.about(survivor)["reasons"]) == is_retried or point == "after StepChoice"


@slow
@pytest.mark.parametrize("strategy", ["async", "average:interval_steps=2"])
def test_other_strategies_train_with_backward_as_with_update(tmp_path, strategy):
    def both(worker):
        results = []
        for is_own in (True, False):
            own = Recipe()
            with paceline.Session(own.model, own.optimizers, strategy=strategy, clip_norm=0.3) as session:
                for a, b in session.batches(own.data, 10, shuffle=False):
                    (session.backward if is_own else session.update)(own.loss(session, a, b))
                    own.optimizers[0].step() if is_own else None
            results.append((own.model.state_dict(), session.global_step))
        return results

    ((own, updated),) = Job(Layout(1, 1), {"both": both}, tmp_path).results("both")
    assert own[1] > 0
    assert_close(own, updated)


def loop(body, **options):
    own = Recipe()
    with paceline.Session(own.model, own.optimizers, **options) as session:
        for a, b in session.batches(own.data, 10, shuffle=False):
            body(session, own.optimizers[0], lambda a=a, b=b: own.loss(session, a, b))
    return own


@pytest.mark.parametrize(
    ("body", "options", "text"),
    [
        (lambda s, o, loss: s.backward(loss()), {}, "still in `.grad`"),
        (lambda s, o, loss: (s.backward(loss()), s.backward(loss())), {}, "pass their sum"),
        (lambda s, o, loss: (loss().backward(), o.step()), {}, "session.backward"),
        (lambda s, o, loss: (s.backward(loss()), o.step(), o.step()), {}, "step once for each"),
        (lambda s, o, loss: (s.backward(loss()), o.step(loss)), {}, "no closure"),
        (lambda s, o, loss: (s.backward(loss()), loss().backward(), o.step()), {"slices": 2}, "this slice alone"),
        (lambda s, o, loss: (s.backward(loss()), s.state_dict()), {}, "between `backward` and"),
        (lambda s, o, loss: s.gather(loss()), {}, "use `reduce`"),
        (lambda s, o, loss: s.gather(loss()[None]), {"accumulate": 2}, "`accumulate`"),
        (lambda s, o, loss: s.reduce(1, "median"), {}, "sum, mean, min, max"),
        (lambda s, o, loss: s.reduce("1"), {}, "got a str"),
    ],
)
def test_what_cannot_be_right_is_refused(body, options, text):
    with pytest.raises(paceline.UsageError, match=text):
        loop(body, **options)


def test_a_scheduler_that_the_session_lacks_is_named_once_it_runs_ahead():
    own = Recipe()
    scheduler = own_loops.schedule(own)
    session = paceline.Session(own.model, own.optimizers, slices=2)
    with pytest.warns(paceline.PacelineWarning, match="The scheduler ExponentialLR"), session:
        list(own.train(session, scheduler, own_loops.nothing))


def test_a_gan_names_its_optimizers_or_is_told_to():
    def train(is_named):
        own = RECIPES["two_optimizers"]()
        with paceline.Session(own.model, own.optimizers, slices=2) as session:
            for a, b in session.batches(own.data, 10, shuffle=False):
                for optimizer in own.optimizers:
                    session.backward(own.loss(session, a, b), optimizer=optimizer if is_named else None)
                    optimizer.step()
        return own.model.state_dict()

    own = RECIPES["two_optimizers"]()
    for a, b in own_loops.Plain().batches(own.data, 10):
        for optimizer in own.optimizers:
            own.model.zero_grad()
            own.loss(None, a, b).backward()
            optimizer.step()
    assert_same(train(is_named=True), own.model.state_dict())
    with pytest.raises(paceline.UsageError, match="optimizer="):
        train(is_named=False)


def test_half_precision_shows_the_unscaled_gradient_and_hides_an_overflow():
    model, norms = torch.nn.Linear(4, 4), []
    optimizer, (a, b) = torch.optim.SGD(model.parameters(), 0), (column.float() for column in Recipe().data)
    (expected,) = torch.autograd.grad(F.mse_loss(model(a), b) * 100, model.weight)
    with paceline.Session(model, optimizer, precision="fp16") as session:
        for inputs, targets in session.batches((a, b), 43, epochs=12):
            session.backward(F.mse_loss(model(inputs), targets) * 100)
            norms.append(None if model.weight.grad is None else model.weight.grad.norm())
            optimizer.step()
            assert session.last_step.reason == ("nonfinite" if norms[-1] is None else None)
    assert norms[0] is None
    assert_close(norms[-1], expected.norm(), rtol=0.01, atol=0)


def test_a_loss_may_gather_under_step_and_evaluate_and_the_optimizer_is_plain_afterwards():
    own = RECIPES["own_rows"]()
    own.model.forward = lambda a, b: own.loss(session, a, b)
    data = (own.data, own.data[0])
    with paceline.Session(own.model, own.optimizers, slices=3) as session:
        assert session.evaluate(data, 43)["loss"] == pytest.approx(own.loss(own_loops.Plain(), *own.data).item())
        for inputs, targets in session.batches(data, 43):
            session.step(inputs, targets)
        for a, b in session.batches(own.data, 43):
            session.backward(own.loss(session, a, b))
            own.optimizers[0].step()
    assert session.global_step == 2
    assert "step" not in vars(own.optimizers[0])
