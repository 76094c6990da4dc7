"""Steady loops of each kind, which record what they ask of the coordinator and read from the device."""

import os
import signal
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext

import psutil
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

import paceline
from paceline import fault_points

BATCH, STEPS, CLIP = 12, 48, 0.5
WATCHED = range(34, 47)
"""The checks that come ever more rarely have none among these steps."""
_READS = {"item", "tolist", "cpu", "numpy", "equal", "nonzero", "__bool__", "__float__", "__int__", "__index__"}


def problem(norm=nn.Identity):
    """One weight is large enough to be summed on its own."""
    torch.manual_seed(0)
    data = torch.randn(STEPS * BATCH, 4).double(), torch.randint(3, (STEPS * BATCH,))
    model = nn.Sequential(nn.Linear(4, 512), norm(512), nn.Tanh(), nn.Linear(512, 512), nn.Linear(512, 3)).double()
    return model, torch.optim.SGD(model.parameters(), 0.05, 0.9), data


def plain(norm=nn.Identity):
    model, optimizer, data = problem(norm)
    steps = []
    for inputs, labels in zip(*(each.split(BATCH) for each in data), strict=True):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(inputs), labels)).backward()
        steps.append((loss.item(), nn.utils.clip_grad_norm_(model.parameters(), CLIP).item()))
        optimizer.step()
    return model.state_dict(), steps


def _own_rows(data, worker):
    """Those that `batches` would give this worker."""
    return [each.unflatten(0, (STEPS, worker.count, -1))[:, worker.index] for each in data]


def _batches(session, data, worker, source):
    if source == "hand":
        return zip(*_own_rows(data, worker), strict=True)
    if source == "files":
        rows = [[each.flatten(0, 1) for each in _own_rows(data, type(worker)(index, worker.count, None))]
                for index in range(worker.count)]  # fmt: skip
        shards = paceline.Shards(list(range(worker.count)), lambda file: zip(*rows[file], strict=True))
        return session.batches(shards, BATCH, shuffle=False)
    return session.batches(data, BATCH, shuffle=False)


@contextmanager
def _frozen_coordinator():
    (process,) = [p for p in psutil.Process().parent().children() if "paceline.coordinator" in p.cmdline()]
    os.kill(process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(process.pid, signal.SIGCONT)


def train(worker, source="batches", norm=nn.Identity, steps_itself=False, strategy=None, around=None):
    """`around` goes around the watched steps, on the first worker."""
    model, optimizer, data = problem(norm)
    points, steps, result = Counter(), [], None

    def take(inputs, labels):
        if steps_itself:
            session.backward(F.cross_entropy(model(inputs), labels))
            norm = nn.utils.clip_grad_norm_(model.parameters(), CLIP).item()
            optimizer.step()
            optimizer.zero_grad()
            steps.append((session.last_step.loss, norm))
        else:
            step = session.step(inputs, labels)
            steps.append((step.loss, step.grad_norm))

    options = {"strategy": strategy, "clip_norm": None if steps_itself else CLIP}
    with paceline.Session(model, optimizer, F.cross_entropy, **options) as session:
        batches = iter(_batches(session, data, worker, source))
        for _ in range(WATCHED.start):
            take(*next(batches))
        fault_points.listeners.append(listener := lambda point: points.update([point.removeprefix("after ")]))
        with around() if around and not worker.index else nullcontext() as result:
            for _ in WATCHED:
                take(*next(batches))
        fault_points.listeners.remove(listener)
        for batch in batches:
            take(*batch)
    messages = {point: count / len(WATCHED) for point, count in points.items() if not point.startswith("before ")}
    return (model.state_dict(), steps), messages, getattr(result, "reads", None)


def _two_optimizers(model):
    return [torch.optim.SGD(part.parameters(), 0.05, 0.9) for part in (model[:3], model[3:])]


def plain_in_turns():
    model, _, data = problem()
    optimizers = _two_optimizers(model)
    for inputs, labels in zip(*(each.split(BATCH) for each in data), strict=True):
        for optimizer in optimizers:
            model.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    return model.state_dict()


def in_turns(worker):
    """Two updates on each batch, as in a GAN. Gives the messages of the watched batches too."""
    model, _, data = problem()
    optimizers, points = _two_optimizers(model), Counter()
    with paceline.Session(model, optimizers) as session:
        fault_points.listeners.append(
            listener := lambda point: points.update([point] * (session.global_step // 2 in WATCHED))
        )
        for inputs, labels in session.batches(data, BATCH, shuffle=False):
            for optimizer in optimizers:
                session.update(F.cross_entropy(model(inputs), labels), optimizer=optimizer)
        fault_points.listeners.remove(listener)
    return model.state_dict(), points


def without_the_coordinator(worker):
    return train(worker, around=_frozen_coordinator)


class CountReads(TorchFunctionMode):
    """Counts the calls for which the host would wait if the model were on a GPU. Bytes are a generator's state."""

    def __init__(self):
        super().__init__()
        self.reads = Counter()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function.__name__ in _READS and arguments[0].dtype != torch.uint8:
            self.reads[function.__name__] += 1
        return function(*arguments, **keywords or {})


def copies_of_a_gradient(worker):
    """For each steady step: whether the large weight's own gradient still took memory beside the sum, at the vote."""
    model, optimizer, data = problem()
    made, kept = [], []
    model[3].weight.register_post_accumulate_grad_hook(lambda p: made.append(weakref.ref(p.grad.untyped_storage())))
    fault_points.listeners.append(listener := lambda point: point == "before Ballot" and kept.append(made[-1]()))
    with paceline.Session(model, optimizer, F.cross_entropy) as session:
        extra = []
        for batch in session.batches(data, BATCH):
            session.step(*batch)
            extra += [own is not None and own is not model[3].weight.grad.untyped_storage() for own in kept]
            kept.clear()
    fault_points.listeners.remove(listener)
    return extra
