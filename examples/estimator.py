"""Trains, keeps the best weights, predicts and exports, from one Estimator.

python examples/estimator.py
paceline run --workers 2 --servers 1 --evaluator examples/estimator.py
tensorboard --logdir runs/estimator
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from digits import load_digits, load_idx
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

import paceline
from paceline.hooks import EarlyStopping, KeepBest


def model_fn(params):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(params["pixels"], params["width"]), nn.ReLU(), nn.Linear(params["width"], 10))
    return {
        "model": net,
        "optimizer": torch.optim.Adam(net.parameters(), params["lr"]),
        "loss": F.cross_entropy,
        "metrics": {"accuracy": MulticlassAccuracy(10, average="micro")},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="IDX files, in place of scikit-learn's digits")
    parser.add_argument("--directory", type=Path, default="runs/estimator")
    parser.add_argument("--steps", type=int, default=1000)
    arguments, _ = parser.parse_known_args()

    train, valid = [load_idx(arguments.data, part) for part in ("train", "t10k")] if arguments.data else load_digits()
    params = {"pixels": train[0].shape[1], "width": 256, "lr": 2e-3}
    estimator = paceline.Estimator(model_fn, arguments.directory, params=params)
    estimator.train_and_evaluate(
        train,
        valid,
        128,
        max_steps=arguments.steps,
        every_steps=100,
        hooks=[KeepBest(("accuracy", "-loss")), EarlyStopping("accuracy", patience=3)],
    )
    guesses = [row.argmax().item() for row in estimator.predict(valid[0], 512, checkpoint="best")]
    if guesses:  # Only the chief gets rows.
        print(f"the best checkpoint is right on {(guesses == valid[1]).sum()} of {len(guesses)} images")
    estimator.export(arguments.directory / "best.safetensors", checkpoint="best")


if __name__ == "__main__":
    main()
