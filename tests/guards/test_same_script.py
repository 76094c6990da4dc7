"""A worker with other code or other modules is named, and workers that only seem to differ train together."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import paceline
from keras_jobs.running import run_module
from launching.commands import PACELINE
from paceline.coordinator.record import read_status
from starting.tasks import Tasks, free_addresses, tf_config


class Block(nn.Module):
    def __init__(self, act=F.relu, gain=1.0):
        super().__init__()
        self.act, self.gain, self.calls = act, gain, 0
        self.rank, self.where = paceline.Cluster.detect().index, f"/tmp/{os.getpid()}"

    def forward(self, x):
        self.calls += 1 + self.rank
        return self.act(x) * self.gain

    def extra_repr(self):
        return f"at {id(self)}"


def try_models(directory):
    """For each case, the error or the new alerts."""
    odd, outcomes = paceline.Cluster.detect().index, {}

    def train(case, model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        try:
            with paceline.Session(model, optimizer, loss=F.mse_loss, directory=directory / case) as session:
                session.step(torch.ones(2, 2), torch.ones(2, 2))
                outcomes[case] = [alert.what for alert in session.telemetry.alerts()[1]]
        except paceline.MismatchError as error:
            outcomes[case] = str(error)

    def net(*layers):
        return nn.Sequential(nn.Linear(2, 2), *layers)

    block = Block()
    kept = net(torch.compile(block, backend="eager") if odd else block, nn.ReLU(inplace=not odd), nn.Dropout(0.1))
    with torch.compiler.set_stance("force_eager"):
        train("alike", kept)
        train("again", kept)
        kept[3].p = 0.1 + odd / 10
        train("changed in training", kept)
    train("attribute", net(Block(gain=1 + odd)))
    train("activation", net(nn.GELU() if odd else nn.ReLU()))
    train("rate", net(nn.Dropout(0.5 if odd else 0.1)))
    train("function", net(Block(F.gelu if odd else F.relu)))
    train("one more", net(*[nn.Tanh()] * odd))
    return outcomes


def test_other_modules_are_refused_and_harmless_differences_are_not(tmp_path):
    for outcomes in paceline.launch(try_models, tmp_path, workers=2, max_restarts=0):
        assert outcomes["alike"] == outcomes["again"] == []
        for case, texts in {
            "changed in training": ("module 3", "Dropout(p=0.1)", "Dropout(p=0.2)"),
            "attribute": ("module 1", "Block(gain=1)", "Block(gain=2)"),
        }.items():
            assert all(text in outcomes[case][-1] for text in (*texts, "takes part all the same"))
        for case, texts in {
            "activation": ("has GELU", "has ReLU"),
            "rate": ("Dropout(p=0.1)", "Dropout(p=0.5)"),
            "function": ("Block(act=gelu)", "Block(act=relu)"),
            "one more": ("has Tanh", "has none"),
        }.items():
            assert isinstance(outcomes[case], str) and all(text in outcomes[case] for text in (*texts, "module 1"))


HASHED = """
import json, pathlib, sys
import helper
from paceline.session.script_code import running_code
RATE = 0.1
for edit in sys.argv[1:]:
    name, old, new = edit.split(":")
    path = pathlib.Path(__file__).with_name(name)
    path.write_text(path.read_text().replace(old, new, 1))
print(json.dumps(dict(running_code().files.values())))
"""
HELPER = "def scaled(x):\n    return x * 2\n"


def test_the_hash_is_of_the_code_that_runs(tmp_path):
    def hashes(script=HASHED, helper=HELPER, *edits):
        (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        (folder / "train.py").write_text(script), (folder / "helper.py").write_text(helper)
        done = subprocess.run([sys.executable, folder / "train.py", *edits], capture_output=True, check=True)
        return json.loads(done.stdout)

    def unlike(*arguments):
        found = hashes(*arguments)
        return [name for name in ("train.py", "helper.py") if found[name] != usual[name]]

    usual = hashes()
    assert unlike(f'"""Trains."""\n# Why.\n\n{HASHED}', "def scaled( x ):\n  'Doubles.'\n\n  return (x*2)  # so") == []
    assert unlike(HASHED.replace("0.1", "0.2"), HELPER) == ["train.py"]
    assert unlike(HASHED, HELPER.replace("*", "+")) == ["helper.py"]
    assert unlike(HASHED, HELPER, "train.py:RATE:\n\nRATE", "helper.py:2:2  # so") == []
    # The files end up as the usual ones, which are not what these have loaded.
    assert unlike(HASHED.replace("0.1", "0.2"), HELPER.replace("2", "3"), "train.py:0.2:0.1", "helper.py:3:2") == [
        "train.py", "helper.py",
    ]  # fmt: skip


TRAIN = """
import os, pathlib, signal, sys, time
import torch, paceline
import helper

folder = pathlib.Path(__file__).parent
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
data = torch.utils.data.TensorDataset(torch.ones(32000, 2), torch.ones(32000, 1))
loss = lambda output, target: helper.scaled(output - target).square().mean()
with paceline.Session(model, optimizer, loss=loss, directory=sys.argv[1] or None) as session:
    for batch in session.batches(data, 8):
        session.step(*batch)
        edits = sorted(folder.glob("edit-*"))
        if session.cluster.index == 1 and session.local_step >= 3 and session.is_active:
            if not edits:
                session.request_stop()
                continue
            edits[0].replace(folder / "helper.py")
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.05)
    print("reached", session.global_step)
"""


def run_with_edits(folder, *edits, directory="run", **environ):
    if edits:
        (folder / "train.py").write_text(TRAIN), (folder / "helper.py").write_text(HELPER)
    for number, edit in enumerate(edits):
        (folder / f"edit-{number}").write_text(edit)
    command = [*PACELINE, "run", "--workers", "2", "train.py", directory]
    environ = os.environ | environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(command, cwd=folder, env=environ, capture_output=True, text=True, timeout=200)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.slow
def test_a_restart_with_an_edited_file_is_refused_and_the_job_saves_and_resumes(tmp_path):
    code, output = run_with_edits(tmp_path, f"# A comment.\n\n{HELPER}", HELPER.replace("2", "3"))
    assert code == 1 and "MismatchError: The code in helper.py is not the same for worker 1" in output, output
    status = read_status(tmp_path / "run")
    assert [(fault.kind, fault.index) for fault in status.faults if fault.is_alert] == [("script", 1)]
    saved = max(int(path.name.split("-")[1]) for path in (tmp_path / "run/checkpoints").glob("step-*"))
    assert saved == status.global_step > 6
    code, output = run_with_edits(tmp_path)
    status = read_status(tmp_path / "run")
    assert code == 0 and status.faults == [] and status.global_step > saved, output


@pytest.mark.slow
@pytest.mark.parametrize("how", [{"directory": ""}, {"PACELINE_MAY_DIFFER": "1"}], ids=["cannot save", "allowed"])
def test_an_edited_file_is_only_named(tmp_path, how):
    code, output = run_with_edits(tmp_path, HELPER.replace("2", "3"), **how)
    assert code == 0 and output.count("The code in helper.py is not the same for worker 1") == 1, output


@pytest.mark.slow
def test_a_chief_with_a_script_of_its_own_trains_and_is_named(tmp_path):
    chief, worker = free_addresses(2)
    with Tasks(tmp_path) as tasks:
        started = []
        for kind, script in (("chief", f"{TRAIN}print('the chief is done')"), ("worker", TRAIN)):
            (folder := tmp_path / kind).mkdir()
            (folder / f"{kind}.py").write_text(script), (folder / "helper.py").write_text(HELPER)
            cluster = tf_config({"chief": [chief], "worker": [worker]}, kind)
            started.append(tasks.start([sys.executable, folder / f"{kind}.py", tmp_path / "run"], cluster))
        assert all("reached" in task.finish() for task in started)
    (alert,) = read_status(tmp_path / "run").faults
    assert alert.kind == "script" and ("chief.py" in alert.what or "worker.py" in alert.what)


KERAS = """
import numpy as np, paceline

def train():
    import keras
    odd, outcomes = paceline.Cluster.detect().index, []
    for _ in range(odd):
        keras.layers.Dense(1)  # So the layers' automatic names differ.
    for activation, rate in (("relu", 0.1), ("gelu", 0.1), ("relu", 0.5)):
        activation, rate = (activation, rate) if odd else ("relu", 0.1)
        layers = [keras.layers.Dense(2, activation), keras.layers.Dropout(rate, seed=1), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((2,)), *layers])
        model.compile("sgd", "mse")
        try:
            with paceline.keras.distribute(model) as job:
                job.fit(np.ones((4, 2)), np.ones((4, 1)), batch_size=4, verbose=0)
            outcomes.append("")
        except paceline.MismatchError as error:
            outcomes.append(str(error))
    return outcomes

for alike, activation, rate in paceline.launch(train, workers=2, max_restarts=0):
    assert alike == "", alike
    assert all(text in activation for text in ("layers.0", "Dense(activation=relu)", "Dense(activation=gelu)"))
    assert all(text in rate for text in ("layers.1", "Dropout(rate=0.1)", "Dropout(rate=0.5)"))
"""


@pytest.mark.slow
def test_keras_layers_are_compared_by_position(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("layers_compared.py").write_text(KERAS)
    run_module("torch", tmp_path, "layers_compared", timeout=200)
