"""A job with a slow worker and a plan of faults, and then an asynchronous session. Its argument is a folder."""

import json
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
import torch.nn.functional as F

import paceline
from faults.plan import At, Injector
from paceline.hooks import Checkpoint
from reporting.pages import history
from reporting.recipe import BATCH, DATA, EPOCHS, RATE, network

folder, index = Path(sys.argv[1]), paceline.Cluster.detect().index
job = json.loads((folder / "job.json").read_text())
injector = Injector([At(**fault) for fault in job["plan"]], folder, index)

net = network()
optimizer, hooks = torch.optim.SGD(net.parameters(), RATE), [Checkpoint(every_steps=10)]
with paceline.Session(net, optimizer, F.cross_entropy, directory=folder / "run", hooks=hooks) as session:
    for x, y in session.batches(DATA, BATCH, epochs=EPOCHS, shuffle=False):
        while job.get("recorded") == session.global_step and not history(folder / "run")["intervals"]:
            time.sleep(0.05)
        injector.reach("body")
        time.sleep(0.1 * (index == 1))
        session.step(x, y)
    session.evaluate(DATA, BATCH, name="held out")

if job.get("asynchronous"):
    with paceline.Session(net, optimizer, F.cross_entropy, directory=folder / "async", strategy="async") as session:
        behind = []
        for x, y in session.batches(DATA, BATCH, epochs=EPOCHS):
            (folder / f"assigned-{index}").touch()
            while not (folder / f"assigned-{1 - index}").exists():  # So one of the first two gradients is stale.
                time.sleep(0.01)
            seen = session.global_step
            behind.append(session.step(x, y).global_step - 1 - seen)
    (folder / f"behind-{index}").write_text(json.dumps(behind))
