"""The same script under a real torchrun, mpirun and Slurm. They listen on every interface, so they get a namespace."""

import shutil
import sys
from pathlib import Path

import pytest

from starting.network import CONTAINER, connected_hosts, needs_namespaces
from starting.tasks import SCRIPT, SECRET, Tasks, assert_match_one_process

pytestmark = needs_namespaces
TORCHRUN = [Path(sys.executable).with_name("torchrun")]
SLURM_CONF = """
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=node1 CPUs=4
PartitionName=all Nodes=node1 Default=YES
"""


@pytest.fixture
def tasks(tmp_path):
    with Tasks(tmp_path) as started:
        yield started


def lone_host(tasks):
    """With an address beside loopback, without which the C library tells Slurm that there is no IPv4."""
    (host,) = connected_hosts(tasks, ["node1"])
    host.learn(host.name, host.ip)
    return host


def test_torchrun_standalone_needs_no_secret(tasks):
    command = [*lone_host(tasks).enter, *CONTAINER, *TORCHRUN, "--standalone", "--nproc-per-node=2", SCRIPT[1]]
    assert_match_one_process([tasks.start(command)], "allreduce")


@pytest.mark.slow
@pytest.mark.parametrize(("servers", "victim", "late"), [(0, 1, ""), (0, 1, "0 1"), (1, 0, "")])
def test_torchrun_restarts_every_task_and_the_job_goes_on(tasks, servers, victim, late):
    options = ["--standalone", f"--nproc-per-node={2 + servers}", "--max-restarts=1"]
    command = [*lone_host(tasks).enter, *CONTAINER, *TORCHRUN, *options, SCRIPT[1], "--directory", tasks.folder / "run"]
    environ = {"DIE": f"{victim}:8:{tasks.folder / 'died'}", "LATE": late, "PACELINE_SERVERS": servers}
    task = tasks.start(command, environ)
    reports = assert_match_one_process([task], "sync" if servers else "allreduce")
    assert task.log.count("ready") == 2 * (2 + servers)
    assert 0 < max(report["steps"] for report in reports) < 12, "They neither started afresh nor had nothing to do."


@pytest.mark.slow
def test_torchrun_on_two_hosts_with_a_server(tasks):
    hosts = connected_hosts(tasks, ["node1", "node2"])
    for host in hosts:
        for other in hosts:
            host.learn(other.name, "127.0.1.1" if other is host else other.ip)
    options = ["--nnodes=2", "--nproc-per-node=2", "--master-addr=node1"]
    agents = [
        tasks.start(
            [*host.enter, *CONTAINER, *TORCHRUN, *options, f"--node-rank={rank}", SCRIPT[1]],
            SECRET | {"PACELINE_SERVERS": 1},
        )
        for rank, host in enumerate(hosts)
    ]
    assert_match_one_process(agents, "sync", workers=3)


@pytest.mark.slow
@pytest.mark.parametrize("servers", [0, 1])
def test_torchrun_whose_first_host_calls_itself_localhost(tasks, servers):
    first, second = connected_hosts(tasks, ["node1", "node2"])
    first.learn("node1", first.ip)
    second.learn("node2", second.ip)
    agents = [
        tasks.start(
            [*host.enter, *CONTAINER, *TORCHRUN, "--nnodes=2", f"--nproc-per-node={1 + servers * rank}",
             f"--master-addr={master}", f"--node-rank={rank}", SCRIPT[1]],
            SECRET | {"PACELINE_SERVERS": servers},
        )
        for rank, (host, master) in enumerate([(first, "localhost"), (second, first.ip)])
    ]  # fmt: skip
    assert_match_one_process(agents, "sync" if servers else "allreduce")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs MPI: apt-get install openmpi-bin, or mpich")
@pytest.mark.parametrize("servers", [0, 1])
def test_mpirun(tasks, servers):
    allowed = ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "OMPI_MCA_rmaps_base_oversubscribe")
    environ = dict.fromkeys(allowed, 1) | {"PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}
    command = [*lone_host(tasks).enter, *CONTAINER, "mpirun", "-n", 2 + servers, *SCRIPT]
    task = tasks.start(command, environ | {"PACELINE_SERVERS": servers})
    assert_match_one_process([task], "sync" if servers else "allreduce")


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    if not all(map(shutil.which, ("slurmctld", "slurmd", "srun"))):
        pytest.skip("needs Slurm: apt-get install slurm-wlm")
    with Tasks(tmp_path_factory.mktemp("slurm")) as tasks:
        host, conf = lone_host(tasks), tasks.folder / "slurm.conf"
        conf.write_text(SLURM_CONF.format(folder=tasks.folder))
        daemons = (
            "slurmctld -D & slurmd -D & until sinfo -ho %t | grep -q idle; do sleep 0.2; done; echo is-idle >&2; wait"
        )
        tasks.start([*host.enter, *CONTAINER, "bash", "-c", daemons], {"SLURM_CONF": conf}).wait_for("is-idle")
        yield lambda command, **environ: tasks.start([*host.enter, *command], {"SLURM_CONF": conf, **environ})


@pytest.mark.slow
def test_srun_with_a_server(slurm):
    assert_match_one_process([slurm(["srun", "--ntasks=3", *SCRIPT], PACELINE_SERVERS=1)], "sync")


@pytest.mark.slow
def test_srun_starting_torchrun(slurm):
    task = slurm(["srun", "--ntasks=1", *TORCHRUN, "--standalone", "--nproc-per-node=2", SCRIPT[1]])
    assert_match_one_process([task], "allreduce")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "exported"),
    [("--mpi=pmi2", ""), ("--mpi=none", "RANK=$SLURM_PROCID WORLD_SIZE=2 MASTER_ADDR=node1")],
)
def test_srun_gives_each_task_its_local_rank_beside_other_variables(slurm, option, exported):
    show = "import paceline; c = paceline.Cluster.detect(); print(c.index, c.num_workers, c.local_rank)"
    task = slurm(["srun", "--ntasks=2", option, "sh", "-c", f"{exported} {sys.executable} -c '{show}'"], **SECRET)
    assert sorted(task.finish().splitlines()) == ["0 2 0", "1 2 1"]


@pytest.mark.slow
def test_an_allocation_without_srun_is_a_lone_process(slurm, tmp_path):
    show = f"{sys.executable} -c 'import paceline; print(paceline.Cluster.detect())'"
    slurm(["sbatch", "--ntasks=3", "--wait", f"--output={tmp_path / 'out'}", "--wrap", show]).finish()
    in_salloc = slurm(["salloc", "--ntasks=3", "sh", "-c", show]).finish()
    assert (tmp_path / "out").read_text() == in_salloc == "Cluster(worker 0; 1 workers, 0 servers)\n"
