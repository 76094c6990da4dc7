"""An example that always raises is named, and ends the job with its last good step saved."""

import json
import os
import re
import subprocess
import sys
from contextlib import closing

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, Subset

import paceline
import poisoned
from frameworks import common
from frameworks.job import alone, one_line
from launching.commands import PACELINE
from paceline.storage.archive import Archive
from paceline.worker.process import WorkerProcess
from poisoned import STEP, Data, Unreadable

slow = pytest.mark.slow
WHOLE_BATCH = "examples 24, 25, 26 and 5 more of epoch 0"
SECOND_SLICE = "examples 28, 29, 30 and 31 of epoch 0"


def notes_of(train, kind=Unreadable, **options):
    with pytest.raises(kind) as raised, paceline.Session(*poisoned.build(), **options) as session:
        train(session)
    return "\n".join(getattr(raised.value, "__notes__", []))


@pytest.mark.parametrize(
    ("where", "note"),
    [
        ("dataset", "while loading example 29 of epoch 0, at global step 3."),
        ("collate", "while loading example 29 of epoch 0, at global step 3."),
        ("process", "while loading example 29 of epoch 0, at global step 3."),
        ("ready", "while loading batch 3 of epoch 0, at global step 3."),
        ("body", f"while the loop had {SECOND_SLICE}, at global step 3."),
        ("after", f"while the loop had {SECOND_SLICE}, at global step 3."),
    ],
)
def test_the_scripts_own_error_names_the_examples(where, note):
    assert notes_of(lambda session: poisoned.loop(session, where), slices=2) == f"Raised {note}"


def test_a_reader_of_shards_names_the_file_and_the_record():
    note = notes_of(lambda session: poisoned.loop(session, "files"), paceline.DataError)
    assert re.fullmatch(r"Raised while loading record 5 of 1 in epoch 0, at global step [03]\.", note)


def test_a_data_set_that_reads_many_examples_at_once_names_the_one():
    def train(session):
        for x, y, _ in session.batches(DataLoader(Subset(Data("dataset"), range(3, 48)), 8)):
            session.step(x, y)

    assert "example 26 of epoch 0, at global step 3" in notes_of(train, loss=torch.nn.functional.mse_loss)


def test_an_example_that_is_read_before_the_first_step_is_named(tmp_path):
    def train(session):
        next(session.batches(DataLoader(Subset(Data("dataset"), range(29, 48)), 8)))

    assert "example 0 of the data, which `batches` reads before its first epoch" in notes_of(train, directory=tmp_path)


def step_on(session, batch):
    x, y, ids = batch
    poisoned.refuse(ids)
    session.update(torch.nn.functional.mse_loss(session.model(x), y))


def with_cleanup(session):
    for batch in session.batches(*Data().arguments()):
        try:
            step_on(session, batch)
        finally:
            batch.clear()


def with_closing(session):
    with closing(session.batches(*Data().arguments())) as batches:
        for batch in batches:
            step_on(session, batch)


def with_next(session):
    batches = session.batches(*Data().arguments())
    while True:
        step_on(session, next(batches))


@pytest.mark.parametrize("train", [with_cleanup, with_closing, with_next])
def test_the_examples_are_named_however_the_loop_is_written(train):
    assert WHOLE_BATCH in notes_of(train)


def test_an_error_after_a_break_names_no_examples():
    def train(session):
        for _ in session.batches(*Data().arguments()):
            break
        raise Unreadable

    assert notes_of(train) == ""


def test_a_script_without_with_prints_the_note_after_its_traceback(tmp_path):
    command = [sys.executable, poisoned.__file__, tmp_path, "body", "unclosed"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stderr.endswith(f"no good\nRaised while the loop had {WHOLE_BATCH}, at global step 3.\n")


@slow
@pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning"])
def test_a_frameworks_loop_names_the_examples_that_the_model_raised_on(tmp_path, monkeypatch, framework):
    seen, model = [], common.model()
    texts = [text["input_ids"].tolist() for text in common.texts()]

    def refuse_third(module, _, inputs):
        seen.append([texts.index(row[row > 0].tolist()) for row in inputs["input_ids"]])
        if len(seen) == 3:
            raise Unreadable

    model.register_forward_pre_hook(refuse_third, with_kwargs=True)
    monkeypatch.setattr(common, "model", lambda dropout: model)
    options = {"num_sanity_val_steps": 0} if framework == "lightning" else {}
    with pytest.raises(Unreadable) as raised:
        alone(framework, tmp_path, **one_line(framework), **options)
    if framework == "accelerate":  # Its script has no `with`, so the end of the process would do this.
        WorkerProcess.current.session.abandon(raised.value)
    named = "examples {}, {}, {} and 5 more of epoch 0".format(*seen[-1])
    assert raised.value.__notes__ == [f"Raised while the loop had {named}, at global step 2."]


KERAS_SCRIPT = """
import keras, numpy as np, paceline.keras

def loss(targets, outputs):
    if (targets == 29).any():
        raise ValueError("no good")
    return outputs * 0

model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile("sgd", loss)
ids = np.arange(48, dtype="float32")[:, None]
paceline.keras.distribute(model).fit(ids, ids, batch_size=8, shuffle=False, verbose=0)
"""


@slow
def test_keras_names_the_examples_that_the_loss_raised_on(tmp_path):
    options = {"env": os.environ | {"KERAS_BACKEND": "torch", "KERAS_HOME": str(tmp_path)}, "timeout": 120}
    done = subprocess.run([sys.executable, "-c", KERAS_SCRIPT], capture_output=True, text=True, **options)
    assert f"no good\nRaised while the loop had {WHOLE_BATCH}, at global step 3." in done.stderr, done.stderr


class Job:
    def __init__(self, folder, flags, *arguments):
        command = [*PACELINE, "run", *flags.split(), poisoned.__file__, folder, *arguments]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=200)
        print(done.stdout)
        self.directory, self.status, self.output = folder / "run", done.returncode, done.stdout
        self.report = done.stdout.partition("The job failed")[2]
        faults = json.loads((self.directory / "run.json").read_text())["status"]["faults"]
        self.alerts = [fault["what"] for fault in faults if fault["kind"] == "poison"]

    @property
    def saved_step(self):
        return max(manifest.step for manifest in Archive(str(self.directory)).manifests())

    def assert_weights(self, *steps):
        assert_close(dict(paceline.load_weights(self.directory)), dict(poisoned.plain_weights(*steps)))

    def assert_stopped_for(self, examples):
        (alert,) = self.alerts
        assert self.status == 1 and alert in self.report and f"{examples} raised Unreadable" in alert
        assert "restarting" not in re.split(r"\[worker \d\] Poison example", self.output, maxsplit=1)[1]
        return alert


def test_a_second_worker_that_fails_on_a_slice_ends_the_job_with_the_step_before_saved(tmp_path):
    job = Job(tmp_path, "--workers 2", "body")
    alert = job.assert_stopped_for(SECOND_SLICE)
    assert re.search("on worker 1 on .* on worker 0 on .* global step 3.* Mend", alert)
    assert job.saved_step == STEP
    job.assert_weights(STEP)
    with paceline.Session(*poisoned.build(), directory=job.directory) as session:
        poisoned.loop(session, "mended")
    job.assert_weights()


@slow
@pytest.mark.parametrize(
    ("flags", "arguments", "examples"),
    [
        ("--workers 1", ["after", "unclosed"], WHOLE_BATCH),
        ("--workers 2", ["ready"], "batch 3 of epoch 0"),
        ("--workers 2 --servers 1 --strategy sync", ["dataset"], "example 29 of epoch 0"),
        ("--workers 2", ["body", "hybrid"], SECOND_SLICE),
    ],
    ids=["second life", "ready batches", "sync", "hybrid"],
)
def test_other_jobs_stop_at_their_last_good_step_too(tmp_path, flags, arguments, examples):
    job = Job(tmp_path, flags, *arguments)
    job.assert_stopped_for(examples)
    assert job.saved_step == STEP
    job.assert_weights(STEP)


@slow
def test_an_asynchronous_job_saves_and_stops(tmp_path):
    job = Job(tmp_path, "--workers 2 --servers 1 --strategy async", "body")
    assert "has saved its last good step" in job.assert_stopped_for(WHOLE_BATCH)
    assert job.saved_step >= STEP


@slow
def test_an_error_that_comes_once_is_survived(tmp_path):
    job = Job(tmp_path, "--workers 2", "once")
    assert (job.status, job.alerts) == (0, [])
    job.assert_weights()


@slow
def test_an_error_that_every_slice_meets_is_not_blamed_on_the_data(tmp_path):
    job = Job(tmp_path, "--workers 2 --max-restarts 1", "bug")
    assert (job.status, job.alerts) == (1, [])
    assert "no restart left" in job.report and "Poison" not in job.output
