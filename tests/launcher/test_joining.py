"""`paceline run --listen` and `--join`, and `paceline serve`, beside jobs of our launcher and of TF_CONFIG."""

import json
import os
import re
import secrets
import shlex
import signal
import sys
import time

import pytest
import torch

from launching import more_servers
from launching.commands import PACELINE, SCRIPTS, Command, checked_results, lives
from maths import open_tables
from starting.network import connected_hosts, needs_namespaces
from starting.tasks import Tasks, free_addresses

RUN = [*PACELINE, "run"]
COMEBACK, ACT = SCRIPTS / "comeback.py", SCRIPTS / "act.py"


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*arguments, **environ):
        environ = os.environ | {"TMPDIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": "1"} | environ
        started.append(Command(arguments, cwd=tmp_path, env=environ))
        return started[-1]

    yield start
    for command in started:
        command.close()


def test_the_printed_command_adds_a_worker_that_is_restarted_and_ends_with_the_job(start, tmp_path):
    secret = {"PACELINE_SECRET": secrets.token_hex(16)}
    job = start(*RUN, "--listen", " LocalHost ", COMEBACK, tmp_path, "process", **secret)
    printed = shlex.split(job.hear("to add workers, with the same PACELINE_SECRET: paceline (.*)")[1])
    job.hear("training")
    outer = json.dumps({"cluster": {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}, "task": {"type": "worker", "index": 0}})
    joiner = start(
        *PACELINE, printed[0], "--servers", "0", "--strategy", "AllReduce", *printed[1:], TF_CONFIG=outer, **secret
    )
    assert (joiner.finish(), job.finish()) == (0, 0)
    assert len(checked_results(job, joiner)) == 2
    assert lives(tmp_path) == [1, 2]
    assert job.output.count("a batch is now cut into 2 slices, not 1") == 1
    assert secret["PACELINE_SECRET"] not in job.output + joiner.output + (tmp_path / "run" / "run.json").read_text()
    late = start(*RUN, "--join", "run", COMEBACK, **secret)
    assert late.finish() == 1 and "has finished" in late.output


@pytest.mark.parametrize(
    ("flags", "kills"),
    [
        ([], []),
        pytest.param([], ["3:worker1", "9:ps2", "20:ps0"], marks=pytest.mark.slow),
        pytest.param([], ["3:coordinator", "9:coordinator", "20:coordinator"], marks=pytest.mark.slow),
        pytest.param(["--copies", "2", "--transport", "tcp"], ["9:ps2"], marks=pytest.mark.slow),
    ],
    ids=["calm", "kills", "coordinator", "copies"],
)
def test_a_server_joins_and_leaves_with_its_share_of_rows_and_dense_weights(start, tmp_path, flags, kills):
    job = start(*RUN, "--workers", "2", "--servers", "2", *flags, more_servers.__file__, tmp_path, *kills)
    job.hear("to add workers")
    job.hear("step 0 on")
    joiner = start(*RUN, "--join", "run", "--servers", "1")
    job.hear("waiting at step 15")
    joiner.popen.send_signal(signal.SIGTERM)
    assert (joiner.finish(), job.finish()) == (143, 0)
    copies = 2 if flags else 1
    shards = {int(step): int(count) // copies for step, count in re.findall(r"step (\d+) on (\d+)", job.output)}
    assert (shards[0], shards[14], shards[19]) == (2, 3, 2)
    assert ("Going back" in job.output) == ("20:ps0" in kills)
    assert bool(re.search("restarts of .*coordinator: 3", job.output)) == ("3:coordinator" in kills)
    table, dense = torch.load(tmp_path / "result")
    torch.testing.assert_close(table, open_tables.plain(more_servers.CASE), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(dense, more_servers.plain_dense(), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_under_async_a_server_joins_without_the_loss_of_a_step_and_ends_with_the_job(start, tmp_path):
    flags = ["--workers", "1", "--servers", "2", "--strategy", "async"]
    job = start(*RUN, *flags, more_servers.__file__, tmp_path, STAYS="1")
    job.hear("step 0 on")
    joiner = start(*RUN, "--join", "run", "--servers", "1")
    assert (job.finish(), joiner.finish()) == (0, 0)
    assert "step 23 on 3" in job.output and "Going back" not in job.output
    table, _ = torch.load(tmp_path / "result")
    torch.testing.assert_close(table, open_tables.plain(more_servers.CASE), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ([], "no script"),
        (["--join", "run"], "no script"),
        (["--join", "run", "--servers", "1", "--workers", "2"], "--workers"),
    ],
)
def test_a_command_without_a_script_is_refused_unless_it_only_adds_servers(start, arguments, text):
    command = start(*RUN, *arguments)
    assert command.finish() == 2 and text in command.output


@pytest.mark.slow
@needs_namespaces
def test_another_machine_joins_with_the_secret_and_without_the_runs_disk(start, tmp_path):
    secret = {"PACELINE_SECRET": secrets.token_hex(16)}
    (tmp_path / "run").mkdir()
    with Tasks(tmp_path) as tasks:
        first, second = connected_hosts(tasks, ["node-a", "node-b"])
        first.learn("node-a", "127.0.1.1")
        second.learn("node-a", first.ip)
        second.run(f"mount -t tmpfs none {tmp_path / 'run'}")

        def run(host, *flags, **environ):
            return start(*host.enter[:-1], f"--wdns={tmp_path}", *RUN, *flags, COMEBACK, tmp_path, **environ)

        def refusal(command):
            assert command.finish() != 0 and "Traceback" not in command.output
            return command.output

        assert "PACELINE_SECRET is not set" in refusal(run(first, "--listen", first.ip))
        assert f"Use an address of this machine: {first.ip}" in refusal(run(first, "--listen", "node-a", **secret))
        job = run(first, "--listen", "0.0.0.0:2222", **secret)
        job.hear(f"--join {first.ip}:2222")
        job.hear("training")
        assert "PACELINE_SECRET" in refusal(
            run(second, "--join", "node-a:2222", PACELINE_SECRET="not the job's secret")
        )
        joiner = run(second, "--join", "node-a:2222", **secret)
        assert (joiner.finish(), job.finish()) == (0, 0)
    assert len(checked_results(job, joiner)) == 2


@pytest.mark.slow
def test_a_job_under_tf_config_is_served_and_joined_by_its_directory(start, tmp_path):
    chief, server = free_addresses(2)

    def config(role):
        return json.dumps({"cluster": {"chief": [chief], "ps": [server]}, "task": {"type": role, "index": 0}})

    wrong = start(*PACELINE, "serve", TF_CONFIG=config("chief"))
    assert wrong.finish() == 2 and "makes this task worker 0" in wrong.output
    serving = start(*PACELINE, "serve", TF_CONFIG=config("ps"))
    job = start(sys.executable, COMEBACK, tmp_path, TF_CONFIG=config("chief"))
    job.hear("training")
    refused = start(*RUN, "--join", chief, "--servers", "2", COMEBACK)
    assert refused.finish() == 2 and "--servers belongs to the job" in refused.output and "servers=1" in refused.output
    while not (tmp_path / "run" / "run.json").exists():
        time.sleep(0.05)
    joiner = start(*RUN, "--join", "run/", COMEBACK, tmp_path)
    assert (joiner.finish(), job.finish(), serving.finish()) == (0, 0, 0)
    assert len(checked_results(job, joiner)) == 2
    assert lives(tmp_path) == [1, 1]


@pytest.mark.parametrize(("act", "status", "said"), [("finish", 0, "still starting when"), ("crash", 1, "KeyError")])
@pytest.mark.slow
def test_a_worker_that_is_still_starting_ends_as_the_job_did(start, tmp_path, act, status, said):
    job = start(*RUN, "--lease", "3", "--max-restarts", "0", SCRIPTS / "until_go.py", act)
    address = job.hear(r"--join (\S+)")[1]
    job.hear("training")
    (tmp_path / "slow.py").write_text("import time\nprint('starting')\ntime.sleep(200)\n")
    joiner = start(*RUN, "--join", address, "slow.py")
    joiner.hear("starting")
    (tmp_path / "go").touch()
    assert (job.finish(), joiner.finish()) == (status, status)
    assert said in joiner.output
    (reading := start(*PACELINE, "status", "run", "--json")).finish()
    assert json.loads(reading.output)["state"] == {"finish": "finished", "crash": "failed"}[act]


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        (["--join", "nowhere"], 2, "no address and no directory"),
        (["--join", "."], 1, "no job runs in it"),
        (["--join", "127.0.0.1:1", "--listen", "localhost"], 2, "--listen belongs to the command that started"),
        (["--listen", "localhost:http"], 2, "HOST or HOST:PORT"),
        (["--gpus-per-worker", "1"], 2, "Add --on ray"),
    ],
)
def test_what_cannot_work_is_named(start, tmp_path, flags, status, said):
    command = start(*RUN, *flags, ACT, "exit0")
    assert command.finish() == status and said in command.output
    assert lives(tmp_path) == []
