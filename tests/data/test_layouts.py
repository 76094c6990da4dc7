"""Jagged, packed and time-major batches are trained on as in one process, or refused; and workers compare batches."""

import os
import signal
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.testing import assert_close
from torch.utils.data import DataLoader

import paceline
from paceline import DataError, MismatchError, PacelineWarning, Session
from paceline.data.layout import Cutter, find_obstacle, size_of

GENERATOR = torch.Generator().manual_seed(2)
TEXTS = [torch.randint(1, 5, (length,), generator=GENERATOR) for length in [3, 1, 6, 2, 6, 5, 1, 4, 2, 6, 3] * 2]
BATCH = 7
"""It gives slices of unequal size, and a last batch of one."""


def lengths_of(texts):
    return torch.tensor([len(text) for text in texts])


def labels_of(texts):
    return torch.stack([text.sum() % 5 for text in texts])


def padded(texts):
    """With time first."""
    return pad_sequence([*texts, torch.zeros(6).long()])[:, :-1]


class Net(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.words, self.recurrent, self.top = nn.Embedding(5, 3), nn.GRU(3, 3), nn.Linear(3, 5)
        self.way = forward

    def forward(self, *inputs):
        return self.top(self.way(self, *inputs))


class Graphs:
    def __init__(self, texts):
        self.nodes, self.num_graphs = torch.cat(texts), len(texts)
        self.owners = torch.arange(len(texts)).repeat_interleave(lengths_of(texts))


def chains(texts):
    owners = Graphs(texts).owners
    sources = (owners[:-1] == owners[1:]).nonzero()[:, 0]
    return torch.stack([sources, sources + 1])


def bag(net, values, offsets):
    return F.embedding_bag(values, net.words.weight, offsets)


def pooled(net, graphs):
    return torch.zeros(graphs.num_graphs, 3).double().index_add(0, graphs.owners, net.words(graphs.nodes))


def ctc(outputs, targets):
    frames = torch.full((outputs.shape[1],), len(outputs))
    return F.ctc_loss(outputs.log_softmax(2), targets[0], frames, targets[1])


def each_step(outputs, targets):
    return F.cross_entropy(outputs.flatten(0, 1), targets.flatten())


# How to collate, the model's forward pass, and the loss.
LAYOUTS = {
    "lengths": (
        lambda texts: ((torch.cat(texts), lengths_of(texts)), labels_of(texts)),
        lambda net, values, lengths: bag(net, values, lengths.cumsum(0) - lengths),
        F.cross_entropy,
    ),
    "offsets": (
        lambda texts: ((torch.cat(texts), lengths_of(texts).cumsum(0) - lengths_of(texts)), labels_of(texts)),
        bag,
        F.cross_entropy,
    ),
    "joined targets": (
        lambda texts: (padded(texts).t(), (torch.cat(texts), lengths_of(texts))),
        lambda net, words: net.words(words.t().repeat_interleave(2, 0)),
        ctc,
    ),
    "packed": (
        lambda texts: (pack_sequence([F.one_hot(text, 5)[:, 2:].double() for text in texts], False), labels_of(texts)),
        lambda net, packed: net.recurrent(packed)[1][0],
        F.cross_entropy,
    ),
    "nested": (
        lambda texts: (torch.nested.nested_tensor(texts, layout=torch.jagged), labels_of(texts)),
        lambda net, nested: bag(net, nested.values(), nested.offsets()[:-1]),
        F.cross_entropy,
    ),
    "nodes": (
        lambda texts: ((torch.cat(texts), chains(texts)), torch.cat(texts) // 2),
        lambda net, nodes, edges: net.words(nodes).index_add(0, edges[1], net.words(nodes)[edges[0]]),
        F.cross_entropy,
    ),
    "graphs": (lambda texts: (Graphs(texts), labels_of(texts)), pooled, F.cross_entropy),
    "time first, one label": (
        lambda texts: (padded(texts), labels_of(texts)),
        lambda net, words: net.recurrent(net.words(words))[1][0],
        F.cross_entropy,
    ),
    "time first": (
        lambda texts: (padded(texts), padded(texts).flip(0)),
        lambda net, words: net.recurrent(net.words(words))[0],
        each_step,
    ),
    "a shared mask": (
        lambda texts: ((padded(texts).t(), torch.ones(6, 6).tril().double()), labels_of(texts)),
        lambda net, words, mask: (mask @ net.words(words)).mean(1),
        F.cross_entropy,
    ),
    "dropped examples": (
        lambda texts: (padded(kept := [text for text in texts if len(text) != 5]).t(), labels_of(kept)),
        lambda net, words: net.words(words).mean(1),
        F.cross_entropy,
    ),
}
WAYS = {"plain": {}, "slices": {"slices": 2}, "accumulate": {"accumulate": 2}, "micro_batches": {"micro_batches": 2}}


def build(layout):
    torch.manual_seed(0)
    net = Net(LAYOUTS[layout][1]).double()
    return net, torch.optim.SGD(net.parameters(), 0.5), LAYOUTS[layout][2]


def loader(layout):
    return DataLoader(TEXTS, BATCH, collate_fn=LAYOUTS[layout][0])


def call(net, inputs):
    return net(*inputs) if type(inputs) is tuple else net(inputs)


def plain(layout):
    net, optimizer, loss = build(layout)
    for inputs, targets in loader(layout):
        optimizer.zero_grad()
        loss(call(net, inputs), targets).backward()
        optimizer.step()
    return dict(net.state_dict())


def train(layout, is_ready, before_step=lambda session: None, **options):
    """The weights, the examples counted, and the warnings."""
    data = partial(iter, loader(layout)) if is_ready else loader(layout)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        with Session(*build(layout), **options) as session:
            for inputs, targets in session.batches(data):
                before_step(session)
                session.step(inputs, targets)
    texts = [str(warning.message) for warning in said if warning.category is PacelineWarning]
    return dict(session.model.state_dict()), session.examples, " ".join(texts)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("is_ready", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_trains_as_in_plain_pytorch_or_is_refused(layout, is_ready, way):
    if layout == "time first" and is_ready and way != "plain":
        with pytest.raises(DataError, match="GRU takes that axis for time"):
            train(layout, is_ready, **WAYS[way])
        return
    weights, examples, said = train(layout, is_ready, **WAYS[way])
    assert_close(weights, plain(layout))
    if not (is_ready and layout in ("nodes", "time first")) and layout != "dropped examples":
        assert examples == len(TEXTS)
    if layout in ("a shared mask", "nested") or way == "plain" or (way == "slices" and not is_ready):
        assert not said
    elif layout != "dropped examples":
        assert "cannot be cut" in said


@pytest.mark.parametrize("is_ready", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_evaluation_gives_the_loss_of_all_examples_at_once(layout, is_ready):
    net, _, loss = build(layout)
    inputs, targets = LAYOUTS[layout][0](TEXTS)
    with Session(net, loss=loss) as session:
        scores = session.evaluate(partial(iter, loader(layout)) if is_ready else loader(layout))
    assert scores["loss"] == pytest.approx(loss(call(net, inputs), targets).item(), rel=1e-9)


@pytest.mark.parametrize("is_ready", [False, True])
@pytest.mark.parametrize("layout", ["offsets", "packed", "graphs", "time first"])
def test_prediction_gives_each_example_its_own_row(layout, is_ready):
    net = build(layout)[0]
    with Session(net) as session:
        rows = list(session.predict(partial(iter, loader(layout)) if is_ready else loader(layout)))
    expected = call(net, LAYOUTS[layout][0](TEXTS)[0]).detach()
    assert_close(torch.stack(rows, dim=int(layout == "time first")), expected)


def test_a_time_axis_that_is_as_long_as_the_batch_once_it_is_cut_is_named():
    words = torch.ones(8, 4).long()
    with Session(*build("time first"), slices=2) as session, pytest.warns(PacelineWarning, match="may take for time"):
        for inputs, targets in session.batches([(words, words)]):
            session.step(inputs, targets)


def test_a_cell_that_runs_along_the_first_axis_is_named():
    cell, inputs = nn.GRUCell(3, 2), torch.ones(6, 4, 3)
    session = Session(cell, torch.optim.SGD(cell.parameters(), 0.1), slices=2)
    with session, pytest.warns(PacelineWarning, match="its GRUCell gets a row"):
        for (some,) in session.batches([(inputs,)]):
            session.update(sum(cell(step).mean() for step in some))


def test_values_that_tie_the_rows_together_keep_a_batch_whole():
    rows, tokens = torch.ones(5, 3), torch.tensor([[4, 2, 0]] * 5)
    graphs, labels = torch.tensor([0, 0, 1, 2, 2]), torch.tensor([1, 0, 1, 2, 2])
    cutter = Cutter("")
    assert "each row belongs to" in cutter.obstacle((rows, rows, graphs), 5)
    assert cutter.obstacle((rows, rows, graphs * 0), 5)
    assert [cutter.obstacle((rows, rows, ids), 5) for ids in (labels, graphs)] == [None, None]  # It was chance.
    assert Cutter("").obstacle((rows, graphs), 5) is None
    for number, is_count in [(10, True), (torch.tensor(15), True), (5, True), (3, False), (77, False)]:
        assert bool(Cutter("").obstacle({"tokens": tokens, "number": number}, 5)) == is_count
    assert "2 sequences packed into 5 rows" in find_obstacle((rows, torch.tensor([0, 2, 5])), 2)


ROWS, LABELS = torch.ones(4, 6, 3), torch.tensor([2, 0, 1, 0])


@pytest.mark.parametrize(
    ("batch", "may_cut"),
    [
        ((ROWS, torch.ones(5), 0.1, None, "train", LABELS), True),
        ((ROWS, torch.arange(6), torch.ones(1, 1, 6, 6), torch.ones(6, 3), LABELS), True),
        (([torch.ones(length) for length in (2, 3, 5, 7)], LABELS), True),
        ((torch.tensor([7, 8, 9, 7]), torch.tensor([5, 1, 0, 3]), LABELS), True),
        ((torch.tensor([7, 8, 9, 7]), torch.tensor([0, 2, 1, 1]), LABELS), False),
        ((torch.tensor([7, 8, 9, 7]), torch.tensor([0, 0, 2, 3]), LABELS), False),
        ((ROWS, torch.tensor([9, 4, 5, 0, 1, 7]), LABELS), True),
        ((ROWS, torch.tensor([0, 0, 1, 2, 3, 3]), LABELS), False),
        ((ROWS, torch.ones(9, 5)), False),
        ((ROWS, torch.ones(24)), False),
        ((ROWS, torch.ones(2, 4, 3), LABELS), False),
        ((torch.ones(9), torch.tensor([0, 2, 3, 7, 9]), LABELS), False),
        ((torch.ones(1, 6), torch.tensor([1, 2, 1, 2]), ROWS), False),
        ((torch.nested.nested_tensor(list(ROWS), layout=torch.jagged), LABELS), True),
        ((torch.nested.nested_tensor(list(ROWS), layout=torch.jagged).transpose(1, 2), LABELS), False),
    ],
)
def test_only_what_is_plainly_shared_is_passed_to_every_slice(batch, may_cut):
    assert (find_obstacle(batch, 4) is None) == may_cut


def test_a_detectors_lists_are_counted_by_their_images():
    assert size_of([torch.ones(3, 5, 5)] * 2, [{"boxes": torch.ones(count, 4)} for count in (7, 1)]) == 2


def kill_the_chief_once(marker, session):
    if session.global_step == 1 and session.cluster.index == 0 and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def every_layout():
    cases = [(layout, is_ready) for layout in LAYOUTS for is_ready in (False, True)]
    return {case: train(*case) for case in cases if case != ("time first", True)}


def differing_later(strategy):
    with Session(*build("a shared mask"), strategy=strategy) as session:
        batches = list(loader("a shared mask"))[:3] * 20
        if session.cluster.index:
            batches[2:] = batches[:1:-1]
        for inputs, targets in session.batches(batches):
            session.step(inputs, targets)


def one_file():
    with warnings.catch_warnings(record=True) as said, Session(*build("lengths")) as session:
        warnings.simplefilter("always")
        for inputs, targets in session.batches(paceline.Shards([0], lambda _: TEXTS, collate=LAYOUTS["lengths"][0]), 8):
            session.step(inputs, targets)
    return " ".join(str(warning.message) for warning in said)


def on_two_workers():
    results = every_layout(), one_file()
    with pytest.raises(MismatchError, match="Ready batch 3 of epoch 0 differs between worker"):
        differing_later("allreduce")
    return results


def test_two_workers_train_every_layout_name_the_idle_one_and_compare_later_batches():
    (first, of_file), (second, also_of_file) = paceline.launch(on_two_workers, workers=2, max_restarts=0)
    for (layout, is_ready), (weights, _, said) in second.items():
        assert_close(weights, plain(layout), msg=layout)
        assert_close(first[layout, is_ready][0], weights, msg=layout)
        is_idle = is_ready and layout not in ("a shared mask", "nested", "dropped examples")
        assert ("Worker 1 gets no work" in said) == is_idle, layout
    assert "Worker 1 has had no work" in also_of_file and "no work" not in of_file


@pytest.mark.slow
def test_whole_batches_survive_the_death_of_the_worker_that_has_them(tmp_path):
    for weights, _, _ in paceline.launch(train, "lengths", True, partial(kill_the_chief_once, tmp_path / "killed")):
        assert_close(weights, plain("lengths"))
    assert (tmp_path / "killed").exists()


@pytest.mark.slow
def test_workers_that_take_turns_compare_their_batches_too():
    with pytest.raises(MismatchError, match="differs between worker"):
        paceline.launch(differing_later, paceline.DiLoCo(interval_steps=2), workers=2, max_restarts=0)
