"""Scripts under local-update strategies and compression, and plain PyTorch renderings of the same."""

import copy
import warnings

import torch
import torch.nn.functional as F
from torch import nn, optim

import paceline

GENERATOR = torch.Generator().manual_seed(0)
DATA = (torch.randn(100, 6, generator=GENERATOR), torch.randint(3, (100,), generator=GENERATOR))
BATCH, PERIOD, EPOCHS = 8, 3, 2


def build(inner=lambda parameters: optim.AdamW(parameters, 0.02)):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(6, 40), nn.Tanh(), nn.Linear(40, 3))
    optimizer = inner(net.parameters())
    return net, optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def plain_diloco(workers, outer_lr, momentum):
    """Algorithm 1 of the paper, with batches assigned in turns. At the end a worker counts by its steps."""
    center = build()[0]
    outer = optim.SGD(center.parameters(), outer_lr, momentum, nesterov=momentum > 0)
    replicas = [build() for _ in range(workers)]
    batches = list(zip(*(column.split(BATCH) for column in DATA), strict=True)) * EPOCHS
    starts = range(0, len(batches), PERIOD * workers)
    for start in starts:
        assigned = batches[start : start + PERIOD * workers]
        outer.zero_grad()
        for number, (net, optimizer, scheduler) in enumerate(replicas):
            net.load_state_dict(center.state_dict())
            for x, y in assigned[number::workers]:
                optimizer.zero_grad()
                F.cross_entropy(net(x), y).backward()
                nn.utils.clip_grad_norm_(net.parameters(), 0.5)
                optimizer.step()
                scheduler.step()
            for old, new in zip(center.parameters(), net.parameters(), strict=True):
                change = (old - new).detach() * len(assigned[number::workers]) / len(assigned)
                old.grad = change if old.grad is None else old.grad + change
        outer.step()
    return dict(center.state_dict()), len(starts)


def train(strategy, worker, ready=False):
    net, optimizer, scheduler = build()
    options = {"scheduler": scheduler, "clip_norm": 0.5, "strategy": strategy, "directory": worker.folder / "run"}
    data = (lambda: zip(*(column.split(BATCH) for column in DATA), strict=True)) if ready else DATA
    scores = []
    with paceline.Session(net, optimizer, F.cross_entropy, **options) as session:
        for x, y in session.batches(data, *[BATCH] * (not ready), epochs=EPOCHS, shuffle=None if ready else False):
            session.step(x, y)
            if session.local_step == 4 and not ready and isinstance(strategy, paceline.DiLoCo):
                center = copy.deepcopy(net)
                center.load_state_dict(session.state_dict())
                scores = [session.evaluate(DATA, 50)["loss"], F.cross_entropy(center(DATA[0]), DATA[1]).item()]
    saved = dict(paceline.load_weights(worker.folder / "run"))
    return {"weights": dict(net.state_dict()), "saved": saved, "step": session.global_step, "scores": scores}


def count_examples(strategy, worker):
    """Each example lowers its own weight, so that the center shows which were used. One loop is broken out of."""
    net = nn.ParameterDict({"seen": torch.zeros(50, dtype=torch.float64)})
    stepped = []
    with paceline.Session(net, optim.SGD(net.parameters(), 1.0), strategy=strategy) as session:
        for limit in (2, None):
            for taken, numbers in enumerate(session.batches(torch.arange(50), 4), 1):
                session.update(net["seen"][numbers].sum())
                stepped.append((limit, numbers.tolist()))
                if taken == limit:
                    break
        for _ in range(2):
            session.update(net["seen"][worker.index])
    return stepped, net["seen"].detach(), session.examples


def by_hand(worker):
    """In several sessions, since who comes first to a step differs from one to the next."""
    seen = set()
    for _ in range(6):
        net = nn.ParameterDict({"w": torch.zeros(())})
        with paceline.Session(net, optim.SGD(net.parameters(), 1.0), strategy=paceline.ModelAverage(2)) as session:
            seen.add(tuple(session.update(net["w"] * 1).global_step for _ in range(6)))
    return seen


def stop_early(strategy, worker):
    """The chief takes no step in one session; in the next, a stop comes before the first period is over."""
    net = nn.ParameterDict({"w": torch.zeros(())})
    with paceline.Session(net, optim.SGD(net.parameters(), 1.0), strategy=strategy) as first:
        for _ in range(7 * (worker.index == 1)):
            first.update(net["w"] * 1)
    moved = net["w"].item()
    with paceline.Session(net, optim.SGD(net.parameters(), 1.0), strategy=strategy) as session:
        for _ in session.batches(torch.arange(50), 4, epochs=None):
            session.update(net["w"] * 1)
            if session.local_step == 2:
                session.request_stop()
    return moved, net["w"].item(), first.examples, session.examples


def resume(worker):
    """Halfway under DiLoCo; then on to the end under it, and in a copy of the directory under another strategy."""

    def run(name, strategy, last_step):
        net, optimizer, _ = build(lambda parameters: optim.SGD(parameters, 0.1))
        options = {"strategy": strategy, "hooks": [paceline.hooks.StopAtStep(last_step)]}
        with paceline.Session(net, optimizer, F.cross_entropy, directory=worker.folder / name, **options) as session:
            for x, y in session.batches(DATA, BATCH, epochs=None):
                session.step(x, y)
        return dict(net.state_dict())

    diloco = paceline.DiLoCo(PERIOD)
    whole, _, resumed, half = run("a", diloco, 4), run("b", diloco, 2), run("b", diloco, 4), run("c", diloco, 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        other = run("c", "allreduce", 2)
    return whole, resumed, half, other, [str(warning.message) for warning in caught]


def compressed(strategy, worker):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(6, 2000), nn.Tanh(), nn.Linear(2000, 3))
    with paceline.Session(net, optim.SGD(net.parameters(), 0.002), F.cross_entropy, strategy=strategy) as session:
        for x, y in session.batches(DATA, 100, epochs=40, shuffle=False):
            session.step(x, y)
    own = session.placement().workers[worker.index]
    return torch.cat([p.detach().flatten() for p in net.parameters()]), own.bytes_sent, own.bytes_uncompressed


def plain_compressed():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(6, 2000), nn.Tanh(), nn.Linear(2000, 3))
    start, optimizer = torch.cat([p.detach().flatten() for p in net.parameters()]), optim.SGD(net.parameters(), 0.002)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(net(DATA[0]), DATA[1]).backward()
        optimizer.step()
    return start, torch.cat([p.detach().flatten() for p in net.parameters()])


SLOPES = torch.randn(12, 300, generator=GENERATOR, dtype=torch.float64)


def owed(strategy, worker, calls=(1, 2)):
    """One session has gradients. The next has only zeros, so what it adds to the weights comes from residuals."""
    ends = []
    for count in calls:
        net = nn.ParameterDict({name: torch.zeros(150, dtype=torch.float64) for name in "ab"})
        options = {"strategy": strategy, "directory": worker.folder / "run"}
        with paceline.Session(net, optim.SGD(net.parameters(), 1.0), **options) as session:
            for data, epochs in [(SLOPES, 1), (SLOPES * 0, 20)][:count]:
                for slopes in session.batches(data, 1 if "average" in strategy else 6, epochs=epochs, shuffle=False):
                    session.update((slopes @ torch.cat([net["a"], net["b"]])).mean())
        ends.append(torch.cat([net["a"], net["b"]]).detach())
    return ends


def plain_owed(workers, strategy):
    return -SLOPES.sum(0) / (workers if "average" in strategy else 6)


def table():
    torch.manual_seed(0)
    net = nn.Embedding(5000, 16, sparse=True)
    return net, optim.SGD(net.parameters(), 0.5), torch.arange(96) * 37 % 5000


def rows(strategy, worker):
    net, optimizer, ids = table()
    with paceline.Session(net, optimizer, strategy=strategy) as session:
        for some in session.batches(ids, 8, epochs=2, shuffle=False):
            session.update(net(some).square().mean())
        seen = net.weight.detach().clone()
    return seen, session.placement().workers[worker.index].bytes_sent


def plain_rows():
    net, optimizer, ids = table()
    for some in ids.split(8) * 2:
        optimizer.zero_grad()
        net(some).square().mean().backward()
        optimizer.step()
    return net.weight.detach()
