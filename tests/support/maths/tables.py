"""Scripts with embedding tables and Shards, and plain PyTorch's results from the same initial rows."""

import os
import signal

import torch
import torch.nn.functional as F
from torch import nn, optim

import paceline
from paceline.server.client import ShardClient

ROWS, BATCH = 300, 16
GENERATOR = torch.Generator().manual_seed(0)
DATA = ((torch.rand(70, 7, generator=GENERATOR) ** 3 * ROWS).long(), torch.randn(70, 1, generator=GENERATOR))
OPTIMIZERS = {
    "sgd": lambda parameters: optim.SGD(parameters, 0.3),
    "adagrad": lambda parameters: optim.Adagrad(parameters, 0.1, lr_decay=0.01, initial_accumulator_value=0.1),
    "sparse_adam": lambda parameters: optim.SparseAdam(list(parameters), 0.05),
    "ftrl": lambda parameters: paceline.optim.Ftrl(parameters, 0.2, l1=0.01, l2=0.1),
    "rowwise_adagrad": lambda parameters: paceline.optim.RowwiseAdagrad(parameters, 0.1, eps=1e-4),
}


class Net(nn.Module):
    """One table is used twice, with padding; the bags take two-dimensional ids, offsets and weights."""

    def __init__(self, plain):
        super().__init__()
        torch.manual_seed(0)
        self.top = nn.Linear(18, 1)
        layers, options = (nn, {"sparse": True}) if plain else (paceline, {"init_std": 0.5})
        self.tables = nn.ModuleDict(
            {
                "ids": layers.Embedding(ROWS, 5, padding_idx=0, **options),
                "mean": layers.EmbeddingBag(ROWS, 4, mode="mean", padding_idx=1, **options),
                "sum": layers.EmbeddingBag(ROWS, 4, mode="sum", **options),
            }
        )

    def forward(self, x):
        flat, offsets = x[:, 5:].flatten(), torch.arange(len(x), device=x.device) * 2
        weighted = self.tables["sum"](flat, offsets, (flat % 3).float())
        ids, mean = self.tables["ids"], self.tables["mean"]
        return self.top(torch.cat([ids(x[:, 0]), ids(x[:, 1]), mean(x[:, 2:5]), weighted], 1).tanh())


def build(kind, plain=False):
    net = Net(plain)
    return net, [OPTIMIZERS[kind](net.tables.parameters()), optim.AdamW(net.top.parameters(), 0.01)]


def plain(kind, first, epochs=2):
    net, optimizers = build(kind, plain=True)
    net.load_state_dict({name: tensor.cpu() for name, tensor in first.items()})
    for x, y in list(zip(*(column.split(BATCH) for column in DATA), strict=True)) * epochs:
        net.zero_grad()
        with torch.sparse.check_sparse_tensor_invariants():
            F.mse_loss(net(x), y).backward()
            norm = torch.stack([p.grad.to_dense().norm() for p in net.parameters()]).norm()
            for parameter in net.parameters():
                parameter.grad = parameter.grad * min(1.0, 0.8 / (float(norm) + 1e-6))
            for optimizer in optimizers:
                optimizer.step()
    return dict(net.state_dict()), F.mse_loss(net(DATA[0]), DATA[1]).item()


def initial():
    with paceline.Session(Net(plain=False)) as session:
        return session.state_dict()


def train(kind, worker, directory="run", epochs=2, kill=None, **options):
    """`kill` is a role, and the step at which worker 1 kills a task of that role, once."""
    net, optimizers = build(kind)
    directory = directory and worker.folder / directory
    hooks = [paceline.hooks.Checkpoint(every_steps=3)] if directory else []
    options |= {"directory": directory, "hooks": hooks, "clip_norm": 0.8, "micro_batches": 2}
    with paceline.Session(net, optimizers, F.mse_loss, **options) as session:
        for _ in session.epochs(epochs):
            for x, y in session.batches(DATA, BATCH, shuffle=False):
                if kill and worker.index == 1:
                    _kill(session, worker.folder, *kill)
                session.step(x, y)
        loss, live = session.evaluate(DATA, 32)["loss"], session.state_dict()
    saved = paceline.load_weights(directory) if directory else live
    return {"closed": dict(net.state_dict()), "live": live, "saved": dict(saved), "loss": loss}


def _kill(session, folder, role, steps):
    mark = folder / f"killed-{session.global_step}"
    if session.global_step in steps and not mark.exists():
        mark.touch()
        servers = [task.pid for task in session.link.status().tasks if task.role == "ps"]
        os.kill(os.getpid() if role == "worker" else servers[0], signal.SIGKILL)


def two_sessions(worker):
    """Without a directory: the rows and their optimizer's state come back to the model, and go out again."""
    net, optimizers = build("adagrad")
    for _ in range(2):
        with paceline.Session(net, optimizers, F.mse_loss, clip_norm=0.8) as session:
            for x, y in session.batches(DATA, BATCH, shuffle=False):
                session.update(F.mse_loss(net(x), y))
    return dict(net.state_dict())


def many_rows(worker):
    """The second step's rows are too many for shared memory. Gives how far each row has moved."""
    table = paceline.Embedding(10**6, 1024)
    with paceline.Session(table, optim.SGD(table.parameters(), 1.0)) as session:
        with torch.no_grad():
            before = table(torch.arange(6000))
        for count in (10, 6000, 20):
            session.update(table(torch.arange(count)).sum())
        with torch.no_grad():
            return (before - table(torch.arange(6000))).mean(1)


def round_trips(worker):
    """Per step. The first lookup, whose ids are a copy, brings the rows of the three that take columns."""
    counts, real = [], ShardClient.look_up

    def counted(*arguments):
        counts[-1] += 1
        return real(*arguments)

    net, optimizers = build("sgd")
    ShardClient.look_up = counted
    try:
        with paceline.Session(net, optimizers, F.mse_loss) as session:
            for x, y in session.batches(DATA, BATCH, shuffle=False):
                counts.append(0)
                session.step(x, y)
    finally:
        ShardClient.look_up = real
    return counts


def refusals(worker):
    errors, net = [], nn.ModuleDict({"huge": paceline.Embedding(2_000_000_000, 32)})
    with paceline.Session(net, optim.Adagrad(net.parameters(), 0.1), strategy="async") as session:
        try:
            net["huge"](torch.tensor([5, 2_000_000_000]))
        except paceline.DataError as error:
            errors.append(str(error))
        ids = torch.tensor([1_999_999_999 - worker.index])
        before = net["huge"](ids)
        session.update(before.sum())
        moved = session.state_dict()["huge.weight"][ids] - before.detach()
    try:
        paceline.Session(net, optim.SGD(net.parameters(), 0.1), strategy="allreduce").close()
    except paceline.UsageError as error:
        errors.append(str(error))
    return errors, moved, net["huge"](ids).detach() - before.detach()


SIZES = (23, 0, 5, 1, 40, 8)
EXAMPLES = sum(SIZES)


def shards(batched=False, files=(0, 1, 2, 3, 4, 5), **options):
    def read(file):
        numbers = torch.arange(SIZES[file]) + sum(SIZES[:file])
        yield from ((some, some % 2) for some in numbers.split(7)) if batched else ((n, n % 2) for n in numbers)

    return paceline.Shards(files, read, batched=batched, **options)


def read_shards(strategy, worker, kill=None, **options):
    """Each example lowers its own weight by one in all, whatever the size of its update."""
    net, seen = nn.ParameterDict({"count": torch.zeros(EXAMPLES, dtype=torch.float64)}), []
    data, options = shards(**options), {"strategy": strategy, "directory": worker.folder / "run"}
    with paceline.Session(net, optim.SGD(net.parameters(), 1.0), **options) as session:
        for numbers, _ in session.batches(data, 6, epochs=2):
            if kill and worker.index == 1:
                _kill(session, worker.folder, *kill)
            step = session.update(net["count"][numbers].mean())
            if step.applied:
                seen += numbers.tolist()
                with (worker.folder / f"seen-{worker.index}").open("a") as file:
                    print(*numbers.tolist(), file=file)
        rows = [int(row) for row in session.predict(data, 4, fn=lambda _, numbers: numbers)]
    return seen, session.examples, rows
