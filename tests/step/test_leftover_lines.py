"""Lines of a plain PyTorch loop that stay in a script count as they did there, do no harm, or are named."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import paceline

pytestmark = pytest.mark.filterwarnings("error::paceline.PacelineWarning")
INPUTS, TARGETS = torch.randn(2, 30, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
BATCHES = list(zip(INPUTS.split(10), TARGETS.split(10), strict=True))


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)).double()
    return model, optim.SGD(model.parameters(), 0.1, momentum=0.9)


def batches(session):
    return session.batches((INPUTS, TARGETS), 10, shuffle=False)


def with_two_passes():
    model, optimizer = build()
    for inputs, targets in BATCHES:
        optimizer.zero_grad()
        (model(-inputs).exp().mean() + F.mse_loss(model(inputs), targets)).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("options", [{}, {"accumulate": 3}, {"slices": 3}, {"micro_batches": 3}], ids=str)
def test_a_bare_backward_pass_counts(options):
    model, optimizer = build()
    with paceline.Session(model, optimizer, F.mse_loss, **options) as session:
        for inputs, targets in batches(session):
            model(-inputs).exp().mean().backward()
            if "micro_batches" in options:
                session.step(inputs, targets)
            else:
                session.update(F.mse_loss(model(inputs), targets))
    assert_close(model.state_dict(), with_two_passes())


@pytest.mark.parametrize("set_to_none", [True, False])
def test_outside_batches_it_counts_or_is_refused(set_to_none):
    model, optimizer = build()
    with paceline.Session(model, optimizer) as session:

        def train():
            for inputs, targets in BATCHES:
                optimizer.zero_grad(set_to_none)
                model(-inputs).exp().mean().backward()
                session.update(F.mse_loss(model(inputs), targets))

        if set_to_none:
            train()
            assert_close(model.state_dict(), with_two_passes())
        else:
            with pytest.raises(paceline.UsageError, match=r"that the last update left in 0\.weight"):
                train()


def test_a_gradient_that_reaches_no_update_is_named_and_one_that_is_only_read_is_not():
    model, optimizer = build()
    with paceline.Session(model, optimizer, F.mse_loss) as session:
        for inputs, targets in batches(session):
            step = session.step(inputs, targets)
            assert nn.utils.get_total_norm([p.grad for p in model.parameters()]) == pytest.approx(step.grad_norm)
            optimizer.zero_grad(set_to_none=False)
        with pytest.warns(paceline.PacelineWarning, match="reach no update"):
            for inputs, targets in batches(session):
                session.step(inputs, targets)
                model(inputs).mean().backward()


@pytest.mark.parametrize("reentrant", [True, False])
def test_two_optimizers_train_through_checkpointing_and_bare_passes(reentrant):
    def train(by_session):
        torch.manual_seed(0)
        nets = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1)]).double()
        (first, second, critic), own = (
            nets,
            [optim.SGD(nets[:2].parameters(), 0.1), optim.SGD(nets[2].parameters(), 0.1)],
        )
        session = paceline.Session(nets, own) if by_session else None

        def update(loss, optimizer):
            if session:
                session.update(loss, optimizer=optimizer)
            else:
                loss.backward()
                optimizer.step()

        for noise, real in batches(session) if session else BATCHES:
            fake = checkpoint(second, first(noise), use_reentrant=reentrant)
            own[1].zero_grad()
            F.softplus(-critic(real)).mean().backward()
            update(F.softplus(critic(fake.detach())).mean(), own[1])
            own[0].zero_grad()
            update(F.softplus(-critic(fake)).mean(), own[0])
        if session:
            session.close()
        return nets.state_dict()

    assert_close(train(by_session=True), train(by_session=False))


def test_a_scheduler_advances_once_for_each_update_whoever_else_steps_it():
    def schedule(optimizer):
        phases = [optim.lr_scheduler.LinearLR(optimizer, 0.5), optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]
        return optim.lr_scheduler.SequentialLR(optimizer, phases, [2])

    (model, optimizer), (expected, by_hand) = build(), build()
    scheduler, plain = schedule(optimizer), schedule(by_hand)
    with paceline.Session(model, optimizer, scheduler=scheduler, accumulate=2) as session:
        for inputs, targets in batches(session):
            optimizer.zero_grad()
            session.update(F.mse_loss(model(inputs), targets))
            scheduler.step()
        for inputs, targets in BATCHES:
            by_hand.zero_grad()
            F.mse_loss(expected(inputs), targets).backward()
            by_hand.step()
            plain.step()
        assert scheduler.state_dict() == plain.state_dict()
    assert_close(model.state_dict(), expected.state_dict())
    scheduler.step()
    assert scheduler.last_epoch == 4


class Language(nn.Embedding):
    def forward(self, words, labels):
        return F.cross_entropy(super().forward(words).transpose(1, 2), labels)


@pytest.mark.parametrize("labels_come_from", ["the batch", "the loop"])
@pytest.mark.parametrize("weighted", [False, True])
def test_padded_labels_without_a_weight_are_named(labels_come_from, weighted):
    model, words = Language(5, 5), torch.arange(48).view(8, 6) % 5

    def padded(some):
        return some.masked_fill(some == 0, -100)

    data = (words, padded(words)) if labels_come_from == "the batch" else (words,)
    with (
        paceline.Session(model, optim.SGD(model.parameters(), 0.1)) as session,
        warnings.catch_warnings(record=True) as said,
    ):
        warnings.simplefilter("always")
        for some, *labels in session.batches(data, 4):
            loss = model(some, *labels) if labels else model(some, labels=padded(some))
            session.update(loss, (some != 0).sum() if weighted else None)
    assert ["weight=(labels != -100).sum()" in str(warning.message) for warning in said] == [True] * (not weighted)


def test_slices_that_update_different_optimizers_are_refused():
    model, _ = build()
    own = [optim.SGD(layer.parameters(), 0.1) for layer in model[::2]]
    with paceline.Session(model, own, slices=2) as session, pytest.raises(paceline.UsageError, match="different optim"):
        for turn, (inputs, targets) in enumerate(batches(session)):
            session.update(F.mse_loss(model(inputs), targets), optimizer=own[turn % 2])


def test_a_second_update_under_accumulate_is_named():
    model, optimizer = build()
    with paceline.Session(model, optimizer, accumulate=2) as session, pytest.warns(match="only its last part"):
        for inputs, targets in batches(session):
            for _ in range(2):
                session.update(F.mse_loss(model(inputs), targets))


class Shadow:
    """An average that is no module, and whose state dict holds copies."""

    def __init__(self, model):
        self.weights = [parameter.detach().float() for parameter in model.parameters()]

    def state_dict(self):
        return {"decay": torch.tensor(0.9), "weights": copy.deepcopy(self.weights)}

    def load_state_dict(self, state):
        self.weights = state["weights"]


def test_copies_of_the_model_start_from_a_warm_start_and_a_teacher_does_not(tmp_path):
    model, optimizer = build()
    loaded = {name: value + 1 for name, value in model.state_dict().items()}
    torch.save(loaded, tmp_path / "first.pt")
    teacher = copy.deepcopy(model)
    teacher[2].reset_parameters()
    taught = copy.deepcopy(teacher.state_dict())
    state = {
        "whole": copy.deepcopy(model),
        "averaged": optim.swa_utils.AveragedModel(model),
        "head": copy.deepcopy(model[2]),
        "shadow": Shadow(model),
        "teacher": teacher,
        "two": nn.ModuleList([copy.deepcopy(model), copy.deepcopy(model)]),
        "with a head": nn.Sequential(copy.deepcopy(model), copy.deepcopy(teacher[2])),
    }
    paceline.Session(model, optimizer, state=state, warm_start=tmp_path / "first.pt").close()
    for follower in (model, state["whole"], state["averaged"].module, *state["two"], state["with a head"][0]):
        assert_close(follower.state_dict(), loaded)
    assert_close(state["head"].weight, loaded["2.weight"])
    assert_close(state["shadow"].weights, [value.float() for value in loaded.values()])
    assert_close(teacher.state_dict(), taught)
    assert_close(state["with a head"][1].weight, taught["2.weight"])


def test_a_copy_of_only_the_floats_starts_from_a_warm_start(tmp_path):
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 2))
    loaded = {name: value + 1 for name, value in model.state_dict().items()}
    torch.save(loaded, tmp_path / "first.pt")
    ema = paceline.State(shadow={name: t.clone() for name, t in model.state_dict().items() if t.is_floating_point()})
    optimizer = optim.SGD(model.parameters(), 0.1)
    paceline.Session(model, optimizer, state={"ema": ema}, warm_start=tmp_path / "first.pt").close()
    assert_close(ema.shadow, {name: value for name, value in loaded.items() if value.is_floating_point()})


@pytest.mark.parametrize("ignored", [0, 1])
def test_a_mean_over_labels_that_the_loop_masks_is_named(ignored, recwarn):
    model = nn.Linear(2, 3)
    with paceline.Session(model, optim.SGD(model.parameters(), 0.1), slices=2) as session:
        for inputs, labels in session.batches((torch.ones(4, 3, 2), torch.arange(12).view(4, 3)), 4, shuffle=False):
            masked = (labels % 3).masked_fill(labels < ignored, -100)
            session.update(0.5 * nn.functional.cross_entropy(model(inputs).flatten(0, 1), masked.flatten()))
    assert any("a mean over 5 labels of 2 examples" in str(each.message) for each in recwarn) == bool(ignored)
