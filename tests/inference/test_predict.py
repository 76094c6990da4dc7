"""`predict` alone and on workers that may die, against the model called directly; and the Profile hook."""

import json
import os
import signal
import weakref
from functools import cache, partial
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import paceline
from maths.jobs import Job, Layout
from maths.replay import wait_for

ROWS = 203
X = torch.randn(ROWS, 4, generator=torch.Generator().manual_seed(0))
LAYOUTS = [Layout(0), Layout(2, 1)]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.5))

    def forward(self, x):
        logits = self.body(x)
        return {"logits": logits, "names": [f"class {int(best)}" for best in logits.argmax(1)], "scale": torch.ones(())}


def expected():
    with torch.no_grad():
        return Net().eval()(X)


class Progress(paceline.Hook):
    def __init__(self):
        self.seen = []

    def after_predict(self, session, rows, total):
        self.seen.append((rows, total))


def forms(worker):
    net, progress, made = Net(), Progress(), []

    def together(model, x):
        """No worker gets beyond its first batch before each has one."""
        (worker.folder / f"began-{worker.index}").touch()
        for index in range(worker.count):
            wait_for(worker.folder / f"began-{index}")
        made.append(len(x))
        return model(x)

    with paceline.Session(net, hooks=[progress]) as session:
        found = {"rows": list(session.predict(X, 8, fn=together)), "made": sum(made), "progress": progress.seen[-1:]}
        found["batches"] = list(session.predict(X, 50, keys=["logits"], single_examples=False))
        found["ready"] = list(session.predict(lambda: iter(X.split(60)), keys="logits"))
        found["first"] = list(islice(session.predict(X, 2, keys="logits"), 3))
        found["ragged"] = list(
            session.predict(X, 4, fn=lambda _, x: (x, x[:, : 1 + int(x[0, 0] > 0)]), to=worker.folder / "b")
        )
        session.predict(X, 4, keys=["logits", "names"], to=worker.folder / "a")
    return found | {"training": net.training}


def bounded(worker):
    """The most outputs that are alive at once, while 2,000 batches go by."""
    alive, most = weakref.WeakSet(), 0
    with paceline.Session(nn.Linear(1, 1)) as session:
        for outputs in session.predict(torch.ones(2000, 1), 1, single_examples=False):
            alive.add(outputs)
            most = max(most, len(alive))
    return most


def profiled(worker):
    net = nn.Linear(4, 4)
    hooks = [paceline.hooks.Profile(steps=4, skip=2, operators=True)]
    options = {"hooks": hooks, "directory": worker.folder}
    with paceline.Session(net, optim.SGD(net.parameters(), 0.1), F.mse_loss, **options) as session:
        for x in session.batches(X, 20):
            session.step(x, x)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    cases = {"forms": forms, "bounded": bounded, "profiled": profiled}
    return cache(lambda layout: Job(layout, cases, tmp_path_factory.mktemp("predict")))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
class TestOnEachLayout:
    def test_the_chief_alone_gets_each_row_in_order_and_all_share_the_work(self, job, layout):
        (chief, *others), plain = job(layout).results("forms"), expected()
        assert_close(torch.stack([row["logits"] for row in chief["rows"]]), plain["logits"])
        assert [(row["names"], row["scale"]) for row in chief["rows"]] == [(name, 1) for name in plain["names"]]
        assert chief["progress"] == [(ROWS, ROWS)] and chief["training"]
        assert sum(found["made"] for found in (chief, *others)) == ROWS
        for other in others:
            assert other["made"] and not any(other[form] for form in ("rows", "batches", "ready", "first", "ragged"))

    def test_keys_batches_ready_batches_and_an_early_end(self, job, layout):
        chief, logits = job(layout).results("forms")[0], expected()["logits"]
        assert_close(chief["batches"], [{"logits": some} for some in logits.split(50)])
        assert_close(chief["ready"], [{"logits": row} for row in logits])
        assert_close(chief["first"], [{"logits": row} for row in logits[:3]])

    def test_parts_hold_each_row_once_and_open_without_paceline(self, job, layout):
        chief, folder, plain = job(layout).results("forms")[0], job(layout).folder / "forms" / "a", expected()
        assert_close(torch.cat([load_file(path)["logits"] for path in sorted(folder.glob("part-*"))]), plain["logits"])
        assert [row["names"] for row in paceline.read_predictions(folder)] == plain["names"]
        assert_close(chief["ragged"], [(row, row[: 1 + int(x[0, 0] > 0)]) for x in X.split(4) for row in x])

    def test_outputs_are_let_go_as_they_are_read(self, job, layout):
        assert 0 < job(layout).results("bounded")[0] <= 16

    def test_a_profile_has_every_task_on_one_time_line(self, job, layout):
        job(layout).results("profiled")
        events = json.loads((job(layout).folder / "profiled" / "profile" / "step-2.json").read_text())["traceEvents"]
        tasks = {event["args"]["name"]: event["pid"] for event in events if event["ph"] == "M"}
        assert set(tasks) == ({"coordinator", "ps 0", "worker 0", "worker 1"} if layout.launched else {"worker 0"})

        def spans(task, name):
            own = [event for event in events if (event["pid"], event["name"]) == (tasks[task], name)]
            return [(event["ts"], event["ts"] + event["dur"]) for event in own]

        assert len(spans("worker 0", "data")) in (3, 4) and spans("worker 0", "aten::addmm (CPU)")
        if layout.launched:  # A server applies an update while the workers wait for it.
            assert any(a < c < b for a, b in spans("worker 0", "exchange") for c, _ in spans("ps 0", "apply"))


def through_deaths(folder):
    """Worker 1 dies in its first batch. The chief dies with a part written, once worker 2 has made one."""
    index = paceline.Cluster.detect().index

    def die(name):
        if not (folder / name).exists():
            (folder / name).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def forward(model, x):
        if index == 1:
            die("killed-1")
        if index == 2:
            (folder / "began-2").touch()
        wait_for(folder / "killed-1")
        wait_for(folder / "began-2")
        return model(x)

    class Die(paceline.Hook):
        def after_predict(self, session, rows, total):
            if index == 0 and rows > 40:
                die("killed-0")

    with paceline.Session(Net(), hooks=[Die()]) as session:
        session.predict(X, 4, fn=forward, keys="logits", to=folder / "rows")


def test_each_row_is_written_once_though_a_worker_and_the_chief_die(tmp_path):
    paceline.launch(through_deaths, tmp_path, workers=3)
    assert len(list(tmp_path.glob("killed-*"))) == 2
    assert_close(
        torch.stack([row["logits"] for row in paceline.read_predictions(tmp_path / "rows")]), expected()["logits"]
    )


def test_mistakes_are_named(tmp_path):
    net = Net()
    with paceline.Session(net, optim.SGD(net.parameters(), 0.1)) as session:
        predict = partial(session.predict, X, 8)
        with pytest.raises(paceline.UsageError, match=r"no key 'logit'\. Use some of logits, names, scale"):
            list(predict(keys=["logit"]))
        with pytest.raises(paceline.UsageError, match="a row for each example"):
            list(predict(keys="scale"))
        predict(to=tmp_path)
        with pytest.raises(paceline.UsageError, match="ended by a later call"):
            for _ in predict():
                session.update(net(X)["logits"].sum())
        with pytest.raises(paceline.UsageError, match="other data, weights or options"):
            predict(to=tmp_path)
    with pytest.raises(paceline.CheckpointError, match="do not exist"):
        list(paceline.read_predictions(tmp_path / "elsewhere"))


def test_a_folder_is_not_resumed_after_a_change_in_any_row_that_a_sampler_selects(tmp_path):
    rows, changed = list(range(100, 200)), X.clone()
    changed[150] += 1
    with paceline.Session(Net()) as session:

        def predict(data):
            loader = DataLoader(TensorDataset(data), 8, sampler=rows)
            return torch.stack([row["logits"] for row in session.predict(loader, keys="logits", to=tmp_path)])

        assert_close(predict(X), expected()["logits"][rows])
        with pytest.raises(paceline.UsageError, match="other data, weights or options"):
            predict(changed)
