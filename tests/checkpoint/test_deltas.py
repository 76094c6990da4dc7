"""Delta checkpoints give the rows of every step, and a Follower serves them."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import paceline
from maths import open_tables
from maths.jobs import Worker
from paceline.checkpoint.catalog import catalog
from paceline.hooks import Checkpoint

EVERY_STEP = {"every_steps": 1, "deltas": 4, "keep": None}


def assert_step(weights, step):
    assert_close(open_tables.outcome(weights), open_tables.plain_steps("small")[step], rtol=1e-3, atol=1e-4)


def by_step(run, **options):
    return {entry.step: entry for entry in catalog(run, **options).checkpoints}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deltas")
    open_tables.train("small", Worker(0, 1, folder), saving=EVERY_STEP)
    return folder / "run"


def copy_up_to(finished, run, last):
    for step, entry in by_step(finished).items():
        if step <= last:
            shutil.copytree(entry.path, run / "checkpoints" / Path(entry.path).name, dirs_exist_ok=True)
    return run


def test_every_checkpoint_of_a_chain_has_the_rows_of_plain_dicts(finished):
    saved = by_step(finished, verify=True)
    assert [len(saved[step].follows) for step in range(1, 31)] == [*[0, 1, 2, 3, 4] * 5, 0, 1, 2, 3, 0]
    for step, entry in saved.items():
        assert not entry.damage
        assert_step(weights := paceline.load_weights(entry.path), step)
        assert weights["0.weight"].touched == len(open_tables.plain_steps("small")[step]["ids"])


def test_a_damaged_delta_is_named_and_the_run_resumes_from_the_step_before_it(finished, tmp_path):
    run = copy_up_to(finished, tmp_path / "run", 15)
    max(Path(by_step(run)[14].path).glob("table-*")).write_bytes(b"damaged")
    assert [step for step, entry in by_step(run, verify=True).items() if entry.damage] == [15, 14]
    with pytest.warns(paceline.PacelineWarning, match=r"table-0.*damaged.*\(step 13\)"):
        result = open_tables.train("small", Worker(0, 1, tmp_path))
    assert_close(result, open_tables.plain("small"), rtol=1e-3, atol=1e-4)


def test_a_delta_that_is_moved_away_says_what_it_needs(finished, tmp_path):
    shutil.copytree(by_step(finished)[7].path, tmp_path / "alone")
    with pytest.raises(paceline.CheckpointError, match="needs the checkpoint step-00000006"):
        paceline.load_weights(tmp_path / "alone")


def train_rows(run, batches, hook, after_step=lambda session: None):
    """Each step lowers the rows of its ids by 1, and the bias too."""
    net = nn.Sequential(paceline.Embedding(100_000, 8, init_std=0.0), nn.Linear(1, 1))
    nn.init.zeros_(net[1].bias)
    with paceline.Session(net, torch.optim.SGD(net.parameters(), 1.0), directory=run, hooks=[hook]) as session:
        for ids in batches:
            session.update(net[0](ids).sum() + net[1].bias.sum())
            after_step(session)


def test_a_delta_has_only_the_changed_rows_and_stays_with_all_that_it_needs(tmp_path):
    batches = [torch.arange(100_000), *torch.arange(6000).split(1000)]
    expected, listings = torch.zeros(100_000, 8), []

    def save(session):
        if session.global_step == 3:  # The next cannot follow a checkpoint that is gone.
            shutil.rmtree(by_step(tmp_path)[2].path)
        expected[batches[session.global_step - 1]] -= 1
        assert_close(paceline.load_weights(session.save())["0.weight"], expected)
        listings.append(by_step(tmp_path))

    train_rows(tmp_path, batches, Checkpoint(keep=1, deltas=2), save)
    assert [sorted(listing) for listing in listings] == [[1], [1, 2], [3], [3, 4], [3, 4, 5], [6], [6, 7]]
    assert listings[1][2].bytes < 0.02 * listings[1][1].bytes
    assert [(step, entry.follows) for step, entry in by_step(tmp_path).items()] == [(7, [])]


def test_a_delta_has_no_row_of_a_frozen_table(tmp_path):
    net = nn.Sequential(paceline.Embedding(1000, 8).requires_grad_(False), nn.Linear(8, 1))
    net[0].load_state_dict({"weight": (rows := torch.randn(1000, 8))})
    optimizer = torch.optim.SGD(net[1].parameters(), 0.1)
    with paceline.Session(net, optimizer, directory=tmp_path, hooks=[Checkpoint(deltas=1)]) as session:
        for _ in range(2):
            session.update(net(torch.arange(5)).sum())
            path = session.save()
        assert not list(Path(path).glob("table-*"))
        assert_close(paceline.load_weights(path)["0.weight"], rows)


def test_a_follower_has_the_rows_of_plain_dicts_and_reads_no_file_twice(finished, tmp_path):
    model, _ = open_tables.build("small")
    with paceline.Follower(tmp_path, model) as follower:
        with pytest.raises(paceline.CheckpointError, match="no checkpoint"):
            follower.refresh()
        for step in (2, 3, 5, 9, 9, 10, 23, 25, 30):
            copy_up_to(finished, tmp_path, step)
            for entry in (entry for entry in by_step(tmp_path).values() if entry.step <= (follower.step or 0)):
                for file in Path(entry.path).glob("table-*"):
                    file.unlink()
            assert follower.refresh() == step
            assert_step(model.state_dict(), step)


def test_a_follower_stays_at_the_step_before_a_damaged_delta(finished, tmp_path):
    model, _ = open_tables.build("small")
    follower = paceline.Follower(copy_up_to(finished, tmp_path, 11), model)
    assert follower.refresh() == 11
    max(Path(by_step(copy_up_to(finished, tmp_path, 14))[13].path).glob("table-*")).unlink()
    with pytest.warns(paceline.PacelineWarning, match="missing"):
        assert follower.refresh() == 12
    assert_step(model.state_dict(), 12)


class Served(nn.Sequential):
    """It stops between its table and its bias until it is told to go on."""

    def __init__(self):
        super().__init__(paceline.Embedding(100_000, 8), nn.Linear(1, 1))
        self.is_inside, self.may_go_on = threading.Event(), threading.Event()

    @torch.no_grad()
    def forward(self, ids):
        rows = self[0](ids)
        self.is_inside.set()
        assert self.may_go_on.wait(30)
        return float(rows.mean()), float(self[1].bias)


def test_a_call_that_is_under_way_ends_with_the_step_that_it_began_with(tmp_path):
    model, ids, seen = Served(), torch.arange(5), []
    follower = paceline.Follower(tmp_path, model)

    def serve(session):
        session.save()
        if session.global_step == 1:
            follower.refresh()
            return
        with ThreadPoolExecutor(2) as threads:
            call = threads.submit(model, ids)
            assert model.is_inside.wait(30)
            refresh = threads.submit(follower.refresh)
            while not (follower._lock._has_writer or refresh.done()):
                model.may_go_on.wait(0.01)
            model.may_go_on.set()
            seen.extend([call.result(), refresh.result(), model(ids)])

    train_rows(tmp_path, [ids, ids], Checkpoint(deltas=1), serve)
    assert seen == [(-1, -1), 2, (-2, -2)]
    with follower.hold() as step, pytest.raises(paceline.UsageError, match="Move it out"):
        assert step == 2
        follower.refresh()


@pytest.mark.parametrize(
    ("model", "text"),
    [
        (lambda: nn.Sequential(paceline.EmbeddingBag(None, 3)), r"has 1\.weight, which the model lacks"),
        (lambda: nn.Sequential(paceline.EmbeddingBag(None, 4), nn.Linear(3, 1)), r"0\.weight of shape"),
        (lambda: nn.Sequential(nn.EmbeddingBag(9, 3), nn.Linear(3, 1)), r"0\.weight as a table"),
    ],
)
def test_a_follower_refuses_another_model_by_name(finished, model, text):
    with pytest.raises(paceline.MismatchError, match=text):
        paceline.Follower(finished, model()).refresh()


@pytest.mark.parametrize("deltas", [-1, 1.5, "3", 10**6])
def test_a_bad_number_of_deltas_is_refused(deltas):
    with pytest.raises(paceline.UsageError, match="deltas is"):
        Checkpoint(deltas=deltas)
