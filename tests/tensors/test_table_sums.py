"""The quick sums of rows, against PyTorch's own."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import paceline
from paceline.tensors.row_sums import bags, sum_sparse
from paceline.tensors.rules import sparse

IDS = torch.tensor([3, 3, 0, 5, 1, 1, 1, 1, 6, 3, 0, 1])
LAYOUTS = {
    "matrix": (IDS.view(4, 3).T, None, False),
    "offsets": (IDS, torch.tensor([0, 0, 4, 8, 12]), False),
    "with the end": (IDS, torch.tensor([0, 4, 4, 8, 12]), True),
    "only padding": (IDS[4:8], torch.tensor([0, 1]), False),
    "nothing": (IDS[:0], torch.tensor([0, 0]), False),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("padding", [None, 1])
@pytest.mark.parametrize("mode", ["sum", "mean", "weighted", "learnt"])
def test_bags_have_the_values_and_gradients_of_pytorchs(layout, padding, mode):
    ids, offsets, has_end = LAYOUTS[layout]
    rows = torch.randn(8, 5, requires_grad=True)
    weights = torch.rand(ids.shape, requires_grad=mode == "learnt") if mode in ("weighted", "learnt") else None
    options = {"mode": "mean" if mode == "mean" else "sum", "per_sample_weights": weights}
    options |= {"padding_idx": padding, "include_last_offset": has_end}
    ours, theirs = (bag(ids, rows, offsets, **options) for bag in (bags, F.embedding_bag))
    leaves, gradient = [rows, weights] if mode == "learnt" else [rows], torch.randn_like(theirs)
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours, leaves, gradient), torch.autograd.grad(theirs, leaves, gradient))


@pytest.mark.parametrize("ids", [([0, 2, 7], [], [2, 3]), ([], [])])
def test_sparse_gradients_add_up_by_their_shares(ids):
    terms = [
        (sparse(torch.tensor([some], dtype=torch.int64), torch.randn(len(some), 3), (8, 3)), 0.25 * number)
        for number, some in enumerate(ids, 1)
    ]
    total = sparse(*sum_sparse(terms), (8, 3), checked=True)
    assert_close(total.to_dense(), sum(gradient.to_dense() * share for gradient, share in terms))


@pytest.mark.parametrize("rows", [9, 2**60])
def test_distinct_ids_are_those_of_torch_unique(rows):
    ids = torch.randint(rows, (30,)).repeat(2).view(20, 3)
    assert_close(paceline.Embedding(rows, 1).distinct(ids), ids.unique(return_inverse=True))
