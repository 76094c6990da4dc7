"""Real tasks that are started one by one, under TF_CONFIG and the flags, and what goes wrong as they start."""

import re
import sys

import pytest

import paceline
from paceline import ClusterError, addresses
from paceline.cluster import usable_cores
from starting.network import connected_hosts, needs_namespaces
from starting.tasks import SCRIPT, SECRET, Tasks, assert_match_one_process, free_addresses, tf_config

# Joins the job without training, and stays until its input is closed.
JOIN = """
import sys, paceline
with paceline.Cluster.detect().chief_first():
    print("joined", file=sys.stderr, flush=True)
sys.stdin.read()
"""
JOINER = [sys.executable, "-c", JOIN]
WHERE = "import paceline; c = paceline.Cluster.detect(); print(c.host, c.listen_address, c.coordinator_listen_address)"


@pytest.fixture
def tasks(tmp_path):
    with Tasks(tmp_path) as started:
        yield started


def test_tf_config_on_ipv6_with_the_chief_last_and_the_cores_shared(tasks):
    master, worker, server = free_addresses(3, "::1")
    jobs = {"master": [master], "worker": [f" {worker}, "], "ps": [server]}
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"))
    early = [tasks.start(SCRIPT, tf_config(jobs, kind, "0") | threads) for kind in ("ps", "worker")]
    for task in early:
        task.wait_for("ready")
    reports = assert_match_one_process([*early, tasks.start(SCRIPT, tf_config(jobs, "master") | threads)], "sync")
    assert [report["threads"] for report in reports] == [max(1, usable_cores() // 3)] * 2


def test_the_flags_with_the_server_last(tasks):
    chief, server = (address.replace("127.0.0.1", "localhost") for address in free_addresses(2))
    lists = [f"--ps_hosts={server},", "--worker_hosts", f" {chief}"]
    flags = [*lists, "--job_name=worker", "--task_index", "0"]
    started = [tasks.start([*SCRIPT, *flags]).wait_for("ready"), tasks.start([*SCRIPT, *lists, "--job_name", "ps"])]
    assert assert_match_one_process(started, "sync", workers=1)[0]["flags"] == flags


@pytest.mark.slow
def test_tasks_with_open_mpis_variables_train_together(tasks):
    (_, port), sizes = addresses.split(*free_addresses(1)), ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
    job = dict.fromkeys(sizes, 2) | {"PACELINE_PORT": port}
    started = [tasks.start(SCRIPT, job | {"OMPI_COMM_WORLD_RANK": rank}) for rank in range(2)]
    assert_match_one_process(started, "allreduce")


def debian_hosts(tasks, ipv6=False):
    """Each maps its own name to 127.0.1.1."""
    hosts = connected_hosts(tasks, ["node-a", "node-b", "node-c"], ipv6)
    for host in hosts:
        host.learn(host.name, "127.0.1.1")
    return hosts


def introduce(hosts):
    for host in hosts:
        for other in hosts:
            if other is not host:
                host.learn(other.name, other.ip)


@needs_namespaces
@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "ipv6"), [("sync", False), ("allreduce", True)])
def test_own_names_that_resolve_to_loopback_and_others_that_do_not_resolve_yet(tasks, strategy, ipv6):
    hosts = debian_hosts(tasks, ipv6)
    jobs = {"worker": ["node-a:2222", "node-b:2222"], "ps": ["node-c:2222"] * (strategy == "sync")}
    roles = [(kind, index) for kind in jobs for index in range(len(jobs[kind]))]
    started = [
        tasks.start([*host.enter, *SCRIPT], tf_config(jobs, *role) | SECRET)
        for host, role in zip(hosts, roles, strict=False)
    ]
    started[1].wait_for("the name node-a does not resolve yet")
    introduce(hosts)
    assert_match_one_process(started, strategy)


@needs_namespaces
def test_where_a_task_listens_and_what_it_tells_the_others(tasks):
    first, second, third = hosts = debian_hosts(tasks)
    third.learn("service", "10.0.0.99")
    third.run("ip address add 10.0.0.33/24 dev eth0")
    ranked = {"WORLD_SIZE": 2, "MASTER_ADDR": "node-a", "PACELINE_PORT": 7}
    calls_itself_localhost = {"RANK": 0, "LOCAL_WORLD_SIZE": 1, "MASTER_ADDR": "localhost"}

    def server(address):
        return tf_config({"worker": ["node-a:7"], "ps": [address]}, "ps")

    early = tasks.start([*second.enter, sys.executable, "-c", WHERE], ranked | {"RANK": 1} | SECRET)
    early.wait_for("the name node-a does not resolve yet")
    introduce(hosts)
    assert early.finish().startswith("10.0.0.2 10.0.0.2:*")
    cases = [
        (first, ranked | {"RANK": 0}, "10.0.0.1 10.0.0.1:* 0.0.0.0:7"),
        (first, ranked | calls_itself_localhost, "10.0.0.1 10.0.0.1:* 0.0.0.0:7"),
        (third, ranked | calls_itself_localhost | {"PACELINE_HOST": "10.0.0.33"}, "10.0.0.33 10.0.0.33:* 0.0.0.0:7"),
        (third, ranked | {"RANK": 1, "PACELINE_HOST": "10.0.0.33"}, "10.0.0.33 10.0.0.33:*"),
        (third, server("10.0.0.33:8"), "10.0.0.33 10.0.0.33:8"),
        (third, server("node-c:8"), "10.0.0.3 0.0.0.0:8"),
        (third, server("service:8"), "10.0.0.3 0.0.0.0:8"),
    ]
    for host, environ, expected in cases:
        assert tasks.start([*host.enter, sys.executable, "-c", WHERE], environ | SECRET).finish().startswith(expected)
    refusals = [
        (server("node-x:8") | {"PACELINE_PATIENCE": 0.1}, "ClusterError: The name node-x has not resolved"),
        (server("node-c:8") | {"PACELINE_HOST": "10.0.0.1"}, "use one of: 10.0.0.3, 10.0.0.33"),
    ]
    for environ, message in refusals:
        tasks.start([*third.enter, sys.executable, "-c", WHERE], environ | SECRET).wait_for(message).finish(1)


def test_a_task_of_yesterdays_job_and_a_second_claim_to_an_index_are_refused(tasks):
    jobs = {"worker": free_addresses(2)}

    def start(job, index, **environ):
        return tasks.start(JOINER, tf_config(jobs, "worker", index) | {"PACELINE_JOB": job, **environ})

    leftover, chief, worker = start("monday", 1), start("tuesday", 0), start("tuesday", 1)
    chief.wait_for("joined")
    worker.wait_for("joined")
    double, tomorrows_chief = start("tuesday", 1, PACELINE_LEASE=2), start("wednesday", 0)
    for stranger, job in ((leftover, "monday"), (tomorrows_chief, "wednesday")):
        stranger.finish(1)
        assert re.search(f"ClusterError: .*{job}.*tuesday|ClusterError: .*tuesday.*{job}", stranger.log)
    double.finish(1)
    assert re.search(f"worker 1 is taken: .* process {worker.process.pid}. End that process", double.log)
    worker.finish()
    chief.finish()


def test_a_port_that_is_taken_is_named(tasks):
    with addresses.listen("127.0.0.1:0") as other_program:
        port = other_program.getsockname()[1]
        taken, free = f"127.0.0.1:{port}", free_addresses(1)
        chief = tasks.start(JOINER, tf_config({"worker": [taken, *free]}, "worker") | {"PACELINE_LEASE": 1})
        with pytest.raises(ClusterError, match=f"{port}.* in use"):
            paceline.Cluster(free, [taken], role="ps", index=0).serve()
        chief.finish(1)
        assert f"{taken} is in use by another program" in chief.log
