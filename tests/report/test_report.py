"""`paceline report`, and the history that it is made from."""

import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import threading
from dataclasses import asdict
from pathlib import Path

import fsspec
import msgspec
import pytest
import torch
import torch.nn.functional as F
from fsspec.implementations.memory import MemoryFileSystem
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy

import paceline
from faults.job import PACELINE, back
from faults.plan import At
from paceline.coordinator.history import Event, History, Interval, Worker
from paceline.errors import CheckpointError, PacelineWarning
from paceline.hooks import Checkpoint
from paceline.report.verdict import find_bottleneck
from reporting.pages import HOSTILE, Page, history, losses, points, report, write_history
from reporting.recipe import BATCH, DATA, EPOCHS, RATE, STEPS, network, plain

SUPPORT = Path(__file__).parents[1] / "support"


def open_session(directory, net=None, loss=F.cross_entropy, **options):
    net = net or network()
    return paceline.Session(net, torch.optim.SGD(net.parameters(), RATE), loss, directory=directory, **options)


def train(directory, epochs=EPOCHS, **options):
    with open_session(directory, **options) as session:
        for x, y in session.batches(DATA, BATCH, epochs=epochs, shuffle=False):
            session.step(x, y)
        session.evaluate(DATA, BATCH)
    return session


def kinds(directory):
    return [event["kind"] for event in history(directory)["events"]]


def run_job(folder, flags, plan, **options):
    (folder / "job.json").write_text(json.dumps({"plan": [asdict(fault) for fault in plan], **options}))
    command = [*PACELINE, "run", "--workers", "2", *flags, SUPPORT / "reporting" / "train.py", folder]
    subprocess.run(command, check=True, timeout=200)
    return folder


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Worker 1 is slow. The chief is killed, and comes back."""
    plan = [At(5, "SIGKILL", worker=0), back(6, "worker 0")]
    return run_job(tmp_path_factory.mktemp("job"), ["--servers", "1"], plan, asynchronous=True)


def test_a_jobs_page_names_the_slow_worker_and_the_faults(job, tmp_path):
    text = report(job / "run", tmp_path).text
    assert f"slow worker limits this run: worker 1 on {socket.gethostname()} needs" in text
    events = text[text.index("What happened") :]
    assert re.search("Worker 0: .*Training went on.*finished", events) and "Worker 0 joined" in events
    assert "0.weight ps 0" in text and "held out" in text
    fast, slow = sorted(history(job / "run")["workers"], key=lambda worker: worker["index"])
    assert slow["compute"] >= 0.1 * slow["gradients"] > 1
    assert fast["waiting"] > slow["waiting"]


def test_a_jobs_history_has_each_step_once_whatever_failed(job):
    expected, _, final = plain()
    assert losses(job / "run") == pytest.approx(dict(enumerate(expected, 1)), abs=1e-5)
    assert sum(interval["examples"] for interval in history(job / "run")["intervals"]) == STEPS * BATCH
    assert points(job / "run", "loss", "held out") == pytest.approx({STEPS: final}, abs=1e-5)


def test_staleness_is_what_the_workers_saw_and_a_session_has_only_its_own_faults(job, tmp_path):
    behind = [count for path in job.glob("behind-*") for count in json.loads(path.read_text())]
    intervals = history(job / "async")["intervals"]
    assert len(behind) == STEPS and sum(behind) > 0
    assert sorted(interval.get("staleness", 0) for interval in intervals) == sorted(behind)
    assert f"most {max(behind)}" in report(job / "async", tmp_path).text
    assert kinds(job / "async") == ["start", "finish"]


@pytest.mark.slow
def test_steps_that_a_lost_server_undid_count_once(tmp_path):
    run = run_job(tmp_path, ["--servers", "1"], [At(27, "SIGKILL", "ps 0", worker=1)]) / "run"
    assert losses(run) == pytest.approx(dict(enumerate(plain()[0], 1)), abs=1e-5)
    assert sum(interval["steps"] for interval in history(run)["intervals"]) == STEPS
    (rollback,) = [event for event in history(run)["events"] if event["kind"] == "rollback"]
    assert rollback["step"] < 27 <= rollback["step"] + rollback["steps"]
    assert re.search(r"ps 0: .*went back to step \d+.*Training went on", report(run, tmp_path).text)


@pytest.mark.slow
def test_the_history_goes_on_after_the_coordinator_is_killed(tmp_path):
    run = run_job(tmp_path, [], [At(25, "SIGKILL", "coordinator", worker=0)], recorded=25) / "run"
    expected, recorded = dict(enumerate(plain()[0], 1)), losses(run)
    assert recorded == pytest.approx({step: expected[step] for step in recorded}, abs=1e-5)
    assert {1, 27, STEPS} <= set(recorded) and "rollback" not in kinds(run)
    text = report(run, tmp_path).text
    assert "The coordinator: it was restarted." in text and "worker 1 on" in text


def test_a_lone_process_records_its_loss_and_metrics_and_leaves_other_readers_theirs(tmp_path):
    expected, accuracies, final = plain()
    with open_session(tmp_path / "run", metrics={"right": MulticlassAccuracy(3, average="micro")}) as session:
        for x, y in session.batches(DATA, BATCH, epochs=EPOCHS, shuffle=False):
            session.step(x, y)
        assert session.training_metrics()["right"] == pytest.approx(sum(accuracies) / STEPS)
        session.evaluate(DATA, BATCH)
    assert losses(tmp_path / "run") == pytest.approx(dict(enumerate(expected, 1)), abs=1e-5)
    right = points(tmp_path / "run", "right")
    windows = zip([0, *right], right, strict=False)
    assert right == pytest.approx({b: sum(accuracies[a:b]) / (b - a) for a, b in windows}) and STEPS in right
    text = report(tmp_path / "run", tmp_path).text
    assert f"latest: training {expected[-1]:.4g}, eval {final:.4g}" in text
    assert "No faults." in text and "finished" in text and f"steps {STEPS}" in text


class Touchy(MeanMetric):
    def update(self, outputs, targets):
        super().update(outputs)

    def compute(self):
        torch.rand(1)
        raise ValueError("Too few examples.")


def test_a_metric_that_nobody_asked_for_neither_raises_nor_draws_the_scripts_random_numbers(tmp_path):
    with open_session(tmp_path, metrics={"touchy": Touchy()}) as session:
        before = torch.get_rng_state()
        session.step(*DATA)
        assert torch.equal(torch.get_rng_state(), before)


def test_a_running_job_has_a_page_and_after_a_kill_its_abandoned_steps_do_not_count(tmp_path, monkeypatch):
    monkeypatch.setattr("paceline.coordinator.core.CoordinatorCore.record_every", 0.0)
    live, killed, offset = tmp_path / "live", tmp_path / "killed", 0

    def loss(outputs, targets):
        return F.cross_entropy(outputs, targets) + offset

    with open_session(live, loss=loss, hooks=[Checkpoint(every_steps=10)]) as session:
        for x, y in session.batches(DATA, BATCH, epochs=EPOCHS, shuffle=False):
            offset = 1000 * (session.step(x, y).global_step >= 10)
            if session.global_step == 15:
                break
        while 15 not in losses(live) or len(history(live)["series"]) == 0 or not any(live.glob("*/*/manifest.json")):
            session.evaluate(DATA, BATCH)
        assert "still running" in report(live, tmp_path).text
        shutil.copytree(live, killed, ignore=shutil.ignore_patterns(".*"))  # As a kill would leave it.
    assert losses(killed)[15] > 1000 and points(killed, "loss", "eval")[15] > 1000
    train(killed)
    assert losses(killed) == pytest.approx(dict(enumerate(plain()[0], 1)), abs=1e-5)
    assert list(points(killed, "loss", "eval")) == [STEPS]
    text = report(killed, tmp_path).text
    assert "stopped without closing" in text and "went back to step 10, and abandoned 5 steps" in text


def test_an_estimators_calls_make_one_history_with_the_scores_of_its_readers(tmp_path):
    def model_fn(params):
        net = network()
        return {"model": net, "optimizer": torch.optim.SGD(net.parameters(), RATE), "loss": F.cross_entropy}

    estimator = paceline.Estimator(model_fn, tmp_path / "run")
    estimator.train(DATA, BATCH, steps=4)
    estimator.train(DATA, BATCH, steps=3)
    scores = estimator.evaluate(DATA, BATCH, name="test")
    assert list(losses(tmp_path / "run")) == list(range(1, 8))
    assert kinds(tmp_path / "run") == ["start", "finish", "resume", "finish"]
    assert f"test {scores['loss']:.4g}" in report(tmp_path / "run", tmp_path).text
    (tmp_path / "run" / "history.json").unlink()
    assert "latest: training" in report(tmp_path / "run", tmp_path).text


KERAS = """
import json, sys, keras, numpy as np, paceline.keras
x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
y = x[:, :3].argmax(1)
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, activation="softmax")])
model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
with paceline.keras.distribute(model, directory=sys.argv[1]) as job:
    print(json.dumps(job.fit(x, y, batch_size=64, epochs=3, validation_data=(x, y), verbose=0).history))
"""


@pytest.mark.slow
def test_keras_needs_no_hook(tmp_path):
    environment = os.environ | {"KERAS_BACKEND": "torch"}
    logs = json.loads(subprocess.check_output([sys.executable, "-c", KERAS, tmp_path], env=environment, timeout=200))
    assert list(losses(tmp_path).values()) == pytest.approx(logs["loss"], abs=1e-5)
    assert points(tmp_path, "accuracy")[1] == pytest.approx(logs["accuracy"][0])
    (validated,) = [s for s in history(tmp_path)["series"] if s["evaluation"] and s["name"] == "accuracy"]
    assert [value for _, value in validated["points"]] == pytest.approx(logs["val_accuracy"])


class Stuck(MemoryFileSystem):
    """A store that takes no history while `flows` is clear."""

    protocol = "stuck"
    flows, is_waiting = threading.Event(), threading.Event()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("stuck://"))

    def pipe_file(self, path, value, **options):
        if path.endswith("history.json") and not self.flows.is_set():
            self.is_waiting.set()
            assert self.flows.wait(60)
        super().pipe_file(path, value, **options)


def test_a_slow_store_holds_up_no_step(tmp_path, monkeypatch):
    fsspec.register_implementation("stuck", Stuck, clobber=True)
    monkeypatch.setattr("paceline.coordinator.core.CoordinatorCore.record_every", 0.0)
    url = f"stuck://{tmp_path.name}/run"
    Stuck.flows.set()
    with open_session(url) as session:
        Stuck.flows.clear()
        while not Stuck.is_waiting.is_set():
            session.step(*DATA)
        for _ in range(20):
            session.step(*DATA)
        assert "paceline-archive" in [thread.name for thread in threading.enumerate()]
        Stuck.flows.set()
    assert "paceline-archive" not in [thread.name for thread in threading.enumerate()]
    assert f"steps {session.global_step}" in report(url, tmp_path).text
    Stuck().rm(f"/{tmp_path.name}", recursive=True)


def test_a_week_of_steps_faults_and_scores_stays_small_and_adds_up():
    week, stride, step = History(), 1, 0
    while step < 6_000_000:
        steps = min(stride, 6000 - step % 6000)  # A checkpoint ends an interval.
        loss = step + (steps + 1) / 2  # Each step's loss is its number.
        interval = Interval(step, step + steps, step / 10, (step + steps) / 10, steps / 10, steps, 8 * steps, loss)
        stride, step = week.add_interval(interval), step + steps
        week.add_point(None, "accuracy", step, 0.5)
        week.add_event(Event("fault", step / 10, 1e9, step, "worker 1", "its process is gone"))
    assert len(msgspec.json.encode(week)) < 200_000
    assert sum(interval.examples for interval in week.intervals) == 8 * step
    assert all(i.loss == pytest.approx((i.start + 1 + i.stop) / 2) for i in week.intervals)
    assert max(interval.steps for interval in week.intervals) < step / 100
    assert [week.series[0].points[end][0] for end in (0, -1)] == [1, step]
    inside = week.intervals[100].start + 1
    assert week.rewind(inside) == pytest.approx((step - inside) / 10)
    assert (week.step, week.intervals[-1].steps, week.intervals[-1].loss) == (inside, 1, None)


EVEN = (1, 8, 1, 0, 0)
VERDICTS = {
    "Loading data limits this run: it takes 60% of the workers' time.": ([(6, 3, 1, 0, 0)] * 3, {}),
    "Computing limits this run: the forward and backward passes take 80%": ([EVEN] * 3, {}),
    "The exchange limits this run: sending gradients and applying them takes 70%": ([(1, 2, 7, 0, 0)] * 3, {}),
    "Applying the updates limits this run": ([(1, 2, 7, 0, 0)], {}),
    "Waiting limits this run: it takes 50%": ([(1, 3, 1, 5, 0)] * 3, {}),
    "such as evaluation, limits this run: it takes 60%": ([(1, 2, 1, 0, 6)] * 3, {}),
    "worker 2 on node-2 needs 9 ms for its part of a step, the others need 3 ms, and they wait for it. Its extra time "
    "goes to loading data": ([(1, 2, 1, 6, 0), (1, 2, 1, 6, 0), (7, 2, 1, 0, 0)], {}),
    "holds the others up little: worker 1 on node-1 takes 3.0 times": ([EVEN, (1, 26, 1, 0, 0)], {"lockstep": False}),
    "The exchange limits this run: sending gradients and applying them takes 97%": (
        [(0, 1, 97, 2, 0), (0, 3, 97, 0, 0)],
        {},
    ),
    "Faults limit this run: they and the restarts cost 3 s, 75% of the training time.": ([EVEN] * 3, {"stalled": 3}),
    "50% of the training time. Most of that went to steps that were taken again": ([EVEN] * 3, {"abandoned": 1}),
    "speed it up. Faults and restarts cost 100 ms, 9% of the training time.": ([EVEN] * 3, {"stalled": 0.1}),
    "Of 1,000 workers, the bars show the 10 busiest and the 2 least busy. worker 999 slow": (
        [(1, 2, 1, 6, 0)] * 999 + [EVEN],
        {},
    ),
}


@pytest.mark.parametrize("sentence", VERDICTS, ids=lambda sentence: sentence[:30])
def test_the_page_says_what_limits_the_run(sentence, tmp_path):
    times, fields = VERDICTS[sentence]
    assert sentence in report(write_history(tmp_path / "run", times, **fields), tmp_path).text


@pytest.fixture
def hostile(tmp_path, monkeypatch):
    """A failed run in which every name is markup."""
    monkeypatch.setattr(socket, "gethostname", lambda: f"host{HOSTILE}")
    directory, net = tmp_path / "<img src=x onerror=alert(1)>", network()
    net.register_parameter(f"parameter{HOSTILE}".replace(".", ""), torch.nn.Parameter(torch.ones(1)))
    metrics = {f"metric{HOSTILE}": MulticlassAccuracy(3), "back\u202ewards\x1b": MulticlassAccuracy(3, average=None)}
    with open_session(directory, net, metrics=metrics) as session:
        for x, y in session.batches(DATA, BATCH):
            session.step(x, y)
        session.evaluate(DATA, BATCH, name=f"evaluation{HOSTILE}")
        session.abandon(ValueError(f"error{HOSTILE}"), everywhere=True)
    return directory


def test_names_stay_text(hostile, tmp_path):
    text = report(hostile, tmp_path).text
    for name in ("host", "metric", "evaluation", "The job failed: error"):
        assert name + HOSTILE in text
    assert f"parameter{HOSTILE}".replace(".", "") in text and hostile.name in text
    assert r"back\u202ewards\x1b/2" in text


def test_a_layout_is_shown_line_by_line(tmp_path):
    page = report(write_history(tmp_path / "run", [EVEN], homes={"layout": "stage 0 -> <1>\n  b"}), tmp_path)
    assert "<pre>stage 0 -&gt; &lt;1&gt;\n  b</pre>" in page.source


def test_a_damaged_history_is_named_and_begun_anew_and_a_newer_one_is_left_alone(tmp_path):
    run, file = tmp_path / "run", tmp_path / "run" / "history.json"
    train(run, epochs=1)
    file.write_bytes(file.read_bytes()[:200])
    text = report(run, tmp_path).text
    assert "history.json is damaged" in text and "steps 6" in text
    with pytest.warns(PacelineWarning, match=r"history\.json is damaged"):
        train(run, epochs=2)
    assert list(losses(run)) == list(range(7, 13))
    file.write_text(newer := '{"version": 2, "intervals": "elsewhere"}')
    with pytest.warns(PacelineWarning, match="Upgrade Paceline"):
        assert train(run, epochs=3).global_step == 18
    assert file.read_text() == newer and "has format 2" in report(run, tmp_path).text


def test_no_number_in_a_history_breaks_the_page(job, tmp_path):
    source, rng = (job / "run" / "history.json").read_text(), random.Random(0)
    numbers = list(re.finditer(r"(?<=[:,\[])[\d.e-]+(?=[,}\]])", source))
    extremes = {
        True: ["0", "5e-324", "1e-30", "1e11"] * 4 + ["1.7e308", "-1.7e308"],
        False: ["0", "1", "999", str(2**63 - 1)],
    }
    (tmp_path / "run").mkdir()
    drawn = 0
    for _ in range(50):
        text = source
        for found in sorted(rng.sample(numbers, 6), key=lambda found: -found.start()):
            text = text[: found.start()] + rng.choice(extremes["." in found[0]]) + text[found.end() :]
        (tmp_path / "run" / "history.json").write_text(text)
        drawn += "polyline" in report(tmp_path / "run", tmp_path).tags
    assert drawn > 0


def test_a_released_run_without_a_history_has_a_page_and_the_command_needs_no_torch(tmp_path):
    run = SUPPORT.parent / "released" / "folders" / "run-v1"
    before = sorted(run.rglob("*"))
    command = [sys.executable, "-X", "importtime", "-m", "paceline", "report", f"{run}/"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True, timeout=60)
    assert done.stdout.endswith(f"wrote {tmp_path}/run-v1-report.html\n") and " torch" not in done.stderr
    text = Page(tmp_path / "run-v1-report.html").text
    assert "has no history.json" in text and "steps 5" in text and "worker 0 vm cpu finished 5 70" in text
    assert sorted(run.rglob("*")) == before


def test_a_folder_without_a_run_and_an_output_that_cannot_be_written_are_refused_by_name(tmp_path):
    with pytest.raises(CheckpointError, match="No job has run in"):
        report(tmp_path / "missing", tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match=r"Cannot write .*page\.html.*--output"):
        report(SUPPORT.parent / "released" / "folders" / "run-v1", tmp_path / "file")


MEASURE = """<iframe src="page.html" width="{}" onload="const d = this.contentDocument, e = d.documentElement;
d.querySelectorAll('details').forEach(folded => folded.open = true);
const flat = [...d.querySelectorAll('.plot, .bar')].filter(shape => shape.getBoundingClientRect().width < 150);
document.title = [e.scrollWidth - e.clientWidth, flat.length, d.scripts.length + d.images.length].join(' ')">"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.parametrize("width", [360, 1280])
def test_in_a_browser_the_page_fits_its_window_and_no_name_is_an_element(hostile, tmp_path, width):
    report(hostile, tmp_path)
    (tmp_path / "frame.html").write_text(MEASURE.format(width))
    flags = ["--headless", "--no-sandbox", "--allow-file-access-from-files", f"--user-data-dir={tmp_path}/profile"]
    command = ["unshare", "--map-root-user", "--net", "chromium", *flags, "--dump-dom", tmp_path / "frame.html"]
    assert "<title>0 0 0</title>" in subprocess.check_output(command, text=True, timeout=120)


@pytest.mark.parametrize(
    ("strategy", "gradients", "examples", "advice"),
    [
        ("hybrid:stages=2", 100, 3200, "name other `stages`"),
        ("allreduce", 100, 1700, "raise --max-slice, as its slices are down to 17 examples against 32"),
        ("allreduce", 40, 1280, "which do not wait for it. Worker 1 took part in only 40% of the steps."),
    ],
)
def test_the_advice_on_a_slow_worker_fits_the_job(strategy, gradients, examples, advice):
    workers = [Worker(0, "", 100, 3200, compute=1, waiting=2), Worker(1, "", gradients, examples, compute=3)]
    verdict = find_bottleneck(History(strategy=strategy, workers=workers))
    assert advice in " ".join([verdict.advice, *verdict.also])
