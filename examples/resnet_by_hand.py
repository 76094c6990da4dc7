"""Trains ResNet-50 on NumPy batches that each worker draws for itself.

python examples/resnet_by_hand.py
paceline run --workers 2 examples/resnet_by_hand.py --steps 100
"""

import argparse

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from transformers import ResNetConfig, ResNetForImageClassification

import paceline
from paceline.hooks import Log, StopAtStep


def load_images():
    """Handwritten digits, enlarged from 8 to 32 pixels a side, in three channels."""
    digits = load_digits()
    return np.kron(digits.images[:, None] / 16, np.ones((1, 3, 4, 4))), digits.target


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=16, help="on each worker")
    arguments = parser.parse_args()

    images, labels = load_images()
    torch.manual_seed(0)
    resnet = ResNetForImageClassification(ResNetConfig(num_labels=10))  # The defaults are ResNet-50's.
    for name, layer in resnet.named_modules():
        if name.endswith("layer.2.normalization"):
            torch.nn.init.zeros_(layer.weight)  # Each block starts as the identity, so it learns at once.

    with paceline.Session(
        resnet,
        torch.optim.Adam(resnet.parameters(), 3e-4, fused=True),
        lambda outputs, labels: F.cross_entropy(outputs.logits, labels),
        hooks=[StopAtStep(last_step=arguments.steps), Log(every_steps=5)],
    ) as session:
        rng = np.random.default_rng(session.cluster.index)  # An update is over the workers' batches joined.
        while not session.should_stop:
            pick = rng.integers(len(images), size=arguments.batch_size)
            session.step(images[pick], labels[pick])
    if session.is_chief:
        print(session.placement())


if __name__ == "__main__":
    main()
