"""Predicts clicks from Parquet files, with a table of two billion rows. Without --data, the clicks are synthetic.

python examples/clicks.py
paceline run --workers 2 --servers 1 examples/clicks.py
paceline run --workers 2 --servers 1 examples/clicks.py --data FOLDER

FOLDER has train-*.parquet and test-*.parquet, each with a column `click` of 0 or 1 and integer columns of categories.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.classification import BinaryAUROC

import paceline

ROWS, WIDTH = 2_000_000_000, 32


def make_up_clicks(folder):
    """Files of unequal sizes, one of them empty. Each category has a hidden effect on the odds of a click."""
    random, fields, categories = np.random.default_rng(0), 8, 100_000
    effects = random.normal(0, 0.8, (fields, categories))
    folder.mkdir(parents=True, exist_ok=True)
    sizes = {"train-0": 120_000, "train-1": 70_000, "train-2": 0, "train-3": 90_000, "test-0": 30_000}
    for name, size in sizes.items():
        values = (random.random((fields, size)) ** 8 * categories).astype(np.int64)
        odds = np.exp(np.take_along_axis(effects, values, 1).sum(0) - 1)
        columns = {f"field{number}": column for number, column in enumerate(values)}
        columns["click"] = (random.random(size) < odds / (1 + odds)).astype(np.int8)
        if not (path := folder / f"{name}.parquet").exists():
            pq.write_table(pa.table(columns), draft := folder / f"draft-{os.getpid()}")
            draft.replace(path)


def fields_of(path):
    return [name for name in pq.read_schema(path).names if name != "click"]


def read(path):
    """Each field has its own stretch of the table, in which a category is hashed by its remainder."""
    fields = fields_of(path)
    stretch = ROWS // len(fields)
    with pq.ParquetFile(path) as file:
        for batch in file.iter_batches(16_384):
            values = np.stack([batch[name].fill_null(0).to_numpy().astype(np.int64) for name in fields], 1)
            yield values % stretch + np.arange(len(fields)) * stretch, np.asarray(batch["click"], np.float32)


class Clicks(nn.Module):
    def __init__(self, table, fields):
        super().__init__()
        self.table = table
        self.top = nn.Sequential(nn.Flatten(), nn.Linear(fields * WIDTH, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, ids):
        return self.top(self.table(ids))[:, 0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="your own files, in place of synthetic ones")
    parser.add_argument("--directory", default="runs/clicks", help="where to save, and to resume from")
    arguments, _ = parser.parse_known_args()

    folder = arguments.data or Path("runs/synthetic-clicks")
    with paceline.Cluster.detect().chief_first():
        if not arguments.data:
            make_up_clicks(folder)
    train, test = (sorted(folder.glob(f"{part}-*.parquet")) for part in ("train", "test"))
    if not (train and test):
        raise SystemExit(f"{folder} lacks train-*.parquet or test-*.parquet. Give --data a folder that has both.")

    torch.manual_seed(0)
    net = Clicks(paceline.Embedding(ROWS, WIDTH, init_std=0.01), len(fields_of(train[0])))
    optimizers = [torch.optim.Adagrad(net.table.parameters(), 0.05), torch.optim.AdamW(net.top.parameters())]
    loss = F.binary_cross_entropy_with_logits
    with paceline.Session(net, optimizers, loss, strategy=paceline.Async(), directory=arguments.directory) as session:
        for ids, clicks in session.batches(paceline.Shards(train, read, batched=True), 4096):
            session.step(ids, clicks)
        scores = session.evaluate(
            paceline.Shards(test, read, batched=True), 8192, {"auc": BinaryAUROC(thresholds=2000)}
        )
    if session.is_chief:
        kind = "clicks" if arguments.data else "synthetic clicks"
        print(f"test AUC {scores['auc']:.4f} after {session.examples} examples of {kind}")


if __name__ == "__main__":
    main()
