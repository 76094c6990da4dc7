"""The scripts that wrote `folders/`, and that resume them. A script never changes once its folder is stored.

Each takes its directory and whether this is its first start, which stops early. A second start builds other
weights, so only the checkpoint can lead it to the recorded result.
"""

import os

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import paceline
from paceline.hooks import Checkpoint, EarlyStopping, KeepBest, StopAtStep, Summaries


def wave(*shape, phase):
    """Numbers that depend on no random generator."""
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float64).square().add(phase).sin().reshape(shape)


DATA = (wave(40, 3, phase=1), wave(40, 2, phase=2))
VALID = (wave(8, 3, phase=3), wave(8, 2, phase=4))


def small_net(is_first):
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    for number, parameter in enumerate(net.parameters()):
        parameter.data = wave(*parameter.shape, phase=number if is_first else -9)
    return net


def stop(is_first, at):
    return StopAtStep(last_step=at if is_first else 1000)


class LossSum(paceline.Hook):
    total = 0.0

    def after_step(self, session, step):
        self.total += step.loss

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def mid_epoch(directory, is_first):
    """Stops after two of the second epoch's five batches."""
    net, losses = small_net(is_first), LossSum()
    optimizer = optim.Adam(net.parameters(), 0.05)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 3, 0.7)
    average = optim.swa_utils.AveragedModel(net)
    hooks = [stop(is_first, 7), losses, Summaries(every_steps=2), KeepBest(), EarlyStopping(patience=9)]
    options = {"directory": directory, "hooks": hooks, "scheduler": scheduler, "state": {"average": average}}
    with paceline.Session(net, optimizer, F.mse_loss, seed=3, **options) as session:
        first_step, epochs = session.global_step, []
        for epoch in session.epochs(3):
            epochs.append(epoch)
            for x, y in session.batches(DATA, 8, shuffle=True):
                session.step(x, y)
                average.update_parameters(net)
            session.evaluate(VALID, 8)
    return {
        "steps": [first_step, session.global_step],
        "weights": net.state_dict(),
        "average": average.state_dict(),
        "loss sum": losses.total,
        "epochs": epochs,
    }


def keras_fit(directory, is_first):
    """Stops in the third of four epochs, after a callback has lowered the rate."""
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(2)])
    model.set_weights([wave(*w.shape, phase=n if is_first else -9).numpy() for n, w in enumerate(model.weights)])
    model.compile(keras.optimizers.Adam(0.05), "mse", metrics=["mae"])
    (x, y), valid = ([part.numpy() for part in data] for data in (DATA, VALID))
    lower = keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=100)
    with paceline.keras.distribute(model, directory=directory, hooks=[stop(is_first, 12)]) as job:
        first_step = job.global_step
        history = job.fit(x, y, batch_size=8, epochs=4, validation_data=tuple(valid), callbacks=[lower], verbose=0)
    return {
        "steps": [first_step, job.global_step],
        "weights": dict(zip(("kernel 0", "bias 0", "kernel 1", "bias 1"), model.get_weights(), strict=True)),
        "history": history.history,
    }


def diloco(directory, is_first):
    """Stops after two exchanges, so the center has momentum."""
    net = small_net(is_first)
    options = {"strategy": paceline.DiLoCo(interval_steps=2), "directory": directory, "hooks": [stop(is_first, 2)]}
    with paceline.Session(net, optim.Adam(net.parameters(), 0.05), F.mse_loss, **options) as session:
        first_step = session.global_step
        for x, y in session.batches(DATA, 4, epochs=2, shuffle=True):
            session.step(x, y)
    return {"steps": [first_step, session.global_step], "weights": net.state_dict()}


def hybrid(directory, is_first):
    """A pipeline of two stages, which stops in its second epoch."""
    net = small_net(is_first)
    options = {"strategy": paceline.Hybrid(stages=2), "directory": directory, "hooks": [stop(is_first, 7)]}
    with paceline.Session(net, optim.AdamW(net.parameters(), 0.05), F.mse_loss, micro_batches=2, **options) as session:
        first_step = session.global_step
        for x, y in session.batches(DATA, 8, epochs=3, shuffle=True):
            session.step(x, y)
        return {"steps": [first_step, session.global_step], "weights": session.state_dict()}


def tables(directory, is_first):
    """Stops in its first epoch, so some rows are first touched after it resumes, and some never."""
    ids = (wave(40, 2, phase=5).abs() * 39).long()
    net = nn.Sequential(paceline.Embedding(48, 2, padding_idx=0), nn.Flatten(), nn.Linear(4, 2))
    for parameter in net[2].parameters():
        parameter.data = wave(*parameter.shape, phase=0 if is_first else -9).float()
    optimizers = [optim.Adagrad(net[0].parameters(), 0.1, lr_decay=0.01), optim.SGD(net[2].parameters(), 0.1, 0.9)]
    with paceline.Session(net, optimizers, F.mse_loss, directory=directory, hooks=[stop(is_first, 3)]) as session:
        first_step = session.global_step
        for x, y in session.batches((ids, DATA[1].float()), 8, epochs=2, shuffle=True):
            session.step(x, y)
    return {"steps": [first_step, session.global_step], "weights": net.state_dict()}


class ThreeTables(nn.Module):
    def __init__(self):
        super().__init__()
        self.top = nn.Linear(18, 1)
        self.tables = nn.ModuleDict(
            {
                "ids": paceline.Embedding(300, 5, padding_idx=0, init_std=0.5),
                "mean": paceline.EmbeddingBag(300, 4, mode="mean", padding_idx=1, init_std=0.5),
                "sum": paceline.EmbeddingBag(300, 4, mode="sum", init_std=0.5),
            }
        )

    def forward(self, x):
        flat = x[:, 5:].flatten()
        weighted = self.tables["sum"](flat, torch.arange(len(x)) * 2, (flat % 3).float())
        ids, mean = self.tables["ids"], self.tables["mean"]
        return self.top(torch.cat([ids(x[:, 0]), ids(x[:, 1]), mean(x[:, 2:5]), weighted], 1).tanh())


def run_v1(directory, is_first):
    """A finished run of one epoch, which is given a second. Its folder is older than `history.json`."""
    generator = torch.Generator().manual_seed(0)
    data = ((torch.rand(70, 7, generator=generator) ** 3 * 300).long(), torch.randn(70, 1, generator=generator))
    net = ThreeTables()
    optimizers = [optim.SparseAdam(list(net.tables.parameters()), 0.05), optim.AdamW(net.top.parameters(), 0.01)]
    options = {"directory": directory, "hooks": [Checkpoint(every_steps=3)], "clip_norm": 0.8, "micro_batches": 2}
    with paceline.Session(net, optimizers, F.mse_loss, **options) as session:
        first_step = session.global_step
        for _ in session.epochs(1 if is_first else 2):
            for x, y in session.batches(data, 16, shuffle=False):
                session.step(x, y)
    return {"steps": [first_step, session.global_step], "weights": net.state_dict()}


def wrapped(directory, is_first):
    """Its checkpoint names the first layer's tensors by their paths, through a wrapper that the state dict hides."""
    net = small_net(is_first)
    net[0].register_buffer("unchanged", wave(2, phase=6))
    net[0] = checkpoint_wrapper(net[0])
    options = {"directory": directory, "hooks": [stop(is_first, 7)]}
    with paceline.Session(net, optim.Adam(net.parameters(), 0.05), F.mse_loss, **options) as session:
        first_step = session.global_step
        for _ in session.epochs(3):
            for x, y in session.batches(DATA, 8, shuffle=True):
                session.step(x, y)
    return {"steps": [first_step, session.global_step], "weights": net.state_dict()}


def in_pieces(directory, is_first):
    """`pieces/` is the checkpoint of step 3 from its first start, on one worker and two servers."""
    net = small_net(is_first)
    options = {"directory": directory, "hooks": [Checkpoint(every_steps=3, keep=None)]}
    with paceline.Session(net, optim.Adam(net.parameters(), 0.05), F.mse_loss, **options) as session:
        first_step = session.global_step
        for x, y in session.batches(DATA, 8, shuffle=False):
            session.step(x, y)
    return {"steps": [first_step, session.global_step], "weights": net.state_dict()}


# Each folder's script, and the tasks of its first and second start. Without tasks it runs in this process.
# Keras gets a process of its own, since a process can choose only one backend.
SCRIPTS = {
    "mid-epoch": (mid_epoch, None, None),
    "keras": (keras_fit, {"workers": 1}, {"workers": 1}),
    "diloco": (diloco, {"workers": 2}, {"workers": 2}),
    "hybrid": (hybrid, {"workers": 2}, {"workers": 2}),
    "tables": (tables, {"workers": 1, "servers": 2}, None),
    "run-v1": (run_v1, None, None),
    "wrapped": (wrapped, None, None),
}


def start(name, directory, *, is_first):
    """The script's result, as float64 tensors under flat names."""
    script, first_tasks, second_tasks = SCRIPTS[name]
    if tasks := first_tasks if is_first else second_tasks:
        return flat(paceline.launch(script, str(directory), is_first, max_restarts=0, max_slice=1, **tasks)[0])
    return flat(script(str(directory), is_first))


def flat(result, prefix=""):
    tensors = {}
    for key, value in result.items():
        if isinstance(value, dict):
            tensors |= flat(value, f"{prefix}{key}/")
        else:
            tensors[prefix + key] = torch.as_tensor(value, dtype=torch.float64).clone()
    return tensors
