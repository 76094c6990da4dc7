"""Steps that cannot be computed again are reported, and healthy training is never accused."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import paceline
from maths.jobs import Job, Layout
from paceline.hooks import Checkpoint, StopAtStep

slow = pytest.mark.slow


def linear():
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    return model, torch.optim.SGD(model.parameters(), 0.01), (torch.randn(64, 4), torch.randn(64, 2))


def alerts_of(session):
    return [(fault.kind, fault.index, fault.what) for fault in session._runtime.client.status().faults]


def fed_by_hand(worker):
    model, optimizer, (inputs, targets) = linear()
    with pytest.raises(paceline.DataError) as raised, paceline.Session(model, optimizer) as session:
        for step in range(200):
            loss = F.mse_loss(model(inputs[worker.index :: 2]), targets[worker.index :: 2])
            session.update(loss * (torch.nan if worker.index == 1 and step > 5 else 1))
    return str(raised.value), alerts_of(session)


def asynchronous(worker):
    model, optimizer, data = linear()
    with paceline.Session(model, optimizer, strategy=paceline.Async()) as session:
        for inputs, targets in session.batches(data, 4, epochs=None):
            is_wrong = worker.index == 1 and session.local_step == 8
            session.update(F.mse_loss(model(inputs), targets) * (65536 if is_wrong else 1))
            if is_wrong:
                session.request_stop()
    return alerts_of(session)


@slow
def test_a_step_that_cannot_be_redone_names_its_worker(tmp_path):
    job = Job(Layout(2, 1), {"async": asynchronous, "by hand": fed_by_hand}, tmp_path)
    kind, worker, text = job.results("async")[1][0]
    assert (kind, worker) == ("unchecked", 1) and "It is of examples" in text
    for error, alerts in job.results("by hand"):
        assert "Only those of worker 1 on" in error and "learning rate" not in error
        assert ("unchecked", 1) in [alert[:2] for alert in alerts if "not finite" in alert[2]]


def test_a_lone_process_names_the_examples_and_does_not_repeat_their_batch():
    model, optimizer, (inputs, targets) = linear()
    inputs[21] = torch.nan
    with paceline.Session(model, optimizer, F.mse_loss) as session:
        reasons = [session.step(*batch).reason for batch in session.batches((inputs, targets), 4, shuffle=False)]
        ((kind, _, text),) = alerts_of(session)
    assert reasons == [None] * 5 + ["nonfinite"] + [None] * 10
    assert kind == "unchecked" and "examples 20, 21, 22 and 23 of epoch 0" in text


def test_a_loss_scales_overflow_is_no_suspect():
    model, optimizer, (inputs, targets) = linear()
    with paceline.Session(model, optimizer, F.mse_loss, precision="fp16", slices=2) as session:
        reasons = [session.step(*batch).reason for batch in session.batches((inputs, targets * 100), 4)]
        assert not alerts_of(session)
    assert "nonfinite" in reasons and None in reasons and "retry" not in reasons


@slow
def test_the_guards_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("PACELINE_GUARDS", " Off")
    model, optimizer, (inputs, targets) = linear()
    inputs[21] = torch.nan

    def train():
        with paceline.Session(model, optimizer, F.mse_loss, slices=2) as session:
            return [session.step(*batch).reason for batch in session.batches((inputs, targets), 4)], alerts_of(session)

    ((reasons, alerts),) = paceline.launch(train, workers=1)
    assert reasons.count("nonfinite") == 1 and "retry" not in reasons and not alerts


class Writer(nn.Module):
    """Predicts each byte of a line from the four before it."""

    def __init__(self):
        super().__init__()
        self.bytes, self.context = nn.Embedding(256, 24), nn.Conv1d(24, 192, 4)
        self.norm, self.drop, self.head = nn.LayerNorm(192), nn.Dropout(0.1), nn.Linear(192, 256)

    def forward(self, lines):
        hidden = self.context(F.pad(self.bytes(lines).mT, (3, 0))).mT
        return self.head(self.drop(F.gelu(self.norm(hidden))))


def padded(lines):
    rows = [torch.tensor(list(line)) for line in lines]
    pad = nn.utils.rnn.pad_sequence
    return pad([row[:-1] for row in rows], True), pad([row[1:] for row in rows], True, padding_value=-100)


def by_tokens(outputs, targets):
    return F.cross_entropy(outputs.flatten(0, 1).float(), targets.flatten()), int((targets >= 0).sum())


def on_uneven_text(worker):
    torch.manual_seed(0)
    text = b"".join(Path(f"/usr/share/games/fortunes/{name}").read_bytes() for name in ("computers", "science"))
    lines = torch.utils.data.DataLoader([line for line in text.splitlines() if len(line) > 1], 6, collate_fn=padded)
    model = Writer()
    options = {"precision": "bf16", "hooks": [StopAtStep(10_000), Checkpoint(1000)], "directory": worker.folder / "run"}
    with paceline.Session(model, torch.optim.AdamW(model.parameters(), 2e-3), by_tokens, **options) as session:
        losses = [step.loss for batch in session.batches(lines, epochs=None) if (step := session.step(*batch)).applied]
    return session.global_step, sum(losses[-200:]) / 200, alerts_of(session)


@slow
@pytest.mark.timeout(1200)
def test_nobody_is_accused_in_ten_thousand_steps_with_bf16_dropout_and_uneven_text(tmp_path):
    for steps, loss, alerts in Job(Layout(2), {"text": on_uneven_text}, tmp_path).results("text"):
        assert (steps, alerts) == (10_000, []) and loss < 2.3
