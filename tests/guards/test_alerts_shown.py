"""Alerts appear in the status, the report, TensorBoard and Prometheus's format, and a flood hides nothing."""

import json
import os
import re
import signal
import sys
import time
from pathlib import Path
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
from typer.testing import CliRunner

import paceline
from paceline.cli import app
from paceline.coordinator.record import read_status
from paceline.hooks import Summaries
from paceline.protocol.alerts import Alert
from reporting.pages import HOSTILE, history, report, write_history

FLOOD = 1500
ODD = f"[bold]\x1b[2J{HOSTILE} *é*"
_LABEL = r'([a-zA-Z_]\w*)="((?:[^"\\\n]|\\["\\n])*)"'


def status(*arguments):
    done = CliRunner().invoke(app, ["status", *map(str, arguments)], catch_exceptions=False, env={"COLUMNS": "200"})
    assert done.exit_code == 0, done.output
    return done.output


def samples(directory):
    """By name and the values of the labels after `directory`. It holds the text to the format's grammar."""
    found, types, name = {}, {}, None
    *lines, last = status(directory, "--prometheus").split("\n")
    assert last == ""
    for line in lines:
        if typed := re.fullmatch(r"# TYPE (paceline_[a-z_]+) (gauge|counter)", line):
            name = typed[1]
            assert name not in types and name.endswith("_total") == (typed[2] == "counter")
            types[name] = typed[2]
        elif not line.startswith("# HELP "):
            labels, value = re.fullmatch(rf"{name}\{{((?:{_LABEL},?)+)\}} (\S+)", line).group(1, 4)
            first, *rest = (json.loads(f'"{text}"') for _, text in re.findall(_LABEL, labels))
            key = (name.removeprefix("paceline_"), *rest)
            assert first == str(directory) and key not in found
            found[key] = float(value)
    return found


def open_session(directory, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    return paceline.Session(model, optimizer, loss=F.mse_loss, directory=directory, **options)


def batches(session, steps):
    return session.batches(torch.utils.data.TensorDataset(torch.ones(8 * steps, 2), torch.ones(8 * steps, 1)), 8)


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / 'a "b"\\c\nd'
    with open_session(directory, hooks=[Summaries(5)]) as session:
        for batch in batches(session, 10):
            session.step(*batch)
            if session.global_step == 3:
                session.telemetry.send_alert("replica", ODD, 0)
                session.telemetry.send_alert("poison", "long " * 100_000)
        for number in range(FLOOD):
            session.telemetry.send_alert("data", f"Batch {number} is odd.")
    return directory


def test_the_status_of_an_ended_job_shows_each_kind_and_counts_all(ended):
    text, fields = status(ended), json.loads(status(ended, "--json"))
    assert "alerts: 1,500 data, 1 poison, 1 replica" in text and "worker -1" not in text
    assert "step 3, replica, worker 0" in text and ODD.replace("\x1b", r"\x1b") in text and "Batch 1499 is" in text
    assert {(t["kind"], t["index"], t["count"]) for t in fields["totals"]} == {
        ("data", -1, FLOOD), ("poison", -1, 1), ("replica", 0, 1),
    }  # fmt: skip
    texts = [alert["what"] for alert in fields["faults"]]
    assert len(texts) == 100 and max(map(len, texts)) == 2000 and {"Batch 0 is odd.", ODD} <= set(texts)


def test_the_report_names_alerts_and_takes_none_for_a_fault(ended, tmp_path):
    text = report(ended, tmp_path).text
    assert "A replica's weights differed from the others': 1 alert, about worker 0." in text
    assert "came from its data: 1,500 alerts." in text and "1,502 alerts, of which 100 are listed" in text
    assert HOSTILE in text and "No faults." in text and "Faults and restarts cost" not in text
    assert [event["kind"] for event in history(ended)["events"]] == ["start", "finish"]


def test_a_history_without_alerts_opens(tmp_path):
    text = report(write_history(tmp_path / "run", [(1, 8, 1, 0, 0)]), tmp_path).text
    assert "Computing limits this run" in text and "alert" not in text.replace(str(tmp_path), "")


def test_tensorboard_has_the_counts_and_the_texts(ended):
    sys.modules.setdefault("tensorboard.compat.notf", ModuleType("notf"))  # TensorFlow takes long to import.
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(ended / "summaries/alerts")).Reload()
    counts = {tag: events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"]}
    assert counts == {"alerts/data": FLOOD, "alerts/poison": 1, "alerts/replica": 1}
    assert events.Tensors("alerts/replica/text")[-1].tensor_proto.string_val == [f"    Step 3: {ODD}\n".encode()]
    assert "alerts/data/text" in events.PluginTagToContent("text")


def test_prometheus_gets_an_ended_jobs_figures(ended):
    found = samples(ended)
    assert (found["job_state", "finished"], found["job_state", "training"], found["global_step",]) == (1, 0, 10)
    assert (found["alerts_total", "data", "none"], found["alerts_total", "replica", "0"]) == (FLOOD, 1)
    assert found["alerts_total", "wrong", "0"] == found["faults_total", "worker", "0"] == 0
    assert found["task_up", "worker", "0"] == found["steps_per_second",] == 0
    assert found["record_timestamp_seconds",] == json.loads((ended / "run.json").read_text())["time"]
    assert CliRunner().invoke(app, ["status", str(ended), "--prometheus", "--json"]).exit_code == 2


def until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def flood_through_restarts(directory):
    def kill_the_coordinator(times):
        until(lambda: (directory / "history.json").exists())
        os.kill(pid := until(lambda: (p := recorded()["pid"]) not in killed and p), signal.SIGKILL)
        killed.append(pid)
        until(lambda: sum(not fault.is_alert for fault in read_status(directory).faults) == times)

    def recorded():
        return json.loads((directory / "run.json").read_text())

    killed, seen = [], {}
    with open_session(directory) as session:
        for batch in batches(session, 8):
            if session.cluster.index == 1 and session.global_step == 4:
                kill_the_coordinator(1)
                for number in range(FLOOD):
                    session.telemetry.send_alert("wrong", f"Gradient {number} is wrong. " + "x" * 500, 1)
                kill_the_coordinator(2)
                for alert in (Alert("wrong", 2**40, 1, ""), Alert("wrong", 1, -1, "")):
                    with pytest.raises(paceline.UsageError, match="of an alert"):
                        session.telemetry._client.rpc(alert)
                until(lambda: read_status(directory).waiting_seconds > 0.1)
                seen = samples(directory) | {"stored": (Path(os.environ["PACELINE_SCRATCH"]) / "faults").stat().st_size}
            session.step(*batch)
    return seen


def test_a_flood_hides_no_fault_and_its_total_survives_the_coordinator(tmp_path, capfd):
    _, live = paceline.launch(flood_through_restarts, directory := tmp_path / "run", workers=2)
    log = "".join(capfd.readouterr())
    assert live["job_state", "training"] == live["task_up", "worker", "1"] == 1 and live["waiting_seconds",] > 0.1
    assert live["stored"] < 400_000 < 500 * FLOOD
    for found in (live, samples(directory)):
        assert (found["alerts_total", "wrong", "1"], found["faults_total", "coordinator", "0"]) == (FLOOD, 2)
    assert status(directory).count("it was restarted") == 2
    assert log.count("is wrong.") == 20 and "That makes 20 such alerts" in log
    text = report(directory, tmp_path).text
    assert "computed wrongly: 1,500 alerts, about worker 1." in text and "2 faults." in text
