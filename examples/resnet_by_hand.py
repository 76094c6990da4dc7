"""Trains ResNet-50 on NumPy batches that each worker draws for itself.

python examples/resnet_by_hand.py
paceline run --workers 2 examples/resnet_by_hand.py --steps 100
paceline run --workers 2 examples/resnet_by_hand.py --layout pipelined
paceline run --workers 2 examples/resnet_by_hand.py --layout split
"""

import argparse

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from transformers import ResNetConfig, ResNetForImageClassification

import paceline
from paceline.hooks import Log, StopAtStep

LAYOUTS = {
    "replicated": None,  # The launcher's choice, which is allreduce without servers.
    "pipelined": paceline.Hybrid(stages=2),
    "split": paceline.Hybrid(split="classifier"),
}


def load_images():
    """Handwritten digits, enlarged from 8 to 32 pixels a side, in three channels."""
    digits = load_digits()
    return np.kron(digits.images[:, None] / 16, np.ones((1, 3, 4, 4))), digits.target


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=16, help="on each worker")
    parser.add_argument(
        "--layout", type=str.lower, choices=LAYOUTS, default="replicated", help="split has a head of 100,000 classes"
    )
    arguments = parser.parse_args()

    images, labels = load_images()
    classes = 100_000 if arguments.layout == "split" else 10
    labels = labels * (classes // 10)  # So that every worker's part of a split head has some of the digits.
    torch.manual_seed(0)
    resnet = ResNetForImageClassification(ResNetConfig(num_labels=classes))  # The defaults are ResNet-50's.
    for name, layer in resnet.named_modules():
        if name.endswith("layer.2.normalization"):
            torch.nn.init.zeros_(layer.weight)  # Each block starts as the identity, so it learns at once.

    with paceline.Session(
        resnet,
        torch.optim.Adam(resnet.parameters(), 3e-4, fused=True),
        lambda outputs, labels: F.cross_entropy(outputs.logits, labels),
        strategy=LAYOUTS[arguments.layout],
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
