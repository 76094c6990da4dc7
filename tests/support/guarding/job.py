"""Runs the cases of `guarding.train` in one job, and checks each against plain PyTorch."""

import json
from pathlib import Path
from typing import NamedTuple

import torch

from faults.job import Job
from guarding.train import plain

LAYOUTS = {
    "two": ["--workers", "2"],
    "three": ["--workers", "3"],
    "sync": ["--workers", "2", "--servers", "1"],
    "shards": ["--workers", "4", "--strategy", "hybrid:shard_size=2"],
    "stages": ["--workers", "4", "--strategy", "hybrid:stages=2"],
    "split": ["--workers", "4", "--strategy", "hybrid:split=blocks.*.up,split_size=2"],
}


class Alerted(NamedTuple):
    kind: str
    worker: int
    step: int
    text: str


class GuardedJob(Job):
    script = str(Path(__file__).with_name("train.py"))

    def train(self, flags, cases):
        self.cases = cases
        return self.run(flags, cases=cases, timeout=400)

    def weights(self, name):
        return {int(path.name[7:]): torch.load(path)[0] for path in sorted((self.folder / name).glob("result-*"))}

    def alerts(self, name):
        """Those that the job has gained during this case."""
        names, seen = list(self.cases), []
        for each in names[max(names.index(name) - 1, 0) : names.index(name) + 1]:
            before, seen = seen, json.loads((self.folder / each / "alerts.json").read_text())
        return [Alerted(*alert) for alert in seen if alert not in before and alert[0] != "fault"]

    def assert_clean(self, name):
        expected, results = plain(self.cases[name]), self.weights(name)
        assert results
        for weights in results.values():
            torch.testing.assert_close(weights, expected, rtol=0, atol=1e-9)

    def assert_replicas_equal(self, name):
        first, *others = self.weights(name).values()
        assert others
        for weights in others:
            torch.testing.assert_close(weights, first, rtol=0, atol=0)
