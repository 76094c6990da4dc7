"""A batch's slices give one result, whoever carries them. The oracle is plain PyTorch that runs them in turn."""

import os
import random
import signal
import time
import warnings
from itertools import groupby

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import paceline
from faults.job import back, gone
from faults.plan import At
from slicing import scripts
from slicing.job import SlicedJob, assert_same
from slicing.oracle import hashed, plain
from slicing.recipes import FASHION
from zoo.habits import HABITS as ZOO

pytestmark = pytest.mark.timeout(300)
LARGEST_SEED = 2**64 - 1
"""An unseeded process may have any."""
NEEDS_FASHION = pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
REAL = [pytest.param("fashion", marks=NEEDS_FASHION), "text"]


@pytest.fixture
def job(tmp_path):
    return SlicedJob(tmp_path)


def linear():
    torch.manual_seed(0)
    model = nn.Linear(2, 1)
    return model, torch.optim.SGD(model.parameters(), 0.1), (torch.randn(16, 2), torch.randn(16, 1))


@pytest.mark.parametrize(
    "options", [{}, {"form": "step"}, {"accumulate": 2}, {"form": "step", "micro_batches": 2}], ids=str
)
def test_a_lone_process_runs_its_slices_in_turn(options):
    weights, reasons = scripts.classify(slices=4, **options)
    assert_same(weights, plain("images", 4, parts=options.get("accumulate") or options.get("micro_batches", 1)))
    assert reasons[None] == 21
    assert reasons["accumulating"] == 3 * (6 * 7 + 2 if "accumulate" in options else 6 * 3 + 2)


def test_the_number_of_slices_and_the_seed_are_checkpointed(tmp_path, monkeypatch):
    scripts.classify(slices=4, stop=9, directory=tmp_path)
    monkeypatch.setattr(torch, "initial_seed", lambda: 99)
    assert_same(scripts.classify(directory=tmp_path)[0], plain("images", 4))


@pytest.mark.parametrize(("seed", "words"), [({}, (0, 7)), ({"seed": 0}, (0,)), ({"seed": 3}, (3,))])
def test_each_slice_draws_by_the_manuals_formula(seed, words):
    model, optimizer, data = linear()
    torch.manual_seed(7)
    drawn = []
    with paceline.Session(model, optimizer, F.mse_loss, slices=2, **seed) as session:
        for inputs, targets in session.batches(data, 8):
            drawn.append((torch.rand(()).item(), random.random(), np.random.rand()))
            session.step(inputs, targets)
    seeds = [hashed("step", *words, 0, start, number) for start in (0, 8) for number in (0, 1)]
    assert drawn == [
        (
            torch.rand((), generator=torch.Generator().manual_seed(seed)).item(),
            random.Random(seed).random(),
            np.random.RandomState(hashed("numpy", seed)).rand(),
        )
        for seed in seeds
    ]


def test_a_buffer_that_one_slice_writes_is_averaged_and_an_integer_comes_from_the_first():
    model, optimizer, data = linear()
    for name, value in {"level": 2.0, "mask": -torch.inf, "last": 0}.items():
        model.register_buffer(name, torch.tensor(value))
    with paceline.Session(model, optimizer, F.mse_loss, slices=4) as session:
        for number, batch in enumerate(session.batches(data, 16)):
            assert (model.level, model.last) == (2, 0)
            model.level += 8 * (number == 2)
            model.last += number + 5
            session.step(*batch)
    assert (model.level, model.mask, model.last) == (4, -torch.inf, 5)


def test_a_skipped_slice_leaves_the_others_update():
    (model, optimizer, (inputs, targets)), (expected, by_hand, _) = linear(), linear()
    with paceline.Session(model, optimizer, F.mse_loss, slices=4) as session, pytest.warns(match="counts as skipped"):
        for number, batch in enumerate(session.batches((inputs, targets), 16, shuffle=False)):
            if number in (1, 2):
                session.step(*batch)
    F.mse_loss(expected(inputs[4:12]), targets[4:12]).backward()
    by_hand.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_ready_batches_and_sync_batch_norm_get_slices_of_their_own_kind(caplog):
    def sizes(model):
        found, ready = [], [(torch.randn(rows, 2), torch.randn(rows, 1)) for rows in (9, 5)]
        with paceline.Session(model, torch.optim.SGD(model.parameters(), 0.1), F.mse_loss, slices=4) as session:
            for inputs, targets in session.batches(ready):
                found.append((len(inputs), session.step(inputs, targets).reason))
        return found

    more = "accumulating"
    assert sizes(nn.Linear(2, 1)) == [(3, more), (2, more), (2, more), (2, None), (3, more), (2, None)]
    assert sizes(nn.Sequential(nn.SyncBatchNorm(2), nn.Linear(2, 1))) == [(9, None), (5, None)]
    assert caplog.text.count("The model has SyncBatchNorm, so this worker runs its 4 slices as one") == 1


def test_what_slices_cannot_honour_is_named(tmp_path):
    model, optimizer, data = linear()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    with paceline.Session(model, optimizer, F.mse_loss, slices=2) as session:
        with pytest.warns(paceline.PacelineWarning, match="between two slices of one batch"):
            for batch in session.batches(data, 16):
                session.step(*batch)
                scheduler.step()
        with pytest.warns(paceline.PacelineWarning, match="cannot be honoured for Shards"):
            for batch in session.batches(paceline.Shards([0], lambda _: zip(*data, strict=True)), 16):
                session.step(*batch)
        with pytest.warns(paceline.PacelineWarning, match="feeds by hand"):
            session.step(*data)
    for slices in (0, "4", 2.0, 10**6):
        with pytest.raises(paceline.UsageError, match=f"slices is {slices!r}"):
            paceline.Session(model, optimizer, slices=slices)


def test_two_updates_on_a_batch_join_its_slices_and_survive_a_stop_between_them(tmp_path, caplog):
    _, reasons = scripts.gan(slices=3, stop=5, directory=tmp_path)
    assert reasons == [("accumulating", "retry"), (None, None), (None, None), (None, "stale")]
    assert caplog.text.count("several updates on one batch") == 1
    weights, reasons = scripts.gan(directory=tmp_path)
    assert reasons[0] == ("stale", None)
    assert_same(weights, scripts.plain_gan())


def test_a_second_update_that_waits_for_the_first_to_be_applied_is_not_made_on_one_slice():
    own, sizes = scripts.Gan(), []
    with paceline.Session(own.model, own.optimizers, slices=2) as session, pytest.warns(match="lacks them"):
        for real, noise in session.batches(own.data, 48):
            turn = own.turn(real, noise, lambda loss, number: session.update(loss, optimizer=own.optimizers[number]))
            if next(turn).applied and next(turn).applied:
                sizes.append(len(real))
    assert sizes == [48]


def without_faults():
    """Several sessions, to start the processes only once."""
    results = {"default": scripts.classify()[0], "fixed": scripts.classify(slices=4, accumulate=2)[0]}
    masks, between = [], []
    for seed in (1, LARGEST_SEED):
        model, optimizer, data = linear()
        torch.manual_seed(seed)
        np.random.seed(0)
        with warnings.catch_warnings(record=True) as caught, paceline.Session(model, optimizer, F.mse_loss) as session:
            warnings.simplefilter("always")
            for batch in session.batches(data, 8):
                masks.append(torch.rand(()).item())
                if seed == 1:
                    np.random.rand()
                session.step(*batch)
            between.append(torch.rand(()).item())
            results[f"noise {seed}"] = [row.item() for row in session.predict(data[0], 1, fn=lambda *_: torch.rand(1))]
        results[f"warned {seed}"] = sum("drew the same numbers" in str(warning.message) for warning in caught)
    return results | {"masks": masks, "between": between}


def test_workers_give_the_oracles_result_and_draw_their_own_numbers():
    chief, other = paceline.launch(without_faults, workers=2, max_restarts=0)
    assert_same(other["default"], plain("images", 2))
    assert_same(other["fixed"], plain("images", 4, parts=2))
    assert len({*chief["masks"], *other["masks"]}) == 8, "slices or seeds share their masks"
    assert chief["between"] == other["between"]
    assert len(set(chief["noise 1"])) == 16
    assert (chief["warned 1"], other["warned 1"], chief[f"warned {LARGEST_SEED}"]) == (1, 0, 0)


@pytest.mark.parametrize("servers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_survivor_carries_the_slices_one_by_one_to_the_same_weights(job, servers):
    plan = [At(4, "SIGKILL", worker=0), back(10, "worker 0")]
    job.run(["--workers", "2", "--servers", str(servers)], plan, script="classify", largest=12, pause=0.05)
    job.assert_ends_with(plain("images", 2))
    assert job.about(1)["accumulating"] >= 6
    assert job.about(0)[None] > 0, "the restarted worker never trained"


@pytest.mark.parametrize(
    ("flags", "point"),
    [
        ("--workers 2", "second"),
        pytest.param("--workers 2", "after Ready", marks=pytest.mark.slow),
        pytest.param("--workers 3 --servers 1", "second", marks=pytest.mark.slow),
        pytest.param("--workers 1 --servers 1", "second", marks=pytest.mark.slow),
    ],
)
def test_a_death_between_two_updates_leaves_the_second_on_the_whole_batch(job, flags, point):
    job.run(flags.split(), [At(5, "SIGKILL", worker=0, point=point)], script="gan")
    workers = int(flags.split()[1])
    job.assert_ends_with(scripts.plain_gan(), workers)
    assert point != "second" or ("stale", None) in job.about(workers - 1)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", REAL)
@pytest.mark.parametrize("servers", [0, 1])
def test_real_models_keep_their_result_through_every_fault(job, recipe, servers):
    flags = ["--workers", "2", "--servers", str(servers), "--lease", "2"]
    options = {"script": "classify", "recipe": recipe, "largest": 12, "slow": 0.1, "epochs": 4}
    plan = [
        At(3, "SIGKILL", worker=0), back(6, "worker 0"),
        At(11, "SIGSTOP", worker=1), gone(12, "worker 1"), At(13, "SIGCONT", "worker 1", worker=0),
    ]  # fmt: skip
    job.run(flags, plan, stop=17, **options)
    job.run(flags, [At(20, "SIGKILL", worker=1, point="after Ready")], **options)
    job.assert_ends_with(plain(recipe, 2, epochs=4))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "workers", "servers"),
    [
        *(pytest.param("fashion", n, servers, marks=NEEDS_FASHION) for n in (2, 3, 4) for servers in (0, 1)),
        *(("text", n, servers) for n, servers in [(2, 0), (2, 1), (3, 0), (3, 2), (4, 0), (4, 1)]),
    ],
)
def test_four_slices_give_one_result_on_any_workers(job, recipe, workers, servers):
    flags = ["--workers", str(workers), "--servers", str(servers), "--slices", "4"]
    job.run(flags, [At(9, "SIGKILL", worker=1)], script="classify", recipe=recipe, largest=6, form="step", pause=0)
    job.assert_ends_with(plain(recipe, 4), workers)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "servers"), [("many_habits", 0), ("many_habits", 1), ("head_replaced_under_a_wrapper", 0)]
)
def test_what_passes_write_and_scripts_change_survives_kills(job, name, servers):
    plan = [
        At(1, "SIGKILL", worker=1, point="after Ready"),
        back(4, "worker 1"),
        At(6, "SIGKILL", worker=0),
        back(7, "worker 0"),
    ]
    job.run(["--workers", "2", "--servers", str(servers)], plan, script="zoo", name=name)
    job.assert_ends_with(ZOO[name].plain())


@pytest.mark.slow
@pytest.mark.parametrize("recipe", REAL)
def test_four_slices_give_that_result_alone(recipe):
    assert_same(scripts.classify(recipe=recipe, slices=4)[0], plain(recipe, 4))


@pytest.mark.slow
def test_a_slow_worker_carries_fewer_slices_and_the_weights_stay(job):
    job.run(["--workers", "2", "--slices", "6"], script="classify", slow=0.04, pause=0.01, epochs=12)
    job.assert_ends_with(plain("images", 6, epochs=12))
    assert job.about(0)["accumulating"] > 1.5 * job.about(1)["accumulating"]


@pytest.mark.slow
def test_the_first_worker_back_after_all_were_lost_keeps_to_one_slice_at_a_time(job):
    plan = [At(9, "SIGKILL", "worker 1,self", worker=0)]
    job.run(["--workers", "2"], plan, script="classify", largest=12).assert_ends_with(plain("images", 2))


@pytest.mark.slow
def test_workers_beyond_the_slices_follow_and_say_so(job):
    job.run(["--workers", "3", "--slices", "2"], script="classify").assert_ends_with(plain("images", 2), 3)
    assert job.output.count("so this one only follows") == 1


def cut_models():
    shard = paceline.Hybrid(shard=True)
    results = {"shard": scripts.classify(slices=3, strategy=shard, form="step")[0]}
    results["update"] = scripts.classify(slices=3, strategy=shard)[0]
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1)).double()
    data = (torch.randn(24, 2).double(), torch.randn(24, 1).double())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with paceline.Session(model, optimizer, F.mse_loss, slices=3, strategy="hybrid:stages=2") as session:
        for batch in session.batches(data, 12, epochs=2):
            session.step(*batch)
        return results | {"stages": session.state_dict()}


@pytest.mark.slow
def test_a_cut_model_runs_the_same_slices():
    results = paceline.launch(cut_models, workers=2, max_restarts=0)[0]
    assert_same(results["shard"], plain("images", 3))
    assert_same(results["update"], plain("images", 3))
    assert_same(results["stages"], cut_models()["stages"])


def dropout_comes_late():
    """Worker 1 is slow. Once its slice has shrunk, the model begins to draw."""
    model, optimizer, _ = linear()
    model, data, steps = nn.Sequential(model, nn.Dropout(0.0)), (torch.randn(64, 2), torch.randn(64, 1)), []
    with paceline.Session(model, optimizer, F.mse_loss) as session:
        for inputs, targets in session.batches(data, 64, epochs=None):
            time.sleep(0.002 * len(inputs) * session.cluster.index)
            steps.append((len(inputs), model[1].p, session.step(inputs, targets).reason))
            if len(inputs) != 32:
                model[1].p = 0.5
            if sum(p > 0 for _, p, _ in steps) == 70:
                session.request_stop()
    return [step for step, _ in groupby(steps)]


@pytest.mark.slow
def test_a_step_that_begins_to_draw_is_not_applied_on_unequal_slices(monkeypatch):
    monkeypatch.delenv("PACELINE_MAX_SLICE")
    fast, _ = paceline.launch(dropout_comes_late, workers=2, max_restarts=0)
    assert fast[:4] == [(32, 0.0, None), (47, 0.0, None), (47, 0.5, "retry"), (32, 0.5, None)]
    assert {size for size, _, _ in fast[4:]} <= {32}


def reads_files(marker):
    model, optimizer, (inputs, targets) = linear()
    shards, sizes = paceline.Shards(range(8), lambda _: zip(inputs, targets, strict=True)), set()
    with paceline.Session(model, optimizer, F.mse_loss) as session:
        for batch in session.batches(shards, 8):
            if session.cluster.index and session.global_step == 2 and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            sizes.add(len(batch[0]))
            session.step(*batch)
    return sizes, session.examples


@pytest.mark.slow
def test_under_shards_a_survivors_slice_keeps_its_size(tmp_path):
    assert paceline.launch(reads_files, tmp_path / "killed", workers=2)[0] == ({4}, 128)
