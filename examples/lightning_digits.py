"""Trains a small classifier on scikit-learn's digits with Lightning.

python examples/lightning_digits.py
paceline run --workers 2 examples/lightning_digits.py
"""

import argparse

import lightning
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from paceline.lightning import PacelineStrategy


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))

    def training_step(self, batch):
        images, labels = batch
        loss = F.cross_entropy(self.layers(images), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        images, labels = batch
        self.log("accuracy", (self.layers(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 5e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--directory", default="runs/lightning", help="for logs and checkpoints, and to resume from")
    arguments = parser.parse_args()

    lightning.seed_everything(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    train, test = random_split(TensorDataset(images.float() / 16, labels), [0.8, 0.2])
    trainer = lightning.Trainer(
        strategy=PacelineStrategy(),
        max_epochs=arguments.epochs,
        default_root_dir=arguments.directory,
        log_every_n_steps=20,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(), DataLoader(train, 32, shuffle=True), DataLoader(test, 128))
    if trainer.is_global_zero:
        print(f"test accuracy {trainer.callback_metrics['accuracy']:.4f}")


if __name__ == "__main__":
    main()
