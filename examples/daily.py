"""One day of a recommender: a wide and deep model learns that day's clicks, and goes on from yesterday's checkpoint.

paceline run --workers 2 --servers 2 examples/daily.py --day 0
paceline run --workers 2 --servers 2 examples/daily.py --day 1
paceline export runs/daily runs/daily.safetensors --sparse
python examples/daily_predict.py runs/daily.safetensors runs/days/1/test.parquet

A day's folder has train-*.parquet and test.parquet, with the string columns of FIELDS and a column `click` of 0 or 1.
Without --data, the clicks are synthetic.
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
from paceline.hooks import Checkpoint

FIELDS, WIDTH = ("user", "item", "site", "city"), 8


def make_up_day(folder, day):
    """Each value has a hidden effect on the odds of a click. Every day some values are new, and some have gone."""
    effects = np.random.default_rng(0).normal(0, 1, (len(FIELDS), 100_003))
    random = np.random.default_rng([1, day])
    folder.mkdir(parents=True, exist_ok=True)
    for name, size in {"train-0": 40_000, "train-1": 24_000, "test": 10_000}.items():
        values = (random.random((len(FIELDS), size)) ** 4 * 5000).astype(np.int64)
        values += (values % 4 == 0) * 5000 * day
        odds = np.exp(np.take_along_axis(effects, values % effects.shape[1], 1).sum(0) - 1)
        columns = {field: np.char.add(f"{field}-", row.astype(str)) for field, row in zip(FIELDS, values, strict=True)}
        columns["click"] = (random.random(size) < odds / (1 + odds)).astype(np.int8)
        if not (path := folder / f"{name}.parquet").exists():
            pq.write_table(pa.table(columns), draft := folder / f"draft-{os.getpid()}")
            draft.replace(path)


def read(path):
    """All fields share the tables. Each field's number is added to its hashes, so that equal strings stay apart."""
    with pq.ParquetFile(path) as file:
        for batch in file.iter_batches(16_384):
            ids = torch.stack([paceline.hash_ids(batch[field].fill_null("")) for field in FIELDS], 1)
            yield ids + torch.arange(len(FIELDS)), np.array(batch["click"], np.float32)


class WideAndDeep(nn.Module):
    def __init__(self):
        super().__init__()
        limits = {"admit_after": 2, "ttl_steps": 100_000, "max_rows": 1_000_000}
        self.wide = paceline.EmbeddingBag(None, 1, mode="sum", init_std=0.0, **limits)
        self.deep = paceline.Embedding(None, WIDTH, init_std=0.01, **limits)
        self.hidden, self.out = nn.Linear(len(FIELDS) * WIDTH, 32), nn.Linear(32, 1)
        self.dropout = nn.Dropout(0.1)

    def forward(self, ids):
        hidden = self.dropout(F.relu(self.hidden(self.deep(ids).flatten(1))))
        return (self.wide(ids) + self.out(hidden))[:, 0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--day", type=int, default=0, help="the name of the day's folder")
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="your own days, in place of synthetic ones")
    parser.add_argument("--directory", default="runs/daily", help="where to save, and to go on from")
    arguments, _ = parser.parse_known_args()

    folder = (arguments.data or Path("runs/days")) / str(arguments.day)
    with paceline.Cluster.detect().chief_first():
        if not arguments.data:
            make_up_day(folder, arguments.day)
    if not ((train := sorted(folder.glob("train-*.parquet"))) and (test := list(folder.glob("test.parquet")))):
        raise SystemExit(f"{folder} lacks train-*.parquet or test.parquet. Give --data and --day a folder with both.")

    torch.manual_seed(0)
    net = WideAndDeep()
    optimizers = [
        paceline.optim.Ftrl(net.wide.parameters(), 0.1, l1=1e-4, initial_accumulator_value=1e-4),
        paceline.optim.RowwiseAdagrad(net.deep.parameters(), 0.05),
        torch.optim.AdamW([*net.hidden.parameters(), *net.out.parameters()], 0.003),
    ]
    loss, hooks = F.binary_cross_entropy_with_logits, [Checkpoint(every_steps=25, deltas=10)]
    with paceline.Session(net, optimizers, loss, directory=arguments.directory, hooks=hooks) as session:
        for ids, clicks in session.batches(paceline.Shards(train, read, batched=True), 512, resume=True):
            session.step(ids, clicks)
        scores = session.evaluate(paceline.Shards(test, read, batched=True), 8192, {"auc": BinaryAUROC()})
    if session.is_chief:
        kind = "clicks" if arguments.data else "synthetic clicks"
        print(f"day {arguments.day}: test AUC {scores['auc']:.4f} after {session.examples} examples of {kind}")


if __name__ == "__main__":
    main()
