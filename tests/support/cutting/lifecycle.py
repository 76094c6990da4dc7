"""What a script does around its steps, under a layout. Each case runs on every worker."""

import copy
from unittest import mock

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

import paceline
from cutting import models
from cutting.training import CLIP, prepared, state_of
from paceline import Hybrid
from paceline.hooks import Checkpoint, Evaluate, KeepBest, StopOnNan

MOVES = [Hybrid(stages=2), Hybrid(split=("blocks", "head")), paceline.AllReduce(), Hybrid(shard=True), Hybrid(stages=2)]


def fed(index, step):
    """NumPy batches whose number of rows differs by worker and by step."""
    rng = np.random.default_rng([index, step])
    rows = 2 + index + 3 * (step % 2)
    return rng.normal(size=(rows, 7)), rng.integers(models.CLASSES, size=rows, dtype=np.int32)


def by_hand(worker, strategy):
    """Worker 1 stops two steps early."""
    model, optimizer, loss, _ = prepared("classifier")
    tops, refusal = [], None
    with paceline.Session(model, optimizer, loss, strategy=strategy, clip_norm=CLIP) as session:
        for number in range(4 - 2 * worker.index):
            outputs = session.step(*fed(worker.index, number)).outputs
            tops.append(outputs.argmax(1))
        try:
            outputs.softmax(1)
        except paceline.UsageError as error:
            refusal = str(error)
    return state_of(model, optimizer) | {"tops": tops, "refusal": refusal, "placement": session.placement()}


def scores_and_rows(worker, strategy):
    model, optimizer, loss, loader = prepared("classifier")
    inputs, labels = loader.dataset.tensors
    labels[::2] = model(inputs).argmax(1)[::2]
    metrics = {f"top{k}": MulticlassAccuracy(models.CLASSES, k, "micro") for k in (1, 3)}
    with paceline.Session(model, optimizer, loss, strategy=strategy) as session:
        sent = [session.evaluate((inputs, labels), 5, {"top1": metrics["top1"]})]
        found = {"scores": session.evaluate((inputs, labels), 5, metrics), "first": sent[0]}
        found["logits"] = list(session.predict(inputs, 4))
        found["classes"] = list(session.predict(inputs, 4, fn=lambda net, x: net(x).argmax(1)))
        if worker.index == 1:  # The other has gone on to close.
            found["state"] = session.state_dict()
            found["alone"] = session.evaluate((inputs, labels), 23, name="alone")["loss"]
            with torch.no_grad():
                found["called"] = model(inputs[:3])
            found["own state"] = dict(model.state_dict())
    return found


def traffic(worker):
    model, optimizer, loss, _ = prepared("classifier")
    metrics = {"accuracy": MulticlassAccuracy(models.CLASSES, average="micro")}
    with paceline.Session(model, optimizer, loss, strategy=Hybrid(split="head"), metrics=metrics) as session:
        inputs, labels, sent = torch.randn(64, 7) + worker.index, torch.arange(64), []
        for _ in range(2):
            session.step(inputs, labels)
            session.evaluate(loader_of_same(), 64)
            sent.append(session.placement().workers[worker.index].bytes_sent)
    return sent[1] - sent[0]


def loader_of_same():
    return torch.ones(128, 7), torch.arange(128)


def moving(worker):
    """One epoch under each strategy in turn, by way of the checkpoint."""
    for epochs, strategy in enumerate(MOVES, 1):
        model, optimizer, loss, loader = prepared("tower", "adam")
        hooks = [Checkpoint(every_steps=2), Evaluate(loader, every_steps=3), KeepBest()]
        options = {"strategy": strategy, "clip_norm": CLIP, "directory": worker.folder / "run", "hooks": hooks}
        with paceline.Session(model, optimizer, loss, **options) as session:
            for inputs, targets in session.batches(loader, epochs=epochs):
                session.step(inputs, targets)
    return state_of(model, optimizer) | {"step": session.global_step}


def from_meta(worker, build, strategy, warm_start=None):
    with torch.device("meta"):
        model = build()
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.5)
    with paceline.Session(model, optimizer, strategy=strategy, warm_start=warm_start, seed=3) as session:
        first = session.state_dict()
    return {"first": first} | state_of(model, optimizer)


def meta_inits(worker):
    plans = [Hybrid(), Hybrid(stages=2), Hybrid(split=("*.mlp", "lm_head")), Hybrid(shard=True)]
    return [from_meta(worker, models.gpt2, plan) for plan in plans]


def warm_meta_init(worker):
    """The head is missing from the file, and one row of the stem stays fresh."""
    path = worker.folder / f"start-{worker.index}.safetensors"
    save_file({k: v for k, v in prepared("tower")[0].state_dict().items() if not k.startswith("head")}, path)
    start = paceline.WarmStart(path, rows={"stem.weight": [-1, *range(1, 12)]})
    return [from_meta(worker, models.Tower, Hybrid(shard=True), warm_start) for warm_start in (start, None)]


def meta_pipeline(worker):
    _, _, loss, loader = prepared("tower")
    with torch.device("meta"):
        model = models.Tower()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    with paceline.Session(model, optimizer, loss, strategy=Hybrid(stages=2), clip_norm=CLIP) as session:
        first, score = session.state_dict(), session.evaluate(loader)["loss"]
        for inputs, targets in session.batches(loader):
            session.step(inputs, targets)
    return state_of(model, optimizer) | {"first": first, "score": score}


def statistics(worker):
    """Recomputing must not count a batch twice."""
    model, optimizer, loss, loader = prepared("convolutions")
    inputs, labels = loader.dataset[4 * worker.index : 4 * worker.index + 4]
    with paceline.Session(model.train(), optimizer, loss, strategy=Hybrid(shard=True, recompute=True)) as session:
        session.step(inputs, labels)
    return dict(model[1].named_buffers())


def half_precision(worker, precision, strategy):
    model, optimizer, loss, loader = prepared("tower")
    with paceline.Session(model, optimizer, loss, strategy=strategy, precision=precision, clip_norm=CLIP) as session:
        for inputs, targets in session.batches(loader, epochs=2):
            session.step(inputs, targets)
    return state_of(model, optimizer) | {"step": session.global_step}


def handled(worker, strategy):
    """The script loads, clamps, reads and tries to copy the weights of an open Session."""
    model, optimizer, loss, loader = prepared("tower")
    other = {name: value * 2 for name, value in model.state_dict().items()}
    refusals, hooks = [], [StopOnNan(), Checkpoint(every_steps=1)]
    with paceline.Session(model, optimizer, loss, strategy=strategy, hooks=hooks, directory=worker.folder) as session:
        session.step(*loader.dataset[worker.index :: 2])
        model.load_state_dict(other)
        for parameter in model.parameters():
            parameter.data.clamp_(-0.1, 0.1)
        for use in (lambda: copy.deepcopy(model), optimizer.state_dict, lambda: [p.sum() for p in model.parameters()]):
            try:
                refusals.append(use())
            except paceline.UsageError as error:
                refusals.append(str(error))
        session.state_dict()
    return dict(model.state_dict()), refusals, {type(parameter) for parameter in model.parameters()}


def not_finite(worker):
    model, optimizer, loss, loader = prepared("tower")
    with paceline.Session(model, optimizer, loss, strategy=Hybrid(stages=2), clip_norm=CLIP) as session:
        reason = session.step(torch.full((4, 7), [1.0, torch.inf][worker.index]), torch.arange(4)).reason
        for inputs, targets in session.batches(loader, epochs=2):
            session.step(inputs, targets)
    return state_of(model, optimizer) | {"reason": reason}


def too_large(worker):
    model, optimizer, loss, loader = prepared("tower")
    session = paceline.Session(
        model, optimizer, loss, strategy=Hybrid(shard=True), clip_norm=CLIP, directory=worker.folder
    )
    for inputs, targets in session.batches(loader, epochs=2):
        session.step(inputs, targets)
    with mock.patch.object(psutil, "virtual_memory", lambda: mock.Mock(available=1000)):
        session.close()
    return {parameter.device.type for parameter in model.parameters()}


def listeners(worker):
    model, optimizer, loss, _ = prepared("tower")
    with paceline.Session(model, optimizer, loss, strategy=Hybrid(shard=True)):
        hosts = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}
    return hosts, torch.distributed.is_initialized()


NOTES = []


class Whisperer(nn.Module):
    """Its first layer leaves a tensor in a global list for the last."""

    class Noting(nn.Linear):
        def forward(self, x):
            NOTES.append(super().forward(x).tanh())
            return NOTES[-1] * 2

    def __init__(self):
        super().__init__()
        self.first, self.last = self.Noting(7, 7), nn.Linear(7, 5)

    def forward(self, x):
        return self.last(self.first(x) + NOTES.pop())


class Fickle(models.Tower):
    def forward(self, x):
        return self.head(self.stem(x)) if len(x) == 3 else super().forward(x)


class Decayed(models.Tower):
    def forward(self, x):
        return super().forward(x) * sum(parameter.square().sum() for parameter in self.parameters())


def refusals(worker):
    inputs, labels = torch.randn(3, 7) + worker.index, torch.arange(3)

    def by_update(session):
        try:
            session.update(F.cross_entropy(session.model(inputs), labels))
        finally:
            session.close()  # Leaving would end the session for the other before it has met the error.

    def one_layer(session):
        if session.is_chief:
            session.model.blocks[0](torch.ones(1, 12))

    def refusal(build, strategy, use=lambda session: session.step(inputs, labels), kind=torch.optim.SGD):
        model = build()
        try:
            with paceline.Session(model, kind(model.parameters()), F.cross_entropy, strategy=strategy) as session:
                use(session)
        except paceline.UsageError as error:
            return str(error)
        return "It ran."

    return {
        "pattern": refusal(models.Tower, Hybrid(split="haed")),
        "layout": refusal(models.Tower, Hybrid(stages=2, split="head", split_size=2)),
        "one block": refusal(lambda: nn.Linear(7, 5), Hybrid(stages=2)),
        "no layer": refusal(models.Tower, Hybrid(split="*.norm")),
        "compiled": refusal(lambda: torch.compile(models.Tower(), backend="eager"), Hybrid(shard=True)),
        "loose weights": refusal(Decayed, Hybrid(stages=2)),
        "optimizer": refusal(models.Tower, Hybrid(shard=True), kind=torch.optim.Adafactor),
        "inside": refusal(models.Tower, Hybrid(stages="blocks.1.up", recompute="blocks")),
        "side channel": refusal(Whisperer, Hybrid(stages="last")),
        "never called": refusal(models.Tower, Hybrid(stages="unused")),
        "other order": refusal(Fickle, Hybrid(stages=2)),
        "update": refusal(models.Tower, Hybrid(stages=2), by_update),
        "one worker": refusal(models.Tower, Hybrid(split="blocks"), one_layer),
    }
