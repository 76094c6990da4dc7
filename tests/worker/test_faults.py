"""Promises 2, 3 and 4, with real processes that are really killed, frozen and cut off."""

import os
import re
import shutil
import socket
import subprocess
import sys

import pytest

from faults.job import LAYOUTS, PACELINE, Job, back, gone, strategies
from faults.plan import CUT_GROUP, At
from paceline import Cluster
from paceline.coordinator.detached import ensure_running

slow = pytest.mark.slow


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@strategies("async")
def test_killing_a_worker_the_coordinator_and_the_chief_leaves_the_result_unchanged(job, strategy):
    plan = [
        At(3, "SIGKILL", worker=1, point="after Ready"),
        gone(5, "worker 1"),
        back(13, "worker 1"),
        At(16, "SIGKILL", "coordinator", point="before Ready"),
        At(22, "SIGKILL", worker=0, point="before Ready"),
        gone(25, "worker 0"),
        back(33, "worker 0"),
    ]
    job.run(LAYOUTS[strategy], plan, epochs=4).assert_unharmed(exact=strategy != "async")
    assert job.about(1)["is_chief"]
    assert job.about(0)["reasons"], "the old chief joined again"
    assert "Going back" not in job.output
    status = job.status
    assert (status["state"], status["global_step"]) == ("finished", 40)
    assert [(fault["role"], fault["index"]) for fault in status["faults"]] == [
        ("worker", 1),
        ("coordinator", 0),
        ("worker", 0),
    ]


def test_a_step_that_one_survivor_has_applied_is_applied_by_the_other_with_no_retry(job):
    """Of three ranks, the middle one tells the last and then the first how the vote has ended. It dies in between."""
    plan = [At(5, "SIGKILL", worker=1, point="hop 2"), gone(8, "worker 1"), back(9, "worker 1")]
    job.run(["--workers", "3", "--transport", "tcp"], plan, epochs=2, hops=True).assert_unharmed((0, 1, 2))
    assert job.about(0)["reasons"][:7] == [None] * 6 + ["accumulating"]
    assert job.about(2)["reasons"].index("retry") == 6


@slow
@pytest.mark.parametrize(
    ("strategy", "victim", "point"),
    [
        ("allreduce", 0, "before Vote"),
        ("allreduce", 1, "after Vote"),
        ("allreduce", 0, "before Ready"),
        ("allreduce", 1, "after Ready"),
        ("allreduce", 1, "after Next"),
        ("sync", 0, "before TakeSnapshot"),
        ("sync", 1, "before Work"),
        ("async", 0, "after Epochs"),
        ("async", 1, "before Next"),
    ],
)
def test_a_worker_may_die_at_any_point(job, strategy, victim, point):
    step = 1 if "Vote" in point else 9  # Later sums are made ahead, and need no vote.
    plan = [At(step, "SIGKILL", worker=victim, point=point), back(22, f"worker {victim}")]
    job.run(LAYOUTS[strategy], plan)
    job.assert_unharmed(exact=strategy != "async")
    assert job.about(1 - victim)["first_step"] == 0, "the survivor kept its process"


@strategies("sync")
def test_the_chief_may_die_in_an_evaluation_and_in_a_save(job, strategy):
    plan = [
        At(10, "SIGKILL", worker=0, point="evaluate"),
        back(15, "worker 0"),
        At(21, "SIGKILL", worker=1, point="write"),
        At(28, "await", "worker 1 lost|joining"),
    ]
    job.run(LAYOUTS[strategy], plan, range=True).assert_unharmed(exact=strategy != "async")


@strategies("allreduce")
def test_the_chief_may_die_while_it_closes_the_session(job, strategy):
    job.run(LAYOUTS[strategy], [At(30, "SIGKILL", worker=0, point="before Finish")], directory=False)
    job.assert_unharmed(exact=strategy != "async")
    assert job.about(1)["is_chief"]


@strategies("allreduce")
def test_a_frozen_worker_is_left_behind_and_joins_as_new_but_a_busy_one_is_waited_for(job, strategy):
    plan = [
        At(2, "hold the GIL", "7", worker=1),
        At(13, "SIGSTOP", worker=1, point="after Ready" if strategy == "allreduce" else "before Ready"),
        At(22, "SIGCONT", "worker 1", worker=0),
        back(23, "worker 1"),
    ]
    job.run([*LAYOUTS[strategy], "--lease", "2"], plan).assert_unharmed(exact=strategy != "async")
    assert "retry" in job.about(1)["reasons"]
    assert job.about(1)["first_step"] == 0, "it kept its process"
    faults = [(fault["index"], fault["what"]) for fault in job.status["faults"] if fault["kind"] != "stuck"]
    assert faults == [(1, "its lease ran out")]
    assert "has waited 6 s for worker 1" in job.output


@pytest.mark.parametrize("strategy", ["sync", pytest.param("async", marks=slow)])
def test_a_dead_server_takes_the_job_back_to_the_checkpoint_as_one(job, strategy):
    plan = [
        At(13, "SIGKILL", "ps 0", point="before Ready"),  # The last checkpoint is from the start of this epoch.
        At(20, "SIGKILL", "ps 0", point="evaluate"),  # Between two calls, where no script can be rewound.
    ]
    job.run(LAYOUTS[strategy], plan, every_steps=1000).assert_unharmed(exact=strategy != "async")
    assert job.output.count("Going back") == 1
    # Under async, the other worker may take steps before the chief has begun that checkpoint.
    assert re.search(r"to step 1\d," if strategy == "async" else "to step 10,", job.output)
    assert job.about(0)["first_step"] == job.about(1)["first_step"] == 0


def test_the_code_between_two_calls_runs_again_if_the_job_goes_back_to_before_it(job):
    # The checkpoint is of the first epoch's last step, before its score. The servers write it in the background.
    plan = [At(12, "await", "checkpoint 10"), At(12, "SIGKILL", "ps 0,ps 1")]
    job.run(["--workers", "1", "--servers", "2", "--copies", "2"], plan, every_steps=10).assert_unharmed(workers=(0,))
    assert job.about(0)["first_step"] == 10


@slow
def test_a_job_that_loses_a_shard_before_its_first_checkpoint_starts_again(job):
    flags = ["--workers", "1", "--servers", "2", "--copies", "2"]
    job.run(flags, [At(3, "SIGKILL", "ps 0,ps 1")], every_steps=1000).assert_unharmed(workers=(0,))
    assert "no checkpoint is complete yet" in job.output


@pytest.mark.parametrize(
    ("strategy", "transport"),
    [("sync", "auto"), pytest.param("sync", "tcp", marks=slow), pytest.param("async", "auto", marks=slow)],
)
def test_with_copies_servers_die_in_turn_and_no_step_is_lost(job, strategy, transport):
    plan = [
        At(5, "SIGKILL", "ps 0", point="before Ready"),
        gone(7, "ps 0"),
        back(12, "ps 0"),
        At(16, "await", "copies 2"),
        At(22, "SIGKILL", "ps 1", point="after Ready"),
    ]
    flags = ["--workers", "2", "--servers", "2", "--copies", "2", "--strategy", strategy, "--transport", transport]
    job.run(flags, plan, directory=False)
    job.assert_unharmed(exact=strategy != "async")
    assert set(job.about(0)["reasons"]) == {None}


@slow
def test_a_frozen_server_is_replaced_by_itself_when_it_wakes(job):
    plan = [At(5, "SIGSTOP", "ps 1"), At(12, "SIGCONT", "ps 1"), back(13, "ps 1"), At(16, "await", "copies 2")]
    job.run(["--workers", "2", "--servers", "2", "--copies", "2", "--lease", "2"], plan).assert_unharmed()


def test_a_server_that_comes_back_empty_is_never_trained_on(job):
    job.run(LAYOUTS["sync"], [At(5, "SIGKILL", "ps 0")], directory=False, status=1)
    assert "A server was lost after step" in job.output.splitlines()[-1]
    assert not job.results


@strategies("allreduce")
def test_workers_go_from_two_to_none_to_three(job, strategy):
    script = job.prepare(
        [At(15, "SIGKILL", "worker 1,self", worker=0), back(21, "worker 1"), back(21, "worker 2")], epochs=3
    )
    with ByHand(job.folder, strategy) as cluster:
        assert [worker.wait(120) for worker in [cluster.worker(index, script) for index in range(2)]] == [-9, -9]
        assert [worker.wait(120) for worker in [cluster.worker(index, script) for index in range(3)]] == [0, 0, 0]
    job.assert_unharmed(workers=(0, 1, 2), exact=strategy != "async")
    assert job.about(2)["reasons"]


@strategies("sync")
def test_sigterm_takes_one_worker_out_or_saves_the_whole_job(job, strategy):
    plan = [At(5, "SIGTERM", worker=1), gone(8, "worker 1"), At(17, "SIGTERM", "launcher,self", worker=0)]
    job.run(LAYOUTS[strategy], plan, every_steps=1000, status=143)
    stopped = job.status
    assert stopped["state"] == "stopped"
    # An asynchronous worker withdraws at once, so the step that it is in may be turned back.
    assert stopped["global_step"] in ((17, 18) if strategy == "async" else (18,))
    job.run(["--workers", "1"]).assert_unharmed(workers=(0,), exact=strategy != "async")
    assert job.about(0)["first_step"] == stopped["global_step"]


@slow
def test_a_server_that_gets_sigterm_waits_for_a_checkpoint(job):
    plan = [At(13, "SIGTERM", "ps 0"), At(14, "hold the GIL", "1")]
    job.run(LAYOUTS["sync"], plan, every_steps=1000).assert_unharmed()
    assert "to step 10" not in job.output


@slow
def test_a_stalled_coordinator_expires_nobody(job):
    job.run([*LAYOUTS["sync"], "--lease", "2"], [At(5, "pause coordinator", "6")]).assert_unharmed()
    assert job.status["faults"] == []


@slow
def test_a_worker_that_raises_is_restarted_and_the_rest_do_not_wait(job):
    job.run(LAYOUTS["allreduce"], [At(5, "raise", worker=0), gone(7, "worker 0")]).assert_unharmed()
    assert "ZeroDivisionError: planned" in job.output
    assert [fault["what"] for fault in job.status["faults"]] == ["it raised ZeroDivisionError"]


needs_namespace = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("nft"), reason="needs root and nftables, for a network namespace"
)
IN_NAMESPACE = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@needs_namespace
@strategies("sync")
def test_brief_network_faults_cost_nothing_and_a_partition_costs_only_the_worker(job, strategy):
    plan = [
        At(3, "nft", "meta l4proto tcp drop for 0.5", worker=0, point="before Ready"),
        At(6, "nft", "tcp flags & rst == 0 reject with tcp reset for 0.3", worker=0, point="after Ready"),
        At(12, "nft", f"meta skgid {CUT_GROUP} drop", worker=1, point="before Ready"),
        At(22, "heal", worker=0),
        back(23, "worker 1"),
    ]
    job.run([*LAYOUTS[strategy], "--lease", "6", "--transport", "tcp"], plan, prefix=IN_NAMESPACE, cuttable=1)
    job.assert_unharmed(exact=strategy != "async")
    assert set(job.about(0)["reasons"][:3] + job.about(1)["reasons"][:3]) == {None}
    if strategy != "async":
        assert set(job.about(0)["reasons"][:12]) == {None}
    assert [fault["index"] for fault in job.status["faults"]] == [1]


class ByHand:
    """A job without `paceline run`: the chief starts the coordinator, and `paceline serve` is the server."""

    def __init__(self, folder, strategy):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        self.servers, self.strategy, self.started = int(strategy != "allreduce"), strategy, []
        self.environ = os.environ | {"TMPDIR": str(folder), "PACELINE_STRATEGY": strategy}

    def __enter__(self):
        ensure_running(Cluster([self.address, "127.0.0.1:1"], role="worker", index=0), lease=10)
        if self.servers:
            self.start([*PACELINE, "serve", "--coordinator", self.address, "--index", "0"])
        return self

    def worker(self, index, script):
        settings = {"COORDINATOR": self.address, "INDEX": index, "WORKERS": 2, "SERVERS": self.servers}
        return self.start([sys.executable, *script], {f"PACELINE_{k}": str(v) for k, v in settings.items()})

    def start(self, command, environ=None):
        self.started.append(subprocess.Popen(command, env=self.environ | (environ or {})))
        return self.started[-1]

    def __exit__(self, kind, *_):
        try:
            if kind is None and self.servers:
                assert self.started[0].wait(30) == 0, "the server exits by itself"
        finally:
            for process in self.started:
                process.kill()
                process.wait()
