"""Trains on the data that FOLDER/job.json names, with its faults."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch

import paceline
from faults.plan import At, Injector
from ordering import cases

folder, index = Path(sys.argv[1]), paceline.Cluster.detect().index
options = json.loads((folder / "job.json").read_text())
injector = Injector([At(**fault) for fault in options["plan"]], folder, index)
model, read = cases.Net(), []
loader = cases.loader(options["data"], folder, index, read.append)
hooks = [paceline.hooks.StopAtStep(options["stop"])] if "stop" in options else []
with paceline.Session(model, cases.Counting(model), directory=folder / "run", hooks=hooks) as session:
    for _ in session.epochs(options["epochs"]):
        for batch in session.batches(loader):
            injector.reach("body")
            session.update(model(batch))
torch.save((model.state_dict(), read), folder / f"result-{index}")
