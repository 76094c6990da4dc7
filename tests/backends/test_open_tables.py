"""Tables with open ids admit and evict rows as plain dicts do, on any servers and through faults."""

import io
import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch import nn
from torch.testing import assert_close

import paceline
from maths import open_tables
from maths.jobs import Job, Layout, Worker
from paceline.checkpoint.catalog import catalog
from paceline.checkpoint.export import export
from paceline.tensors.rules import sparse
from paceline.tensors.tables.index import Index
from paceline.tensors.tables.open_store import store_for
from paceline.tensors.tables.rows import Spec

slow = pytest.mark.slow


def assert_plain(result, name):
    assert_close(result, open_tables.plain(name), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", open_tables.CASES)
def test_one_process_has_the_rows_of_plain_dicts_through_a_resume(name, tmp_path):
    open_tables.train(name, Worker(0, 1, tmp_path), stop=7, slices=3)
    assert_plain(open_tables.train(name, Worker(0, 1, tmp_path)), name)
    assert_plain(open_tables.outcome(paceline.load_weights(tmp_path / "run")), name)


@slow
def test_kills_and_a_change_of_servers_leave_the_rows_of_plain_dicts(tmp_path):
    legs = [(Layout(2, 2), 10, {3: "worker", 7: "ps"}), (Layout(2, 3, "tcp"), 17, {}), (Layout(2, 2), None, {})]
    for layout, stop, kills in legs:
        options = {"stop": stop, "kills": kills, "saving": {"every_steps": 2, "deltas": 3, "keep": None}}
        cases = {"partitions": partial(open_tables.train, "partitions", clip_norm=1e9, **options)}
        job = Job(layout, cases, tmp_path, max_restarts=3)
        assert job.failure is None
    assert len(list((tmp_path / "partitions").glob("killed-*"))) == 2
    for result in job.results("partitions"):
        assert_plain(result, "partitions")
    saved = catalog(tmp_path / "partitions" / "run", verify=True).checkpoints
    assert sum(bool(entry.follows) for entry in saved) >= 4
    for entry in saved:
        if entry.step:
            rows = open_tables.outcome(paceline.load_weights(entry.path))
            assert_close(rows, open_tables.plain_steps("partitions")[entry.step], rtol=1e-3, atol=1e-4)


def test_the_index_finds_what_a_dict_finds_through_many_removals():
    draw, index, known = np.random.default_rng(0), Index(), {}
    universe = np.array([0, -1, -2, 2**63 - 1, -(2**63), *draw.integers(-(2**63), 2**63, 600)], np.int64)
    for turn in range(300):
        chosen = draw.choice(universe, 150, replace=False)
        is_there = np.isin(chosen, np.array(list(known), np.int64))
        index.remove(chosen[is_there])
        index.add(chosen[~is_there], slots := np.arange(np.count_nonzero(~is_there)) + 1000 * turn)
        known = {key: slot for key, slot in known.items() if key not in set(chosen.tolist())}
        known |= dict(zip(chosen[~is_there].tolist(), slots.tolist(), strict=True))
        assert index.find(universe).tolist() == [known.get(key, -1) for key in universe.tolist()]


def test_memory_stays_flat_and_a_snapshot_keeps_the_rows_that_are_evicted_meanwhile():
    store, sizes = store_for(Spec(0, 4, max_rows=4096, admit_after=2)), []

    def update(step):
        ids = torch.arange(512 * step, 512 * step + 1024)[None]
        store.update(sparse(ids, torch.ones(1024, 4), (0, 4)), torch.optim.SGD, {"lr": 0.1}, torch.ones(1024))
        sizes.append(len(store._values) + len(store._slots.index._cells) + len(store._admission._counts))

    for step in range(20):
        update(step)
    before, snapshot = torch.cat([piece.ids for piece in store.pieces()]).sort().values, store.frozen()
    for step in range(20, 100):
        update(step)
    assert store.touched == len(before) == 4096 and max(sizes) == sizes[19]
    assert torch.equal(torch.cat([piece.ids for piece in snapshot.pieces()]).sort().values, before)


def test_a_sparse_export_gives_the_models_rows_to_numpy_alone(tmp_path):
    trained = open_tables.train("small", Worker(0, 1, tmp_path))
    with pytest.raises(paceline.UsageError, match="--sparse"):
        export(tmp_path / "run", tmp_path / "model.safetensors")
    with safe_open(export(tmp_path / "run", tmp_path / "model.safetensors", sparse=True), "np") as file:
        assert np.array_equal(file.get_tensor("0.weight.ids"), trained["ids"])
        assert np.array_equal(file.get_tensor("0.weight.rows"), trained["rows"])
        assert json.loads(file.metadata()["0.weight"])["max_rows"] == 40


def test_a_warm_start_keeps_the_rows_and_a_smaller_max_rows_applies_from_the_next_update(tmp_path):
    trained = open_tables.train("small", Worker(0, 1, tmp_path))
    shutil.copytree(tmp_path / "run", tmp_path / "again")
    exported = export(tmp_path / "run", tmp_path / "model.safetensors", sparse=True)
    for options in ({"warm_start": tmp_path / "run"}, {"warm_start": exported}, {"directory": tmp_path / "again"}):
        net = nn.Sequential(paceline.EmbeddingBag(None, 3, mode="sum", max_rows=5), nn.Linear(3, 1))
        optimizers = [
            paceline.optim.RowwiseAdagrad(net[0].parameters(), 0.3),
            torch.optim.SGD(net[1].parameters(), 0.05),
        ]
        with paceline.Session(net, optimizers, **options) as session:
            assert_close(net.state_dict()["0.weight"][trained["ids"]], trained["rows"])
            for (ids,) in session.batches((trained["ids"][:5, None],), 5, resume=True):
                session.update(net(ids).sum())
        assert torch.equal(open_tables.outcome(net.state_dict())["ids"], trained["ids"][:5])
    with pytest.raises(paceline.MismatchError, match="open ids"):
        paceline.Session(nn.Sequential(paceline.EmbeddingBag(9, 3), nn.Linear(3, 1)), warm_start=tmp_path / "run")


def test_a_sparse_export_of_fixed_ids_starts_a_table_or_a_matrix_with_the_untouched_rows_too(tmp_path):
    table = paceline.Embedding(9, 2)
    with paceline.Session(table, torch.optim.SGD(table.parameters(), 0.1), directory=tmp_path, seed=5) as session:
        session.update(table(torch.tensor([7, 2])).sum())
    for other in (paceline.Embedding(9, 2), nn.Embedding(9, 2)):
        paceline.WarmStart(export(tmp_path, tmp_path / "model.safetensors", sparse=True)).apply(other)
        assert_close(other.state_dict(), table.state_dict())


def saved_and_loaded_during_training():
    table, ids, file = paceline.Embedding(None, 2), torch.tensor([7, -2]), io.BytesIO()
    with paceline.Session(table, torch.optim.SGD(table.parameters(), 0.1)) as session:
        session.update(table(ids).sum())
        torch.save(table.state_dict(), file)
        before = table.state_dict()["weight"][ids]
        session.update(table(ids).sum())
    other = paceline.Embedding(None, 2)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    return other.rows[ids], before


@pytest.mark.parametrize("servers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_torch_save_copies_the_rows(servers):
    launched = partial(paceline.launch, saved_and_loaded_during_training, workers=1, servers=servers)
    loaded, before = launched()[0] if servers else saved_and_loaded_during_training()
    assert before.all() and torch.equal(loaded, before)


def test_a_jagged_input_gives_jagged_rows_and_counts_each_example_once():
    table, ids = paceline.Embedding(None, 2, admit_after=2), paceline.Jagged([7, 7, 2**63, 2**63], lengths=[3, 0, 1])
    with paceline.Session(table, torch.optim.SGD(table.parameters(), 0.1)) as session:
        session.update(table(ids).values.sum())
    assert table(ids).values.any(1).tolist() == [False, False, True, True]
    nested = table(given := torch.nested.nested_tensor_from_jagged(ids.values, ids.row_splits))
    assert nested.shape[:2] == given.shape and torch.equal(nested.values(), table(ids.values))
    with pytest.raises(paceline.UsageError, match='mode="sum"'):
        paceline.EmbeddingBag(None, 2)(paceline.Jagged(ids, weights=torch.ones(4)))


def test_a_bag_with_offsets_is_one_example():
    table = paceline.EmbeddingBag(None, 2, admit_after=2)
    with paceline.Session(table, torch.optim.SGD(table.parameters(), 0.1)) as session:
        session.update(table(torch.tensor([7, 7, 7, -8, 9, -8]), torch.tensor([0, 4])).sum())
    assert torch.cat([piece.ids for piece in table.rows.pieces()]).tolist() == [-8]


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"num_embeddings": 10, "max_rows": 5}, "for open ids"),
        ({"num_embeddings": None, "admit_after": 0}, "admit_after"),
        ({"num_embeddings": None, "ttl_steps": 1.5}, "ttl_steps"),
        ({"num_embeddings": 0}, "num_embeddings"),
    ],
)
def test_a_bad_limit_is_refused_by_name(arguments, text):
    with pytest.raises(paceline.UsageError, match=text):
        paceline.Embedding(embedding_dim=4, **arguments)


def test_strings_are_refused_with_the_remedy():
    with pytest.raises(paceline.DataError, match="hash_ids"):
        paceline.Embedding(None, 4)(["a", "b"])
