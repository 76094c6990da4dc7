"""A script that catches an error of one slice or part loses none of those before it without being told."""

import pytest
import torch
from torch import nn

import paceline

pytestmark = pytest.mark.filterwarnings("error::paceline.PacelineWarning")
ROWS = torch.eye(4).repeat_interleave(2, 0)
WAYS = {
    "slices": ({"slices": 4}, lambda: ROWS),
    "accumulate": ({"accumulate": 4}, lambda: ROWS),
    "files": ({"accumulate": 4}, lambda: paceline.Shards([0], lambda _: ROWS)),
}


def train(way, failures, tries=1):
    """Each pair of examples moves its own weight. The third pair's backward pass fails so many times."""
    options, data = WAYS[way]
    model, failures = nn.Linear(4, 1, bias=False), [MemoryError] * failures
    nn.init.zeros_(model.weight)

    def fail(gradient):
        raise failures.pop()

    with paceline.Session(model, torch.optim.SGD(model.parameters(), 1.0), **options) as session:
        for rows in session.batches(data(), 8, shuffle=False):
            for _ in range(tries):
                outputs = model(rows)
                if failures and rows[:, 2].any():
                    outputs.register_hook(fail)
                try:
                    session.update(-outputs.mean())
                    break
                except MemoryError:
                    continue
    return model.weight.flatten().tolist()


@pytest.mark.parametrize("tries", [1, 2])
@pytest.mark.parametrize("way", WAYS)
def test_the_batch_comes_again_whole(way, tries):
    assert train(way, failures=1, tries=tries) == [0.25] * 4


@pytest.mark.parametrize("way", WAYS)
def test_an_error_that_comes_back_ends_in_a_warning_and_not_in_an_endless_loop(way):
    with pytest.warns(paceline.PacelineWarning, match="accumulated before it are lost too"):
        assert train(way, failures=100) == [0, 0, 0, 1]
