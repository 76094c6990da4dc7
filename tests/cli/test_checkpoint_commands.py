"""`paceline checkpoints` and `paceline export`, and the file that the second writes."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from paceline.checkpoint import best
from paceline.checkpoint.contents import Contents
from paceline.checkpoint.export import export
from paceline.checkpoint.write import write
from paceline.cli import main
from paceline.errors import CheckpointError, PacelineWarning, UsageError
from paceline.storage.archive import Archive
from paceline.storage.retention import Retention


def net(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 6), nn.Conv2d(2, 3, 2))
    model[2].weight = model[0].weight
    return model.to(memory_format=torch.channels_last)


def publish(directory, step, weights):
    return Archive(directory).publish(write(directory, Contents(step, weights, {})), Retention())


def assert_holds(weights, seed):
    model = net(0)
    model.load_state_dict(weights, strict=True)
    assert_close(model.state_dict(), net(seed).state_dict(), rtol=0, atol=0)


@pytest.fixture
def run(tmp_path):
    """Saved at steps 10 and 30, best at 20 and next best at 5. A step is its weights' seed."""
    directory = tmp_path / "[red]run"
    for step in (10, 30):
        publish(directory, step, net(step).state_dict())
    for step, score in ((20, 0.75), (5, 0.5)):
        contents = Contents(step, net(step).state_dict(), {})
        best.offer(directory, "[bold]eval", contents, {"[/acc]\x1b": score}, [score], "acc", keep=2)
    return directory


@pytest.fixture
def paceline(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["paceline", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, "".join(capsys.readouterr())

    return call


def test_checkpoints_are_listed_with_the_best_and_users_text_stays_text(run, paceline):
    code, text = paceline("checkpoints", run)
    _, *rows = text.splitlines()
    assert (code, [row.split()[0] for row in rows]) == (0, ["30", "10", "20", "5"])
    assert ["latest" in row for row in rows] == [True, False, False, False]
    assert r"best of [bold]eval by acc: [/acc]\x1b=0.75" in rows[2]
    assert "number 2 of" in rows[3]


def test_json_gives_the_same_as_data(run, paceline):
    code, text = paceline("checkpoints", run, "--json", "--verify")
    found = json.loads(text)["checkpoints"]
    assert (code, [(e["step"], e["place"]) for e in found]) == (0, [(30, None), (10, None), (20, 1), (5, 2)])
    assert found[2]["scores"] == {"[/acc]\x1b": 0.75}
    files = [file for file in Path(found[0]["path"]).iterdir() if file.name != "manifest.json"]
    assert found[0]["bytes"] == sum(file.stat().st_size for file in files)
    assert [e["step"] for e in json.loads(paceline("checkpoints", found[1]["path"], "--json")[1])["checkpoints"]] == [
        10
    ]


@pytest.mark.parametrize("step", [10, 20])
@pytest.mark.parametrize("name", ["weights.safetensors", "state.safetensors", "state.msgpack", "manifest.json"])
def test_verify_finds_one_changed_bit_in_any_file(run, paceline, step, name):
    (file,) = run.rglob(f"step-{step:08d}-*/{name}")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    for place in (run, file.parent):
        code, text = paceline("checkpoints", place, "--verify")
        assert (code, text.count("DAMAGED")) == (1, 1)
        assert f"{file} is damaged" in text
    assert paceline("checkpoints", run)[0] == 0


@pytest.mark.parametrize(("choice", "step"), [(None, 30), ("latest", 30), ("Best", 20), ("10", 10), ("5", 5)])
def test_an_export_loads_strictly_with_its_tied_weights(run, paceline, tmp_path, choice, step):
    path = tmp_path / "new" / "model.safetensors"
    code, text = paceline("export", run, path, *(["--checkpoint", choice] if choice else []))
    assert code == 0
    assert f"wrote {path} from {run}" in text
    assert_holds(safetensors.torch.load_file(path), step)
    assert os.listdir(path.parent) == [path.name]
    assert path.stat().st_mode == next(run.rglob("manifest.json")).stat().st_mode


def test_what_is_missing_is_an_error_that_says_what_there_is(run, paceline, tmp_path):
    code, text = paceline("export", run, tmp_path / "out", "--checkpoint", "11")
    assert (code, "steps 10, 30" in text, (tmp_path / "out").exists()) == (1, True, False)
    for arguments in (("checkpoints", tmp_path / "none", "--verify"), ("export", tmp_path / "none", tmp_path / "out")):
        code, text = paceline(*arguments)
        assert (code, "There is no checkpoint in" in text) == (1, True)


def test_an_export_replaces_neither_a_folder_nor_a_checkpoints_file(run):
    with pytest.raises(UsageError, match="is a folder"):
        export(run, run)
    with pytest.raises(UsageError, match="part of a checkpoint"):
        export(run, next(run.rglob("weights.safetensors")))


def test_a_failed_export_leaves_the_old_file(run, tmp_path):
    path = tmp_path / "out" / "model.safetensors"
    export(run, path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size // 2, limits[1]))  # as a full disk would
    try:
        with pytest.raises(CheckpointError, match="Cannot write"):
            export(next(run.glob("checkpoints/step-00000010-*")), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_holds(safetensors.torch.load_file(path), 30)
    assert os.listdir(path.parent) == [path.name]


def test_both_work_on_a_store(paceline):
    store = fsspec.filesystem("memory")
    publish("memory://commands/run", 7, net(7).state_dict())
    assert "Every file matches" in paceline("checkpoints", "memory://commands/run", "--verify")[1]
    assert paceline("export", "memory://commands/run", "memory://commands/model.safetensors")[0] == 0
    assert_holds(safetensors.torch.load(store.cat_file("/commands/model.safetensors")), 7)
    store.rm("/commands", recursive=True)


def test_what_safetensors_cannot_hold_is_named(tmp_path):
    checkpoint = publish(tmp_path, 1, {"w": torch.ones(2), "layer._extra_state": {"calls": 3}})
    with pytest.warns(PacelineWarning, match=r"no form for layer\._extra_state"):
        export(checkpoint, tmp_path / "out")
    assert list(safetensors.torch.load_file(tmp_path / "out")) == ["w"]


@pytest.mark.parametrize("command", [[], ["checkpoints"], ["export"]])
def test_help_does_not_import_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "paceline", *command, "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True, timeout=60)
    assert "checkpoint" in result.stdout
    assert "torch" not in {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_listing_and_verifying_do_not_import_torch(tmp_path):
    publish(tmp_path, 1, {"w": torch.ones(2)})
    arguments = [sys.executable, "-X", "importtime", "-m", "paceline", "checkpoints", tmp_path, "--verify"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True, timeout=60)
    assert "Every file matches" in result.stdout
    assert "torch" not in {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
