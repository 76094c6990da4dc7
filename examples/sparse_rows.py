"""Trains a linear classifier on two of four bands of each image at a time, so that only those rows travel.

paceline run --workers 2 --servers 1 examples/sparse_rows.py --data FOLDER

FOLDER holds IDX files, such as Fashion-MNIST's. It trains twice, and prints the bytes that each worker sent.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from digits import load_idx
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

import paceline
from paceline.hooks import StopAtStep


class Rows(nn.Module):
    def __init__(self, pixels):
        super().__init__()
        self.w, self.b = nn.Parameter(torch.zeros(pixels, 10)), nn.Parameter(torch.zeros(10))

    def forward(self, pixels, rows):
        return pixels @ F.embedding(rows, self.w, sparse=True) + self.b


def train(compression, data, test, steps):
    net, everything = Rows(data[0].shape[1]), torch.arange(data[0].shape[1])
    options = {"strategy": paceline.Async(compression=compression), "hooks": [StopAtStep(last_step=steps)]}
    with paceline.Session(net, torch.optim.SGD(net.parameters(), 0.05), F.cross_entropy, **options) as session:
        bands, rng = everything.view(4, -1), np.random.default_rng(session.cluster.index)
        for x, y in session.batches(data, 100, epochs=None):
            rows = bands[rng.choice(4, 2, replace=False)].ravel()
            session.step((x[:, rows], rows), y)
        metrics = {"accuracy": MulticlassAccuracy(10, average="micro")}
        scores = session.evaluate(test, 1000, metrics, fn=lambda model, x: model(x, everything.to(x.device)))
    if session.is_chief:
        placement = session.placement()
        sent = sum(worker.bytes_sent for worker in placement.workers)
        print(placement)
        print(f"compression {compression}: {sent / steps:.0f} bytes a step, test accuracy {scores['accuracy']:.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, metavar="FOLDER", default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--steps", type=int, default=2000)
    arguments, _ = parser.parse_known_args()
    data, test = load_idx(arguments.data, "train"), load_idx(arguments.data, "t10k")
    for compression in (None, "zstd"):
        train(compression, data, test, arguments.steps)


if __name__ == "__main__":
    main()
