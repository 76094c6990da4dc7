"""Tables on their way in and out: export, warm starts, best checkpoints and the Estimator."""

import os
import shutil
from functools import cache, partial
from pathlib import Path

import psutil
import pytest
import torch
import torch.nn.functional as F
import xxhash
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn, optim
from torch.testing import assert_close

import paceline
from maths import table_lifecycle
from maths.jobs import Job, Layout
from maths.table_lifecycle import DATA, ROWS
from paceline import WarmStart
from paceline.checkpoint.export import export
from paceline.cli import main

same = partial(assert_close, rtol=0, atol=0)
TOUCHED = torch.tensor([0, 1, 2, 3, 17, 18, 40, 49])
MAP = torch.tensor([17, -1, 5, 17, 49, -1, 0, 5, 30])


@pytest.fixture(autouse=True)
def many_pieces(monkeypatch):
    monkeypatch.setattr("paceline.tensors.tables.rows.PIECE_BYTES", 36)


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """A large table is never made whole, and stays in its source until it is used."""
    for module in ("rows", "table") if request.param == "large" else ():
        monkeypatch.setattr(f"paceline.tensors.tables.{module}.SMALL", 0)


def net(layers=paceline, rows=50, width=3):
    model = nn.ModuleDict({"table": layers.Embedding(rows, width, padding_idx=4), "top": nn.Linear(3, 1).double()})
    model.register_buffer("flags", torch.tensor([True, False, True]))
    model["again"] = model["table"]
    return model


def train(model, directory, ids=TOUCHED):
    optimizer = optim.Adagrad(model.parameters(), 0.5)
    with paceline.Session(model, optimizer, directory=directory, seed=7) as session:
        session.update(model["table"](ids).sum())


def rows_of(model):
    with torch.no_grad():
        return model["table"](torch.arange(model["table"].num_embeddings))


@pytest.fixture
def source(tmp_path):
    """Its run is in tmp_path."""
    train(model := net(), tmp_path / "run")
    return model


def test_an_exported_table_loads_into_a_plain_embedding(source, size, tmp_path):
    (plain := net(nn)).load_state_dict(load_file(export(tmp_path / "run", tmp_path / "out")), strict=True)
    same(rows_of(plain), rows_of(source))
    same((plain["top"].weight, plain.flags), (source["top"].weight, source.flags))


def test_the_documented_rule_gives_the_initial_rows():
    document = (Path(__file__).parents[2] / "docs/checkpoint-format.md").read_text()
    exec(document.partition("## Tables")[2].partition("```python")[2].partition("```")[0], rule := {})
    with paceline.Session(model := nn.ModuleDict({"users": paceline.Embedding(10**12, 6, init_std=0.3)}), seed=5):
        ids, key = [0, 77, 10**12 - 1], xxhash.xxh3_64_intdigest(b"5 users.weight") >> 1
        expected = [[rule["initial"](key, 0.3, row, column) for column in range(6)] for row in ids]
        same(model["users"](torch.tensor(ids)).detach(), torch.tensor(expected))


def command(monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", ["paceline", *map(str, arguments)])
    try:
        main()
    except SystemExit as end:
        return end.code or 0
    return 0


def test_a_table_too_large_for_the_disk_is_named_and_can_be_left_out(tmp_path, monkeypatch):
    train(net(rows=10**15), tmp_path / "run")
    with pytest.raises(paceline.CheckpointError, match=r"table.weight alone takes 12,000,000.0 GB.*--no-tables"):
        export(tmp_path / "run", tmp_path / "out")
    assert os.listdir(tmp_path) == ["run"]
    assert command(monkeypatch, "export", tmp_path / "run", tmp_path / "out", "--no-tables") == 0
    assert set(load_file(tmp_path / "out")) == {"flags", "top.weight", "top.bias"}


def test_a_damaged_file_of_rows_is_named_by_all_that_read_it(source, size, tmp_path, monkeypatch, capsys):
    assert command(monkeypatch, "checkpoints", tmp_path / "run", "--verify") == 0
    for file in (tmp_path / "run").rglob("table-0-0-1.safetensors"):
        file.write_bytes(file.read_bytes()[:-1] + b"?" if file.read_bytes()[-1:] != b"?" else b"")
    assert command(monkeypatch, "checkpoints", tmp_path / "run", "--verify") == 1
    assert "table-0-0-1.safetensors" in capsys.readouterr().out
    before = (model := net())["top"].weight.clone()
    for read in (lambda: export(tmp_path / "run", tmp_path / "out"), lambda: WarmStart(tmp_path / "run").apply(model)):
        with pytest.raises(paceline.CheckpointError, match=r"table-0-0-1\.safetensors"):
            read()
    assert torch.equal(model["top"].weight, before) and not (tmp_path / "out").exists()


@pytest.fixture(params=["run", "safetensors", "torch"])
def path(request, source, tmp_path):
    if request.param == "safetensors":
        export(tmp_path / "run", tmp_path / "safetensors")
    elif request.param == "torch":
        torch.save(dict.fromkeys(("table.weight", "again.weight"), rows_of(source)), tmp_path / "torch")
    return tmp_path / request.param


@pytest.mark.parametrize("layers", [paceline, nn], ids=["table", "plain"])
class TestWarmStart:
    def test_every_row_arrives_touched_or_not(self, source, path, size, layers):
        WarmStart(path).apply(model := net(layers))
        same(rows_of(model), rows_of(source))

    def test_rows_are_rearranged_and_the_others_stay_as_they_were(self, source, path, size, layers, tmp_path):
        model = net(layers, rows=len(MAP))
        if layers is paceline:
            train(model, None, torch.tensor([0, 1]))
        expected = rows_of(source)[MAP].where(MAP[:, None] >= 0, rows_of(model))
        WarmStart(path, rows={"table.weight": MAP}).apply(model)
        same(rows_of(model), expected)

    def test_what_does_not_fit_is_named(self, path, layers):
        for model, rows, text in (
            (net(layers, width=2), None, r"\[50, 2\] and the source \[50, 3\]"),
            (net(layers), {"table.weight": [1]}, "rows has 1 numbers"),
            (net(layers), {"table.weight": [50] * 50}, "names row 50"),
        ):
            with pytest.raises(paceline.MismatchError, match=rf"table\.weight.*{text}"):
                WarmStart(path, rows=rows).apply(model)


@pytest.mark.parametrize("count", [18, 10**12])
def test_a_table_of_another_size_keeps_each_ids_row_and_not_the_optimizers_state(source, size, tmp_path, count, capsys):
    model, ids = net(rows=count), torch.arange(18)
    with paceline.Session(model, optim.Adagrad(model.parameters(), 0.25), warm_start=tmp_path / "run") as session:
        session.update(model["table"](ids).sum())
    assert "resized from 50 rows" in capsys.readouterr().out
    assert_close(model["table"](ids).detach(), rows_of(source)[:18] - 0.25 * (ids != 4)[:, None])


def test_a_file_of_half_floats_fills_a_table_after_it_is_gone_and_ties_are_checked(size, tmp_path):
    weight = torch.randn(50, 3).bfloat16()
    save_file({"table.weight": weight, "again.weight": weight + 1}, tmp_path / "file")
    with pytest.raises(paceline.MismatchError, match=r"ties table\.weight to again\.weight"):
        WarmStart(tmp_path / "file").apply(model := net())
    WarmStart(tmp_path / "file", exclude="again").apply(model)
    (tmp_path / "file").unlink()
    same(rows_of(model), weight.float())


def peak_growth(work):
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = psutil.Process().memory_info().rss
    work()
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) * 1024 for line in file if line.startswith("VmHWM")) - before


@pytest.mark.slow
def test_a_table_of_a_gigabyte_goes_out_and_comes_in_through_little_memory(tmp_path, monkeypatch):
    monkeypatch.undo()
    big = partial(net, rows=8_000_000, width=32)
    train(source := big(), tmp_path / "run", ids := torch.tensor([5, 4_000_000, 7_999_999]))
    assert peak_growth(lambda: export(tmp_path / "run", tmp_path / "out")) < 300e6
    with safe_open(tmp_path / "out", "pt") as file:
        for row in (*ids.tolist(), 6_000_001):
            same(file.get_slice("table.weight")[row], source["table"](torch.tensor(row)).detach())
    model = big()
    WarmStart(tmp_path / "out", include="table").apply(model)
    assert peak_growth(lambda: same(model.state_dict()["table.weight"][ids], source["table"](ids).detach())) < 300e6
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    cases = {size: partial(table_lifecycle.estimate, size) for size in ("small", "large")}
    cases["async"] = partial(table_lifecycle.estimate, "large", strategy="async")
    return cache(lambda layout: Job(layout, cases, tmp_path_factory.mktemp("lifecycle")))


@pytest.mark.parametrize("layout", [Layout(0), Layout(2, 1)], ids=str)
@pytest.mark.parametrize("rows", ["small", "large"])
def test_an_estimator_trains_keeps_the_best_predicts_exports_and_warm_starts_a_table(job, layout, rows):
    result = job(layout).results(rows)[0]
    plain = table_lifecycle.model(nn, ROWS, sparse=True)
    plain.load_state_dict(result["first"])
    optimizer, history = optim.SGD(plain.parameters(), table_lifecycle.RATE), []
    for x, y in zip(*(column.split(8) for column in DATA), strict=True):
        optimizer.zero_grad()
        F.mse_loss(plain(x), y).backward()
        optimizer.step()
        history.append((F.mse_loss(plain(DATA[0]), -DATA[1]).item(), plain(DATA[0]).detach()))
    best = min(history[1::2], key=lambda entry: entry[0])
    assert best is not history[-1]
    assert_close((result["best loss"], result["best outputs"]), best, rtol=1e-5, atol=1e-5)
    assert_close(result["outputs"], history[-1][1])
    assert_close(result["warm outputs"], best[1])
    expected = {name: value for name, value in plain.state_dict().items() if rows == "small" or name != "0.weight"}
    assert_close(result["exported"], expected)


def test_the_best_table_is_kept_under_async(job):
    result = job(Layout(2, 1)).results("async")[0]
    assert_close(F.mse_loss(result["best outputs"], -DATA[1]).item(), result["best loss"], rtol=1e-5, atol=1e-5)
    assert_close(result["warm outputs"], result["best outputs"])
