"""Scripts that change the model after its last step, or whose slices disagree. Each is run by a `Job`."""

import torch
import torch.nn.functional as F
from torch import nn, optim

import paceline

INPUTS = torch.linspace(-1, 1, 16).view(8, 2)


class Net(nn.Linear):
    def __init__(self, counts=False):
        super().__init__(2, 2)
        self.counts = counts
        self.register_buffer("epochs", torch.tensor(0.0))
        self.register_buffer("positives", torch.tensor(0))

    def forward(self, inputs):
        self.positives += (inputs > 0).sum() if self.counts else 1
        return super().forward(inputs)


def opened(model, **options):
    return paceline.Session(model, optim.SGD(model.parameters(), 0.1), F.mse_loss, **options)


def train(session):
    for inputs, targets in session.batches((INPUTS, INPUTS), 8, shuffle=False):
        session.step(inputs, targets)


def counts_its_epochs(worker):
    """In a loop that is replayed: a run, the same again, and a longer one. Gives the model's and the saved counts."""
    counts = []
    for epochs in (2, 2, 4):
        with opened(model := Net(), directory=worker.folder / "run") as session:
            for _ in range(epochs):
                train(session)
                model.epochs += 1
        saved = paceline.load_weights(worker.folder / "run")["epochs"]
        counts.append((int(model.epochs), int(saved)))
    return counts


def sets_its_weights(worker, saves):
    with opened(model := Net(), directory=worker.folder / "run" if saves else None) as session:
        train(session)
        model.load_state_dict({"weight": torch.eye(2)}, strict=False)
        model.bias.data.fill_(3)
    return model.weight.tolist(), model.bias.tolist()


def counts_in_integers(worker):
    with opened(model := Net(counts=True), slices=2) as session:
        train(session)
    return int(model.positives)
