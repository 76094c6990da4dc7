"""One script for the workers and an evaluator: FOLDER MODE

With the mode "stops", only the evaluator's scores end the training, and a second job follows that has no validation.
"""

import sys
from pathlib import Path

import torch

import paceline
from keras_jobs.models import BATCH, classifier, table
from paceline import hooks
from paceline.keras import distribute

X, Y = table(2 * BATCH)
VALID = table(17, seed=5)
folder, stops = Path(sys.argv[1]), sys.argv[2] == "stops"
scored, jobs = {}, []


class Noting(paceline.Hook):
    def after_evaluate(self, session, name, scores):
        if name == "eval" and not jobs:
            scored[session.global_step] = scores


def result(job, history):
    return {"history": history.history, "weights": job.model.get_weights(), "step": job.global_step}


listed = [Noting(), hooks.KeepBest(), *[hooks.EarlyStopping(patience=1, min_delta=9.0)] * stops]
with distribute(classifier(), directory=folder / "run", hooks=listed) as job:
    history = job.fit(X, Y, BATCH, 100_000 if stops else 3, validation_data=VALID, shuffle=False, verbose=0)
    rows = len(job.predict(VALID[0], verbose=0))
jobs.append(result(job, history))
roles = (job.is_chief, rows)
if stops:
    with distribute(classifier(), directory=folder / "second") as job:
        history = job.fit(X, Y, BATCH, verbose=0)
        scores = job.evaluate(*VALID, verbose=0)
    jobs.append(result(job, history) | {"scores": scores})
torch.save({"jobs": jobs, "scored": scored, "roles": roles}, folder / f"{job.cluster.role}-{job.cluster.index}")

if job.cluster.role == "evaluator":
    plain, expected = classifier(), {}
    for step in range(max(scored)):
        plain.train_on_batch(X[step % 2 * BATCH :][:BATCH], Y[step % 2 * BATCH :][:BATCH])
        if step + 1 in scored:
            expected[step + 1] = plain.evaluate(*VALID, verbose=0, return_dict=True)
    torch.save(expected, folder / "plain")
