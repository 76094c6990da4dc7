"""What a `Rendezvous` keeps from one operation to the next. Its one peer is played by a mock that asks for the same."""

from types import SimpleNamespace

import pytest
import torch

from paceline.hybrid.rendezvous import Rendezvous
from paceline.hybrid.sharded_weights import RowSplit, ShardedWeights


class Mirror:
    """Gives back what it is sent. After a `death`, waiting for a transfer that had started raises."""

    rank, device = 0, torch.device("cpu")

    def __init__(self):
        self.deaths = 0

    def all_to_all(self, outgoing, send, receive, ranks):
        return outgoing

    def start_all_to_all(self, outgoing, send, receive, ranks, purpose):
        deaths = self.deaths

        def wait():
            if self.deaths > deaths:
                raise ConnectionError
            return outgoing

        return wait


@pytest.fixture
def worker():
    groups, pieces = Mirror(), [torch.full((1, 2), float(number)) for number in range(3)]
    rows = dict.fromkeys(range(3), RowSplit((2, 2), {0: slice(0, 1), 1: slice(1, 2)}))
    weights = ShardedWeights(SimpleNamespace(groups=groups, rank=0, device=groups.device), (0, 1), pieces, rows)
    rendezvous = Rendezvous(groups, (0, 1), [(0,), (1,)], 3, weights, lambda name, layer, work: work())

    def fetch(index):
        return torch.cat(rendezvous.fetch([index], is_backward=False)[index]).unique().tolist()

    assert [fetch(index) for index in range(3)] == [[0], [1], [2]]
    rendezvous.finish()
    return SimpleNamespace(groups=groups, pieces=pieces, sums=weights.sums, rendezvous=rendezvous, fetch=fetch)


def test_weights_that_a_pass_prefetched_and_left_unused_do_not_reach_the_next(worker):
    worker.fetch(0)
    worker.rendezvous.finish()
    worker.pieces[1].data.fill_(7)
    assert worker.fetch(1) == [7]


def test_after_a_death_a_reset_forgets_the_weights_and_gradients_under_way(worker):
    worker.fetch(0)
    worker.rendezvous.add({2: torch.ones(2, 2)})
    worker.groups.deaths += 1
    with pytest.raises(ConnectionError):
        worker.rendezvous.add({1: torch.ones(2, 2)})
    worker.rendezvous.reset()
    worker.pieces[1].data.fill_(7)
    assert worker.fetch(1) == [7]
    worker.rendezvous.add({0: torch.ones(2, 2)})
    worker.rendezvous.finish()
    torch.testing.assert_close(worker.sums, {0: torch.full((1, 2), 2.0)})
