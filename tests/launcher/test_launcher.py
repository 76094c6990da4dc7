"""`paceline run`, `launch` and `paceline status`: their decisions alone, then with real processes."""

import io
import json
import os
import pty
import re
import signal
import subprocess
import sys
import termios
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
import pytest
from rich.console import Console as RichConsole

from paceline import errors
from paceline.cli.status_view import render
from paceline.launcher.chaos import Chaos, ChaosSpec, parse_chaos
from paceline.launcher.environment import thread_shares, visible_gpus
from paceline.launcher.failures import Failure, Incident, TracebackReader
from paceline.launcher.function import launch
from paceline.launcher.options import LaunchOptions
from paceline.launcher.output import Console, Lines
from paceline.launcher.plan import make_plan
from paceline.launcher.restarts import RestartBudget
from paceline.protocol.coordinator.status import Status

SCRIPTS = Path(__file__).parents[1] / "support" / "scripts" / "launcher"
ACT = str(SCRIPTS / "act.py")
PACELINE = [sys.executable, "-m", "paceline"]

# Restarts


def test_a_kill_every_15_seconds_for_a_week_is_survived():
    budget = RestartBudget(3)
    delays = {budget.after_death(15 * n, n, by_signal=True) for n in range(1, 7 * 24 * 240)}
    assert delays == {0}


@pytest.mark.parametrize(("by_signal", "steps"), [(False, [1, 2, 3, 4]), (True, [0, 0, 0, 0])])
def test_crashes_and_kills_without_progress_use_the_budget_up(by_signal, steps):
    budget = RestartBudget(3)
    delays = [budget.after_death(now, step, by_signal=by_signal) for now, step in enumerate(steps)]
    assert delays == [0, 0.5, 1, None]


def test_the_budget_refills_with_time_but_not_beyond_its_limit():
    budget = RestartBudget(1)
    delays = [budget.after_death(now, 0, by_signal=False) for now in (0, 600, 90_000, 90_001)]
    assert delays == [0, 0, 0, None]


def test_no_budget_means_no_restart_even_after_progress():
    assert RestartBudget(0).after_death(9000, 50, by_signal=True) is None


# Tracebacks


def printed(*chain):
    """What Python prints for errors that were each raised from the one before."""
    previous = None
    for error in chain:
        try:
            raise error from previous
        except BaseException as caught:
            previous = caught
    return "".join(traceback.format_exception(previous))


def read(text):
    reader = TracebackReader()
    for line in text.splitlines():
        reader.feed(line, 0)
    return reader.last


@pytest.mark.parametrize(
    ("text", "bad_input"),
    [
        (printed(ValueError("two\nlines")), False),
        (printed(OSError(), errors.CheckpointError("full")), True),
        (printed(errors.UsageError("caught"), KeyError("k")), False),
        (printed(errors.RestartRequired("went back")), False),
        (printed(errors.JobError("worker 1 said:\n" + printed(KeyError("k")))), True),
        (printed(ExceptionGroup("both", [KeyError(), OSError()])), False),
    ],
    ids=["plain", "ends-in-ours", "begins-with-ours", "restart", "quoting", "group"],
)
def test_a_whole_traceback_is_found_among_other_output(text, bad_input):
    found = read(printed(OSError("logged")) + "training\n" + text + "Exception ignored in: x\n" + printed(EOFError()))
    assert found.text == text.rstrip()
    assert found.is_bad_input == bad_input


def test_the_prefix_that_torch_adds_does_not_hide_a_traceback():
    text = printed(errors.DataError("uneven"))
    assert read("".join(f"[rank1]: {line}\n" for line in text.splitlines())).text == text.rstrip()


def test_the_cause_is_the_first_real_error_that_was_not_survived():
    incident = Incident()
    incident.add(Failure("worker 3", 1, 0, read(printed(OSError("long ago")))))
    incident.add(Failure("worker 0", 1, 1000, read(printed(OSError(), errors.JobError("echo")))))
    assert incident.cause().task == "worker 0"
    incident.add(Failure("worker 2", 1, 1002, read(printed(KeyError("later")))))
    incident.add(Failure("ps 0", 1, 1001, read(printed(KeyError("first")))))
    assert incident.cause().task == "ps 0"


# Output, threads and GPUs


def test_an_endless_line_is_passed_on_without_being_held():
    out, lines = io.BytesIO(), Lines()
    console = Console(out.write, out.write)
    for _ in range(100):
        console.show("worker 0", lines.feed(b"x" * 10_000), error=False)
    assert out.tell() > 900_000
    console.show("worker 0", lines.feed(b"\r") + lines.feed(b"\n"), error=False)
    assert out.getvalue() == b"[worker 0] " + b"x" * 1_000_000 + b"\r\n"


def test_threads_are_shared_unless_the_user_chose(monkeypatch):
    plan = make_plan(LaunchOptions.of(as_flags=True, workers=3, servers=2), {}, default_workers=1)
    for cores, threads in ((16, 3), (2, 1)):
        monkeypatch.setattr("paceline.launcher.plan.usable_cores", lambda cores=cores: cores)
        assert plan.process_spec("worker", 0, [], "127.0.0.1:1", 0).threads == threads
    assert thread_shares({}, 3)["OMP_NUM_THREADS"] == thread_shares({}, 3)["MKL_NUM_THREADS"] == "3"
    assert thread_shares({"OMP_NUM_THREADS": "8"}, 3) == {}
    assert "MKL_NUM_THREADS" not in thread_shares({"MKL_NUM_THREADS": "8"}, 3)


@pytest.mark.parametrize(("listed", "count"), [("", 0), ("-1", 0), ("0, 2,", 2), ("GPU-8a,1,-1,3", 2)])
def test_visible_gpus_are_counted(monkeypatch, listed, count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert visible_gpus() == count


# Chaos


def test_a_chaos_spec_is_read_as_people_type_it():
    spec = parse_chaos(" Kill, freeze, every = 2.5, seed=3, roles=workers + server, count=5,")
    assert spec == ChaosSpec(("freeze", "kill"), ("ps", "worker"), every=2.5, seed=3, count=5)


@pytest.mark.parametrize("item", ["maim", "every=nan", "every=0", "steps=0", "count=1.5", "roles=chief"])
def test_a_bad_chaos_spec_is_refused_by_name(item):
    with pytest.raises(errors.UsageError, match=item):
        parse_chaos(f"kill,{item}")


def faults_of(spec):
    """The faults in a job that takes two steps a second."""
    chaos = Chaos(parse_chaos(spec))
    tasks = [("coordinator", 0), ("ps", 0), ("worker", 0), ("worker", 1)]
    return {step: fault for step in range(130) if (fault := chaos.next_fault(step / 2, step, tasks))}


@pytest.mark.parametrize(
    ("spec", "steps"),
    [("kill", [30, 60, 90, 120]), ("steps=40", [40, 80, 120]), ("step=7,every=10,count=3", [7, 27, 47])],
)
def test_faults_come_on_schedule(spec, steps):
    faults = faults_of(spec)
    assert list(faults) == steps
    assert {(kind, role) for kind, (role, _) in faults.values()} == {("kill", "worker")}


def test_the_seed_fixes_the_faults():
    spec = "kill,freeze,steps=2,roles=worker+ps+coordinator,seed="
    assert faults_of(spec + "1") == faults_of(spec + "1") != faults_of(spec + "2")
    assert len(set(faults_of(spec + "1").values())) == 8


# paceline run


class Launcher:
    """`paceline run` in a folder of its own, with a temporary folder of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.temporary = folder / "tmp"
        self.temporary.mkdir()
        self.descendants = []
        self.popen = None

    def start(self, *arguments, stderr=subprocess.PIPE, **environ):
        self.popen = subprocess.Popen(
            [*PACELINE, "run", *arguments],
            cwd=self.folder,
            env={**os.environ, "TMPDIR": str(self.temporary), "CUDA_VISIBLE_DEVICES": "", **environ},
            stdout=subprocess.PIPE,
            stderr=stderr,
            errors="surrogateescape",
        )
        return self

    def ready(self, count=1):
        """The processes of the next workers that say they are ready."""
        workers = [psutil.Process(int(self.popen.stdout.readline().split()[-1])) for _ in range(count)]
        self.descendants += psutil.Process(self.popen.pid).children(recursive=True)
        return workers

    def hear(self, words):
        assert any(words in line for line in self.popen.stderr)

    def finish(self):
        self.out, self.err = self.popen.communicate(timeout=120)
        return self.popen.returncode

    def go(self):
        (self.folder / "go").touch()

    def lives(self):
        return [path.stat().st_size for path in sorted(self.folder.glob("lives-*"))]

    def survivors(self):
        def is_alive(process):
            with suppress(psutil.NoSuchProcess):
                return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

        for _ in range(300):  # the signal that ends them is not instant
            alive = list(filter(is_alive, self.descendants))
            if not psutil.wait_procs(alive, timeout=0.1)[1]:
                return []
        return alive


@pytest.fixture
def launcher(tmp_path):
    launcher = Launcher(tmp_path)
    yield launcher
    if launcher.popen.poll() is None:
        launcher.popen.kill()
        launcher.popen.communicate()


def test_the_launcher_never_imports_torch():
    code = "import sys, paceline.cli, paceline.launcher.function; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_script_gets_its_arguments_and_environment_and_its_output_is_labelled(launcher):
    arguments = ["exit0", "describe", "--help", "--", "--workers", "9"]
    flags = ["--workers", "2", "--lease", "3", "--import", "a", "--import", "b"]
    environ = {"PACELINE_LEASE": "bad", "PACELINE_TRANSPORT": "tcp", "PACELINE_JOB": "outer", "WORLD_SIZE": "8"}
    assert launcher.start(*flags, ACT, *arguments, **environ).finish() == 0
    first, rest = launcher.out.split("\n", 1)
    assert rest == "[worker 1] caf\udce9 \x1b[1m\n[worker 1] no newline\n"
    assert "[worker 1] to stderr\n" in launcher.err
    seen = json.loads(first.removeprefix("[worker 1] "))
    assert seen["argv"] == arguments
    assert "WORLD_SIZE" not in seen["environ"] and seen["environ"]["PACELINE_JOB"] not in ("", "outer")
    expected = {"ROLE": "worker", "INDEX": "1", "LOCAL_RANK": "1", "WORKERS": "2", "SERVERS": "0"}
    expected |= {"LEASE": "3.0", "TRANSPORT": "tcp", "IMPORTS": "a,b", "TERMINAL": None}
    assert {key: seen["environ"].get(f"PACELINE_{key}") for key in expected} == expected


def test_a_progress_line_is_redrawn_on_a_terminal(launcher):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 77))
    with open(screen, "rb", buffering=0) as reader, open(terminal, "wb"):
        assert launcher.start(ACT, "progress", stderr=terminal).finish() == 0
        shown = re.sub(rb"\x1b\[\?7.", b"", reader.read(4096))
    assert b"[worker 0] width 77\r\x1b[K[worker 0] second\r\x1b[K[worker 0] done\r\n" in shown


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["missing.py"], "missing.py"),
        (["--workers", "0", ACT], "--workers"),
        (["--max-restarts", "many", ACT], "--max-restarts"),
        (["--min-workers", "2", ACT], "--min-workers"),
        (["--lease", "nan", ACT], "--lease"),
        (["--servers", "1", "--copies", "2", ACT], "--copies"),
        (["--strategy", "telepathy", ACT], "telepathy"),
        (["--strategy", "async", ACT], "--servers"),
        (["--chaos", "roles=ps", ACT], "--servers"),
    ],
)
def test_bad_options_are_named_before_anything_starts(launcher, arguments, named):
    assert launcher.start(*arguments).finish() == 2
    assert named in launcher.err and "Traceback" not in launcher.err
    assert launcher.lives() == []


@pytest.mark.parametrize(
    ("flags", "acts", "status", "lives", "said"),
    [
        ([], ["SIGKILL,RestartRequired,exit0"], 0, [3], "worker 0 was killed by SIGKILL; restarting"),
        ([], ["raise,exit0"], 0, [2], "only after a crash and a restart: ZeroDivisionError"),
        ([], ["exit7"], 7, [4], "worker 0 exited with status 7 and has no restart left"),
        (["--max-restarts", "0"], ["SIGKILL"], 137, [1], "SIGKILL"),
        ([], ["DataError", "exit0"], 1, [1, 1], "a restart would not cure"),
        ([], ["DivergedError"], 1, [1], "a restart would not cure"),
        ([], ["exit143", "SIGTERM", "exit0"], 0, [1, 1, 1], "worker 1 left"),
        ([], ["exit143"], 143, [1], "stopped"),
        (["--min-workers", "1"], ["exit7", "exit0"], 0, [4, 1], "going on with 1 worker\n"),
        (["--min-workers", "1"], ["DataError", "exit0"], 0, [1, 1], "the job went on after worker 0 raised DataError"),
        (["--min-workers", "2"], ["DataError", "DataError", "exit0"], 1, [1, 1, 1], "leaves fewer than 2 workers"),
        (["--lease", "0.5"], ["SIGSTOP,exit0"], 0, [2], "worker 0 has been frozen for 3 s; killing it"),
        ([], ["exit0", "exit0"], 0, [1, 1], "opened no Session. Without one, each worker runs an independent copy"),
    ],
)
def test_each_way_to_die_gets_its_answer(launcher, flags, acts, status, lives, said):
    assert launcher.start("--workers", str(len(acts)), *flags, ACT, *acts).finish() == status
    assert launcher.lives() == lives
    assert said in launcher.err
    assert list(launcher.temporary.iterdir()) == []


def test_the_others_are_told_to_save_when_a_restart_meets_a_syntax_error(launcher):
    (script := launcher.folder / "edited.py").write_text(Path(ACT).read_text())
    workers = launcher.start("--workers", "2", "edited.py", "wait", "wait").ready(2)
    script.write_text("def (\n")
    workers[0].kill()
    assert launcher.finish() == 1
    assert len(list(launcher.folder.glob("saved-*"))) == 1
    assert launcher.err.splitlines()[-1].startswith("SyntaxError")


def test_a_script_that_always_crashes_ends_with_its_first_traceback(launcher):
    assert launcher.start("--workers", "2", "--max-restarts", "1", ACT, "wait", "raise").finish() == 1
    assert launcher.err.endswith("\nZeroDivisionError: life 0 of worker 1\n")
    assert "came from worker 1:\nTraceback" in launcher.err


def test_an_echo_does_not_bury_the_real_error(launcher):
    launcher.start("--workers", "2", ACT, "JobError", "raise-after-echo").hear("JobError: said by worker 0")
    launcher.go()
    assert launcher.finish() == 1
    assert launcher.err.endswith("\nKeyError: 'the real cause'\n")


def test_a_script_that_does_not_compile_is_not_restarted(launcher):
    (launcher.folder / "broken.py").write_text("def (\n")
    assert launcher.start("broken.py").finish() == 1
    assert launcher.err.count("[worker 0] SyntaxError") == 1
    assert launcher.err.splitlines()[-1].startswith("SyntaxError")


@pytest.mark.parametrize(
    ("ending", "status"), [(None, 0), (signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_nothing_is_left_behind(launcher, ending, status):
    workers = launcher.start("--workers", "2", ACT, "wait", "wait").ready(2)
    assert len(launcher.descendants) == 6  # reaper, coordinator, two workers and their children
    assert [path.stat().st_mode & 0o777 for path in launcher.temporary.iterdir()] == [0o700]
    if ending is None:
        launcher.go()
    else:
        workers[0].suspend()
        launcher.popen.send_signal(ending)
    assert launcher.finish() == status
    assert launcher.survivors() == []
    assert list(launcher.temporary.iterdir()) == []
    assert len(list(launcher.folder.glob("saved-*"))) == (2 if ending == signal.SIGTERM else 0)


@pytest.mark.parametrize(("module", "name"), [("coordinator", "coordinator"), ("server", "ps 0")])
def test_a_killed_coordinator_or_server_is_restarted(launcher, module, name):
    def find():
        children = psutil.Process(launcher.popen.pid).children()
        return [child for child in children if f"paceline.{module}" in child.cmdline()]

    launcher.start("--servers", "1", ACT, "wait").ready()
    (first,) = find()
    command = first.cmdline()
    first.kill()
    launcher.hear(f"{name} was killed by SIGKILL; restarting it")
    while not (again := find()):
        assert launcher.popen.poll() is None
    assert again[0].pid != first.pid and again[0].cmdline() == command
    launcher.go()
    assert launcher.finish() == 0


def test_a_training_job_outlives_chaos_and_its_status_is_recorded(launcher):
    flags = ["--workers", "2", "--max-restarts", "0", "--chaos", "kill,step=10,count=1"]
    assert launcher.start(*flags, str(SCRIPTS / "train.py")).finish() == 0, launcher.err
    (step,) = re.findall(r"\[paceline\] chaos: killed worker [01] at step (\d+)\n", launcher.err)
    assert int(step) >= 10
    assert launcher.out.count("final step 60") == 2
    assert "no Session" not in launcher.err
    assert "1 kill in all" in launcher.err.splitlines()[-1]
    status = json.loads(subprocess.check_output([*PACELINE, "status", launcher.folder / "run", "--json"]))
    assert (status["state"], status["global_step"]) == ("finished", 60)


# launch


def test_launch_returns_results_by_index_from_any_thread(capsys):
    class Result:
        def __init__(self, value):
            self.value = value

    def work(base):
        print("naïve")
        return Result(base + int(os.environ["PACELINE_INDEX"]))

    threads = threading.active_count()
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(launch, work, 40, workers="3").result()
    assert [(type(result), result.value) for result in results] == [(Result, n) for n in (40, 41, 42)]
    assert sorted(capsys.readouterr().out.splitlines()) == [f"[worker {n}] naïve" for n in range(3)]
    assert threading.active_count() == threads


def test_a_job_waits_for_its_evaluator_and_restarts_it(tmp_path, capsys):
    def work():
        role = os.environ["PACELINE_ROLE"]
        if role == "worker":
            (tmp_path / "draft").write_text(str(os.getpid()))
            (tmp_path / "draft").rename(tmp_path / "worker")
        elif not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            raise KeyError("once")
        else:
            while not (tmp_path / "worker").exists() or psutil.pid_exists(int((tmp_path / "worker").read_text())):
                time.sleep(0.01)
            print("outlived the worker")
        return role, os.environ["PACELINE_EVALUATOR"]

    assert launch(work, workers=1, evaluator=True) == [("worker", "1")]
    assert capsys.readouterr().out == "[evaluator] outlived the worker\n"


def test_an_evaluator_does_not_keep_a_job_that_no_worker_finished():
    with pytest.raises(errors.JobError, match="stopped"):
        launch(lambda: sys.exit(143) if os.environ["PACELINE_ROLE"] == "worker" else signal.pause(), evaluator=True)


def test_launch_works_from_an_unguarded_script_beside_its_modules(tmp_path):
    (tmp_path / "neighbour.py").write_text("VALUE = 7\n")
    (tmp_path / "main.py").write_text(
        "import neighbour\nfrom paceline.launcher.function import launch\nprint(launch(lambda: neighbour.VALUE))\n"
    )
    assert subprocess.check_output([sys.executable, tmp_path / "main.py"], text=True) == "[7, 7]\n"


@pytest.mark.parametrize(("raised", "expected"), [(errors.DataError, errors.DataError), (KeyError, errors.JobError)])
def test_launch_raises_with_the_workers_traceback(raised, expected):
    def fail_here():
        raise raised("the cause")

    with pytest.raises(expected, match=r"(?s)worker 0.*in fail_here.*the cause"):
        launch(fail_here, workers=1, max_restarts=0)


def test_launch_names_what_cannot_travel_or_nest():
    with pytest.raises(errors.UsageError, match="cannot be sent to the workers"):
        launch(print, threading.Lock())
    with pytest.raises(errors.UsageError, match="cannot be sent back"):
        launch(lambda: threading.Lock(), workers=1)
    with pytest.raises(errors.UsageError, match="inside a task"):
        launch(lambda: launch(print), workers=1)


# paceline status


def test_status_shows_users_text_as_it_is():
    task = {"role": "worker", "index": 1, "host": "[red]node", "pid": 42, "state": "training"}
    fields = {
        "state": "failed",
        "strategy": "sync",
        "global_step": 1200,
        "steps_per_second": 0.0,
        "waiting": "worker 2 (:smile:)",
        "failure": "KeyError: '[/bold]' \x1b[2J",
        "tasks": [{**task, "steps": 7, "examples": 64, "steps_per_second": 2.5}],
        "faults": [{"time": 1e9, "step": 3, "role": "ps", "index": 0, "what": "lost [link=x]"}],
    }
    console = RichConsole(file=io.StringIO(), width=120)
    console.print(render(msgspec.convert(fields, Status)))
    for text in ("failed at step 1,200", ":smile:", r"'[/bold]' \x1b[2J", "[red]node", "lost [link=x]"):
        assert text in console.file.getvalue()


def test_status_of_a_folder_without_a_job_is_a_named_error(tmp_path):
    done = subprocess.run([*PACELINE, "status", tmp_path], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("CheckpointError: ")
