"""A drifting Zipf stream of 64-bit ids, and the table that plain dicts make of it."""

import os
import signal
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import nn

import paceline
from paceline.tensors.tables.rows import Spec, initial_rows, partition_of

WIDTH, RATE, BAG = 3, 0.3, 6
CASES = {
    "plain": {"steps": 8, "batch": 16, "limits": {}},
    "small": {"steps": 30, "batch": 16, "limits": {"admit_after": 2, "ttl_steps": 9, "max_rows": 40}},
    "partitions": {"steps": 24, "batch": 600, "limits": {"admit_after": 2, "ttl_steps": 17, "max_rows": 3100}},
}


@cache
def stream(name):
    """The popular ids move on with each step. They are spread over all 64 bits, and include 0 and -1."""
    case, draw = CASES[name], np.random.default_rng(0)
    shape = (case["steps"], case["batch"], BAG)
    ranks = (draw.random(shape) ** 3 * 5 * case["batch"]).astype(np.uint64)
    ranks += np.arange(case["steps"], dtype=np.uint64)[:, None, None] * np.uint64(case["batch"] // 2)
    ids = (ranks * np.uint64(0xD1342543DE82EF95)).reshape(-1, BAG)
    ids[::5, 0] = 2**64 - 1
    return torch.from_numpy(ids), torch.from_numpy(draw.standard_normal((len(ids), 1), dtype=np.float32))


def head():
    torch.manual_seed(0)
    return nn.Linear(WIDTH, 1)


def keep_newest(entries, step, limits, partitions):
    """Of a dict whose values end with their last step."""
    ids = [key for key, value in entries.items() if step - value[-1] < limits.get("ttl_steps", step + 1)]
    homes, kept = partition_of(np.array(ids, np.int64), partitions).tolist(), {}
    for partition in range(partitions):
        share = len(range(partition, limits.get("max_rows", 10**9), partitions))
        own = sorted((entries[key][-1], key) for key, home in zip(ids, homes, strict=True) if home == partition)
        kept |= {key: entries[key] for _, key in own[-share:]}
    return kept


@cache
def plain(name):
    """At the end."""
    return plain_steps(name)[-1]


@cache
def plain_steps(name):
    """After each step: the rows by id, and the head. The table has row-wise Adagrad."""
    case, (ids, targets), top = CASES[name], stream(name), head()
    limits, rows, counts, steps = case["limits"], {}, {}, [None]
    spec = Spec(0, WIDTH, key=xxhash.xxh3_64_intdigest(b"0 0.weight") >> 1)
    partitions = max(limits.get("max_rows", 0) // 1024, 1)
    batches = zip(ids.view(torch.int64).split(case["batch"]), targets.split(case["batch"]), strict=True)
    for step, (bags, wanted) in enumerate(batches, 1):
        distinct, positions = bags.unique(return_inverse=True)
        values = torch.stack([rows[key][0] if key in rows else torch.zeros(WIDTH) for key in distinct.tolist()])
        loss = F.mse_loss(top(values.requires_grad_()[positions].sum(1)), wanted)
        gradient, *others = torch.autograd.grad(loss, [values, *top.parameters()])
        for parameter, other in zip(top.parameters(), others, strict=True):
            parameter.data -= 0.05 * other
        examples = np.bincount([at for bag in positions.tolist() for at in set(bag)]).tolist()
        for key, change, seen, first in zip(
            distinct.tolist(), gradient, examples, initial_rows(spec, distinct), strict=True
        ):
            if key in rows:
                squares = rows[key][1] + change.square().mean()
                rows[key] = (rows[key][0] - RATE * change / (squares.sqrt() + 1e-3), squares, step)
            elif (seen := seen + counts.pop(key, [0])[0]) >= limits.get("admit_after", 1):
                rows[key] = (first, 0.0, step)
            else:
                counts[key] = (seen, step)
        rows, counts = keep_newest(rows, step, limits, partitions), keep_newest(counts, step, limits, partitions)
        values = torch.stack([rows[key][0] for key in sorted(rows)])
        steps.append({"ids": torch.tensor(sorted(rows)), "rows": values, "head": top.weight.data.clone()})
    return steps


def outcome(weights):
    pieces = list(weights["0.weight"].pieces())
    ids, order = torch.cat([piece.ids for piece in pieces]).sort()
    return {"ids": ids, "rows": torch.cat([piece.values for piece in pieces])[order], "head": weights["1.weight"]}


def build(name):
    net = nn.Sequential(paceline.EmbeddingBag(None, WIDTH, mode="sum", **CASES[name]["limits"]), head())
    rule = paceline.optim.RowwiseAdagrad(net[0].parameters(), RATE, eps=1e-3)
    return net, [rule, torch.optim.SGD(net[1].parameters(), 0.05)]


def train(name, worker, stop=None, kills=(), saving=(), hooks=(), **options):
    """`kills` has the role of a task for some steps. It evaluates on the way, which must touch nothing."""
    (net, optimizers), data = build(name), stream(name)
    hooks = [paceline.hooks.Checkpoint(**{"every_steps": 4} | dict(saving)), *hooks]
    hooks += [paceline.hooks.StopAtStep(stop)] if stop else []
    with paceline.Session(
        net, optimizers, F.mse_loss, directory=worker.folder / "run", hooks=hooks, **options
    ) as session:
        for inputs, targets in session.batches(data, CASES[name]["batch"], shuffle=False):
            mark = worker.folder / f"killed-{session.global_step}"
            if (
                session.global_step in kills
                and worker.index == (kills[session.global_step] == "worker")
                and not mark.exists()
            ):
                mark.touch()
                servers = [task.pid for task in session.link.status().tasks if task.role == "ps"]
                os.kill(os.getpid() if kills[session.global_step] == "worker" else servers[0], signal.SIGKILL)
            if session.step(inputs, targets).applied and session.global_step == 5:
                session.evaluate(tuple(column[-40:] for column in data), 20)
    return outcome(net.state_dict())
