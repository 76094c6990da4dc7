"""The recipe as a user would write it, with the faults of FOLDER/job.json wired in."""

import json
import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
import torch.nn.functional as F

import paceline
from faults import nccl
from faults.plan import CUT_GROUP, At, Injector
from faults.recipe import BATCH, Recipe
from paceline import fault_points
from paceline.hooks import Checkpoint

folder = Path(sys.argv[1])
job = json.loads((folder / "job.json").read_text())
cluster = paceline.Cluster.detect()
injector = Injector([At(**fault) for fault in job["plan"]], folder, cluster.index)
if cluster.index == job.get("cuttable"):
    os.setgid(CUT_GROUP)
if job.get("nccl"):
    nccl.prepare(cluster.index, before_building=lambda: injector.reach("connect"))
fault_points.listeners.append(injector.reach)
if job.get("hops"):
    injector.count_hops()


def forward(model, x):
    injector.reach("evaluate")
    return model(x)


class Count(paceline.Hook):
    applied = 0

    def after_step(self, session, step):
        self.applied += step.applied

    def state_dict(self):
        return {"applied": self.applied}

    def load_state_dict(self, state):
        self.applied = state["applied"]


recipe, count, reasons = Recipe(), Count(), []
saves = job.get("directory", True)
ballast = {"ballast": torch.nn.Linear(job["ballast"], 1)} if "ballast" in job else {}
with paceline.Session(
    recipe.net,
    recipe.optimizers,
    F.cross_entropy,
    scheduler=recipe.decay,
    state={"ema": recipe.ema, "plateau": recipe.plateau, **ballast},
    hooks=[count, *([Checkpoint(every_steps=job.get("every_steps", 4))] if saves else [])],
    directory=folder / "run" if saves else None,
) as session:
    first_step = session.global_step
    for _ in range(job["epochs"]) if job.get("range") else session.epochs(job["epochs"]):
        for x, y, ids in session.batches(recipe.train, BATCH):
            injector.reach("body")
            time.sleep(job.get("pause", 0))
            step = session.update(recipe.loss(x, y, ids))
            reasons.append(step.reason)
            if step.applied:
                recipe.ema.update_parameters(recipe.net)
        recipe.plateau.step(session.evaluate(recipe.valid, 5, model=recipe.ema, fn=forward)["loss"])

about = {"pid": os.getpid(), "is_chief": session.is_chief, "global_step": session.global_step}
about |= {"first_step": first_step, "counted": count.applied, "reasons": reasons}
torch.save((recipe.outcome(), about), folder / f"result-{cluster.index}")
