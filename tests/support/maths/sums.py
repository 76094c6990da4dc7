"""Runs in which the workers all-reduce early, go different ways, or differ in speed."""

import time
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import paceline
from paceline.collective.combining import NetworkCombiner
from paceline.collective.group import Collective

BATCH, STEPS = 8, 12


class Wide(nn.Module):
    """Its gradients fill several buckets. The data says whether `rare` is used."""

    def __init__(self, twice=False):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(4, 900), nn.Linear(900, 900), nn.Linear(900, 900)
        self.rare, self.twice = nn.Parameter(torch.ones(900)), twice

    def forward(self, x):
        hidden = self.first(x).tanh()
        for _ in range(2 * self.twice):
            hidden = checkpoint(self.middle, hidden, use_reentrant=True)
        marked = x[:, :1] > 5
        hidden = hidden + marked * self.rare if marked.any() else hidden
        return self.last(self.middle(hidden).tanh())


def problem(steps=STEPS, **options):
    """Weights differ by step, and one example of step 6 uses the rare parameter."""
    torch.manual_seed(0)
    inputs, labels = torch.randn(steps * BATCH, 4).double(), torch.randint(900, (steps * BATCH,))
    inputs[6 * BATCH + 7, 0], labels[::5] = 9, -100
    model = Wide(**options).double()
    return model, torch.optim.SGD(model.parameters(), 0.1, 0.9), (inputs, labels)


def loss(outputs, labels):
    return F.cross_entropy(outputs, labels), (labels != -100).sum()


def plain(skipped=(), steps=STEPS, **options):
    model, optimizer, (inputs, labels) = problem(steps, **options)
    for step, rows in enumerate(torch.arange(len(labels)).split(BATCH)):
        rows = rows[: BATCH // 2] if step in skipped else rows
        optimizer.zero_grad()
        loss(model(inputs[rows]), labels[rows])[0].backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model.state_dict(), norm.item(), model.last.weight.grad


def steady(worker, skipped=(), fails_at=None, **options):
    """Worker 1 skips its slice at some steps, and its backward pass fails once, after some buckets have left."""
    model, optimizer, data = problem(**options)
    failures = [fails_at] * worker.index
    left_early = []  # For each backward pass, the bytes whose sum had started when it ended.
    spy = mock.patch.object(Collective, "start_sum", autospec=True, side_effect=Collective.start_sum)

    def at_the_end_of_backward(_):
        left_early.append(sum(call.args[1].nbytes for call in start_sum.call_args_list))
        if session.global_step in failures:
            failures.clear()
            raise MemoryError

    def at_the_start_of_backward(_):
        """Nothing is sent until the other worker has come, which it always does unless it skips or fails."""
        while post.called and not (skipped or fails_at or post.call_args.args[0].is_done):
            time.sleep(0.001)

    model.last.bias.register_hook(at_the_start_of_backward)
    model.first.weight.register_hook(at_the_end_of_backward)
    posts = mock.patch.object(NetworkCombiner, "post", autospec=True, side_effect=NetworkCombiner.post)
    with spy as start_sum, posts as post, paceline.Session(model, optimizer, loss, clip_norm=1.0) as session:
        for inputs, labels in session.batches(data, BATCH, shuffle=False):
            if worker.index and session.global_step in skipped:
                continue
            start_sum.reset_mock()
            try:
                step = session.step(inputs, labels)
            except MemoryError:
                step = session.step(inputs, labels)
        shares_memory = "memfd:paceline" in Path("/proc/self/maps").read_text()
    about = {"left_early": left_early, "shares_memory": shares_memory, "failures": failures}
    return (model.state_dict(), step.grad_norm, model.last.weight.grad), about


def line():
    torch.manual_seed(0)
    model = nn.Linear(3, 1).double()
    return model, torch.optim.SGD(model.parameters(), 0.01), torch.randn(64, 4).double().split(3, 1)


def plain_line(steps):
    model, optimizer, (inputs, targets) = line()
    for _ in range(steps):
        optimizer.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return model.state_dict()


def uneven(worker):
    """Worker 1 takes a long time for each example. The job goes on until its slice has shrunk."""
    model, optimizer, data = line()
    sizes = []
    with paceline.Session(model, optimizer, F.mse_loss) as session:
        for inputs, targets in session.batches(data, 64, epochs=None):
            time.sleep(0.002 * len(inputs) * worker.index)
            sizes += [len(inputs)] * session.step(inputs, targets).applied
            if worker.index and sum(size < 32 for size in sizes[-5:]) == 5:
                session.request_stop()
    return model.state_dict(), sizes
