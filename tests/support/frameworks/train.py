"""Runs the stock script that FOLDER/job.json names, with its faults. `paceline run --adopt` starts it."""

import json
import sys
from importlib import import_module
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch

import paceline
from faults.plan import At, Injector

folder, index = Path(sys.argv[1]), paceline.Cluster.detect().index
options = json.loads((folder / "job.json").read_text())
injector = Injector([At(**fault) for fault in options.pop("plan")], folder, index)
del options["epochs"]
script = import_module(f"frameworks.with_{options.pop('framework')}")
torch.save(script.train(injector.reach, folder / "out", **options), folder / f"result-{index}")
