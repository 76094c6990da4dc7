"""Trains a table with open ids beside a dense network, and waits for the test to change servers."""

import os
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
import torch.nn.functional as F
from torch import nn

import paceline
from faults.plan import coordinator_pid
from maths import open_tables
from slicing.oracle import hashed

CASE = "partitions"
AWAITED = {6: {"serving"}, 12: {"serving"}, 15: {"serving"} if "STAYS" in os.environ else {"leaving", "left"}}
"""By step, the states of ps 2."""


def dense():
    torch.manual_seed(1)
    net = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 64), nn.Dropout(0.3), nn.Linear(64, 1))
    return net, torch.optim.Adam(net.parameters(), 0.01)


def plain_dense():
    net, optimizer = dense()
    for step, targets in enumerate(open_tables.stream(CASE)[1].split(open_tables.CASES[CASE]["batch"])):
        optimizer.zero_grad()
        for number, some in enumerate(targets.chunk(2)):
            torch.manual_seed(hashed("step", 0, 0, step * len(targets), number))
            (F.mse_loss(net(some), some.sin()) / 2).backward()
        optimizer.step()
    return net.state_dict()


def act(session, folder, kills):
    step, index = session.global_step, paceline.Cluster.detect().index
    if step in AWAITED and index == 0:
        print(f"waiting at step {step}")
        while not AWAITED[step] & {t.state for t in session.link.status().tasks if (t.role, t.index) == ("ps", 2)}:
            time.sleep(0.05)
    if step in kills and index == 1 and not (mark := folder / f"killed-{step}").exists():
        mark.touch()
        pids = {f"{task.role}{task.index}": task.pid for task in session.link.status().tasks}
        os.kill(coordinator_pid() if kills[step] == "coordinator" else pids[kills[step]], signal.SIGKILL)
    if index == 0:
        print(f"step {step} on {len(session.placement().parameters['0.weight'])} shards")


def train(folder, kills):
    (table, optimizers), (other, adam) = open_tables.build(CASE), dense()
    model, hook = nn.ModuleList([*table, other]), paceline.hooks.Checkpoint(every_steps=4, deltas=2)
    with paceline.Session(model, [*optimizers, adam], directory=folder / "run", hooks=[hook], seed=0) as session:
        for ids, targets in session.batches(open_tables.stream(CASE), open_tables.CASES[CASE]["batch"], shuffle=False):
            act(session, folder, kills)
            session.update(F.mse_loss(table(ids), targets) + F.mse_loss(other(targets), targets.sin()))
    if session.is_chief:
        torch.save((open_tables.outcome(table.state_dict()), other.state_dict()), folder / "result")


if __name__ == "__main__":
    train(Path(sys.argv[1]), {int(kill.split(":")[0]): kill.split(":")[1] for kill in sys.argv[2:]})
