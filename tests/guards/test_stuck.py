"""A worker that hangs with a live heartbeat is shown, and at the stall limit evicted. No other worker is."""

import json
import os
import re
import signal
import subprocess
import sys
from random import Random

import pytest
import torch
from torch.testing import assert_close

import paceline
from faults import hanging
from launching.commands import PACELINE, Command
from paceline import addresses
from paceline.coordinator import remote
from paceline.coordinator.rpcs import Strike
from paceline.errors import UsageError
from paceline.worker.chaos import OwnFaults, flip_bit

pytestmark = pytest.mark.timeout(300)
slow = pytest.mark.slow
LIMIT = ["--stall-limit", 3]
LAYOUTS = {
    "allreduce": (2, []),
    "allreduce over tcp": (3, ["--transport", "tcp"]),
    "sync": (2, ["--servers", 1]),
    "stages": (4, ["--strategy", "hybrid:stages=2"]),
    "shards": (4, ["--strategy", "hybrid:shard_size=2"]),
    "async": (2, ["--servers", 1, "--strategy", "async"]),
    "one pipeline": (2, ["--strategy", "hybrid:stages=2"]),
}


class Job:
    def __init__(self, folder):
        self.folder, self.commands = folder, []

    def describe(self, **job):
        (self.folder / "job.json").write_text(json.dumps(job))

    def launch(self, *command, **options):
        self.commands.append(Command([*command, hanging.__file__, self.folder], **options))
        return self.commands[-1]

    def start(self, layout, *flags, **job):
        self.describe(**job)
        self.workers, options = LAYOUTS[layout]
        return self.launch(*PACELINE, "run", "--workers", self.workers, *options, *flags)

    def status(self, *flags):
        return subprocess.check_output([*PACELINE, "status", self.folder / "run", *flags], text=True, timeout=60)

    def pids(self, index):
        return [int(pid) for pid in (self.folder / f"pids-{index}").read_text().split()]

    def assert_clean(self):
        results = [torch.load(self.folder / f"result-{index}") for index in range(self.workers)]
        (steps,) = {steps for _, steps in results}
        assert_close([weights for weights, _ in results], [hanging.plain(steps)] * self.workers, rtol=0, atol=1e-7)

    def assert_evicted(self, victim, function):
        """It alone was blamed and has had another process, and its stacks were printed once."""
        assert [len(self.pids(index)) for index in range(self.workers)] == [
            1 + (index == victim) for index in range(self.workers)
        ]
        status = json.loads(self.status("--json"))
        assert [fault["index"] for fault in status["faults"] if fault["kind"] == "stalled"] == [victim]
        assert [task["index"] for task in status["tasks"] if function in task["stacks"]] == [victim]
        output = "".join(command.output for command in self.commands)
        assert output.count(f"in {function}\n") == 1
        assert "Resuming" not in output and "Going back" not in output


@pytest.fixture
def job(tmp_path):
    yield (job := Job(tmp_path))
    for command in job.commands:
        command.close()


@pytest.mark.parametrize(
    ("layout", "point", "how"),
    [
        ("allreduce", "forward", "c"),
        pytest.param("allreduce over tcp", "backward", "sleep", marks=slow),
        pytest.param("sync", "body", "lock", marks=slow),
        pytest.param("stages", "forward", "sleep", marks=slow),
        pytest.param("shards", "backward", "c", marks=slow),
    ],
)
def test_a_hung_worker_is_evicted_and_the_result_is_unchanged(job, layout, point, how):
    chooser = Random(f"{layout} {os.environ.get('HANG_SEED', 0)}")
    victim, step = chooser.randrange(LAYOUTS[layout][0]), chooser.randrange(5, 20)
    assert job.start(layout, *LIMIT, workers=[victim], step=step, point=point, how=how).finish() == 0
    job.assert_clean()
    job.assert_evicted(victim, f"hang_in_{how}")


@slow
def test_under_async_it_is_evicted_once_the_others_wait_for_its_batch(job):
    assert job.start("async", *LIMIT, workers=[1], step=6, point="body", how="lock", is_async=True).finish() == 0
    job.assert_evicted(1, "hang_in_lock")


@slow
def test_without_a_limit_it_is_shown_and_waited_for(job):
    command = job.start("allreduce", "--lease", 1.5, workers=[1], step=7, point="body", how="sleep")
    command.hear("The stacks of worker 1")
    assert re.search(r"where worker 1 got stuck:\s+Thread MainThread.*hang_in_sleep", job.status(), re.DOTALL)
    assert [bool(task["stacks"]) for task in json.loads(job.status("--json"))["tasks"]] == [False, True]
    (job.folder / "wake").touch()
    assert command.finish() == 0
    job.assert_clean()
    assert re.search("has waited .* for worker 1 .*--stall-limit", command.output)
    assert command.output.count("in hang_in_sleep\n") == len(job.pids(1)) == 1


@slow
def test_none_is_evicted_while_all_hang_or_all_wait_for_a_server(job):
    command = job.start("sync", *LIMIT, "--lease", 60, workers=[0, 1], step=4, point="body", how="sleep")
    command.hear("Nobody waits")
    command.hear("Nobody waits")
    (server,) = [task["pid"] for task in json.loads(job.status("--json"))["tasks"] if task["role"] == "ps"]
    os.kill(server, signal.SIGSTOP)
    (job.folder / "wake").touch()
    with pytest.raises(subprocess.TimeoutExpired):
        command.popen.wait(6)
    os.kill(server, signal.SIGCONT)
    assert command.finish() == 0
    job.assert_clean()
    assert len(job.pids(0)) == len(job.pids(1)) == 1


@slow
def test_without_a_launcher_a_worker_that_holds_the_gil_is_shown_and_ended(job):
    job.describe(workers=[1], step=6, point="body", how="c")
    job.workers, listeners = 2, [addresses.listen("127.0.0.1:0") for _ in range(2)]
    cluster = {"worker": [addresses.join(*listener.getsockname()) for listener in listeners]}
    for listener in listeners:
        listener.close()

    def start(index):
        described = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        variables = {"TF_CONFIG": described, "PACELINE_STALL_LIMIT": "3", "PACELINE_SECRET": "a secret of this test"}
        return job.launch(sys.executable, env=os.environ | variables)

    chief = start(0)
    assert start(1).finish() == -signal.SIGKILL
    assert start(1).finish() == chief.finish() == 0
    job.assert_clean()
    job.assert_evicted(1, "hang_in_c")


@slow
def test_chaos_hangs_a_worker_and_that_costs_no_restart(job):
    command = job.start("allreduce", *LIMIT, "--max-restarts", 0, "--chaos", "hang,step=5,count=1")
    assert command.finish() == 0
    job.assert_clean()
    job.assert_evicted(int(re.search(r"chaos: hung worker (\d)", command.output)[1]), "_hang_for_chaos")


@slow
@pytest.mark.parametrize("layout", ["allreduce", "one pipeline"])
def test_chaos_flips_one_bit_on_one_worker_and_nobody_else_can(job, layout):
    command = job.start(layout, "--chaos", "flip,step=5,count=1,seed=1")
    address = command.hear(r"--join (\S+)")[1]
    victim = command.hear(r"\[worker (\d)\].* chaos: flipped bit \d+ of \S+")[1]
    assert all(remote.pass_strike(address, Strike(index, "hang", 0, "a guess")) for index in range(2))
    (job.folder / "wake").touch()
    assert command.finish() == 0
    assert {path.name: path.read_text() for path in job.folder.glob("flipped-*")} == {f"flipped-{victim}": "1"}


def test_a_worker_whose_launcher_asked_for_no_chaos_obeys_none():
    (faults := OwnFaults()).accept(Strike(0, "hang", 0, ""))
    assert not faults.due


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_seed_fixes_the_bit_that_flips(dtype):
    model = torch.nn.Conv2d(2, 3, 2).to(dtype, memory_format=torch.channels_last)

    def bits():
        return int.from_bytes(bytes(torch.cat([p.data.flatten() for p in model.parameters()]).view(torch.uint8)))

    before, flips = bits(), set()
    for seed in range(200):
        flips.add(said := flip_bit(model, seed))
        assert (bits() ^ before).bit_count() == 1
        assert flip_bit(model, seed) == said and bits() == before
    assert len(flips) > 100


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"chaos": "hang"}, "for ever. Set stall_limit"),
        ({"chaos": "hang", "stall_limit": 5, "workers": 1}, "only worker"),
        ({"chaos": "flip,roles=coordinator"}, "only workers"),
        ({"stall_limit": 0}, "stall_limit is '0'. Use a number of seconds"),
        ({"stall_limit": "nan"}, "stall_limit is 'nan'"),
    ],
)
def test_options_that_cannot_work_are_refused_by_name(options, text):
    with pytest.raises(UsageError, match=text):
        paceline.launch(print, **options)
