"""Trains exhibits of the zoo on two workers: FOLDER [PATTERN]

Each is stopped in its second epoch and resumed under the other strategy. The workers take turns to add what plain
Keras gets. Every script but the first chief's starts from other weights.
"""

import random
import re
import sys
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
import torch

import keras
import paceline
from keras_jobs.zoo import EXAMPLES, EXHIBITS, left_out, numbers
from paceline.hooks import StopAtStep
from paceline.keras import distribute
from slicing.oracle import hashed

BATCH, EPOCHS, SEED, STOP = 8, 2, 5, 4
Y = numbers(2)[::-1].copy()
INDEX = paceline.Cluster.detect().index


def outcome(model, x):
    return {"weights": model.get_weights(), "outputs": keras.ops.convert_to_numpy(model(x[:BATCH], training=False))}


def in_a_job(exhibit, directory, strategies):
    for number, (strategy, hooks) in enumerate(zip(strategies, ([StopAtStep(last_step=STOP)], []), strict=True)):
        model = exhibit.build(INDEX + 2 * number)
        with distribute(model, strategy, directory=directory, hooks=hooks, seed=SEED) as job:
            history = job.fit(exhibit.x, Y, BATCH, EPOCHS, shuffle=False, verbose=0)
    return outcome(model, exhibit.x) | {"losses": history.history["loss"]}


def plainly(exhibit):
    model = exhibit.build(0)
    if isinstance(model.optimizer, keras.optimizers.ScheduleFreeAdamW):
        model.optimizer.build(model.trainable_variables)  # In a graph, its copy of the weights is made on each step.
    if exhibit.by_slice:
        model.test_on_batch(exhibit.x[:4], Y[:4])  # Building the loss may draw.
        losses = [np.mean([step(model, exhibit.x, e, at) for at in range(0, EXAMPLES, BATCH)]) for e in range(EPOCHS)]
    else:
        losses = model.fit(exhibit.x, Y, BATCH, EPOCHS, shuffle=False, verbose=0).history["loss"]
    return outcome(model, exhibit.x) | {"losses": losses}


def step(model, x, epoch, start):
    """Under SGD, the mean of the weights that the two slices lead to is the update on their mean gradient."""
    states = [variable for variable in model.variables if variable.name == "seed_generator_state"]
    first = vars(model).setdefault("first_seeds", [state.numpy().tolist() for state in states])
    before, after, losses = model.get_weights(), [], []
    for number, rows in enumerate(np.split(np.arange(start, start + BATCH), 2)):
        seed = hashed("step", SEED, epoch, start, number)
        torch.manual_seed(seed)
        random.seed(seed)
        for state, own in zip(states, first, strict=True):
            state.assign(np.array([hashed("keras", seed, first.index(own)) % 2**30, 0]))
        model.set_weights(before)
        model.reset_metrics()
        losses.append(model.train_on_batch(x[rows], Y[rows]))
        after.append(model.get_weights())
    model.set_weights([np.mean(pair, 0) for pair in zip(*after, strict=True)])
    return np.mean(losses)


def attempt(run, *arguments):
    try:
        return run(*arguments)
    except paceline.PacelineError as error:
        return {"refusal": f"{type(error).__name__}: {error}"}
    except Exception:
        return {"crash": traceback.format_exc()}


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    assert not left_out(), f"The zoo lacks {left_out()}."
    chosen = [name for name in EXHIBITS if re.fullmatch(sys.argv[2] if sys.argv[2:] else ".*", name)]
    for turn, name in enumerate(chosen):
        folder, exhibit, began = Path(sys.argv[1]) / name, EXHIBITS[name], time.process_time()
        folder.mkdir(exist_ok=True)
        strategies = ("allreduce", "sync") if turn % 4 < 2 else ("sync", "allreduce")
        ours = attempt(in_a_job, exhibit, folder / "run", strategies)
        if "AllReduce" in ours.get("refusal", ""):  # The remedy that it names.
            ours |= attempt(in_a_job, exhibit, folder / "again", ("allreduce", "allreduce"))
        torch.save(ours | {"tolerance": exhibit.tolerance}, folder / f"worker-{INDEX}")
        if turn % 2 == INDEX and "weights" in ours:
            torch.save(attempt(plainly, exhibit), folder / "plain")
        print(f"{name}: {time.process_time() - began:.1f} s", flush=True)
