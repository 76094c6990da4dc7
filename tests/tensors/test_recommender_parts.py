"""`paceline.optim` against Keras and a plain formula, and `hash_ids` against known hashes."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import paceline
from paceline.optim import Ftrl, RowwiseAdagrad

OPTIONS = {"l1": 0.3, "l2": 0.02, "lr_power": -0.4, "initial_accumulator_value": 0.2, "l2_shrinkage": 0.05, "beta": 0.7}
KERAS_NAMES = {
    "l1": "l1_regularization_strength",
    "l2": "l2_regularization_strength",
    "lr_power": "learning_rate_power",
}
KERAS_NAMES["l2_shrinkage"] = "l2_shrinkage_regularization_strength"


def gradients():
    return torch.randn(12, 5, 3, generator=torch.Generator().manual_seed(0)) * 0.3


def stepped(kind, *arguments, **options):
    weight = nn.Parameter(torch.linspace(-1, 1, 15).view(5, 3))
    optimizer = kind([weight], *arguments, **options)
    for weight.grad in gradients():
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["defaults", "all"])
def test_ftrl_equals_kerass(options, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    import keras

    variable = keras.Variable(np.linspace(-1, 1, 15, dtype=np.float32).reshape(5, 3))
    optimizer = keras.optimizers.Ftrl(0.5, **{KERAS_NAMES.get(name, name): value for name, value in options.items()})
    for gradient in gradients():
        optimizer.apply([keras.ops.convert_to_tensor(gradient.numpy())], [variable])
    expected = torch.tensor(variable.numpy())
    assert_close(stepped(Ftrl, 0.5, **options), expected)
    assert bool((expected == 0).any()) == bool(options)


def test_rowwise_adagrad_keeps_one_sum_for_each_row():
    weight, sums = torch.linspace(-1, 1, 15).view(5, 3), torch.zeros(5, 1)
    for gradient in gradients():
        sums += gradient.square().mean(1, keepdim=True)
        weight -= 0.1 * gradient / (sums.sqrt() + 1e-8)
    assert_close(stepped(RowwiseAdagrad, 0.1), weight)


@pytest.mark.parametrize("kind", [Ftrl, RowwiseAdagrad])
def test_a_sparse_gradient_moves_its_rows_as_a_dense_one_would_and_no_others(kind):
    weight = nn.Parameter(first := torch.linspace(-1, 1, 15).view(5, 3))
    optimizer, first = kind([weight], 0.1), first.clone()
    for gradient in gradients():
        weight.grad = torch.sparse_coo_tensor([[1, 3]], gradient[[1, 3]], (5, 3), check_invariants=True)
        optimizer.step()
    assert_close(weight[[1, 3]], stepped(kind, 0.1)[[1, 3]])
    assert torch.equal(weight[::2], first[::2])


@pytest.mark.parametrize("options", [{"lr": -1}, {"lr": 0.1, "l1": "1"}, {"lr": 0.1, "lr_power": 0.5}])
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(paceline.UsageError, match=f"{list(options)[-1]} of Ftrl"):
        Ftrl([nn.Parameter(torch.ones(1))], **options)


WORDS = ["", "a", "grüße", "a"]


@pytest.mark.parametrize(
    "strings",
    [
        WORDS,
        [word.encode() for word in WORDS],
        ["", b"a", "grüße", "a"],
        np.array(WORDS),
        pa.array(WORDS),
        pa.array(["x", *WORDS], pa.large_string())[1:],
        pa.chunked_array([WORDS[:1], WORDS[1:]]),
        pa.array(WORDS).dictionary_encode(),
        pa.array([word.encode() for word in WORDS]),
    ],
    ids=lambda strings: type(strings).__name__,
)
def test_hashes_are_the_same_from_any_container_and_in_every_release(strings):
    hashes = paceline.hash_ids(strings)
    assert hashes.dtype == torch.int64
    assert hashes.numpy().view(np.uint64).tolist() == [
        0x2D06800538D394C2,
        0xE6C632B61E964E1F,
        0x5746690366EBBCAD,
        0xE6C632B61E964E1F,
    ]


def test_hashes_keep_the_shape():
    assert [paceline.hash_ids(each).shape for each in ("a", [], [["a", "b"]])] == [(), (0,), (1, 2)]


@pytest.mark.parametrize(
    "strings", [[1, 2], ["a", None], [["a"], ["b", "c"]], pa.array(["a", None]), pa.array([[["a"]]])]
)
def test_other_input_is_refused_by_name(strings):
    with pytest.raises(paceline.DataError, match="takes strings or bytes"):
        paceline.hash_ids(strings)
