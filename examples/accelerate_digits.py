"""Trains a small classifier on scikit-learn's digits, in a loop that is written for Accelerate.

python examples/accelerate_digits.py
paceline run --workers 2 examples/accelerate_digits.py --directory runs/digits
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from paceline.accelerate import Accelerator


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--directory", help="where to keep checkpoints, and to resume from")
    arguments = parser.parse_args()

    accelerator = Accelerator(project_dir=arguments.directory)
    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    train, test = random_split(TensorDataset(images.float() / 16, labels), [0.8, 0.2])
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    model, optimizer, train, test = accelerator.prepare(
        model, optimizer, DataLoader(train, 32, shuffle=True), DataLoader(test, 128)
    )

    for _ in range(arguments.epochs):
        for images, labels in train:
            accelerator.backward(F.cross_entropy(model(images), labels))
            optimizer.step()
            optimizer.zero_grad()
    accelerator.end_training()

    model.eval()
    with torch.no_grad():
        hits = [accelerator.gather_for_metrics(model(images).argmax(1) == labels) for images, labels in test]
    accelerator.print(f"test accuracy {torch.cat(hits).float().mean():.4f}")


if __name__ == "__main__":
    main()
