"""Embedding tables and Shards, against nn.Embedding in one process."""

import copy
import shutil
import threading
from collections import Counter
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import paceline
from maths import tables
from maths.jobs import Job, Layout, Worker
from paceline.tensors.rules import sparse
from paceline.tensors.tables.rows import Spec, shard_of
from paceline.tensors.tables.store import RowStore

ALONE, CLUSTER = Layout(0), Layout(2, 2)
LAYOUTS = [ALONE, CLUSTER, *(pytest.param(Layout(*shape), marks=pytest.mark.slow) for shape in ((3, 1), (2, 3, "tcp")))]
READINGS = {
    "sync": ("sync", {}),
    "async": ("async", {"batched": True, "shuffle_buffer": 10}),
    "average": ("average:interval_steps=3", {"shuffle_buffer": 4}),
    "one-file": ("allreduce", {"files": [0], "batched": True}),
}


@cache
def expected(kind, epochs=2):
    return tables.plain(kind, tables.initial(), epochs)


def check(result, kind):
    weights, loss = expected(kind)
    assert_close(result, {"closed": weights, "live": weights, "saved": weights, "loss": loss}, rtol=1e-5, atol=1e-5)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    @cache
    def run(layout):
        cases = {kind: partial(tables.train, kind) for kind in tables.OPTIMIZERS}
        cases |= {"half": partial(tables.train, "sparse_adam", epochs=1), "two": tables.two_sessions}
        cases |= {
            f"read-{name}": partial(tables.read_shards, how, **options) for name, (how, options) in READINGS.items()
        }
        cases |= {"trips": tables.round_trips, "refusals": tables.refusals, "many": tables.many_rows}
        return Job(layout, cases, tmp_path_factory.mktemp("tables"))

    return run


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
class TestOnEachLayout:
    @pytest.mark.parametrize("kind", tables.OPTIMIZERS)
    def test_training_equals_sparse_embeddings_in_one_process(self, job, layout, kind):
        for result in job(layout).results(kind):
            check(result, kind)

    def test_a_second_session_goes_on_with_the_rows_and_their_state(self, job, layout):
        for result in job(layout).results("two"):
            assert_close(result, expected("adagrad")[0], rtol=1e-5, atol=1e-5)

    def test_steps_with_few_rows_and_with_megabytes_of_them_follow_each_other(self, job, layout):
        for moved in job(layout).results("many"):
            assert_close(moved, torch.tensor([3.0] * 10 + [2.0] * 10 + [1.0] * 5980))

    def test_its_checkpoint_resumes_without_servers(self, job, layout, tmp_path):
        job(layout).results("half")
        shutil.copytree(job(layout).folder / "half" / "run", tmp_path / "run")
        check(tables.train("sparse_adam", Worker(0, 1, tmp_path)), "sparse_adam")

    def test_a_huge_table_trains_and_an_id_out_of_range_is_named(self, job, layout):
        for errors, *moves in job(layout).results("refusals"):
            assert "huge.weight" in errors[0] and "2000000000" in errors[0]
            assert layout == ALONE or "allreduce cannot train it" in errors[1]
            assert_close(moves, [torch.full((1, 32), -0.1)] * 2)

    @pytest.mark.parametrize("name", READINGS)
    def test_each_example_of_the_files_is_trained_on_once_an_epoch_and_predicted_in_order(self, job, layout, name):
        warning = "has had no work" if name == "one-file" and layout.workers > 2 else None
        results, count = job(layout).results(f"read-{name}", warning), 23 if name == "one-file" else tables.EXAMPLES
        assert Counter(number for seen, *_ in results for number in seen) == dict.fromkeys(range(count), 2)
        assert results[0][1] == 2 * count
        assert [rows for *_, rows in results] == [[*range(count)]] + [[]] * (layout.workers - 1)

    def test_the_job_ends_by_itself(self, job, layout):
        assert job(layout).failure is None


def test_tables_that_take_columns_of_the_batch_share_a_round_trip(job):
    for counts in job(CLUSTER).results("trips"):
        assert counts == [4, 1, 1, 1, 1]


def through_faults(folder, role):
    worker = Worker(paceline.Cluster.detect().index, 2, folder)
    trained = tables.train("sparse_adam", worker, kill=(role, (5,) if role == "worker" else (2, 5)))
    if role == "worker":
        (folder / "files").mkdir(exist_ok=True)
        return trained, tables.read_shards("sync", Worker(worker.index, 2, folder / "files"), kill=(role, (3,)))[1]
    return trained, None


@pytest.mark.parametrize(
    ("role", "servers", "copies"),
    [("ps", 1, 1), *(pytest.param(*c, marks=pytest.mark.slow) for c in (("worker", 3, 1), ("ps", 2, 2)))],
)
def test_a_death_changes_nothing(tmp_path, role, servers, copies):
    if copies > 1:  # The second death comes only once the first server has been refilled.
        (tmp_path / "killed-5").touch()
    for trained, examples in paceline.launch(through_faults, tmp_path, role, workers=2, servers=servers, copies=copies):
        check(trained, "sparse_adam")
        assert examples in (None, 2 * tables.EXAMPLES)
    assert len(list(tmp_path.glob("killed-*"))) == (1 if role == "worker" else 2)
    if role == "worker":
        seen = Counter(int(n) for path in (tmp_path / "files").glob("seen-*") for n in path.read_text().split())
        assert seen == dict.fromkeys(range(tables.EXAMPLES), 2)


def test_a_run_over_files_resumes_in_the_middle_of_one(tmp_path):
    seen = []
    for last_step in (3, 9, 1000):
        net = nn.Linear(1, 1)
        hooks = [paceline.hooks.StopAtStep(last_step)]
        with paceline.Session(net, optim.SGD(net.parameters(), 0.1), directory=tmp_path, hooks=hooks) as session:
            for numbers, _ in session.batches(tables.shards(shuffle_buffer=9), 5):
                session.update(net(torch.ones(1)).sum())
                seen += numbers.tolist()
    assert sorted(seen) == [*range(tables.EXAMPLES)] != seen


def test_a_file_that_fails_or_hangs_is_named(monkeypatch):
    release = threading.Event()
    monkeypatch.setenv("PACELINE_PATIENCE", "0.2")
    readers = {
        "Cannot read gone.csv": np.loadtxt,
        "gone.csv has given nothing": lambda _: [release.wait(30)],
    }
    for text, read in readers.items():
        with paceline.Session(nn.Linear(1, 1)) as session, pytest.raises(paceline.DataError, match=text):
            list(session.predict(paceline.Shards(["gone.csv"], read), 2))
    release.set()


def test_initial_rows_are_normal_and_depend_on_the_seed_the_table_and_the_row_alone():
    def first(seed, ids):
        net = nn.ModuleDict({name: paceline.Embedding(10**9, 30, init_std=2.0) for name in "ab"}).to("cpu")
        with paceline.Session(net, seed=seed), torch.no_grad():
            return net["a"](ids), net["b"](ids)

    ids = torch.arange(4000)
    a, b = first(0, ids)
    assert torch.equal(first(0, ids[7:8])[0], a[7:8])
    assert abs(a.mean()) < 0.02 and abs(a.std() - 2) < 0.02 and abs((a.abs() > 4).float().mean() - 0.0455) < 0.003
    for other in (b, first(1, ids)[0], a.roll(1, 0), a.roll(1, 1)):
        assert abs(torch.corrcoef(torch.stack([a.flatten(), other.flatten()]))[0, 1]) < 0.01


@pytest.mark.parametrize("ids", [torch.arange(3000), torch.arange(3000) * 6])
def test_low_and_evenly_spaced_ids_are_spread_over_the_servers(ids):
    assert shard_of(ids, 3).bincount().min() > 900


def test_a_snapshot_keeps_the_rows_of_its_moment_while_the_store_grows_and_changes(monkeypatch):
    monkeypatch.setattr("paceline.tensors.tables.rows.PIECE_BYTES", 800)
    random, store, oracle = np.random.default_rng(0), RowStore(Spec(10**12, 2, std=0.0)), {}
    pool = random.integers(10**12, size=3000)

    def update():
        ids = np.unique(random.choice(pool, 200))
        store.update(sparse(torch.from_numpy(ids)[None], torch.ones(len(ids), 2), store.shape), optim.SGD, {"lr": 1.0})
        oracle.update({int(row): oracle.get(int(row), 0) - 1 for row in ids})

    for _ in range(8):
        update()
    pieces, then, read = store.frozen().pieces(), dict(oracle), []
    update()
    for piece in pieces:
        read += zip(piece.ids.tolist(), piece.values[:, 1].tolist(), strict=True)
        update()
    assert sorted(read) == sorted(then.items())
    assert store[list(oracle)][:, 0].tolist() == list(oracle.values())


def test_a_table_loads_and_copies_like_any_layer_and_refuses_dense_optimizers():
    table, weight = paceline.Embedding(5, 3), torch.randn(5, 3)
    table.load_state_dict({"weight": weight})
    assert torch.equal(copy.deepcopy(table).double()(torch.tensor([4, 1])), weight[[4, 1]].double())
    for optimizer in (optim.Adam(table.parameters()), optim.SGD(table.parameters(), momentum=0.9)):
        with pytest.raises(paceline.UsageError, match="every row of the table weight"):
            paceline.Session(table, optimizer)
    with pytest.raises(paceline.UsageError, match="only in a Session"):
        table(torch.tensor([0])).sum().backward()


def test_the_weight_of_a_table_refuses_to_be_used_as_if_it_had_values():
    table = paceline.Embedding(5, 3)
    for misuse in (
        lambda: nn.init.constant_(table.weight, 1),
        lambda: nn.init.normal_(table.weight),
        lambda: table.weight.data.copy_(torch.ones(5, 3)),
        lambda: torch.ones(2, 3) @ table.weight.T,
        lambda: setattr(table, "weight", nn.Parameter(torch.ones(5, 3))),
    ):
        with pytest.raises(paceline.UsageError, match="load_state_dict"):
            misuse()
    assert sum(parameter.numel() for parameter in table.parameters()) == 15


def test_no_batch_of_a_file_is_a_lone_example_and_files_that_cannot_train_are_refused():
    def sizes(read, **options):
        net = nn.Linear(1, 1)
        with paceline.Session(net, optim.SGD(net.parameters(), 0.1)) as session:
            for x in session.batches(paceline.Shards(["a"], read, batched=True), 4, **options):
                session.update(net(torch.ones(1)).sum())
                yield len(x)

    assert list(sizes(lambda _: [torch.ones(9)])) == [4, 3, 2]
    for text, read in {
        "Every file is empty": lambda _: [],
        "returned a tuple": lambda _: (torch.ones(9), torch.ones(9)),
        "flat ids of bags": lambda _: [((torch.ones(20), torch.ones(9)), torch.ones(9))],
    }.items():
        with pytest.raises(paceline.DataError, match=text):
            list(sizes(read, epochs=None))
