"""Frozen weights are written once in a run, are never stale, and leave each checkpoint whole."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import paceline
from hosts import s3
from maths.jobs import Job, Layout
from paceline.checkpoint import frozen
from paceline.checkpoint.catalog import catalog
from paceline.checkpoint.contents import Contents
from paceline.checkpoint.export import export
from paceline.checkpoint.write import write
from paceline.errors import CheckpointError, PacelineWarning, UsageError
from paceline.hooks import Checkpoint, KeepBest
from paceline.storage.archive import Archive
from paceline.storage.folder import Folder
from paceline.storage.retention import Retention

FROZEN = "frozen-0.safetensors"
IDS, TARGETS = torch.arange(8), torch.linspace(0, 1, 8)[:, None]
BASE = torch.arange(1 << 18).float()


def build(seed=0, rows=1 << 15):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Embedding(rows, 8).requires_grad_(False), nn.Linear(8, 1))


def train(directory, epochs, strategy="allreduce", **size):
    model = build(**size)
    options = {"directory": directory, "strategy": strategy, "hooks": [Checkpoint(every_steps=1, keep=2), KeepBest()]}
    with paceline.Session(model, torch.optim.SGD(model[1].parameters(), 0.05), F.mse_loss, **options) as session:
        for batch in session.batches((IDS, TARGETS), 8, epochs=epochs):
            session.step(*batch)
        session.evaluate([(IDS, TARGETS)])


def plain(steps, **size):
    model = build(**size)
    optimizer = torch.optim.SGD(model[1].parameters(), 0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        F.mse_loss(model(IDS), TARGETS).backward()
        optimizer.step()
    return dict(model.state_dict())


def save(directory, step, writer=None, **weights):
    contents = Contents(step, {"base": BASE, "tied": BASE} | weights, {}, frozenset({"base", *weights}))
    return Archive(directory).publish(write(directory, contents, frozen_writer=writer), Retention())


def copies(directory):
    """How many frozen files a run seems to have, and how many the disk holds."""
    files = list(Path(directory).rglob("frozen-*"))
    return len(files), len({file.stat().st_ino for file in files})


def test_a_run_writes_them_once_and_each_checkpoint_is_whole(tmp_path):
    run = tmp_path / "run"
    train(run, 3)
    train(run, 5)
    assert copies(run) == (3, 1), "two checkpoints and the best"
    entries = catalog(run, verify=True).checkpoints
    assert [entry.damage for entry in entries] == [[], [], []]
    assert all(0.9 * entry.bytes < entry.frozen_bytes for entry in entries)
    moved = [(entry.step, shutil.copytree(entry.path, tmp_path / str(n))) for n, entry in enumerate(entries)]
    shutil.rmtree(run)
    for step, folder in moved:
        model = build(seed=1)
        paceline.WarmStart(folder).apply(model)
        exported = load_file(export(folder, tmp_path / "model.safetensors"))
        for weights in (paceline.load_weights(folder), exported, dict(model.state_dict())):
            assert_close(weights, plain(step))
    with pytest.raises(UsageError, match="part of a checkpoint"):
        export(folder, folder / FROZEN)
    (folder / FROZEN).unlink()
    with pytest.raises(CheckpointError, match=f"{FROZEN} is damaged: it is missing.*restore"):
        paceline.load_weights(folder)


def test_a_frozen_weight_that_changes_is_saved_anew(tmp_path):
    model, saved = build(), []
    table = model[0]
    changes = [
        lambda: None,
        lambda: table.weight.data.view(-1)[-1:].add_(1),
        lambda: setattr(table, "max_norm", 0.5),
        lambda: table.requires_grad_(True),
        lambda: table.requires_grad_(False),
    ]
    optimizer, hooks = torch.optim.SGD(model.parameters(), 0.1), [Checkpoint(keep=None)]
    with paceline.Session(model, optimizer, F.mse_loss, directory=tmp_path, hooks=hooks) as session:
        for change in changes:
            change()
            session.step(IDS, TARGETS)
            session.save()
            saved.append({name: value.clone() for name, value in model.state_dict().items()})
    for step, expected in enumerate(saved, 1):
        (folder,) = tmp_path.glob(f"checkpoints/step-{step:08d}-*")
        assert_close(paceline.load_weights(folder), expected, atol=0, rtol=0)


def test_a_change_costs_only_the_file_that_it_is_in(tmp_path, monkeypatch):
    monkeypatch.setattr(frozen, "FILE_BYTES", BASE.nbytes)
    save(tmp_path, 1, other=torch.zeros(3, dtype=torch.bfloat16))
    save(tmp_path, 2, other=torch.zeros(3, dtype=torch.float16))
    assert copies(tmp_path) == (4, 3)
    weights = paceline.load_weights(tmp_path)
    assert list(weights) == ["base", "tied", "other"] and weights["tied"] is weights["base"]
    assert weights["other"].dtype == torch.float16


@pytest.mark.parametrize("weights", [{"base": BASE[:1000]}, {"base": BASE, "trained": BASE.repeat(10)}])
def test_a_checkpoint_with_little_that_is_frozen_has_one_weights_file(tmp_path, weights):
    manifest = write(tmp_path, Contents(1, weights, {}, frozenset({"base"})))
    assert manifest.version == 1
    assert_close(load_file(tmp_path / "checkpoints" / manifest.name / "weights.safetensors"), weights)


def test_damage_is_found_and_does_not_pass_into_the_next_checkpoint(tmp_path):
    writer = frozen.FrozenWriter()
    with Path(save(tmp_path, 1, writer), FROZEN).open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"x")
    assert_close(paceline.load_weights(save(tmp_path, 2, writer))["base"], BASE)
    assert [bool(entry.damage) for entry in catalog(tmp_path, verify=True).checkpoints] == [False, True]


def test_a_disk_without_hard_links_gets_a_file_for_each_checkpoint(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    save(tmp_path, 1)
    assert_close(paceline.load_weights(save(tmp_path, 2))["base"], BASE)
    assert copies(tmp_path) == (2, 2)


def test_s3_gets_them_once_and_copies_them_by_itself(tmp_path):
    with s3.bucket("runs") as requests:
        run, writer = "s3://runs/lr[0.1]", frozen.FrozenWriter()
        paths = [save(run, step, writer) for step in range(3)]
        transfers = [(verb, bool(copied)) for verb, path, copied in requests if FROZEN in path and verb != "HEAD"]
        assert transfers == [("PUT", False), ("PUT", True), ("PUT", True)]
        assert_close(load_file(export(run, tmp_path / "model"))["tied"], BASE)

        newest = Folder.at(paths[-1])
        newest.replace(FROZEN, newest.read(FROZEN)[:-1] + b"x")
        with pytest.warns(PacelineWarning, match="does not match its checksum"):
            assert_close(paceline.load_weights(run)["base"], BASE)
        assert_close(paceline.load_weights(save(run, 3))["base"], BASE)


@pytest.mark.slow
def test_shards_write_them_once(tmp_path):
    def case(worker):
        for epochs in (2, 4):
            train(worker.folder, epochs, paceline.Hybrid(shard=True), rows=1 << 16)

    Job(Layout(2), {"run": case}, tmp_path).results("run")
    assert copies(tmp_path / "run") == (5, 3), "each worker's in two checkpoints, and the whole in the best"
    assert_close(paceline.load_weights(tmp_path / "run"), plain(4, rows=1 << 16))
