"""Reads handwritten digits row by row with a Bayesian LSTM, a model that cannot be copied or pickled.

python examples/bayesian_lstm.py
paceline run --workers 2 examples/bayesian_lstm.py
"""

import argparse

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.distributions import Normal, kl_divergence
from torchmetrics.classification import MulticlassAccuracy

import paceline
from paceline.hooks import Log


class Flipout(nn.Module):
    """A linear layer with Gaussian weights. Random signs give each example its own noise (Wen et al., 2018).

    Pickle refuses its closure, and `copy.deepcopy` its `kl`, which is part of a graph.
    """

    def __init__(self, inputs, outputs):
        super().__init__()
        self.mean = nn.Linear(inputs, outputs)
        self.spread = nn.Parameter(torch.full((outputs, inputs), -4.0))
        self.posterior = lambda: Normal(self.mean.weight, F.softplus(self.spread))
        self.draw()  # Sets `kl`.

    def draw(self):
        """One sample of the layer, as a function, to use at every row of a sequence."""
        posterior = self.posterior()
        self.kl = kl_divergence(posterior, Normal(0.0, 1.0)).sum()
        noise = posterior.scale * torch.randn_like(posterior.scale)

        def sample(x):
            y = self.mean(x)
            return y + F.linear(x * torch.randn_like(x).sign(), noise) * torch.randn_like(y).sign()

        return sample if self.training else self.mean


class BayesianLSTM(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.width, self.gates, self.head = width, Flipout(8 + width, 4 * width), Flipout(width, 10)

    def forward(self, images):
        gates = self.gates.draw()
        hidden = cell = images.new_zeros(len(images), self.width)
        for row in images.unbind(1):
            admit, keep, emit, new = gates(torch.cat([row, hidden], 1)).chunk(4, 1)
            cell = (keep + 1).sigmoid() * cell + admit.sigmoid() * new.tanh()
            hidden = emit.sigmoid() * cell.tanh()
        return self.head.draw()(hidden)

    def kl(self):
        return self.gates.kl + self.head.kl


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=12)
    arguments = parser.parse_args()

    digits = load_digits()
    images, labels, is_test = digits.images / 16, digits.target, np.arange(len(digits.target)) % 5 == 0
    train, test = (images[~is_test], labels[~is_test]), (images[is_test], labels[is_test])
    torch.manual_seed(0)
    model = BayesianLSTM()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    kl_weight = 0.01 / len(train[0])  # Tempered: at full weight, so few examples could not outweigh the prior.

    with paceline.Session(model, optimizer, clip_norm=1.0, hooks=[Log(every_steps=100)]) as session:
        for x, y in session.batches(train, 64, epochs=arguments.epochs):
            session.update(F.cross_entropy(model(x), y) + kl_weight * model.kl())
        scores = session.evaluate(test, 128, {"accuracy": MulticlassAccuracy(10, average="micro")})
    if session.is_chief:
        print(f"test accuracy {scores['accuracy']:.4f}")


if __name__ == "__main__":
    main()
