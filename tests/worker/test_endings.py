"""Whatever ends a job, the healthy workers save first; and what need not end it does not."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest
import torch

import paceline
from faults.job import LAYOUTS, Job, back, strategies
from faults.plan import At
from hosts import s3
from launching.commands import SCRIPTS
from paceline.storage.archive import Archive

slow = pytest.mark.slow
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for a namespace")


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def saved_steps(directory):
    return [manifest.step for manifest in Archive(str(directory)).manifests() if not manifest.anchor]


def unclosed(directory, how):
    command = [sys.executable, SCRIPTS / "unclosed.py", directory, how]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, start_new_session=True)
    print(done.stdout, done.stderr)
    return done


@pytest.mark.parametrize("name", ["SIGTERM", pytest.param("SIGHUP", marks=slow)])
def test_a_signal_that_also_ends_the_scripts_own_loader_leaves_a_checkpoint(tmp_path, name):
    assert unclosed(tmp_path, name).returncode == 128 + signal.Signals[name]
    assert saved_steps(tmp_path) == [7]


def test_a_session_that_is_never_closed_ends_while_thread_pools_still_work(monkeypatch):
    with s3.bucket("runs"):
        monkeypatch.setenv("AWS_ENDPOINT_URL", os.environ["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost"))
        done = unclosed("s3://runs/net", "batches")
        assert (done.returncode, done.stdout) == (0, "pool 1\n")
        assert saved_steps("s3://runs/net") == [10]


@slow
def test_the_scripts_own_exit_function_finds_the_session_open(tmp_path):
    assert unclosed(tmp_path, "atexit").stdout == "['loss']\n"
    assert saved_steps(tmp_path) == [10]


def test_a_loop_that_is_left_unfinished_in_a_global_ends_quietly(tmp_path):
    done = unclosed(tmp_path, "next")
    assert (done.returncode, saved_steps(tmp_path)) == (0, [1])
    assert "Traceback" not in done.stderr


def stopped_with_its_server(folder):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with paceline.Session(model, optimizer, torch.nn.functional.mse_loss, directory=folder) as session:
        signal.signal(signal.SIGTERM, lambda *_: session.request_stop())
        for x, y in session.batches((torch.ones(80, 4), torch.ones(80, 1)), 8):
            if session.global_step == 3 and session.is_chief:
                for task in session.link.status().tasks:
                    os.kill(task.pid, signal.SIGTERM)
                time.sleep(1)
            session.step(x, y)
    return session.global_step


@slow
def test_a_server_that_is_signalled_too_stays_for_a_stopped_session_to_close(tmp_path, capsys):
    assert paceline.launch(stopped_with_its_server, tmp_path, servers=1) == [3, 3]
    assert "Going back" not in capsys.readouterr().err


@strategies("allreduce")
def test_the_others_save_once_when_a_worker_hangs_and_the_launcher_is_hung_up_on(job, strategy):
    plan = [
        At(7, "hold the GIL", "1", worker=2),  # The others come to wait for it meanwhile.
        At(7, "SIGHUP", "launcher", worker=2),
        At(7, "await", "worker 0 lost|left", worker=2),
        At(7, "await", "worker 1 lost|left", worker=2),
        At(7, "SIGKILL", worker=2),
    ]
    job.run([*LAYOUTS[strategy], "--workers", "3"], plan, epochs=10, every_steps=1000, pause=0.05, status=129)
    assert "received SIGHUP" in job.output
    assert saved_steps(job.folder / "run") == [job.status["global_step"]]
    assert job.status["global_step"] == 7 or strategy == "async"
    assert len(re.findall("; saved ", job.output)) == 2
    assert len(set(re.findall(r"; saved (\S+)", job.output))) == 1


@slow
@pytest.mark.parametrize("strategy", ["allreduce", "sync"])
def test_a_worker_that_hangs_in_an_evaluation_does_not_keep_the_others_from_saving(job, strategy):
    plan = [
        At(10, "SIGTERM", "launcher", worker=1, point="before Work"),
        At(10, "await", "worker 0 lost|left", worker=1, point="before Work"),
    ]
    job.run(LAYOUTS[strategy], plan, every_steps=1000, status=143)
    assert saved_steps(job.folder / "run")[0] == 10
    job.run(["--workers", "1"]).assert_unharmed(workers=(0,))


@strategies("sync")
def test_the_others_save_when_a_worker_fails_for_good(job, strategy):
    flags = [*LAYOUTS[strategy], "--max-restarts", "0"]
    plan = [At(7, "raise", worker=1)]
    job.run(flags, plan, epochs=100, every_steps=1000, pause=0.1, status=1)
    assert job.output.splitlines()[-2] == "ZeroDivisionError: planned"
    assert job.status["state"] == "failed"
    # The step at which the error came may be saved too, before its batch is tried again.
    assert saved_steps(job.folder / "run")[0] == job.status["global_step"] >= 7


@slow
@pytest.mark.parametrize("strategy", LAYOUTS)
def test_with_min_workers_the_others_finish_the_job(job, strategy):
    flags = [*LAYOUTS[strategy], "--max-restarts", "0", "--min-workers", "1"]
    job.run(flags, [At(7, "raise", worker=0)]).assert_unharmed(workers=(1,), exact=strategy != "async")


@needs_root
def test_a_full_temporary_folder_stops_neither_training_nor_a_workers_return(job, tmp_path):
    (full := tmp_path / "full").mkdir()
    prefix = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs -o size=256k tmp {full} && TMPDIR={full} exec "$@"',
        "sh",
    ]
    plan = [At(3, "fill", str(full), worker=0), At(5, "SIGKILL", worker=1), back(12, "worker 1")]
    job.run(["--workers", "2", "--transport", "tcp"], plan, prefix=prefix).assert_unharmed()
    assert job.output.count("No space left on device. Training goes on") == 1
    assert "restarts of worker 1: 1\n" in job.output


@slow
def test_a_leaving_server_stays_until_a_checkpoint_has_succeeded(job):
    plan = [
        At(13, "SIGTERM", "ps 0", worker=0),
        At(13, "hold the GIL", "1", worker=0),
        At(13, "spoil", worker=0, point="write"),
    ]
    job.run(LAYOUTS["sync"], plan, every_steps=1000).assert_unharmed()
    assert "A checkpoint was not saved" in job.output
    assert "to step 10" not in job.output


@slow
@pytest.mark.parametrize("victim", ["ps 0", "coordinator", "self"])
def test_a_task_that_stays_frozen_is_restarted(job, victim):
    flags = ["--workers", "1", "--servers", "1", "--lease", "1"]
    job.run(flags, [At(13, "SIGSTOP", victim)]).assert_unharmed(workers=(0,))
    assert "has been frozen for 6 s; killing it" in job.output


@slow
@needs_root
def test_a_job_opens_and_trains_over_a_thin_link(job):
    shaping = "ip link set lo up mtu 1500 && tc qdisc add dev lo root tbf rate 5mbit burst 16kb latency 200ms"
    prefix = ["unshare", "--net", "sh", "-c", f'{shaping} && exec "$@"', "sh"]
    job.run(["--workers", "2", "--transport", "tcp"], prefix=prefix, epochs=1, ballast=1_100_000).assert_unharmed()


def with_a_tiny_last_batch(folder):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    average, optimizer = torch.optim.swa_utils.AveragedModel(model), torch.optim.SGD(model.parameters(), 0.01)
    options = {"directory": folder and folder / "run", "state": {"average": average}}
    data = (torch.arange(140.0).view(35, 4).cos(), torch.ones(35, 1))
    if folder is None:
        for x, y in 3 * list(zip(*(column.split(16) for column in data), strict=True)):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
        return model.state_dict()
    with paceline.Session(model, optimizer, torch.nn.functional.mse_loss, **options) as session:
        for _ in session.epochs(3):
            for x, y in session.batches(data, 16, shuffle=False):
                if not session.step(x, y).applied:
                    continue
                average.update_parameters(model)
                if session.global_step == 3:
                    session.save()
                if session.global_step == 6:
                    os._exit(143)
    return model.state_dict()


def test_the_worker_that_sat_out_a_tiny_batch_goes_on_when_the_other_dies(tmp_path, capsys):
    (weights,) = filter(None, paceline.launch(with_a_tiny_last_batch, tmp_path))
    torch.testing.assert_close(weights, with_a_tiny_last_batch(None))
    said = capsys.readouterr().err
    assert "has had no slice since step 5" in said
    assert "Going back" not in said


def by_hand_until_sigterm(folder):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with paceline.Session(model, optimizer, torch.nn.functional.mse_loss, directory=folder) as session:
        while True:
            if session.step(torch.rand(2, 4), torch.ones(2, 1)).global_step >= 20:
                os.kill(os.getpid(), signal.SIGTERM)


@slow
@pytest.mark.parametrize("strategy", ["async", "sync", "elastic:communication_period=3"])
def test_workers_that_feed_by_hand_save_and_leave(tmp_path, strategy):
    with pytest.raises(paceline.JobError, match="stopped by SIGTERM"):
        paceline.launch(by_hand_until_sigterm, tmp_path, servers=1, strategy=strategy)
    assert saved_steps(tmp_path)[0] >= 20


def with_more_steps_on_the_chief(folder):
    model = torch.nn.Linear(4, 1)
    options = {"directory": folder, "state": {"other": torch.nn.Linear(1, 1)}}
    with paceline.Session(model, torch.optim.SGD(model.parameters(), 0.01), **options) as session:
        for _ in range(5 if session.cluster.index == 0 else 2):
            session.update(model(torch.rand(2, 4)).mean())
        if session.cluster.index == 0:
            os._exit(143)
    return session.global_step


@slow
def test_with_no_checkpoint_a_worker_that_followed_the_model_goes_on(tmp_path, capsys):
    assert paceline.launch(with_more_steps_on_the_chief, tmp_path) == [None, 5]
    assert "has had no slice since step 2" in capsys.readouterr().err
