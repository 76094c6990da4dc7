"""New data in an old directory is trained on, and the same data resumes, wherever it lies."""

import logging
import os
import shutil
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import Dataset

import paceline
from paceline import MismatchError, PacelineWarning, Session, Shards
from paceline.hooks import StopAtStep

pytestmark = pytest.mark.filterwarnings("error::paceline.PacelineWarning")
BATCH = 4


def rows_of(day, count=24):
    table = torch.randn(count, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(day))
    return table[:, :3], table[:, 3:]


def build():
    torch.manual_seed(0)
    net = nn.Linear(3, 1).double()
    return net, torch.optim.Adam(net.parameters(), 0.05)


def plain(*days):
    net, optimizer = build()
    for inputs, targets in days:
        for x, y in zip(inputs.split(BATCH), targets.split(BATCH), strict=True):
            optimizer.zero_grad()
            F.mse_loss(net(x), y).backward()
            optimizer.step()
    return dict(net.state_dict())


def read(path):
    yield from zip(*torch.load(path), strict=True)


def as_files(folder, rows):
    folder.mkdir(parents=True, exist_ok=True)
    for number, part in enumerate(zip(*(column.chunk(2) for column in rows), strict=True)):
        torch.save([column.clone() for column in part], folder / f"part-{number}")
    return Shards(sorted(folder.iterdir()), read)


def as_urls(folder, rows):
    examples = list(zip(*rows, strict=True))
    half = len(examples) // 2
    store = {f"store://{folder}/part-0": examples[:half], f"store://{folder}/part-1": examples[half:]}
    return Shards(list(store), store.get)


KINDS = {
    "files": as_files,
    "URLs": as_urls,
    "arrays": lambda folder, rows: rows,
    "a dataset": lambda folder, rows: list(zip(*rows, strict=True)),
    "ready batches": lambda folder, rows: lambda: zip(*(column.split(BATCH) for column in rows), strict=True),
}


def train(directory, *calls, hooks=(), **options):
    with Session(*build(), F.mse_loss, directory=directory, hooks=hooks) as session:
        for data in calls:
            data = data(session) if getattr(data, "needs_session", False) else data
            for x, y in session.batches(data, None if callable(data) else BATCH, shuffle=False, **options):
                session.step(x, y)
    return session.global_step


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_each_day_is_trained_on_once_with_the_optimizers_state(tmp_path, kind, resume):
    counts = (24, 32, 40) if kind in ("files", "URLs", "ready batches") or resume else (24, 24, 24)
    days, steps = [rows_of(day, count) for day, count in enumerate(counts)], 0
    for day, rows in enumerate(days):
        steps += len(rows[0]) // BATCH
        for folder in (f"dt={day}", f"another host/dt={day}"):
            assert train(tmp_path / "run", KINDS[kind](tmp_path / folder, rows), resume=resume) == steps
    assert_close(paceline.load_weights(tmp_path / "run"), plain(*days))


def test_an_estimator_tells_days_whose_files_differ_only_in_their_folder(tmp_path):
    def model_fn(params):
        return dict(zip(("model", "optimizer"), build(), strict=True), loss=F.mse_loss)

    days = [rows_of(0), rows_of(1)]
    for day in (0, 0, 1, 1):
        files = as_files(tmp_path / f"dt={day}", days[day])
        paceline.Estimator(model_fn, tmp_path / "run").train(files, BATCH, shuffle=False)
    assert_close(paceline.load_weights(tmp_path / "run"), plain(*days))


@pytest.mark.parametrize("kind", KINDS)
def test_a_later_day_that_was_cut_short_resumes_from_another_folder(tmp_path, kind):
    old, new = rows_of(0), rows_of(1)
    train(tmp_path / "run", *[KINDS[kind](tmp_path / "old", old)] * 2)
    assert train(tmp_path / "run", *[KINDS[kind](tmp_path / "new", new)] * 2, hooks=[StopAtStep(last_step=20)]) == 20
    shutil.rmtree(tmp_path / "new", ignore_errors=True)
    assert train(tmp_path / "run", *[KINDS[kind](tmp_path / "moved", new)] * 2) == 24
    assert_close(paceline.load_weights(tmp_path / "run"), plain(old, old, new, new))


def test_new_data_after_a_day_that_was_cut_short_is_trained_on_whole(tmp_path):
    old, new = rows_of(0), rows_of(1)
    train(tmp_path, old, old, hooks=[StopAtStep(last_step=8)])
    with pytest.warns(PacelineWarning, match="cut short on other data"):
        train(tmp_path, new, new)
    assert_close(paceline.load_weights(tmp_path), plain(old, [column[:8] for column in old], new, new))


def test_one_changed_label_makes_arrays_new_and_another_length_names_the_way(tmp_path):
    inputs, targets = rows_of(0)
    train(tmp_path, (inputs, targets))
    assert train(tmp_path, (inputs, targets.index_fill(0, torch.tensor([5]), 0))) == 12
    with pytest.raises(MismatchError, match="resume=True"):
        train(tmp_path, rows_of(1, 32))


def test_finished_calls_on_data_that_the_model_makes_are_not_done_again(tmp_path):
    def labelled(session):
        return rows_of(0)[0], session.model(rows_of(0)[0]).detach() + 1

    labelled.needs_session = True
    train(tmp_path, *[labelled] * 3, hooks=[StopAtStep(last_step=12)])
    with pytest.warns(PacelineWarning, match="Call . of `batches` reads other data"):
        assert train(tmp_path, *[labelled] * 3) == 18


class Jittered(Dataset):
    def __init__(self, day):
        self.rows, self.generator = rows_of(day), np.random.default_rng()

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.rows[0][index] + self.generator.random(), self.rows[1][index]


def test_data_that_is_never_the_same_twice_resumes_and_is_told_apart_by_its_version(tmp_path):
    train(tmp_path, Jittered(0), hooks=[StopAtStep(last_step=2)])
    assert train(tmp_path, Jittered(0)) == 6
    with pytest.warns(PacelineWarning, match="version="):
        assert train(tmp_path, Jittered(1)) == 6
    assert [train(tmp_path, Jittered(day), version=f"day {day}") for day in (1, 1, 2)] == [12, 12, 18]


def test_names_decide_where_a_checkpoint_has_no_more(tmp_path, monkeypatch):
    with monkeypatch.context() as released:
        released.setattr("paceline.data.shards.ShardSource.marks", lambda self: {})
        train(tmp_path / "run", as_files(tmp_path / "dt=0", rows_of(0)), resume=True, hooks=[StopAtStep(last_step=2)])
    assert train(tmp_path / "run", as_files(tmp_path / "dt=1", rows_of(1)), resume=True) == 6
    assert train(tmp_path / "run", as_files(tmp_path / "dt=2", rows_of(2)), resume=True) == 12


def test_a_finished_epochs_loop_says_how_to_train_on_new_data(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("paceline"), "propagate", True)
    for day in range(2):
        with Session(*build(), F.mse_loss, directory=tmp_path / "epochs") as session:
            for _ in session.epochs(2):
                for x, y in session.batches(rows_of(day), BATCH):
                    session.step(x, y)
    assert "trains nothing" in caplog.text and "resume=True" in caplog.text


def two_more_days(folder, resume):
    """Worker 1 dies in the second, and so replays the first."""
    with Session(*build(), F.mse_loss, directory=folder / "run") as session:
        for day in (1, 2):
            for x, y in session.batches(rows_of(day), BATCH, shuffle=False, resume=resume):
                if session.global_step == 14 and session.cluster.index == 1 and not (folder / "killed").exists():
                    (folder / "killed").touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                session.step(x, y)


@pytest.mark.parametrize("resume", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_workers_agree_that_data_is_new_and_so_does_one_that_is_restarted(tmp_path, resume):
    train(tmp_path / "run", rows_of(0))
    paceline.launch(two_more_days, tmp_path, resume, workers=2)
    assert (tmp_path / "killed").exists()
    assert_close(paceline.load_weights(tmp_path / "run"), plain(*map(rows_of, range(3))))
