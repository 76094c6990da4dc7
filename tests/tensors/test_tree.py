"""Nested state comes back as it went in, and what cannot is refused by its path."""

import copy
import random
import warnings
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import msgspec
import numpy as np
import pytest
import safetensors.torch
import torch

from paceline.errors import PacelineError, UsageError
from paceline.tensors import tree


def through_safetensors(value):
    data, tensors = tree.flatten(value)
    return tree.unflatten(data, safetensors.torch.load(safetensors.torch.save(tensors)))


def through_blob(value):
    return tree.loads(tree.dumps(value))


@pytest.fixture(params=[through_safetensors, through_blob, tree.detach])
def trip(request):
    return request.param


PLAIN = [
    *(None, True, 0, -(2**63), 2**64 - 1, 2**64, -(2**63) - 1, -(7**99), 1.5, -0.0, 1 - 2j),
    *(float("inf"), float("nan"), "", "größe\n", "\udcff", b"\0", [], (), {}, {3}, frozenset({(1, 2)})),
    *(["tensor", "0"], {1: "a", (2, "b"): [None], None: 2**70, "é": ()}, OrderedDict(b=1, a=2)),
    *(Counter({30: 2}), deque([1, (2,)], maxlen=3), range(1, 2**70, 3), Path("a/b")),
    *(torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3])),
    *(np.float64(1.5), np.float32("nan"), np.int8(-3), np.bool_(True), np.str_(""), np.datetime64("2020-01")),
]


def test_plain_values_keep_their_exact_types(trip):
    assert repr(trip(PLAIN)) == repr(PLAIN)
    assert type(trip(defaultdict(list, a=[1]))) is dict


def test_tensors_of_any_dtype_and_shape(trip):
    base = torch.arange(24.0).reshape(2, 3, 4)
    dtypes = [torch.bool, torch.uint16, torch.int64, torch.bfloat16, torch.complex64, torch.complex128]
    for dtype in [*dtypes, torch.float8_e4m3fn, torch.float8_e5m2fnuz]:
        whole = base.to(dtype)
        views = [whole, whole[1], whole[0, 0, 1], whole[:0], whole.permute(2, 0, 1), whole[:1, 0, 1]]
        views += [whole[0, 0].expand(3, 4), torch.empty(0, 2, dtype=dtype)]
        for got, view in zip(trip(views), views, strict=True):
            assert (got.dtype, got.shape, got.tolist()) == (dtype, view.shape, view.tolist())
    wave = torch.tensor([1 + 2j])
    got = trip([wave, wave.conj(), wave.conj().imag, torch.nn.Parameter(torch.ones(1))])
    assert [tensor.item() for tensor in got] == [1 + 2j, 1 - 2j, -2, 1]
    assert not got[-1].requires_grad


def test_sparse_tensors_stay_as_coalesced_as_they_were(trip):
    loose = torch.sparse_coo_tensor([[2, 0, 2]], torch.ones(3, 2), (4, 2), check_invariants=True)
    for sparse in (loose, loose.coalesce(), torch.zeros(3).to_sparse()):
        got = trip(sparse)
        assert (got.is_coalesced(), got._nnz()) == (sparse.is_coalesced(), sparse._nnz())
        assert torch.equal(got.to_dense(), sparse.to_dense())


def test_arrays(trip):
    grid = np.arange(6).reshape(2, 3)
    arrays = [grid, grid.T, grid[:0], grid[:1, 1], grid.astype(">f4"), np.array(2.5), np.array(["a", "bc"])]
    arrays += [np.broadcast_to(1, (2, 2)), np.ones(2, [("a", "i2"), ("b", "f8", (2,))]), np.zeros(0)]
    for got, array in zip(trip(arrays), arrays, strict=True):
        np.testing.assert_array_equal(got, array, strict=True)
        assert type(got) is np.ndarray and got.flags.writeable


def test_real_state_resumes(trip):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    state = [model.state_dict(), optimizer.state_dict(), scheduler.state_dict()]
    got = trip(state)
    assert repr(got) == repr(state)
    assert got[0]._metadata == state[0]._metadata
    source, resumed = np.random.default_rng(1), np.random.default_rng(2)
    resumed.bit_generator.state = trip(source.bit_generator.state)
    assert resumed.random() == source.random()


def test_tied_tensors_stay_tied(trip):
    weight = torch.ones(2, 2)
    first, second, turned = trip([weight, weight.detach(), weight.T])
    assert first is second and first is not turned


def test_flatten_copies_no_tensor_that_it_need_not():
    buffer = torch.arange(8.0)
    _, tensors = tree.flatten([buffer[:4], buffer[4:]])
    assert [tensor.data_ptr() for tensor in tensors.values()] == [buffer.data_ptr(), buffer[4:].data_ptr()]


@pytest.mark.parametrize("make", [tree.detach, through_blob])
def test_copies_are_private(make):
    value = {"tensor": torch.zeros(2), "array": np.zeros(2), "list": [0], "sparse": torch.ones(2).to_sparse()}
    before = repr(value)
    got = make(value)
    got["tensor"].resize_(100).fill_(1)
    got["array"] += 1
    got["list"].append(1)
    got["sparse"].values().mul_(2)
    assert repr(value) == before


def test_gpu_tensors_arrive_on_the_cpu(trip):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert torch.equal(trip(torch.eye(2, device=device).T), torch.eye(2))


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (lambda: 0, "function"),
        (namedtuple("Point", "x")(1), "Point"),
        (np.array([None]), "Python objects"),
        (torch.empty(1, device="meta"), "meta"),
    ],
)
def test_other_values_are_refused_by_path_and_type(trip, value, named):
    with pytest.raises(UsageError, match=rf"\['state'\]\[1\]\['fn'\].*{named}"):
        trip({"state": [0, {"fn": value}]})


def test_nesting_is_bounded(trip):
    deep = torch.ones(1).to_sparse()
    for _ in range(tree.MAX_DEPTH - 1):
        deep = [deep]
    assert repr(trip(deep)) == repr(deep)
    deep.append(deep)
    with pytest.raises(UsageError, match="contains itself"):
        trip(deep)


def test_same():
    nan = float("nan")
    values = [nan, 1, "1", None, [1], (1,), [1, 2], {"a": nan}, {"a": 1}, {"b": 1}, np.array([nan, 1])]
    values += [np.array([nan, 2]), np.array(["a"]), torch.tensor([nan, 1]), torch.tensor([nan, 2])]
    values += [torch.ones(1), torch.ones(1, 1), torch.ones(1).double(), torch.ones(1).to_sparse()]
    for i, a in enumerate(values):
        assert [tree.same(a, b) for b in copy.deepcopy(values)] == [i == j for j in range(len(values))]


def test_sparse_indices_out_of_range_are_refused():
    data, tensors = tree.flatten(torch.ones(2).to_sparse())
    tensors["0"] = tensors["0"] + 100
    with pytest.raises(PacelineError):
        tree.unflatten(data, tensors)


def test_damaged_blobs_raise_only_our_errors():
    tensors = [torch.ones(2), torch.ones(1, dtype=torch.complex128), torch.eye(2).to_sparse(), np.ones(2)]
    blob, rng, refused = tree.dumps([PLAIN, tensors]), random.Random(0), 0
    for bad in (b"", blob[:-1], b"\x91" * 100_000, msgspec.msgpack.encode([["eval", "1"], {}])):
        with pytest.raises(PacelineError):
            tree.loads(bad)
    for _ in range(3000):
        data = bytearray(blob)
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            with warnings.catch_warnings(action="ignore"):
                tree.loads(bytes(data))
        except PacelineError:
            refused += 1
    assert refused > 1000
