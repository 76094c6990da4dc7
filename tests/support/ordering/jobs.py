"""Runs the counting model: under `paceline run`, or in this process."""

from pathlib import Path

import paceline
from faults.job import Job
from ordering.cases import EXAMPLES, Counting, Net


class OrderedJob(Job):
    script = str(Path(__file__).with_name("train.py"))

    def assert_each_was_used(self, times):
        assert self.results
        for weights, _ in self.results.values():
            assert weights["uses"].tolist() == [times] * EXAMPLES


def train(data, batch_size=None, *, epochs=1, stop=None, **options):
    """The weights, and the slices that it trained on."""
    model, slices = Net(), []
    hooks = [paceline.hooks.StopAtStep(stop)] if stop else []
    with paceline.Session(model, Counting(model), hooks=hooks, **options) as session:
        for batch in session.batches(data, batch_size, epochs=epochs):
            slices.append(batch)
            session.update(model(batch))
    return model.state_dict(), slices


def ids(slices):
    return [index for batch in slices for index in batch["id"].tolist()]
