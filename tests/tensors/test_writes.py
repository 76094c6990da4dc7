"""What a pass writes into a parameter reaches every worker, under every strategy. The zoo has the exact cases."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.utils import prune
from torch.testing import assert_close

import paceline
from maths.jobs import Job, Layout
from paceline.hooks import StopAtStep
from zoo.habits import WIDE, ActNorm, Codebook, RegistersLate

STRATEGIES = [
    "async",
    "average:interval_steps=2",
    "diloco:interval_steps=2",
    "elastic:communication_period=2",
    "agn:communication_period=2",
]
IDS = torch.arange(24)


def renormed(strategy, worker, **options):
    """Each row is looked up once, by one worker. No gradient carries it, since the table is frozen."""
    table = nn.Embedding.from_pretrained(torch.full((30, 6), 2.0), max_norm=1.0)
    model = nn.Sequential(table, RegistersLate(None), nn.Linear(6, 1))
    optimizer = optim.SGD(model[2].parameters(), 0.01)
    with paceline.Session(model, optimizer, F.mse_loss, strategy=strategy, **options) as session:
        for ids, targets in session.batches((IDS, torch.ones(24, 1)), 2 * options.get("slices", 2)):
            session.step(ids, targets)
    return model.state_dict()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    cases = {strategy.partition(":")[0]: partial(renormed, strategy) for strategy in STRATEGIES}
    cases["several slices each"] = partial(renormed, "allreduce", slices=4)
    return Job(Layout(2, 1), cases, tmp_path_factory.mktemp("writes"))


@pytest.mark.parametrize("strategy", [*STRATEGIES, "several slices each"])
def test_rows_that_one_worker_has_shortened_reach_all(job, strategy):
    expected = nn.Embedding.from_pretrained(torch.full((30, 6), 2.0), max_norm=1.0)
    expected(IDS)
    first, second = job.results(strategy.partition(":")[0])
    assert_close(first["0.weight"], expected.weight.detach())
    assert first["1.typical"].shape == (6,)
    assert_close(second, first, rtol=0, atol=0)


def train(layer, inputs, **options):
    model = nn.Sequential(layer, nn.Linear(6, 1))
    with paceline.Session(model, optim.SGD(model.parameters(), 0.0), F.mse_loss, slices=2, **options) as session:
        return [session.step(*batch).reason for batch in session.batches(inputs, 8, shuffle=False)]


def test_a_write_that_is_made_once_outlasts_a_skipped_update():
    layer, inputs, targets = ActNorm(at=1), torch.randn(16, 6), torch.zeros(16, 1)
    calls = itertools.count()
    layer.count = lambda: 1 + next(calls) // 2  # As a flag in a plain attribute, which no undoing resets.
    targets[0] = torch.nan
    assert train(layer, (inputs, targets))[1::2] == ["retry", "nonfinite", None]
    assert_close(layer.shift.detach(), -inputs[:8].mean(0))


def test_a_first_write_to_a_large_parameter_that_has_no_copy_is_named():
    with pytest.warns(paceline.PacelineWarning, match=r"has written 0\.codes for the first time"):
        train(Codebook(2 * WIDE, at=3, through_data=False), (torch.randn(32, 6), torch.zeros(32, 1)))


def test_parameters_are_as_pytorch_made_them_once_the_session_has_closed():
    train(nn.Identity(), (torch.randn(8, 6), torch.zeros(8, 1)))
    assert "data" not in vars(nn.Parameter)


def test_a_resumed_script_that_does_not_change_its_model_again_is_told(tmp_path):
    def run(epochs):
        model = nn.Sequential(nn.Linear(2, 2))
        optimizer = optim.SGD(model.parameters(), 0.1)
        with paceline.Session(model, optimizer, F.mse_loss, directory=tmp_path) as session:
            for epoch in session.epochs(epochs):
                if epoch == 1:
                    optimizer.add_param_group({"params": model.append(nn.Linear(2, 2))[1].parameters()})
                for batch in session.batches((torch.ones(4, 2), torch.ones(4, 2)), 4):
                    session.step(*batch)
        return model.state_dict()

    grown = run(2)
    with pytest.raises(paceline.MismatchError, match=r"such as 1\.weight.*in every epoch from that one on"):
        run(3)
    assert_close(dict(paceline.load_weights(tmp_path)), grown)


def test_a_change_inside_the_loop_is_made_again_on_a_resume(tmp_path):
    inputs = torch.randn(12, 2, generator=torch.Generator().manual_seed(1))

    def build():
        torch.manual_seed(0)
        return (model := nn.Linear(2, 2)), optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def loss_at(step, model, some):
        if step >= 2 and not prune.is_pruned(model):
            prune.l1_unstructured(model, "weight", 0.5)
        return F.mse_loss(model(some), some)

    for last_step in (4, 6):
        model, optimizer = build()
        with paceline.Session(model, optimizer, directory=tmp_path, hooks=[StopAtStep(last_step)]) as session:
            for (some,) in session.batches((inputs,), 2, shuffle=False):
                session.update(loss_at(session.global_step, model, some))
    expected, by_hand = build()
    for step, some in enumerate(inputs.split(2)):
        by_hand.zero_grad()
        loss_at(step, expected, some).backward()
        by_hand.step()
    assert_close(model.state_dict(), expected.state_dict())
