"""A lone session: its loops, its checkpoints and its refusals, against plain PyTorch."""

import copy
import json
import os
import pty
import re
import resource
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

import paceline
from paceline import CheckpointError, MismatchError, PacelineWarning, Session, UsageError
from paceline.data.order import order
from paceline.hooks import Checkpoint, Log, StopAtStep

GENERATOR = torch.Generator().manual_seed(1)
DATA = (torch.randn(40, 4, generator=GENERATOR), torch.randint(3, (40,), generator=GENERATOR))


def build(width=8):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 3))
    return net, torch.optim.Adam(net.parameters(), 0.01)


def plain(epochs, after_epoch=lambda optimizer: lambda: None):
    net, optimizer = build()
    finish_epoch = after_epoch(optimizer)
    for epoch in range(epochs):
        for ids in order(0, epoch, 40).split(8):
            optimizer.zero_grad()
            F.cross_entropy(net(DATA[0][ids]), DATA[1][ids]).backward()
            optimizer.step()
        finish_epoch()
    return net.state_dict()


def assert_same(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def train(directory, epochs, hooks=(), width=8, data=DATA, **options):
    net, optimizer = build(width)
    with Session(net, optimizer, F.cross_entropy, directory=directory, hooks=hooks, **options) as session:
        for x, y in session.batches(data, 8, epochs=epochs):
            session.step(x, y)
    return session


def steps_saved(directory):
    return sorted(json.loads(path.read_text())["step"] for path in directory.glob("checkpoints/*/manifest.json"))


def test_alone_it_equals_plain_training_with_dropout_and_starts_no_process_thread_or_port():
    net, optimizer = build()
    process = psutil.Process()
    before = (process.children(), process.net_connections("all"), set(threading.enumerate()))
    with Session(net, optimizer, strategy=paceline.Async()) as session:
        for x, y in session.batches(DATA, 8, epochs=3):
            session.update(F.cross_entropy(net(x), y))
        assert (process.children(), process.net_connections("all"), set(threading.enumerate())) == before
    assert_same(net.state_dict(), plain(3))
    assert (session.global_step, session.local_step, session.is_chief) == (15, 15, True)
    optimizer.step()


@pytest.mark.parametrize("stop", [3, 5, 7])
@pytest.mark.parametrize("loop", ["epochs", "range", "range with state"])
def test_a_stopped_run_resumes_exactly_with_a_scheduler_that_the_script_steps(tmp_path, stop, loop):
    def halving(optimizer):
        return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    for hooks, epochs in (([StopAtStep(last_step=stop)], 2), ([], 2), ([], 2), ([], 3)):
        net, optimizer = build()
        scheduler = halving(optimizer)
        state = None if loop == "range" else {"halving": scheduler}
        with Session(net, optimizer, F.cross_entropy, directory=tmp_path, hooks=hooks, state=state) as session:
            for _ in session.epochs(epochs) if loop == "epochs" else range(epochs):
                for x, y in session.batches(DATA, 8):
                    session.step(x, y)
                scheduler.step()
    assert session.local_step == 5
    assert optimizer.param_groups[0]["lr"] == 0.01 / 8
    assert_same(net.state_dict(), plain(3, lambda optimizer: halving(optimizer).step))


@pytest.mark.parametrize("how", ["break", "crash"])
def test_a_run_that_broke_off_mid_epoch_repeats_and_skips_nothing(tmp_path, how):
    net, optimizer = build()
    session = Session(net, optimizer, F.cross_entropy, directory=tmp_path, hooks=[Checkpoint(every_steps=3)])
    for x, y in session.batches(DATA, 8, epochs=2):
        if session.step(x, y).global_step == 7:
            break
    session.close() if how == "break" else session.abandon()
    resumed = train(tmp_path, 2)
    assert resumed.local_step == (3 if how == "break" else 4)
    assert_same(resumed.model.state_dict(), plain(2))


def test_a_resumed_run_may_change_its_batch_size(tmp_path):
    seen = []
    for size, hooks in ((8, [StopAtStep(last_step=2)]), (5, [])):
        net, optimizer = build()
        with Session(net, optimizer, F.cross_entropy, directory=tmp_path, hooks=hooks) as session:
            for x, y, ids in session.batches((*DATA, torch.arange(40)), size):
                session.step(x, y)
                seen += ids.tolist()
    assert sorted(seen) == list(range(40))


def test_a_group_added_in_an_epoch_that_is_skipped_comes_back(tmp_path):
    def run(directory, hooks):
        net, _ = build()
        net[0].requires_grad_(False)
        optimizer = torch.optim.Adam(net[1:].parameters(), 0.01)
        with Session(net, optimizer, F.cross_entropy, directory=directory, hooks=hooks) as session:
            for epoch in session.epochs(3):
                if epoch == 1:
                    optimizer.add_param_group({"params": net[0].requires_grad_().parameters(), "lr": 0.1})
                for x, y in session.batches(DATA, 8):
                    session.step(x, y)
        return net.state_dict()

    for stop in (7, 12):
        run(tmp_path, [StopAtStep(last_step=stop)])
    assert_same(run(tmp_path, []), run(None, []))


def test_a_finished_script_trains_no_further_but_evaluates_afresh(tmp_path):
    losses = []
    for targets in (DATA[1], (DATA[1] + 1) % 3):
        net, optimizer = build()
        with Session(net, optimizer, F.cross_entropy, directory=tmp_path) as session:
            for x, y in session.batches(DATA, 8, epochs=2):
                session.step(x, y)
            losses.append(session.evaluate((DATA[0], targets), 7)["loss"])
            assert net.training
        assert losses[-1] == pytest.approx(F.cross_entropy(net.eval()(DATA[0]), targets).item(), abs=1e-6)
    assert (session.global_step, session.local_step) == (10, 0)


def test_hand_fed_steps_resume_and_num_steps_counts_once_for_each_finished_run(tmp_path):
    def run(crash_at=None):
        net, optimizer = build()
        hooks = [StopAtStep(num_steps=6), Checkpoint(every_steps=2)]
        session = Session(net, optimizer, F.cross_entropy, directory=tmp_path, hooks=hooks)
        while not session.should_stop and session.global_step != crash_at:
            session.step(DATA[0].numpy().astype("float64"), DATA[1].numpy().astype("int32"))
        session.abandon() if crash_at else session.close()
        return session.global_step, net.state_dict()

    assert [run(5)[0], run()[0]] == [5, 6]
    step, weights = run()
    net, optimizer = build()
    for _ in range(12):
        optimizer.zero_grad()
        F.cross_entropy(net(DATA[0]), DATA[1]).backward()
        optimizer.step()
    assert step == 12
    assert_same(weights, net.state_dict())


def test_hooks_run_in_order_and_checkpoints_are_kept_by_count(tmp_path):
    events = []

    class Spy(paceline.Hook):
        def __getattribute__(self, name):
            if name in ("begin", "before_step", "after_step", "after_evaluate", "after_save", "end"):
                return lambda session, *details: events.append((name, *details))
            return super().__getattribute__(name)

    session = train(tmp_path, 2, [Spy(), Checkpoint(every_steps=3, keep=2)])
    assert [name for name, *_ in events if name != "after_save"] == [
        "begin",
        *["before_step", "after_step"] * 10,
        "end",
    ]
    saved = [details[0] for name, *details in events if name == "after_save"]
    assert [int(re.search(r"step-(\d+)", path)[1]) for path in saved] == [3, 6, 9, 10]
    assert steps_saved(tmp_path) == [9, 10]
    assert_same(paceline.load_weights(saved[-1]), session.state_dict())


def test_a_damaged_newest_checkpoint_is_named_and_passed_over(tmp_path):
    train(tmp_path, 1, [Checkpoint(every_steps=3)])
    (newest,) = tmp_path.glob("checkpoints/step-00000005*/weights.safetensors")
    newest.write_bytes(newest.read_bytes()[:-4] + b"oops")
    with pytest.warns(PacelineWarning, match=newest.parent.name):
        session = train(tmp_path, 2)
    assert session.local_step == 7
    assert_same(session.model.state_dict(), plain(2))


def test_a_full_disk_deletes_nothing_and_training_goes_on(tmp_path):
    train(tmp_path, 1, [Checkpoint(every_steps=3, keep=1)])
    net, optimizer = build()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with Session(net, optimizer, F.cross_entropy, directory=tmp_path, hooks=[Checkpoint(2, keep=1)]) as session:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        try:
            with pytest.warns(PacelineWarning, match="A checkpoint was not saved"):
                for x, y in session.batches(DATA, 8, epochs=2):
                    session.step(x, y)
                with pytest.raises(CheckpointError, match="Earlier checkpoints are untouched"):
                    session.save()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert steps_saved(tmp_path) == [5]
    assert_same(paceline.load_weights(tmp_path), plain(2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"width": 9}, r"another model: for 0\.weight it has float32\[8, 4\], and this model has float32\[9, 4\]"),
        ({"seed": 1}, "Call 1 of `batches`.*seed 1"),
        ({"data": tuple(column[:32] for column in DATA)}, "reads 32 examples.*reads 40 examples"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused_and_left_alone(tmp_path, change, message):
    train(tmp_path, 1)
    before = {path: path.read_bytes() for path in tmp_path.glob("checkpoints/*/*")}
    with pytest.raises(MismatchError, match=message):
        train(tmp_path, 2, **change)
    assert {path: path.read_bytes() for path in tmp_path.glob("checkpoints/*/*")} == before
    assert_same(train(tmp_path, 2).model.state_dict(), plain(2))


def test_a_session_without_an_optimizer_only_reads(tmp_path):
    with pytest.raises(CheckpointError, match="There is no checkpoint"):
        Session(build()[0], directory=tmp_path)
    train(tmp_path, 1)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    net = build()[0]
    with Session(net, directory=tmp_path, metrics={"accuracy": MulticlassAccuracy(3, average="micro")}) as session:
        scores = session.evaluate(DATA, 16)
        with pytest.raises(UsageError, match="no optimizer"):
            session.step(*DATA)
    assert_same(net.state_dict(), plain(1))
    assert scores == {"accuracy": pytest.approx((net.eval()(DATA[0]).argmax(1) == DATA[1]).float().mean().item())}
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_a_step_that_is_not_finite_changes_nothing_and_a_diverged_run_ends():
    net, optimizer = build()
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(paceline.DataError, match="100 updates in a row"), Session(net, optimizer) as session:
        while True:
            step = session.update(F.cross_entropy(net(DATA[0] / 0), DATA[1]))
            assert (step.applied, step.reason, step.global_step) == (False, "nonfinite", 0)
    assert_same(net.state_dict(), before)


def test_reading_ahead_warns_and_a_step_on_a_skipped_batch_raises():
    with Session(*build(), F.cross_entropy) as session:
        with pytest.warns(PacelineWarning, match="counts as skipped") as caught:
            batches = list(session.batches(DATA, 8))
        assert (len(batches), len(caught), session.global_step) == (5, 1, 0)
        with pytest.raises(UsageError, match="Do not read ahead"):
            session.step(*batches[0])
        with pytest.raises(UsageError, match="Read one at a time"):
            list(zip(session.batches(DATA, 8), session.batches(DATA, 8), strict=True))


def test_misuse_of_an_open_session_is_refused_by_name():
    net, optimizer = build()
    with Session(net, optimizer) as session:
        for call, message in [
            (optimizer.step, "Replace zero_grad, backward and step"),
            (lambda: Session(*build()), "open already"),
            (session.save, "nowhere to save"),
            (lambda: session.step(*DATA), "has no `loss`"),
            (lambda: session.update(net(DATA[0])), r"shape \[40, 3\]"),
            (lambda: session.update(net(DATA[0]).mean(), weight=-1), "weight is -1"),
            (lambda: session.update(net(DATA[0]).mean(), optimizer=build()[1]), "not the Session's"),
        ]:
            with pytest.raises(UsageError, match=message):
                call()
    with pytest.raises(UsageError, match="is closed"):
        session.step(*DATA)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "asink"}, "no strategy 'asink'. Use one of allreduce, sync, async"),
        ({"strategy": "async:staleness=2"}, "no option 'staleness'. Its options are max_staleness"),
        ({"strategy": paceline.Async}, "Use an instance"),
        ({"precision": "fp8"}, "fp32, bf16, fp16"),
        ({"clip_norm": 0}, "clip_norm is 0"),
        ({"micro_batches": 1.5}, "micro_batches is 1.5"),
        ({"device": "cuda:99"}, "cuda:99 was asked for"),
        ({"hooks": [Checkpoint()]}, "nowhere to save"),
        ({"hooks": [print]}, "is not a hook"),
        ({"state": {"count": 3}}, "has no state_dict"),
        ({"metrics": {"accuracy": len}}, "dict of torchmetrics"),
        ({"optimizer": torch.optim.SGD([nn.Parameter(torch.ones(2))])}, "the model does not have"),
    ],
)
def test_bad_arguments_are_refused_by_name(options, message):
    net, optimizer = build()
    with pytest.raises(UsageError, match=message):
        Session(net, **{"optimizer": optimizer} | options)
    Session(net, optimizer).close()


def test_an_optimizer_that_needs_a_closure_is_refused():
    net = build()[0]
    with pytest.raises(UsageError, match="LBFGS needs a closure"):
        Session(net, torch.optim.LBFGS(net.parameters()))


def test_strategies_may_be_written_as_people_type_them():
    written = paceline.strategies.choose(' Sync : Replicas-To-Aggregate = "2", sparse_average=ROW, ', "", 1)
    assert written == paceline.SyncReplicas(2, "row")
    with pytest.raises(UsageError, match="max_staleness of the strategy async is -1"):
        paceline.Async(max_staleness=-1)


def test_log_prints_plain_lines_with_the_mean_loss_and_the_metrics(capsys):
    net, optimizer = build()
    metrics, steps = {"accuracy": MulticlassAccuracy(3, average="micro")}, []
    with Session(net, optimizer, F.cross_entropy, metrics=metrics, hooks=[Log(every_steps=5)]) as session:
        for x, y in session.batches(DATA, 8, epochs=2):
            step = session.step(x, y)
            steps.append((step.loss, (step.outputs.argmax(1) == y).float().mean().item()))
    lines = capsys.readouterr().out.splitlines()
    loss, accuracy = torch.tensor(steps[5:]).mean(0).tolist()
    assert len(lines) == 2
    assert re.fullmatch(rf"step 10  loss {loss:.4g}  accuracy {accuracy:.4g}  [\d.]+ steps/s  \d+ examples/s", lines[1])


WITHOUT_WITH = """
import os, signal, sys, time, torch, paceline
from torch.utils.data import Subset, TensorDataset
net = torch.nn.Linear(2, 1)
data = Subset(TensorDataset(torch.ones(40, 2), torch.ones(40, 1)), range(40))
session = paceline.Session(net, torch.optim.SGD(net.parameters()), torch.nn.functional.mse_loss,
                           directory=sys.argv[1], hooks=[paceline.hooks.Log()])
batches = session.batches(data, 4)
for x, y in batches:
    time.sleep(0.1)
    if session.step(x, y).global_step == 6:
        exec(sys.argv[2])
        break
"""


@pytest.mark.parametrize(
    ("ending", "status", "saved"),
    [("pass", 0, [6]), ("1 / 0", 1, []), ("signal.raise_signal(15); next(batches)", 128 + signal.SIGTERM, [6])],
)
def test_without_with_the_end_of_the_process_closes_the_session(tmp_path, ending, status, saved):
    ours, terminal = pty.openpty()
    with open(ours, "rb", buffering=0) as screen:
        done = subprocess.run([sys.executable, "-c", WITHOUT_WITH, tmp_path, ending], stderr=terminal, timeout=120)
        os.close(terminal)
        assert re.search(rb"epoch 0 \[#+\.+\] +\d0%  step \d  loss [^\n]*\r", screen.read(65536))
    assert (done.returncode, steps_saved(tmp_path)) == (status, saved)
