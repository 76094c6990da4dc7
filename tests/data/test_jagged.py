"""Jagged features are cut by example, in every form and from every source, and train as in plain PyTorch."""

import os
import signal
import warnings
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
import xxhash
from torch import nn
from torch.testing import assert_close

import paceline
from paceline import DataError, Jagged, PacelineWarning, Session, Shards
from paceline.data.batch import sampled_digest, to_tensors
from paceline.data.layout import Cutter
from paceline.hybrid.wire import ValueCodec
from slicing.oracle import cut, hashed

IDS, BATCH = 100, 8


class Example(NamedTuple):
    items: list[int]
    weights: list[float]
    tags: list[int]
    dense: float
    label: float


def draw_lengths(random, size, kind):
    if kind == "chance":  # As many values as examples.
        return random.multinomial(size, np.ones(size) / size)
    if kind == "last":
        return np.array([0] * (size - 1) + [size])
    return random.integers(*{"any": (0, 6), "sparse": (0, 2), "empty": (0, 1), "single": (1, 2)}[kind], size)


def draw(random, size, items="any", tags="any"):
    def ids(count):
        return random.integers(0, IDS, count).tolist()

    lengths = zip(draw_lengths(random, size, items), draw_lengths(random, size, tags), strict=True)
    return [Example(ids(m), random.random(m).tolist(), ids(n), *random.normal(size=2).tolist()) for m, n in lengths]


def draw_batches(seed, first):
    """Every kind of lengths comes in each feature, and the last batch has one example."""
    random, kinds = np.random.default_rng(seed), ["chance", "last", "sparse", "empty", "single", "any"]
    pairs = [(first, first), *zip(random.permutation(kinds), random.permutation(kinds), strict=True), ("chance",) * 2]
    return [*(draw(random, BATCH, *pair) for pair in pairs), draw(random, 1)]


def column(examples, name):
    return [getattr(example, name) for example in examples]


def flat(examples, name):
    return torch.tensor([*chain(*column(examples, name))], dtype=torch.double if name == "weights" else torch.long)


def lengths(examples, name):
    return torch.tensor([len(bag) for bag in column(examples, name)])


def splits(examples, name):
    return torch.tensor([0, *accumulate(map(len, column(examples, name)))])


def numbers(examples, name):
    return torch.tensor(column(examples, name), dtype=torch.double)


def as_offsets(e):
    items = flat(e, "items"), splits(e, "items")[:-1], flat(e, "weights")
    return items, (flat(e, "tags"), splits(e, "tags")[:-1]), numbers(e, "dense")


def as_lengths(e):
    """In one flat tuple of NumPy arrays."""
    parts = flat(e, "items"), flat(e, "weights"), lengths(e, "items"), flat(e, "tags"), lengths(e, "tags").int()
    return tuple(part.numpy() for part in (*parts, numbers(e, "dense")))


def as_dict(e):
    """With each index before its values, and with the last offset."""
    parts = {"io": splits(e, "items"), "i": flat(e, "items"), "to": splits(e, "tags").int(), "t": flat(e, "tags").int()}
    return parts | {"w": flat(e, "weights"), "dense": numbers(e, "dense")}


def as_jagged(e):
    items = Jagged(flat(e, "items"), offsets=splits(e, "items")[:-1], weights=flat(e, "weights"))
    return items, Jagged(flat(e, "tags").numpy(), lengths=lengths(e, "tags")), numbers(e, "dense")


def as_nested(e):
    nested, shared = torch.nested.nested_tensor_from_jagged, splits(e, "items")
    tags = nested(flat(e, "tags"), splits(e, "tags"))
    return nested(flat(e, "items"), shared), nested(flat(e, "weights"), shared), tags, numbers(e, "dense")


def as_arrow(e):
    def lists(name, kind):
        whole = pa.array([[1, 2], *column(e, name), [3]], kind)
        return pa.chunked_array([whole[1:2], whole[2:-1]]) if name == "tags" else whole[1:-1]

    kinds = {"items": pa.list_(pa.int16()), "weights": pa.list_(pa.float64()), "tags": pa.large_list(pa.uint64())}
    return {name: lists(name, kind) for name, kind in kinds.items()} | {"dense": pa.array(column(e, "dense"))}


def from_nested(items, weights, tags, dense):
    assert items.shape == weights.shape
    return (items, None, weights), (tags,), dense


def from_columns(items, weights, tags, dense):
    """Ready batches bring Arrow columns, and `Shards` what it has made of them."""
    return (Jagged(items), None, Jagged(weights)), (Jagged(tags),), torch.tensor(np.asarray(dense))


# How to make the inputs, and how the model makes its bags' arguments of them.
FORMS = {
    "offsets": (as_offsets, lambda *parts: parts),
    "lengths": (as_lengths, lambda i, w, m, t, n, dense: ((i, m.cumsum(0) - m, w), (t, n.cumsum(0) - n), dense)),
    "dict": (as_dict, lambda io, i, to, t, w, dense: ((i, io[:-1], w), (t, to[:-1]), dense)),
    "jagged": (as_jagged, lambda items, tags, dense: ((items,), (tags.values, tags.offsets), dense)),
    "nested": (as_nested, from_nested),
    "arrow": (as_arrow, from_columns),
}
TYPED = ("jagged", "nested", "arrow")


class Net(nn.Module):
    def __init__(self, form):
        super().__init__()
        torch.manual_seed(0)
        self.items, self.tags = nn.EmbeddingBag(IDS, 2, mode="sum"), nn.EmbeddingBag(IDS, 2)
        self.top, self.form, self.sizes = nn.Linear(5, 1), form, []
        self.double()

    def forward(self, *args, **kwargs):
        items, tags, dense = FORMS[self.form][1](*args, **kwargs)
        self.sizes.append(len(dense))
        return self.top(torch.cat([self.items(*items), self.tags(*tags), dense[:, None]], 1).tanh())[:, 0]


def session_for(form, **options):
    net = Net(form)
    return Session(net, torch.optim.SGD(net.parameters(), 0.2), F.mse_loss, **options)


def ready(form, batches):
    return [(FORMS[form][0](examples), numbers(examples, "label")) for examples in batches]


def plain(batches):
    net = Net("offsets")
    optimizer = torch.optim.SGD(net.parameters(), 0.2)
    for examples in batches:
        optimizer.zero_grad()
        F.mse_loss(net(*as_offsets(examples)), numbers(examples, "label")).backward()
        optimizer.step()
    return net


def train(form, data, batch_size=None, **options):
    """The model, the labels of each turn of the loop, and the warnings."""
    labels = []
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        with session_for(form, **options) as session:
            for inputs, targets in session.batches(data, batch_size):
                labels.append(targets.tolist())
                session.step(inputs, targets)
    return session.model, labels, " ".join(str(each.message) for each in said if each.category is PacelineWarning)


def by_label(labels, examples):
    known = {example.label: example for example in examples}
    return [[known[label] for label in some] for some in labels]


SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("way", ["slices", "accumulate", "micro_batches"])
@pytest.mark.parametrize("first", ["any", "chance"])
@pytest.mark.parametrize("form", FORMS)
def test_ready_batches_train_as_in_plain_pytorch(form, first, way, seed):
    batches = draw_batches(seed, first)
    net, _, said = train(form, ready(form, batches), **{way: 3})
    assert_close(net.state_dict(), plain(batches).state_dict())
    if form in TYPED:
        assert not said and max(net.sizes) == 3


@pytest.mark.parametrize("form", FORMS)
def test_slices_are_cut_again_into_micro_batches(form):
    random = np.random.default_rng(1)
    batches = [[e._replace(tags=[*e.items, 50]) for e in draw(random, 16)] for _ in range(3)]
    net, _, said = train(form, ready(form, batches), slices=2, micro_batches=2)
    assert_close(net.state_dict(), plain(batches).state_dict())
    assert not said and net.sizes == [4] * 12


@pytest.mark.parametrize("form", ["offsets", "lengths", "dict"])
def test_whether_plain_bags_are_cut_does_not_depend_on_the_batches_that_a_worker_has_seen(form):
    batches = [*ready(form, draw_batches(5, "any")[:-1]), *ready(form, [draw(np.random.default_rng(1), BATCH)])]
    cutter = Cutter("")
    in_turn = [cutter.obstacle(batch, BATCH) is None for batch in batches]
    assert in_turn == [Cutter("").obstacle(batch, BATCH) is None for batch in batches]
    assert in_turn[-2:] == [False, True]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("form", ["offsets", "lengths", "dict"])
def test_a_first_batch_of_plain_bags_is_cut_rightly_or_not_at_all(form, seed):
    random, cuts = np.random.default_rng(seed), 0
    for _ in range(150):
        size, kinds = int(random.integers(2, 7)), random.choice(["any", "any", "chance", "sparse", "single"], 2)
        examples, cutter = draw(random, size, *kinds), Cutter("")
        whole, expected = to_tensors(ready(form, [examples, examples[1:]]), torch.double)
        if cutter.obstacle(whole, size) is None:
            assert_close(cutter.cut(whole, 1, size, size), expected)
            cuts += 1
    assert cuts > 10


def test_a_batch_of_one_does_not_keep_later_bags_whole():
    random = np.random.default_rng(0)
    net, _, said = train("offsets", ready("offsets", [draw(random, 1), draw(random, BATCH)]), slices=2)
    assert not said and net.sizes == [1, 4, 4]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("shuffle_buffer", [0, 20])
@pytest.mark.parametrize("form", FORMS)
def test_shards_are_split_joined_and_shuffled_by_example(form, shuffle_buffer, seed):
    random = np.random.default_rng(100 + seed)
    files = [[draw(random, 5, "chance", "chance"), draw(random, 13), *draw_batches(seed, "last")], [draw(random, 17)]]
    shards = Shards([0, 1], lambda file: iter(ready(form, files[file])), batched=True, shuffle_buffer=shuffle_buffer)
    net, labels, said = train(form, shards, 7)
    examples = [*chain(*files[0], *files[1])]
    assert not said and sorted(chain(*labels)) == sorted(column(examples, "label"))
    assert_close(net.state_dict(), plain(by_label(labels, examples)).state_dict())


@pytest.mark.parametrize("form", ["jagged", "nested"])
def test_jagged_features_may_be_among_arrays(form):
    examples = draw(np.random.default_rng(0), 20)
    net, labels, _ = train(form, ready(form, [examples])[0], BATCH)
    assert_close(net.state_dict(), plain(by_label(labels, examples)).state_dict())


@pytest.mark.parametrize("source", ["ready", "shards"])
@pytest.mark.parametrize("form", FORMS)
def test_evaluation_and_prediction_see_each_example_once(form, source):
    batches = draw_batches(2, "any")
    examples, data = [*chain(*batches)], ready(form, batches)
    expected = Net("offsets")(*as_offsets(examples)).detach()

    def arguments(data):
        return (data,) if source == "ready" else (Shards([0], lambda _: iter(data), batched=True), 5)

    with session_for(form) as session:
        loss = session.evaluate(*arguments(data))["loss"]
        assert_close(torch.stack([*session.predict(*arguments([(inputs,) for inputs, _ in data]))]), expected)
    assert loss == pytest.approx(F.mse_loss(expected, numbers(examples, "label")).item(), rel=1e-9)


@pytest.mark.parametrize(("form", "source"), [("arrow", "ready"), ("arrow", "shards"), ("offsets", "shards")])
def test_a_run_resumes_in_the_middle_of_an_epoch(form, source, tmp_path):
    batches = draw_batches(3, "any")
    data = ready(form, batches)
    arguments = (data,) if source == "ready" else (Shards([0], lambda _: iter(data), batched=True), 6)
    options = {"directory": tmp_path} | ({"slices": 2} if source == "ready" else {})
    before = train(form, *arguments, hooks=[paceline.hooks.StopAtStep(3)], **options)[1]
    net, after, _ = train(form, *arguments, **options)
    examples = [*chain(*batches)]
    assert before and after and [*chain(*before, *after)] == column(examples, "label")
    expected = plain(batches if source == "ready" else by_label(before + after, examples))
    assert_close(net.state_dict(), expected.state_dict())


def test_a_loss_over_the_values_of_jagged_targets_is_weighted_by_them():
    examples = draw(np.random.default_rng(0), BATCH)
    ids, targets = (Jagged(flat(examples, name), lengths=lengths(examples, "items")) for name in ("items", "weights"))
    net, twin = (nn.Embedding.from_pretrained(torch.ones(IDS, 1).double(), freeze=False) for _ in range(2))
    net.register_forward_pre_hook(lambda _, given: given[0].values)
    optimizer = torch.optim.SGD(net.parameters(), 1.0)
    with Session(net, optimizer, lambda out, wanted: F.mse_loss(out[:, 0], wanted.values), slices=3) as session:
        for inputs, wanted in session.batches([(ids, targets)]):
            session.step(inputs, wanted)
    F.mse_loss(twin(ids.values)[:, 0], targets.values).backward()
    assert_close(net.weight, twin.weight - twin.weight.grad)


T = torch.tensor
VALUES, LENGTHS, LABELS = torch.arange(10, 20), T([1, 3, 2, 4]), torch.ones(4)


@pytest.mark.parametrize(
    ("batch", "may_cut"),
    [
        (((VALUES, LENGTHS), LABELS), True),
        ((T([1, 0, 1, 1]), VALUES, T([0, 1, 4, 6])), True),
        (((VALUES, LENGTHS, T([5, 6, 7, 8]), T([1, 1, 1, 1])), LABELS), True),
        ({"ids": VALUES, "offsets": T([0, 1, 2, 3]), "y": LABELS}, True),
        (((VALUES, T([0, 1, 2, 3])), LABELS), False),  # Shared candidates, and the first users.
        (((VALUES % 4, T([0, 1, 4, 6, 10]), torch.ones(4, 3)), LABELS), False),  # A graph.
        ((VALUES, LENGTHS), False),  # Inputs and targets.
        ((torch.ones(4, 3), (VALUES, LENGTHS)), False),
        (((VALUES, LENGTHS, VALUES), LABELS), False),
        (((VALUES, LENGTHS, T([4, 2, 3, 1])), LABELS), False),
        (((VALUES, LENGTHS, VALUES, LENGTHS.flip(0), torch.ones(10)), LABELS), False),
        (((VALUES, LENGTHS, T([5, 6, 7, 8]), T([2, 0, 1, 1])), LABELS), False),
        (((VALUES, T([0, 1, 4, 10])),), False),
        (((VALUES[:1], T([0, 1, 0, 0])), LABELS), False),
        (((VALUES[:4], T([0, 0, 0, 0])), LABELS), False),
        (((Jagged(VALUES, lengths=LENGTHS), torch.ones(10)), LABELS), False),
        (((Jagged(VALUES, lengths=LENGTHS), 10), LABELS), False),
        ((Jagged(VALUES, lengths=[5, 5]), LABELS), False),
    ],
)
def test_bags_are_cut_only_where_no_other_reading_is_likely(batch, may_cut):
    assert (Cutter("").obstacle(batch, 4) is None) == may_cut


def read_all(*batches, **options):
    with Session(nn.Linear(1, 1)) as session, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The next batch was asked for")
        return list(session.batches(Shards([0], lambda _: iter(batches), batched=True, **options), 100))


def test_shards_name_what_they_cannot_be_sure_of():
    with pytest.raises(DataError, match=r"could be read in another way.*paceline\.Jagged"):
        read_all(((VALUES % 4, LENGTHS), LABELS))
    with pytest.raises(DataError, match="do not fit its values"):
        read_all(((VALUES, LENGTHS), LABELS), ((VALUES, LENGTHS + 1), LABELS))
    with pytest.warns(PacelineWarning, match="right only if they are not bags"):
        read_all(((VALUES[:4], T([2, 0, 1, 1])), LABELS))


@pytest.mark.parametrize(
    ("tags", "text"),
    [
        ([[1], None], r"batch\[0\]\['tags'\].*missing values in 1 of its 2 rows.*fill_null"),
        ([[1], [None, 2]], r"\['tags'\].*missing values within its lists"),
        ([1, None], r"\['tags'\].*missing values in 1 of"),
    ],
)
def test_missing_values_are_refused_with_the_columns_name(tags, text):
    batch = ({"tags": pa.array(tags)}, np.ones(2))
    with pytest.raises(DataError, match=text):
        read_all(batch)


def test_a_ready_batch_keeps_its_arrow_columns_and_each_slice_has_its_rows():
    with Session(net := nn.Linear(1, 1), torch.optim.SGD(net.parameters(), 0.1), slices=2) as session:
        seen = []
        for tags, ones in session.batches([(pa.array([[1], [], [2, 3], None]), torch.ones(4, 1))]):
            seen.append(tags.to_pylist())
            session.update(net(ones).mean())
    assert seen == [[[1], []], [[2, 3], None]]


def hash_of(word):
    return int(np.uint64(xxhash.xxh3_64_intdigest(word.encode())).view(np.int64))


def test_columns_of_strings_keep_their_rows_and_are_hashed_by_bag():
    words = [["a", "b"], [], ["c"], [], ["b", "é", "a"]]
    pairs = pa.array([[row, -row] for row in range(5)], pa.list_(pa.int32(), 2))
    batch = {"words": pa.chunked_array([words[:1], words[1:]]), "name": pa.array([*"vwxyz"]), "pair": pairs}
    (read,) = read_all(*({key: part[rows] for key, part in batch.items()} for rows in np.s_[:3, 3:]), shuffle_buffer=9)
    order = read["pair"][:, 0].tolist()
    assert order != sorted(order) == [*range(5)] and read["name"].to_pylist() == ["vwxyz"[row] for row in order]
    for given, rows in [(read["words"], order), (batch["words"][1:], range(1, 5)), (batch["words"][1:2], [1])]:
        assert [bag.tolist() for bag in paceline.hash_ids(given)] == [[*map(hash_of, words[row])] for row in rows]
    assert paceline.hash_ids(pa.array([["a", "b"]], pa.list_(pa.string(), 2))).tolist() == [[*map(hash_of, "ab")]]
    for missing in ([["a"], None], [["a", None]]):
        with pytest.raises(DataError, match="missing"):
            paceline.hash_ids(pa.array(missing))


@pytest.mark.parametrize("has_last", [False, True])
@pytest.mark.parametrize("kind", [nn.EmbeddingBag, paceline.EmbeddingBag])
def test_both_embedding_bags_take_jagged_arguments(kind, has_last):
    examples, rows = draw(np.random.default_rng(0), 6, "chance"), torch.randn(IDS, 3)
    bag = kind(IDS, 3, mode="sum", include_last_offset=has_last).requires_grad_(False)
    bag.load_state_dict({"weight": rows})
    expected = torch.stack([(rows[e.items] * T(e.weights)[:, None]).sum(0) for e in examples])
    jagged, (ids, weights, *_) = as_jagged(examples)[0], as_nested(examples)
    assert_close(bag(jagged), expected)
    assert_close(bag(ids, per_sample_weights=weights.float()), expected)
    assert_close(bag(Jagged(ids), per_sample_weights=Jagged(weights)), expected)
    with pytest.raises(DataError, match="without `offsets`"):
        bag(jagged, jagged.offsets)


@pytest.mark.parametrize(
    ("values", "options", "text"),
    [
        (VALUES, {}, "either `lengths` or `offsets`"),
        (VALUES, {"lengths": [4, 4]}, "add up"),
        (VALUES, {"lengths": [11, -1]}, "0 or more"),
        (VALUES, {"lengths": [5.0, 5.0]}, "whole numbers"),
        (VALUES, {"offsets": [1, 4]}, "start at 0"),
        (VALUES, {"offsets": [0, 11]}, "no later"),
        (VALUES, {"offsets": [0, 4], "include_last_offset": True}, "end at"),
        (VALUES, {"lengths": LENGTHS, "weights": LABELS}, "one weight"),
        (pa.array([[1], [2, 3]]), {"weights": pa.array([[1.0, 2.0], [3.0]])}, "one weight"),
        (pa.array([["a"]]), {}, "hash_ids"),
        ([[1], [2, 3]], {}, "flat tensor"),
    ],
)
def test_parts_that_do_not_fit_are_refused(values, options, text):
    with pytest.raises(DataError, match=text):
        Jagged(values, **options)


def test_workers_tell_bags_apart_that_differ_only_in_their_lengths():
    for make in (pa.array, lambda bags: Jagged(pa.array(bags))):
        assert sampled_digest(make([[1], [2, 3]])) == sampled_digest(make([[0], [1], [2, 3]])[1:])
        assert sampled_digest(make([[1], [2, 3]])) != sampled_digest(make([[1, 2], [3]]))


def test_a_jagged_feature_reaches_another_stage():
    codec, sent = ValueCodec(), Jagged(VALUES, lengths=LENGTHS, weights=VALUES / 2)
    header, tensors = codec.describe({"items": sent})
    received, empty = codec.build(header, torch.device("cpu"))
    for target, tensor in zip(empty, tensors, strict=True):
        target.copy_(tensor)
    assert_close(vars(received["items"]), vars(sent))


class Clicks(nn.Module):
    def __init__(self, bag):
        super().__init__()
        torch.manual_seed(0)
        rows, self.top = torch.randn(2, IDS, 4), nn.Sequential(nn.Dropout(0.3), nn.Linear(8, 1))
        self.items, self.words = bag(IDS, 4, mode="sum"), bag(IDS, 4)
        for table, own in zip((self.items, self.words), rows, strict=True):
            table.load_state_dict({"weight": own})

    def forward(self, items, weights, words):
        return self.head(self.items(items, per_sample_weights=weights), self.words(words))

    def head(self, *pooled):
        return self.top(torch.cat(pooled, 1))[:, 0]


def read_file(path):
    for batch in pq.ParquetFile(path).iter_batches(BATCH):
        words = paceline.hash_ids(batch["words"])
        words = torch.nested.nested_tensor_from_jagged(words.values % IDS, words.row_splits)
        items, weights = Jagged(batch["items"]), Jagged(batch["weights"])
        yield {"items": items, "weights": weights, "words": words}, np.array(batch["label"])


def train_on_files(paths, marker):
    net = Clicks(paceline.EmbeddingBag)
    with Session(net, torch.optim.SGD(net.parameters(), 0.1), F.mse_loss, strategy="sync", seed=3) as session:
        sizes = set()
        for inputs, labels in session.batches(lambda: chain(*map(read_file, paths))):
            if session.global_step == 4 and session.cluster.index == 1 and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            sizes.add(len(labels))
            session.step(inputs, labels)
        loss = session.evaluate(Shards(paths, read_file, batched=True), 5)["loss"]
    return dict(net.state_dict()), loss, sizes


@pytest.mark.slow
def test_two_workers_and_a_server_train_from_parquet_through_a_kill_as_one_process_does(tmp_path):
    files, paths = [draw_batches(seed, "chance")[:-1] for seed in (0, 1)], [tmp_path / "0", tmp_path / "1"]
    for batches, path in zip(files, paths, strict=True):
        columns = {name: column([*chain(*batches)], name) for name in ("items", "weights", "tags", "label")}
        pq.write_table(pa.table(columns | {"words": [[*map(str, tags)] for tags in columns["tags"]]}), path, 20)
    results = paceline.launch(train_on_files, paths, tmp_path / "killed", workers=2, servers=1)

    def loss_of(examples):
        words = torch.tensor([hash_of(str(tag)) % IDS for tag in flat(examples, "tags").tolist()]).long()
        items = net.items(flat(examples, "items"), splits(examples, "items")[:-1], flat(examples, "weights").float())
        outputs = net.head(items, net.words(words, splits(examples, "tags")[:-1]))
        return F.mse_loss(outputs, numbers(examples, "label").float())

    net = Clicks(nn.EmbeddingBag)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for position, examples in enumerate(chain(*files)):
        optimizer.zero_grad()
        for number, rows in enumerate(cut(torch.arange(BATCH), 2)):
            torch.manual_seed(hashed("step", 3, 0, position, number))
            (loss_of([examples[row] for row in rows]) / 2).backward()
        optimizer.step()
    net.eval()
    assert (tmp_path / "killed").exists() and results[0][2] == {BATCH // 2}
    for weights, loss, _ in filter(None, results):
        assert_close(weights, dict(net.state_dict()))
        assert loss == pytest.approx(loss_of([*chain(*files[0], *files[1])]).item(), rel=1e-5)
