"""Classifiers: an everyday loop, some rows of a weight, batches fed by hand, and their traps."""

import io
import os
import signal
import time
from contextlib import redirect_stdout

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torchmetrics.classification import MulticlassAccuracy

import paceline as pl
from paceline.hooks import Log, StopAtStep
from programs.runner import shuffled, weights_of


def points(count, seed=1):
    x = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :3].argmax(1)


def classifier(*middle):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), *middle, nn.Tanh(), nn.Linear(16, 3))
    return net, optim.SGD(net.parameters(), 0.2, momentum=0.5)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def _everyday_parts():
    net, opt = classifier()
    ema = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.7))
    plateau = ReduceLROnPlateau(opt, factor=0.5, patience=0, threshold=0.3)
    return net, opt, ema, plateau, points(75), points(41, seed=2)


def everyday(strategy, directory, marker=None):
    """With `marker`, worker 1 dies once, after the rate has first fallen."""
    net, opt, ema, plateau, train, valid = _everyday_parts()
    accuracy = MulticlassAccuracy(3, average="micro")
    with (
        redirect_stdout(io.StringIO()) as printed,
        pl.Session(
            net, opt, F.cross_entropy, strategy=strategy, directory=directory, metrics={"acc": accuracy},
            state={"ema": ema, "plateau": plateau}, hooks=[Log(every_steps=5)],
        ) as s,
    ):  # fmt: skip
        for _ in s.epochs(5):
            for x, y in s.batches(train, 32):
                if marker and (s.cluster.index, s.global_step) == (1, 10) and not marker.exists():
                    marker.touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                if s.step(x, y).applied:
                    ema.update_parameters(net)
            plateau.step(s.evaluate(valid, 16, model=ema)["loss"])
    state = {"net": weights_of(net), "ema": weights_of(ema), "rate": opt.param_groups[0]["lr"]}
    return state, printed.getvalue()


def plain_everyday():
    """The final state, each step's (loss, right answers, examples), and each epoch's validation loss."""
    net, opt, ema, plateau, (x, y), valid = _everyday_parts()
    steps, scores = [], []
    for epoch in range(5):
        for rows in shuffled(75, 32, epoch):
            logits = net(x[rows])
            descend(opt, loss := F.cross_entropy(logits, y[rows]))
            ema.update_parameters(net)
            steps.append((loss.item(), int((logits.argmax(1) == y[rows]).sum()), len(rows)))
        scores.append(F.cross_entropy(ema(valid[0]), valid[1]).item())
        plateau.step(scores[-1])
    return {"net": weights_of(net), "ema": weights_of(ema), "rate": opt.param_groups[0]["lr"]}, steps, scores


class Hearing(pl.Hook):
    """Lists what it is told, and leaves `marker` at its end."""

    chief_only = True

    def __init__(self, marker):
        self.marker, self.heard = marker, []

    def begin(self, session):
        self.heard.append("begin")

    def after_step(self, session, step):
        self.heard.append(step.global_step)

    def after_evaluate(self, session, name, scores):
        self.heard.append(name)

    def after_predict(self, session, rows, total):
        self.heard.append("predict")

    def end(self, session):
        self.marker.touch()


def late_for_the_last_evaluation(strategy, marker, then):
    """Worker 1 comes to it when the chief is closing. It alone goes on to do `then`."""
    (net, opt), hook = classifier(), Hearing(marker)
    with pl.Session(net, opt, F.cross_entropy, strategy=strategy, hooks=[hook]) as s:
        for x, y in s.batches(points(8), 8):
            s.step(x, y)
        if not s.cluster.is_chief:
            while not marker.exists():
                time.sleep(0.01)
            time.sleep(0.2)
        s.evaluate(points(8), 8, name="shared")
        if not s.cluster.is_chief and then == "step":
            s.step(*points(8))
        if not s.cluster.is_chief and then == "evaluate":
            s.evaluate(points(8), 8, name="own")
        if not s.cluster.is_chief and then == "predict":
            list(s.predict(points(8)[0], 8))
    return hook.heard


def plateau_as_scheduler():
    net, opt = classifier()
    pl.Session(net, opt, F.cross_entropy, scheduler=ReduceLROnPlateau(opt)).close()


def modes(strategy):
    """The modes of the model and of a frozen layer in it, in a step, in `evaluate` and after it."""
    net, opt = classifier(nn.BatchNorm1d(16).eval())
    seen, rounds = [], []
    net.register_forward_pre_hook(lambda *_: seen.append((net.training, net[1].training)))
    with pl.Session(net, opt, F.cross_entropy, strategy=strategy) as s:
        for training in (True, True, False):
            if not training:
                net.eval()
            for x, y in s.batches(points(8), 8):
                s.step(x, y)
            stepped = seen.pop()
            s.evaluate(points(8), 2)
            rounds.append((stepped, set(seen), (net.training, net[1].training)))
            seen.clear()
    return rounds


def short_batch(strategy):
    net, opt = classifier(nn.BatchNorm1d(16))
    with pl.Session(net, opt, F.cross_entropy, strategy=strategy) as s:
        sizes = [len(x) for x, y in s.batches(points(11), 8, epochs=2) if s.step(x, y).applied]
    return sizes, s.global_step, weights_of(net)


def clamped(strategy, through_data):
    net, opt = classifier()
    with pl.Session(net, opt, F.cross_entropy, strategy=strategy) as s:
        for x, y in s.batches(points(75), 32):
            s.step(x, y)
            with torch.no_grad():
                (net[0].weight.data if through_data else net[0].weight).clamp_(-0.1, 0.1)
    return weights_of(net)


def plain_epoch(loss=F.cross_entropy, clamp=False):
    (net, opt), (x, y) = classifier(), points(75)
    for rows in shuffled(75, 32):
        descend(opt, loss(net(x[rows]), y[rows]))
        if clamp:
            net[0].weight.data.clamp_(-0.1, 0.1)
    return weights_of(net)


_CLASS_WEIGHTS = torch.tensor([1.0, 5.0, 0.2])
UNSOUND = {
    "ignore_index": lambda out, y: F.cross_entropy(out, y, ignore_index=0),
    "class_weights": lambda out, y: F.cross_entropy(out, y, _CLASS_WEIGHTS),
    "sum": lambda out, y: F.cross_entropy(out, y, reduction="sum"),
    "in_batch_negatives": lambda out, y: F.cross_entropy(out @ out.T, torch.arange(len(out))),
}
_DIVISORS = {"ignore_index": lambda y: (y != 0).sum(), "class_weights": lambda y: _CLASS_WEIGHTS[y].sum()}
REMEDIED = list(_DIVISORS)


def with_loss(name, remedied=False):
    net, opt = classifier()
    loss = (lambda out, y: (UNSOUND[name](out, y), _DIVISORS[name](y))) if remedied else UNSOUND[name]
    with pl.Session(net, opt, loss) as s:
        for x, y in s.batches(points(75), 32):
            s.step(x, y)
    return weights_of(net)


class Rows(nn.Module):
    """No band covers the last four rows of `w`."""

    def __init__(self):
        super().__init__()
        self.w, self.b = nn.Parameter(torch.full((20, 3), 0.01)), nn.Parameter(torch.zeros(3))

    def forward(self, pixels, rows):
        return pixels @ F.embedding(rows, self.w, sparse=True) + self.b


def _rows_parts():
    rng, net = np.random.default_rng(0), Rows()
    labels = rng.integers(3, size=200)
    images = rng.normal(size=(3, 20))[labels] + rng.normal(size=(200, 20))
    return net, optim.SGD(net.parameters(), 0.1), images, labels, np.arange(16).reshape(4, 4), rng


def some_rows(strategy, last_step, **options):
    net, opt, images, labels, bands, rng = _rows_parts()
    hooks = [StopAtStep(last_step=last_step)]
    with pl.Session(net, opt, F.cross_entropy, strategy=strategy, hooks=hooks, **options) as s:
        for x, y in s.batches((images, labels), 100, epochs=None):
            rows = bands[rng.choice(4, 2, replace=False)].ravel()
            s.step((x[:, rows], rows), y)
        printed = str(s.placement())
    accuracy = (net(torch.tensor(images).float(), torch.arange(20)).argmax(1).numpy() == labels).mean()
    return {
        "weights": weights_of(net), "step": s.global_step, "placement": s.placement(), "printed": printed,
        "accuracy": accuracy,
    }  # fmt: skip


def plain_rows(last_step):
    net, opt, images, labels, bands, rng = _rows_parts()
    for step in range(last_step):
        pick = shuffled(200, 100, epoch=step // 2)[step % 2]
        rows = torch.tensor(bands[rng.choice(4, 2, replace=False)].ravel())
        x, y = torch.tensor(images).float()[pick], torch.tensor(labels)[pick]
        descend(opt, F.cross_entropy(net(x[:, rows], rows), y))
    return weights_of(net)


def _arrays():
    x, y = points(75)
    return x.numpy().astype(np.float64), y.numpy().astype(np.int32)


def by_hand(strategy, same_seed=False):
    (net, opt), (images, labels), losses = classifier(), _arrays(), []
    with pl.Session(net, opt, F.cross_entropy, strategy=strategy, hooks=[StopAtStep(last_step=7)]) as s:
        rng = np.random.default_rng(0 if same_seed else s.cluster.index)
        while not s.should_stop:
            pick = rng.integers(len(images), size=16)
            losses.append(s.step(images[pick], labels[pick]).loss)
    return weights_of(net), losses


def plain_by_hand(workers):
    (net, opt), (x, y), losses = classifier(), points(75), []
    rngs = [np.random.default_rng(index) for index in range(workers)]
    for _ in range(7):
        pick = np.concatenate([rng.integers(75, size=16) for rng in rngs])
        descend(opt, loss := F.cross_entropy(net(x[pick]), y[pick]))
        losses.append(loss.item())
    return weights_of(net), losses
