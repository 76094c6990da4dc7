"""Reading the user's data: sources, order, slicing, prefetching and nested batches."""

import multiprocessing
import os
import random
import signal
import sqlite3
import subprocess
import sys
import threading
import traceback
from collections import Counter, namedtuple
from contextlib import nullcontext, suppress
from types import MappingProxyType

import numpy as np
import pytest
import torch
import xxhash
from torch.testing import assert_close
from torch.utils import data as td

from paceline.data import batch as nested
from paceline.data.order import order
from paceline.data.slicing import bounds
from paceline.data.sources import Exhausted, open_source
from paceline.errors import DataError, PacelineWarning, UsageError
from paceline.protocol.ledger import Span

X, Y = torch.arange(46.0).view(23, 2), torch.arange(23)
PAIRS = list(zip(X, Y, strict=True))


@pytest.fixture
def source():
    opened, children = [], set(multiprocessing.active_children())

    def make(data, batch_size=None, shuffle=None, seed=0, training=True, **options):
        opened.append(open_source(data, batch_size, shuffle=shuffle, seed=seed, training=training, **options))
        return opened[-1]

    yield make
    for each in opened * 2:
        each.close()
    assert not prefetch_threads()
    assert set(multiprocessing.active_children()) <= children


def prefetch_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("paceline-prefetch")]


def spans(source, epoch=0):
    starts = range(0, source.length, source.batch_size)
    return [Span(epoch, start, min(start + source.batch_size, source.length)) for start in starts]


def read(source, epoch=0, parts=1, prefetch=True):
    todo = spans(source, epoch)
    slices = [
        source.load(span, part, parts, todo[at + 1 : at + 9] if prefetch else ())
        for at, span in enumerate(todo)
        for part in range(parts)
    ]
    return [each.batch for each in slices if each]


def labels(source, epoch=0, parts=1):
    return torch.cat([batch[1] for batch in read(source, epoch, parts)]).tolist()


class Made(td.Dataset):
    def __init__(self, make, length=23):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def noise(index=0):
    return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])


def seed_all():
    random.seed(1)
    np.random.seed(1)
    torch.manual_seed(1)


def test_slices_match_tensor_split_and_never_hold_a_lone_example():
    for size in range(1, 30):
        for parts in range(1, 9):
            cuts = [list(range(*bounds(size, part, parts))) for part in range(parts)]
            expected = torch.arange(size).tensor_split(min(parts, max(1, size // 2)))
            assert cuts == [each.tolist() for each in expected] + [[]] * (parts - len(expected))
            assert size == 1 or 1 not in map(len, cuts)


KINDS = {
    "tensors": (X, Y),
    "numpy": (X.double().numpy(), Y.int().numpy()),
    "lists": (X, Y.tolist()),
    "examples": PAIRS,
    "numpy examples": list(zip(X.double().numpy(), Y.int().numpy(), strict=True)),
    "TensorDataset": td.TensorDataset(X, Y),
    "Subset": td.Subset(PAIRS, range(23)),
    "DataLoader": td.DataLoader(PAIRS, 5, shuffle=True),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_gives_the_batches_of_a_plain_loader(source, kind):
    for options in ({"shuffle": False}, {"shuffle": True, "training": False}):
        assert_close(read(source(KINDS[kind], 5, **options)), list(td.DataLoader(PAIRS, 5)))


@pytest.mark.parametrize("kind", KINDS)
def test_the_order_depends_on_seed_and_epoch_alone(source, kind):
    data = source(KINDS[kind], 5, seed=3)
    second = labels(data, 1, parts=3)
    assert sorted(second) == Y.tolist()
    assert second == labels(source(KINDS[kind], 5, seed=3), 1) == order(3, 1, 23).tolist()
    assert second != labels(data, 0)
    assert second != labels(source(KINDS[kind], 5, seed=4), 0)


RELEASED_ORDERS = {
    "shuffle": (
        td.RandomSampler(PAIRS),
        [2, 4, 7, 1, 20, 17, 9, 3, 11, 19, 13, 0, 18, 12, 16, 10, 6, 21, 15, 5, 14, 8, 22],
    ),
    "replacement": (td.RandomSampler(PAIRS, replacement=True, num_samples=9), [2, 20, 11, 10, 21, 1, 10, 13, 14]),
    "two passes": (
        td.RandomSampler(PAIRS, num_samples=27),
        [2, 4, 7, 1, 20, 17, 9, 3, 11, 19, 13, 0, 18, 12, 16, 10, 6, 21, 15, 5, 14, 8, 22, 13, 18, 7, 8],
    ),
    "subset": (td.SubsetRandomSampler([9, 2, 4, 22, -2, 0]), [21, 2, 0, 9, 4, 22]),
    "weighted": (td.WeightedRandomSampler(range(23), 9), [17, 17, 18, 7, 9, 22, 14, 11, 20]),
}


@pytest.mark.parametrize("kind", RELEASED_ORDERS)
def test_the_order_is_the_one_that_was_released(source, kind):
    sampler, recorded = RELEASED_ORDERS[kind]
    assert labels(source(td.DataLoader(PAIRS, 5, sampler=sampler), seed=3), 1) == recorded


def test_a_long_order_is_pytorchs_permutation_whichever_epoch_came_before(source):
    length = 1_200_000
    data = source(torch.arange(length), 8)
    seeds = [xxhash.xxh32_intdigest(f"order 0 {epoch}".encode()) for epoch in range(4)]
    expected = [torch.randperm(length, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
    for epoch, start in [(0, -16), (1, 0), (0, -8), (0, 8), (1, -8), (2, 0), (3, 0), (1, -8), (0, -8), (3, 16)]:
        start %= length
        assert torch.equal(data.load(Span(epoch, start, start + 8), 0, 1).batch, expected[epoch][start : start + 8])


LONG_EPOCHS = """
import numpy, psutil
from paceline.data.sources import open_source
from paceline.protocol.ledger import Span
length = 20_000_000
data = open_source(numpy.broadcast_to(1, length), 8, shuffle=True, seed=0, training=True)
before = psutil.Process().memory_info().rss
for epoch, start in [(0, 0), (1, 0), (0, length - 8), (1, 8), (2, 0), (3, 0)]:
    data.load(Span(epoch, start, start + 8), 0, 1)
print((int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024 - before) / length)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_the_order_takes_about_four_bytes_an_example_over_any_number_of_epochs():
    assert float(subprocess.check_output([sys.executable, "-c", LONG_EPOCHS], timeout=120)) < 5.5


def test_a_short_batch_goes_among_fewer_parts(source):
    slices = [source((X, Y), 5).load(Span(0, 0, 5), part, 4) for part in range(4)]
    assert [each and (each.size, each.parts) for each in slices] == [(3, 2), (2, 2), None, None]


def test_editing_a_batch_leaves_the_data_alone(source):
    tensor, array = torch.ones(4), np.ones(4, np.float32)
    for data in (source((tensor, array), 4, shuffle=False), source([(tensor, array)])):
        for _ in range(2):
            for column in data.load(Span(0, 0, data.batch_size), 0, 1).batch:
                assert column.tolist() == [1] * 4
                column.zero_()


def test_a_mapping_may_hold_a_memmap_and_strings(source, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(6.0))
    data = {"x": np.load(tmp_path / "x.npy", mmap_mode="r"), "name": list("abcdef")}
    (batch,) = read(source(data, 6, float_dtype=torch.bfloat16))
    assert batch["x"].dtype == torch.bfloat16
    assert ["abcdef"[int(x)] for x in batch["x"]] == batch["name"] != list("abcdef")


def test_getitems_collate_fn_and_drop_last_are_honoured(source):
    class Bulk(Made):
        def __getitems__(self, indices):
            return [-index for index in indices]

    loader = td.DataLoader(Bulk(None), 5, collate_fn=sum, drop_last=True)
    assert read(source(loader)) == list(loader)
    assert source(loader, training=False).length == 23


def test_stock_samplers_keep_their_meaning(source):
    def drawn(sampler, epoch=0, **options):
        return labels(source(td.DataLoader(PAIRS, 50, sampler=sampler), **options), epoch)

    weighted = td.WeightedRandomSampler([9, 1] + [0] * 21, 1000)
    seen = Counter(drawn(weighted))
    assert seen.total() == 1000 and set(seen) == {0, 1} and 850 < seen[0] < 950
    assert drawn(weighted) == drawn(weighted) != drawn(weighted, 1)
    assert drawn(weighted, training=False) == Y.tolist()
    assert sorted(drawn(td.WeightedRandomSampler([1] * 23, 23, replacement=False))) == Y.tolist()
    assert sorted(drawn(td.RandomSampler(PAIRS, num_samples=46))) == sorted(Y.tolist() * 2)
    assert len(set(drawn(td.RandomSampler(PAIRS, replacement=True)))) < 23
    assert sorted(drawn(td.SubsetRandomSampler([9, 2, 4]))) == [2, 4, 9]
    assert drawn(td.SubsetRandomSampler([9, 2, 4]), training=False) == drawn([9, 2, 4]) == [9, 2, 4]
    assert sorted(drawn(td.DistributedSampler(PAIRS, 4, 1))) == Y.tolist()
    assert drawn(td.DistributedSampler(PAIRS, 4, 1, shuffle=False)) == Y.tolist()


@pytest.mark.parametrize(
    ("data", "options", "error", "words"),
    [
        ((X, Y), {}, UsageError, "needs a batch_size"),
        (PAIRS, {}, UsageError, "single examples"),
        *[((X, Y), {"batch_size": bad}, UsageError, "batch_size is") for bad in (0, -1, 2.5, "4", True)],
        ((X, Y), {"batch_size": 4, "shuffle": "no"}, UsageError, "shuffle is"),
        ((X, Y[:5]), {"batch_size": 4}, DataError, "23, 5"),
        ((X, 3), {"batch_size": 4}, DataError, "without rows"),
        ([X, Y], {"batch_size": 4}, UsageError, "as a tuple"),
        ([], {"batch_size": 4}, DataError, "no examples"),
        ("train.csv", {"batch_size": 4}, UsageError, "train.csv"),
        (None, {}, UsageError, "NoneType"),
        ((batch for batch in PAIRS), {}, UsageError, "generator object"),
        (lambda: PAIRS, {"batch_size": 4}, UsageError, "Leave batch_size out"),
        (lambda: PAIRS, {"shuffle": True}, UsageError, "ready batches"),
        (td.DataLoader(PAIRS, 5), {"batch_size": 4}, UsageError, "batch_size=5"),
        (td.DataLoader(PAIRS, 50, drop_last=True), {}, DataError, "drop_last"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(source, data, options, error, words):
    with pytest.raises(error, match=words):
        source(data, **options)


def test_augmentation_repeats_for_a_slice_and_spares_the_global_generators(source):
    seed_all()
    expected = noise()
    seed_all()
    inline = source(Made(noise), 6)
    processes = source(td.DataLoader(Made(noise), 6, shuffle=True, num_workers=2))
    assert inline.fingerprint(0) == processes.fingerprint(0)
    batches = read(inline, 0, parts=2) + read(inline, 1, parts=2)
    assert not prefetch_threads()
    assert torch.cat(batches).unique().numel() == 2 * 23 * 3
    assert_close(read(processes, 0, parts=2) + read(processes, 1, parts=2, prefetch=False), batches)
    source(lambda: [noise()]).load(Span(0, 0, 1), 0, 1)
    assert_close(noise(), expected)


def draw_or_give_up():
    with suppress(BaseException):
        return np.random.rand()
    return -1.0


@pytest.mark.parametrize(
    "draw",
    [
        random.random,
        lambda: float(random.randrange(1000)),
        np.random.rand,
        np.random.randn,
        lambda: float(np.random.choice(1000)),
        lambda: float(np.random.permutation(1000)[0]),
        lambda: torch.rand(()).item(),
        draw_or_give_up,
    ],
)
def test_a_draw_in_one_late_example_repeats_and_spares_the_global_generators(source, draw):
    np.random.set_bit_generator(np.random.MT19937())
    seed_all()
    expected = [np.random.randn(), np.random.randn(), *noise().tolist()]
    seed_all()
    first = np.random.randn()  # NumPy keeps the second of each pair.
    data = Made(lambda index: draw() if index == 12 else 0.0)
    assert_close(read(source(data, 5, shuffle=False)), read(source(data, 5, shuffle=False), prefetch=False))
    assert [first, np.random.randn(), *noise().tolist()] == expected


def test_the_script_may_draw_while_the_thread_loads(source):
    loading, drawn = threading.Event(), threading.Event()

    def load(index):
        if index == 5:
            loading.set()
            assert drawn.wait(60)
            np.random.rand(), random.random()
        return index

    seed_all()
    expected = [noise(), noise()]
    seed_all()
    data = source(Made(load), 5, shuffle=False)
    data.load(Span(0, 0, 5), 0, 1, [Span(0, 5, 10)])
    assert loading.wait(60)
    during = noise()
    drawn.set()
    assert data.load(Span(0, 5, 10), 0, 1).batch.tolist() == [5, 6, 7, 8, 9]
    assert_close([during, noise()], expected)


def test_a_prefetched_span_is_loaded_once_on_the_named_thread(source):
    readers = []
    data = Made(lambda index: readers.append(threading.current_thread().name) or index)
    assert torch.cat(read(source(data, 5, shuffle=False))).tolist() == Y.tolist()
    assert readers == ["MainThread"] * 5 + ["paceline-prefetch_0"] * 18
    assert not multiprocessing.active_children()


def test_a_dataset_that_is_mostly_python_leaves_the_thread(source, monkeypatch):
    def tokenize(index):
        readers.append(threading.current_thread().name)
        return len([word.lower() for word in ["word"] * 5000]) + index

    readers = []
    monkeypatch.setattr("paceline.data.prefetch.perf_counter", lambda: 0.0)
    assert torch.cat(read(source(Made(tokenize), 2, shuffle=False))).tolist() == (Y + 5000).tolist()
    assert readers[-12:] == ["MainThread"] * 12


def test_a_dataset_that_is_bound_to_its_thread_works(source):
    database = sqlite3.connect(":memory:")
    data = Made(lambda index: database.execute("select ?", (index,)).fetchone()[0])
    assert torch.cat(read(source(data, 5, shuffle=False))).tolist() == Y.tolist()
    database.close()


def corrupt_at_seven(index):
    if index == 7:
        raise KeyError("corrupt")
    return index


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_in_prefetching_waits_until_the_span_is_asked_for(source, workers):
    data = source(td.DataLoader(Made(corrupt_at_seven), 5, num_workers=workers))
    good, bad, later, *_ = spans(data)
    assert data.load(good, 0, 1, [bad, later]).batch.tolist() == [0, 1, 2, 3, 4]
    assert data.load(later, 0, 1, [bad]).batch.tolist() == [10, 11, 12, 13, 14]
    with pytest.raises(KeyError, match="corrupt") as caught:
        data.load(bad, 0, 1)
    assert "corrupt_at_seven" in "".join(traceback.format_exception(caught.value))
    assert data.load(good, 0, 1).batch.tolist() == [0, 1, 2, 3, 4]


def test_loader_processes_outlive_unused_prefetches_and_epochs(source):
    def start(_):
        td.get_worker_info().dataset.make = lambda index: (os.getpid(), index)

    data = source(td.DataLoader(Made(None), 5, num_workers=2, worker_init_fn=start))
    assert data.fingerprint(0)
    every, chance, pids = spans(data, 0) + spans(data, 1), random.Random(0), set()
    for span in chance.choices(every, k=40):
        pid, index = data.load(span, 0, 1, chance.choices(every, k=chance.randrange(9))).batch
        assert index.tolist() == list(range(span.start, span.stop))
        pids.update(pid.tolist())
    assert len(pids) == 2 and os.getpid() not in pids


def test_the_death_of_a_loader_process_is_raised(source):
    data = Made(lambda index: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        source(td.DataLoader(data, 5, num_workers=1)).load(Span(0, 0, 5), 0, 1)


def test_fingerprints_tell_data_apart(source):
    def mark(data):
        return source(data, 5).fingerprint(0)

    assert mark((X, Y)) == mark((X.clone(), Y)) != mark((X + 1, Y))
    assert mark(PAIRS) == mark(list(PAIRS)) != mark(PAIRS[::-1])
    own = np.random.default_rng()
    assert mark(Made(lambda index: own.random())) == "23"


class Stream(td.IterableDataset):
    def __iter__(self):
        return (PAIRS[index] for index in torch.randperm(23))


@pytest.mark.parametrize("workers", [0, 1])
def test_workers_cut_the_same_ready_batches(source, workers):
    loader = td.DataLoader(Stream(), 8, num_workers=workers, persistent_workers=bool(workers))
    with pytest.warns(PacelineWarning, match="persistent_workers") if workers else nullcontext():
        copies, seen = [source(loader), source(loader)], []
    copies[1].fingerprint(5)
    for position in range(3):
        for part, each in enumerate(copies):
            torch.rand(part + 1)
            seen += each.load(Span(0, position, position + 1), part, 2).batch[1].tolist()
    assert sorted(seen) == Y.tolist()
    assert copies[0].fingerprint(0) == copies[1].fingerprint(0) != copies[1].fingerprint(1)
    with pytest.raises(Exhausted) as caught:
        copies[0].load(Span(0, 7, 8), 0, 2)
    assert caught.value.count == 3


def test_a_recent_ready_batch_is_kept_and_an_old_one_is_read_again(source):
    starts = []

    def batches():
        starts.append(1)
        buffer = np.zeros(4)
        for _ in range(20):
            buffer[:] = np.random.rand(4)
            yield buffer

    data = source(batches)
    data.fingerprint(0)
    first = [data.load(Span(0, at, at + 1), 0, 1).batch for at in range(20)]
    assert torch.cat(first).unique().numel() == 80
    assert_close(data.load(Span(0, 18, 19), 1, 2).batch, first[18][2:])
    assert len(starts) == 1
    assert_close(data.load(Span(0, 3, 4), 0, 1).batch, first[3])
    assert len(starts) == 2


def test_ready_batches_that_are_empty_fail_or_change_say_so(source):
    with pytest.raises(DataError, match="no batches"):
        source([]).fingerprint(0)
    failing = source(lambda: (torch.tensor([corrupt_at_seven(index)]) for index in range(9)))
    for _ in range(2):
        with pytest.raises(KeyError):
            failing.load(Span(0, 8, 9), 0, 1)
    own = np.random.default_rng(0)
    changing = source(lambda: own.random((9, 2)))
    changing.load(Span(0, 8, 9), 0, 1)
    with pytest.warns(PacelineWarning, match="another batch"):
        changing.load(Span(0, 0, 1), 0, 1)


@pytest.mark.slow
def test_tf_data_becomes_tensors(source):
    tf = pytest.importorskip("tensorflow")
    data = source(tf.data.Dataset.from_tensor_slices(({"x": X.double().numpy()}, Y.int().numpy())).batch(8))
    assert data.fingerprint(0) != source(tf.data.Dataset.range(9).batch(8)).fingerprint(0)
    assert_close(data.load(Span(0, 1, 2), 1, 2).batch, ({"x": X[12:16]}, Y[12:16]))


def test_count_and_unpack():
    assert nested.count(torch.ones(7), Y) == nested.count({"scale": torch.ones(()), "x": X}) == 23
    assert nested.count(("a", "b", "c")) == nested.count({"ids": [[1], [2, 3], [4]]}) == 3
    with pytest.raises(DataError, match="batch axis"):
        nested.count((1.0, None))
    assert nested.unpack([X, Y]) == (X, Y)
    assert nested.unpack((X,)) == nested.unpack(X) == (X, None)
    assert nested.unpack(["a", "b"]) == (["a", "b"], None)
    with pytest.raises(DataError, match="pair"):
        nested.unpack((X, Y, Y))


def test_cut_and_join_keep_containers_and_pass_other_leaves_whole():
    Row = namedtuple("Row", "x names")
    whole = Row(MappingProxyType({"x": X[:4], "none": None}), list("abcd"))
    joined = nested.join([nested.cut(whole, 0, 3, 4), nested.cut(whole, 3, 4, 4)])
    assert type(joined.x) is MappingProxyType and joined.names == whole.names
    assert_close(dict(joined.x), dict(whole.x))
    assert_close(nested.cut([X[:2], Y], 1, 2, 2), [X[1:2], Y])
    ragged = [torch.ones(length) for length in (2, 4, 5, 7)]
    assert_close(nested.cut((ragged, Y[:4]), 2, 4, 4), (ragged[2:], Y[2:4]))
    assert_close(nested.cut(X.to_sparse(), 2, 4, 23).to_dense(), X[2:4])
    joined = nested.join([(torch.tensor(1.0), torch.ones(1, 2)), (torch.tensor(2.0), torch.ones(1, 3))])
    assert_close(joined, (torch.tensor(1.5), [torch.ones(1, 2), torch.ones(1, 3)]))


def test_containers_of_transformers_keep_their_types():
    transformers = pytest.importorskip("transformers")
    encoding = transformers.BatchEncoding({"input_ids": X})
    part = nested.cut(encoding, 0, 2, 23)
    assert type(part) is type(encoding) and len(part.input_ids) == 2 and len(encoding.input_ids) == 23
    from transformers.modeling_outputs import CausalLMOutput

    weight = torch.ones((), requires_grad=True)
    output = CausalLMOutput(loss=weight * 2, logits=X * weight)
    joined = nested.join([nested.detach(output)] * 2)
    assert_close((joined.loss, joined["logits"]), (torch.tensor(2.0), torch.cat([X, X])))
    assert output.loss.requires_grad and not any(each.requires_grad for each in nested.tensors(joined))


@pytest.mark.filterwarnings("error")
def test_to_device_converts_numpy_and_leaves_tensors_alone():
    arrays = (np.arange(3.0)[::-1], np.broadcast_to(np.int32(1), 2), np.ones(1, ">f4"), np.float64(2))
    expected = (torch.tensor([2, 1, 0]).half(), torch.tensor([1, 1]), torch.ones(1), torch.tensor(2).half())
    assert_close(nested.to_device(arrays, "cpu", torch.float16), expected)
    same = (X.double(), Y.int(), np.array(["a"]))
    assert nested.to_device(same, torch.device("cpu"), torch.float32) is same
    assert nested.to_device({"x": X}, "meta", torch.float32)["x"].is_meta


def test_digest_follows_values_not_addresses():
    def make():
        return {"x": X.bfloat16().t(), "y": X[:1, 0], "o": np.array([[1], "b"], object), "f": object()}

    kept = make()
    assert nested.digest(kept) == nested.digest(make())
    different = [X, X.t(), X.view(2, 23), X.double(), X[:0], X[0, 0], ["ab", "c"], ["a", "bc"], {"a": X}]
    assert len(set(map(nested.digest, different))) == len(different)
