"""Small models trained on a GPU, each once in a Session and once in plain PyTorch. Without one, the CPU stands in."""

import os
import signal
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn, optim
from torchmetrics.classification import MulticlassAccuracy

import paceline
from cutting.training import in_session
from faults import nccl
from programs.runner import weights_of

GPU = "cuda" if torch.cuda.is_available() else "cpu"
EXAMPLES, BATCH, EPOCHS = 75, 32, 3  # The last batch has 11 examples, so its slices are uneven.
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def mlp(middle=nn.Identity):
    return nn.Sequential(nn.Linear(8, 16), middle(16), nn.Tanh(), nn.Linear(16, 3))


def wide():
    """Of several buckets, so that sums overlap the backward pass."""
    return nn.Sequential(nn.Linear(8, 1024), nn.Tanh(), nn.Linear(1024, 1024), nn.Tanh(), nn.Linear(1024, 3))


def table():
    return nn.Sequential(nn.Embedding(200, 4, sparse=True), nn.Flatten(), nn.Linear(32, 3))


@dataclass(frozen=True)
class Recipe:
    model: Callable = mlp
    optimizer: Callable = partial(optim.SGD, lr=0.1, momentum=0.9)  # noqa: RUF009
    clip_norm: float | None = None
    precision: str = "fp32"
    compiled: bool = False

    def data(self):
        x = torch.randn(EXAMPLES, 8, generator=torch.Generator().manual_seed(1))
        return (x.mul(20).abs().long() if self.model is table else x), x[:, :3].argmax(1)

    def new_model(self):
        torch.manual_seed(0)
        return self.model()


# A large eps keeps Adam and Adagrad from magnifying the rounding of gradients near zero.
RECIPES = {
    "momentum": Recipe(),
    "fused_adam": Recipe(optimizer=partial(optim.Adam, lr=0.02, eps=1e-3, fused=True)),
    "batch_norm": Recipe(partial(mlp, nn.BatchNorm1d)),
    "sync_batch_norm": Recipe(partial(mlp, nn.SyncBatchNorm)),
    "sparse": Recipe(table, partial(optim.Adagrad, lr=0.1, eps=1e-3)),
    "clipped": Recipe(clip_norm=0.1),
    "bf16": Recipe(precision="bf16"),
    "fp16": Recipe(precision="fp16"),
    "compiled": Recipe(compiled=True),
    "wide": Recipe(wide, partial(optim.SGD, lr=0.01)),
}
ON_NCCL = ["wide", "fused_adam", "sync_batch_norm", "sparse", "clipped"]


def train(name, epochs=EPOCHS, before_step=None, **options):
    """The model is built on the CPU, as most scripts do, and the Session moves it."""
    recipe = RECIPES[name]
    model, data, steps, seen = recipe.new_model(), recipe.data(), [], set()
    optimizer = recipe.optimizer(model.parameters())
    if not recipe.compiled:
        model[-1].register_forward_hook(lambda _, __, out: seen.add((out.device.type, out.dtype)))
    with paceline.Session(
        torch.compile(model, backend="inductor" if GPU == "cuda" else "eager") if recipe.compiled else model,
        optimizer,
        F.cross_entropy,
        clip_norm=recipe.clip_norm,
        precision=recipe.precision,
        metrics={"accuracy": MulticlassAccuracy(3, average="micro")},
        **options,
    ) as session:
        for _ in session.epochs(epochs):
            for x, y in session.batches(data, BATCH, shuffle=False):
                if before_step:
                    before_step(session)
                steps.append(session.step(x, y))
        scores = None if recipe.compiled else session.evaluate(data, 20)
    return {
        "weights": weights_of(model),
        "reasons": [step.reason for step in steps],
        "scores": scores,
        "computed": seen,
        "device": session.device,
        "placement": session.placement(),
        "left_on": {parameter.device.type for parameter in model.parameters()},
    }


def plain(name, workers=1, skipped=()):
    """`workers` matters only to BatchNorm, whose statistics are per slice and then averaged."""
    recipe = RECIPES[name]
    model, (x, y) = recipe.new_model().to(GPU), (tensor.to(GPU) for tensor in recipe.data())
    optimizer, half = recipe.optimizer(model.parameters()), HALVES.get(recipe.precision)
    slices = workers if name == "batch_norm" else 1
    for number, rows in enumerate(torch.arange(EXAMPLES).split(BATCH) * EPOCHS):
        if number in skipped:
            continue
        optimizer.zero_grad()
        before, after = dict(model.named_buffers()), []
        for part in rows.tensor_split(slices):
            buffers, share = {key: value.clone() for key, value in before.items()}, len(part) / len(rows)
            with torch.autocast(GPU, half, enabled=half is not None):
                logits = torch.func.functional_call(model, buffers, x[part])
            (F.cross_entropy(logits.float(), y[part]) * share).backward()
            after.append((buffers, share))
        for key, buffer in before.items():
            mean = sum(buffers[key] * share for buffers, share in after)
            buffer.copy_(mean if buffer.is_floating_point() else mean.round())
        if recipe.clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), recipe.clip_norm)
        optimizer.step()
    return weights_of(model)


def plain_scores(name, weights):
    recipe = RECIPES[name]
    model, (x, y) = recipe.new_model().eval(), recipe.data()
    model.load_state_dict(weights)
    with torch.no_grad():
        logits = model(x)
    return {
        "loss": F.cross_entropy(logits, y).item(),
        "accuracy": (logits.argmax(1) == y).float().mean().item(),
    }


def travel(directory):
    """One epoch on each device, each in a new model that resumes from the checkpoint."""
    return [
        train("fused_adam", epochs, device=device, directory=directory)
        for epochs, device in enumerate((GPU, "cpu", GPU), start=1)
    ]


def train_through_a_death(marker):
    def die_once(session):
        if session.cluster.index == 1 and session.global_step == 4 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    return train("fused_adam", before_step=die_once)


def on_nccl(name, worker):
    nccl.prepare(worker.index)
    nccl.built.clear()
    return train(name), list(nccl.built)


def cut_on_nccl(name, strategy, worker):
    nccl.prepare(worker.index, cut=True)
    before = len(nccl.built)
    return in_session(worker, name, strategy), len(nccl.built) > before
