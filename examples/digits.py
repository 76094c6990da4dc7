"""Classifies handwritten digits, or any images in IDX files such as Fashion-MNIST.

python examples/digits.py
paceline run --workers 2 --servers 1 examples/digits.py
paceline run --workers 2 --servers 1 --strategy async examples/digits.py --data FOLDER
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

import paceline
from paceline.hooks import Log


def read_idx(folder, name):
    path = next((path for path in (folder / name, folder / f"{name}.gz") if path.exists()), None)
    if path is None:
        raise SystemExit(f"{folder} has no {name} or {name}.gz. Give --data a folder of IDX files.")
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def load_idx(folder, part):
    images, labels = (
        read_idx(folder, f"{part}-images-idx3-ubyte"),
        read_idx(folder, f"{part}-labels-idx1-ubyte"),
    )
    return images.reshape(len(images), -1).astype(np.float32) / 255, labels.astype(np.int64)


def load_digits():
    from sklearn import datasets

    images, labels = datasets.load_digits(return_X_y=True)
    is_test = np.arange(len(labels)) % 5 == 0
    return (images[~is_test] / 16, labels[~is_test]), (images[is_test] / 16, labels[is_test])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="IDX files, in place of scikit-learn's digits")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--directory", help="where to save, and to resume from")
    arguments, _ = parser.parse_known_args()

    if arguments.data:
        train, test, batch_size = load_idx(arguments.data, "train"), load_idx(arguments.data, "t10k"), 256
    else:
        train, test, batch_size = *load_digits(), 64
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(train[0].shape[1], 512),
        nn.ReLU(),
        nn.Linear(512, 512),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(512, 10),
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    steps = arguments.epochs * -(-len(train[0]) // batch_size)

    with paceline.Session(
        model,
        optimizer,
        F.cross_entropy,
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps),
        metrics={"accuracy": MulticlassAccuracy(10, average="micro")},
        hooks=[Log(every_steps=max(steps // 4, 1))],
        directory=arguments.directory,
    ) as session:
        for _ in session.epochs(arguments.epochs):
            for images, labels in session.batches(train, batch_size):
                session.step(images, labels)
        scores = session.evaluate(test, 512, name="test")
    if session.is_chief:
        print(f"test accuracy {scores['accuracy']:.4f}")


if __name__ == "__main__":
    main()
