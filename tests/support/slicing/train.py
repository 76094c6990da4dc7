"""Runs the script that FOLDER/job.json names, with its faults."""

import json
import sys
import time
from importlib import import_module
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch

import paceline
from faults.plan import At, Injector
from paceline import fault_points

folder, index = Path(sys.argv[1]), paceline.Cluster.detect().index
options = json.loads((folder / "job.json").read_text())
injector = Injector([At(**fault) for fault in options.pop("plan")], folder, index)
fault_points.listeners.append(injector.reach)
module, _, name = options.pop("script").rpartition(".")
script, pause = getattr(import_module(f"slicing.{module or 'scripts'}"), name), options.pop("pause", 0.02)
if name != "classify":
    del options["epochs"]


def reach(point):
    injector.reach(point)
    time.sleep(pause)


torch.save(script(reach, directory=folder / "run", **options), folder / f"result-{index}")
