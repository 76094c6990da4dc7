"""The modules, classes and instances that a user meets, each got as a user gets it."""

import os
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn, optim

import paceline
import paceline.hooks
import paceline.keras

MODULES = (paceline, paceline.hooks, paceline.keras)
STRATEGIES = "AccumulatedGradients AllReduce Async DiLoCo ElasticAverage Hybrid ModelAverage SyncReplicas"
HOOKS = "Checkpoint EarlyStopping Hook KeepBest Log Profile StopOnNan Summaries"
DATA = (torch.zeros(4, 1), torch.zeros(4, 1))


def instances(folder):
    """Pairs of a label and an instance. A session is still open while its pair is being looked at."""
    for name in STRATEGIES.split():
        yield name, getattr(paceline, name)()
    for name in HOOKS.split():
        yield name, getattr(paceline.hooks, name)()
    yield "Evaluate", paceline.hooks.Evaluate(DATA, 2)
    yield "StopAtStep", paceline.hooks.StopAtStep(1)
    yield "Cluster", paceline.Cluster.detect({}, [])
    yield "Embedding", paceline.Embedding(4, 2)
    yield "EmbeddingBag", paceline.EmbeddingBag(4, 2)
    yield "Estimator", paceline.Estimator(lambda params: {}, folder / "estimator")
    yield "Shards", paceline.Shards(["file"], partial(iter))
    yield "WarmStart", paceline.WarmStart(folder / "run")
    yield from _of_a_session(folder / "run")
    yield from _of_a_large_table(folder / "table")
    yield from _of_keras()


def _of_a_session(directory):
    model = nn.Linear(1, 1)
    with paceline.Session(model, optim.SGD(model.parameters(), 0.1), F.mse_loss, directory=directory) as session:
        for x, y in session.batches(DATA, 4):
            yield "Step", session.step(x, y)
            yield "Position", session.position
        yield "Session", session
        yield "Placement", session.placement()
        yield "Placement.workers[0]", session.placement().workers[0]
    yield "WarmStart.apply()", paceline.WarmStart(directory).apply(model)


def _of_a_large_table(directory):
    table = paceline.Embedding(2_000_000_000, 2)
    with paceline.Session(table, optim.SGD(table.parameters(), 0.1), directory=directory) as session:
        session.update(table(torch.tensor([7])).sum())
    rows = paceline.load_weights(directory)["weight"]
    yield "Rows", rows
    yield "Rows.pieces()[0]", next(iter(rows.pieces()))


class _SeesSession(paceline.Hook):
    def begin(self, session):
        self.session = session


def _of_keras():
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    model, hook = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), _SeesSession()
    model.compile("sgd", "mse")
    with paceline.keras.distribute(model, hooks=[hook]) as job:
        yield "Keras job", job
        yield "Keras job.session", job.session
        yield "Keras hook's session", hook.session


def variables_read():
    """The names that Paceline asks the environment for in a launcher, under torchrun and in a lone session."""
    with _watched_environment() as names:
        paceline.launch(int, workers=1)
        with patch.dict(os.environ, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", RANK="0"):
            paceline.Cluster.detect()
        paceline.Session(nn.Linear(1, 1)).close()
    return names


@contextmanager
def _watched_environment():
    names, real = set(), type(os.environ).__getitem__

    def watched(environ, name):
        names.add(name)
        return real(environ, name)

    # A variable that is set would count as read whenever the environment is copied.
    others = {name: value for name, value in os.environ.items() if not name.startswith("PACELINE_")}
    with patch.dict(os.environ, others, clear=True), patch.object(type(os.environ), "__getitem__", watched):
        yield names
