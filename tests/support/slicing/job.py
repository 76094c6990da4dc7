"""A job of one of the scripts, under `paceline run`."""

from pathlib import Path

import torch

from faults.job import Job


def assert_same(weights, expected):
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-9)


class SlicedJob(Job):
    script = str(Path(__file__).with_name("train.py"))

    def assert_ends_with(self, expected, workers=2):
        assert len(self.results) == workers
        for weights, _ in self.results.values():
            assert_same(weights, expected)
