"""A script under Streaming DiLoCo that notes each of its steps, and plain PyTorch that takes the same steps."""

import json
import os
import signal
import subprocess
import time
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn, optim

import paceline
from paceline import fault_points

GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(152, 6, generator=GENERATOR).double(), torch.randint(3, (152,), generator=GENERATOR)
BATCH, PERIOD = 4, 3
FRAGMENTS = {
    1: [["0.weight", "1.weight", "1.bias", "4.weight", "4.bias"]],
    2: [["0.weight"], ["4.weight", "4.bias", "1.weight", "1.bias"]],
}


def build():
    """Its sizes are 120, 20, 20, 60 and 3, and its first bias is frozen."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(6, 20), nn.BatchNorm1d(20), nn.Tanh(), nn.Dropout(0.3), nn.Linear(20, 3)).double()
    net[0].bias.requires_grad_(False)
    return net, optim.SGD(net.parameters(), 0.1)


def loss_of(net, rows):
    def seed(*_):
        torch.manual_seed(int(rows[0]))

    with net[3].register_forward_pre_hook(seed):  # A Session seeds the generator when a first pass begins.
        return F.cross_entropy(net(X[rows]), Y[rows])


@dataclass(frozen=True)
class Script:
    strategy: paceline.DiLoCo
    calls: int = 1
    ends_at: int | None = None
    """Each worker breaks out after so many steps, and one more for each worker before it."""
    by_hand: bool = False
    stop_at: int | None = None
    fault: str = ""
    """Of the last worker, in round 2: "step", "freeze", or the fault point at which it dies."""
    comes_back: bool = False

    def __call__(self, worker):
        net, optimizer = build()
        hooks = [paceline.hooks.StopAtStep(self.stop_at)] if self.stop_at else []
        options = {"strategy": self.strategy, "directory": worker.folder / "run", "hooks": hooks}
        seen = {"after calls": [], "call ends": [], "scores": []}
        with paceline.Session(net, optimizer, F.cross_entropy, **options) as session:
            for _ in range(self.calls):
                self._loop(session, net, worker, seen)
                seen["after calls"].append({name: value.clone() for name, value in net.state_dict().items()})
                seen["call ends"].append(session.global_step)
        saved = dict(paceline.load_weights(worker.folder / "run"))
        return seen | {"weights": dict(net.state_dict()), "saved": saved, "rounds": session.global_step}

    def _loop(self, session, net, worker, seen):
        numbers, mark = torch.arange(len(X)), worker.folder / "fault"
        is_victim, steps_since = worker.index == worker.count - 1, 0
        own = numbers.split(BATCH)[worker.index :: worker.count]
        epochs = None if self.comes_back else 1
        batches = own if self.by_hand else session.batches(numbers, BATCH, epochs=epochs, shuffle=False)
        for taken, rows in enumerate(batches):
            round_ = session.global_step
            _note(worker, round=round_, rows=rows.tolist())
            if self.fault and is_victim and taken == 2 * PERIOD + 1 and not mark.exists():
                mark.touch()
                _note(worker, lost=round_)
                _suffer(self.fault)
            session.update(loss_of(net, rows))
            if taken == 3 * PERIOD and not (self.fault or self.by_hand or self.ends_at):
                seen["scores"].append((round_, session.evaluate((X, Y), len(X))["loss"]))
            if taken + 1 - worker.index == self.ends_at:
                break
            if self.comes_back and mark.exists():
                time.sleep(0.02)
                steps_since += is_victim
                if steps_since > 4 * PERIOD and round_ != session.global_step:
                    session.request_stop()


def _note(worker, **event):
    with (worker.folder / f"steps-{worker.index}").open("a") as file:
        print(json.dumps(event), file=file)


def _suffer(fault):
    if fault == "freeze":
        with subprocess.Popen(["sh", "-c", f"sleep 6; kill -CONT {os.getpid()}"]):
            os.kill(os.getpid(), signal.SIGSTOP)
    elif fault == "step":
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        fault_points.listeners.append(lambda point: point == fault and os.kill(os.getpid(), signal.SIGKILL))


def noted(folder):
    """For each life of each worker: its batches by round, and the round in which it was lost, if it was."""
    lives = []
    for path in sorted(folder.glob("steps-*")):
        events = [json.loads(line) for line in path.read_text().splitlines()]
        lost = next((event["lost"] for event in events if "lost" in event), None)
        rounds = {}
        for event in (event for event in events if "rows" in event):
            rounds.setdefault(event["round"], []).append(event["rows"])
        lives.append(({n: rows for n, rows in rounds.items() if lost is None or n < lost}, lost))
        if lost is not None and (later := {n: rows for n, rows in rounds.items() if n > lost}):
            lives.append((later, None))
    return lives


class PlainWorker:
    def __init__(self, center):
        self.net, self.optimizer = build()
        self.take(center)

    def take(self, center):
        self.net.load_state_dict(center.state_dict())
        self.steps, self.sent = dict.fromkeys(center.state_dict(), 0), {}

    def train(self, rows):
        self.optimizer.zero_grad()
        loss_of(self.net, torch.tensor(rows)).backward()
        self.optimizer.step()
        self.steps = {name: count + 1 for name, count in self.steps.items()}


def plain(strategy, lives, rounds, drains, restarts=()):
    """Algorithm 2 of Douillard et al. (2025), with a delay of one period. Gives the center after each round.

    After a round in `restarts`, all workers go on from the center, as from a checkpoint.
    """
    center, fragments = build()[0], FRAGMENTS[strategy.fragments]
    momentum = getattr(strategy, "outer_momentum", 0.0)
    outer = optim.SGD(center.parameters(), getattr(strategy, "outer_lr", 1.0), momentum, nesterov=momentum > 0)
    statistics, c, workers, under_way, centers = ["1.running_mean", "1.running_var"], center.state_dict(), {}, [], []
    for number in range(rounds):
        for life, (batches, lost) in enumerate(lives):
            if number == min(batches):
                workers[life] = PlainWorker(center)
            if number == lost:
                del workers[life]
            for rows in batches.get(number, []):
                workers[life].train(rows)
        if number in drains:
            under_way = [*FRAGMENTS[1][0], *statistics]
            for worker in workers.values():
                worker.sent = {name: (worker.net.state_dict()[name], worker.steps[name]) for name in under_way}
        before = {name: value.clone() for name, value in c.items()}
        means = {}
        outer.zero_grad()
        for name in under_way:
            terms = [worker.sent[name] for worker in workers.values() if name in worker.sent]
            mean = means[name] = sum(value * steps for value, steps in terms) / sum(steps for _, steps in terms)
            if name in statistics:
                c[name].copy_(mean)
            else:
                center.get_parameter(name).grad = c[name] - mean
        outer.step()
        centers.append({name: value.clone() for name, value in c.items()})
        begun = [*fragments[number % len(fragments)], *statistics * (number % len(fragments) == 0)]
        for worker in workers.values():
            x = worker.net.state_dict()
            for name in under_way:
                sent, steps = worker.sent.get(name, (before[name], 0))
                share = 0.5 if name in statistics else strategy.local_share
                if share is None:
                    x[name] += c[name] - sent + (sent - means[name]) / 2 * (steps > 0)
                else:
                    x[name].copy_(share * x[name] + (1 - share) * c[name])
                worker.steps[name] -= steps
            worker.sent = {name: (x[name].clone(), worker.steps[name]) for name in begun}
            if number in drains or number in restarts:
                worker.take(center)
        under_way = [] if number in drains or number in restarts else begun
    return centers


def score(weights):
    net = build()[0].eval()
    net.load_state_dict(weights)
    return F.cross_entropy(net(X), Y).item()
