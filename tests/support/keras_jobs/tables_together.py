"""Cases with tables for 2 workers and a server, as successive jobs of one script: FOLDER CASE...

Each worker saves what it got, and worker 1 adds what plain Keras gets.
"""

import sys
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import keras
import paceline
from keras import callbacks, layers, optimizers
from keras_jobs import recommenders
from keras_jobs.models import BATCH
from keras_jobs.recommenders import QUIET, TARGETS, X, Y, adam_with, pooled, ranker, table, weights_of
from keras_jobs.together import Case, Kill
from paceline import UsageError, hooks
from paceline.keras import distribute
from slicing.oracle import hashed

EVEN = 2 * BATCH
"""Examples that make batches of one size, since each size is compiled."""
warnings.filterwarnings("error", ".*(learning rates|other rates)")


def with_plain(case, ours, plain):
    if case.index == 1 and not (case.folder / "plain").exists():
        torch.save(plain(), case.folder / "plain")
    return ours


def killed(case):
    """With dropout. Under SGD, the mean of the weights that each slice leads to is the update on the batch."""

    def make(is_ours):
        return pooled(table(is_ours, mask_zero=True), optimizers.SGD(0.25), layers.Dropout(0.3))

    def plain():
        model = make(False)
        for epoch in range(6):
            for start in range(0, EVEN, BATCH):
                before, after = model.get_weights(), []
                for number, own in enumerate(np.split(np.arange(start, start + BATCH), 2)):
                    model.set_weights(before)
                    torch.manual_seed(seed := hashed("step", 5, epoch, start, number))
                    model.layers[2].seed_generator.state.assign(np.array([hashed("keras", seed, 0) % 2**30, 0]))
                    model.train_on_batch(X[own], Y[own])
                    after.append(model.get_weights())
                model.set_weights([np.mean(values, 0) for values in zip(*after, strict=True)])
        return model.get_weights()

    with distribute(model := make(True), "sync", directory=case.folder / "run", seed=5) as job:
        job.fit(X[:EVEN], Y[:EVEN], BATCH, 6, callbacks=[Kill(case, job, victim=0)], **QUIET)
    return with_plain(case, weights_of(model), plain)


def everyday(case):
    """It stops in the second epoch, and a new model resumes."""
    x, y = keras.tree.map_structure(lambda array: array[:EVEN], (X, TARGETS))

    def make(is_ours):
        rate = optimizers.schedules.ExponentialDecay(0.3, 2, 0.5)
        return ranker(is_ours, optimizers.Adagrad(rate, 0.01, epsilon=0.02, global_clipnorm=0.3))

    def script(trainer, model):
        saving = callbacks.ModelCheckpoint(case.folder / f"{'plain' if trainer is model else 'ours'}.weights.h5",
                                           save_weights_only=True)  # fmt: skip
        history = trainer.fit(x, y, BATCH, 3, validation_data=(x, y), callbacks=[saving], **QUIET).history
        return [history, model.predict(x, BATCH, verbose=0), weights_of(model)], trainer.predict(x, BATCH, verbose=0)

    run = {"strategy": "sync", "directory": case.folder / "run"}
    with distribute(model := make(True), hooks=[hooks.StopAtStep(last_step=3)], **run) as job:
        job.fit(x, y, BATCH, 3, validation_data=(x, y), **QUIET)
    with distribute(model := make(True), **run) as job:
        result, shared = script(job, model)
        if job.is_chief:
            np.testing.assert_allclose(shared[0], result[1][0], atol=1e-5)
    (saved := make(True)).load_weights(case.folder / "ours.weights.h5")

    def plain():
        result = script(model := make(False), model)[0]
        return [result, result[-1], result[-1]]

    return with_plain(case, [result, weights_of(model), weights_of(saved)], plain)


def own_optimizer(case):
    """One worker has no part of each epoch's last batch, and must still know the table's rate."""

    def train(trainer_of, is_ours):
        model = pooled(table(is_ours), adam_with(optimizers.SGD(optimizers.schedules.ExponentialDecay(0.9, 1, 0.5))))
        with trainer_of(model) as trainer:
            history = trainer.fit(X[:5], Y[:5], 4, 3, **QUIET).history
        return [history, weights_of(model)]

    return with_plain(case, train(partial(distribute, strategy="sync"), True), partial(train, nullcontext, False))


def traffic(case):
    """Under async, with a table of 6.4 MB and 8 ids in each batch."""
    ids = np.random.default_rng(0).integers(0, 200_000, (8, 4))
    model = pooled(paceline.keras.Embedding(200_000, 8, init_std=0), optimizers.Ftrl(0.5))
    with distribute(model, "async") as job:
        losses = job.fit(np.tile(ids, (5, 1)), np.tile(Y[:8], (5, 1)), 2, 3, **QUIET).history["loss"]
        workers = job.placement().workers
        model.layers[-1].bias.assign([9.0])
        with pytest.raises(UsageError, match="before `distribute`"):
            job.fit(ids, Y[:8], 2, **QUIET)
        with pytest.warns(paceline.PacelineWarning, match="No checkpoint has them"):
            job.close()
    per_step = sum(worker.bytes_sent for worker in workers) / sum(worker.steps for worker in workers)
    print(f"{per_step:.0f} bytes a step")
    return {"losses": losses, "bytes": per_step, "touched": model.layers[0].rows.touched}


def open_ids(case):
    """Last, since it turns on 64-bit types."""
    ours = recommenders.open_ids(partial(distribute, strategy="sync"), True, case.folder / "ours.keras")
    return with_plain(case, ours, lambda: recommenders.open_ids(nullcontext, False, case.folder / "plain.keras"))


if __name__ == "__main__":
    for name in sys.argv[2:]:
        case = Case(Path(sys.argv[1]) / name, None)
        case.folder.mkdir(exist_ok=True)
        torch.save(globals()[name](case), case.folder / f"worker-{case.index}")
