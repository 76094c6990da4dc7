"""SkipSpikes leaves the weights of a plain loop without the odd batches, on any layout and through a resume."""

import statistics
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import paceline
from maths.jobs import Job, Layout
from paceline.hooks import SkipSpikes, StopAtStep

BATCH, STEPS, WINDOW = 8, 48, 20
SPIKES = {24: 6.0, 26: 6.0, 41: 9.0}
"""By batch: what its targets are multiplied by."""


def prepared():
    torch.manual_seed(0)
    model, inputs, targets = nn.Linear(4, 6), torch.randn(BATCH * STEPS, 4), torch.randn(BATCH * STEPS, 6)
    for batch, factor in SPIKES.items():
        targets[batch * BATCH : (batch + 1) * BATCH] *= factor
    optimizer = torch.optim.SGD(model.double().parameters(), 0.01, momentum=0.9)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.8), (inputs.double(), targets.double())


def plain():
    model, optimizer, scheduler, data = prepared()
    for number, (inputs, targets) in enumerate(zip(*(column.split(BATCH) for column in data), strict=True)):
        if number not in SPIKES:
            optimizer.zero_grad()
            F.mse_loss(model(inputs), targets).backward()
            optimizer.step()
            scheduler.step()
    return dict(model.state_dict())


def stops_and_resumes(worker, own_loop=False):
    for stop in ([StopAtStep(23)], []):
        model, optimizer, scheduler, data = prepared()
        hooks = [spikes := SkipSpikes(window=WINDOW), *stop]
        options = {"scheduler": scheduler, "hooks": hooks, "directory": worker.folder / "run", "clip_norm": None}
        with paceline.Session(model, optimizer, F.mse_loss, **options) as session:
            for inputs, targets in session.batches(data, BATCH, shuffle=False):
                if own_loop:
                    session.backward(F.mse_loss(model(inputs), targets))
                    optimizer.step()
                else:
                    session.step(inputs, targets)
    return dict(model.state_dict()), spikes.skipped


@pytest.mark.parametrize(
    "layout", [Layout(0), *(pytest.param(each, marks=pytest.mark.slow) for each in (Layout(2), Layout(2, 1)))], ids=str
)
def test_spikes_are_skipped_and_recorded_through_a_resume(layout, tmp_path):
    cases = {"step": stops_and_resumes, "own loop": partial(stops_and_resumes, own_loop=True)}
    job = Job(layout, cases, tmp_path)
    for weights, skipped in (result for name in cases for result in job.results(name)):
        torch.testing.assert_close(weights, plain(), rtol=0, atol=1e-9)
        indices = [list(range(batch * BATCH, (batch + 1) * BATCH)) for batch in SPIKES]
        assert [record["examples"] for record in skipped] == [{"epoch": 0, "indices": each} for each in indices]
        assert [record["step"] for record in skipped] == [24, 25, 39]


def test_a_lasting_rise_is_accepted_in_the_end():
    torch.manual_seed(0)
    model, applied = nn.Linear(4, 1), []
    with paceline.Session(model, torch.optim.SGD(model.parameters(), 0.0), F.mse_loss, hooks=[SkipSpikes()]) as session:
        for step in range(260):
            applied.append(session.step(torch.randn(64, 4), torch.randn(64, 1) * (1 if step < 140 else 4)).applied)
    assert all(applied[:140]) and not applied[140] and statistics.mean(applied[-40:]) == 1


@pytest.mark.parametrize("options", [{"sigmas": 0}, {"sigmas": "6"}, {"window": 1}, {"window": None}])
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(paceline.UsageError, match=next(iter(options))):
        SkipSpikes(**options)
