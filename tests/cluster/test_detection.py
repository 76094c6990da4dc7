"""What `Cluster.detect` makes of each launcher's variables and flags. Nothing here is resolved or connected to."""

import json
import os
import runpy
import socket
import sys

import pytest

from paceline import Cluster, ClusterError, PacelineWarning, addresses
from paceline.cluster import share_cores, usable_cores
from paceline.cluster.ranked import expand_nodes

SECRET = {"PACELINE_SECRET": "sixteen characters"}
JOBS = {"chief": ["a:1"], "worker": ["b:1", "b:2"], "ps": ["b:3", "c:1"]}
FLAGS = "--ps_hosts=b:3,c:1 --worker_hosts=a:1,b:1,b:2 --job_name=worker --task_index=2"
OURS = {"PACELINE_COORDINATOR": "127.0.0.1:9", "PACELINE_INDEX": "1", "PACELINE_WORKERS": "2"}


def detect(environ=(), flags=""):
    return Cluster.detect(SECRET | dict(environ), flags.split())


def tf(kind="worker", index=1, jobs=JOBS, **more):
    return {"TF_CONFIG": json.dumps({"cluster": jobs, "task": {"type": kind, "index": index}, **more})}


def torchrun(rank=0, nodes=2, each=2, **more):
    return {
        "RANK": str(rank), "WORLD_SIZE": str(nodes * each), "LOCAL_RANK": str(rank % each),
        "LOCAL_WORLD_SIZE": str(each), "GROUP_WORLD_SIZE": str(nodes), "MASTER_ADDR": "a", "MASTER_PORT": "29500",
        "TORCHELASTIC_RUN_ID": "none", **more,
    }  # fmt: skip


def sbatch(tasks=5):
    return {"SLURM_JOB_ID": "7", "SLURM_NTASKS": str(tasks), "SLURM_PROCID": "0", "SLURM_JOB_NODELIST": "n[08-10]"}


def srun(rank=0, tasks=5, **more):
    return sbatch(tasks) | {
        "SLURM_PROCID": str(rank), "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": str(tasks),
        "SLURM_STEP_NODELIST": "n[08-10]", "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
        "SLURM_NODEID": str(rank // 2), "SLURM_LOCALID": str(rank % 2), **more,
    }  # fmt: skip


def open_mpi(rank=0, nodes=2, each=2, **more):
    return {
        "OMPI_COMM_WORLD_RANK": str(rank), "OMPI_COMM_WORLD_SIZE": str(nodes * each), "PMIX_RANK": str(rank),
        "OMPI_COMM_WORLD_LOCAL_RANK": str(rank % each), "OMPI_COMM_WORLD_LOCAL_SIZE": str(each),
        "PMIX_NAMESPACE": "prterun-a-5176@1", **more,
    }  # fmt: skip


def mpich(rank=0, nodes=2, each=2, **more):
    return {
        "PMI_RANK": str(rank), "PMI_SIZE": str(nodes * each), "MPI_LOCALRANKID": str(rank % each),
        "MPI_LOCALNRANKS": str(each), **more,
    }  # fmt: skip


def exported(rank, size, master="a"):
    """What a job script sets for PyTorch."""
    return {"RANK": str(rank), "WORLD_SIZE": str(size), "MASTER_ADDR": master}


def place(cluster):
    return cluster.role, cluster.index, cluster.num_workers, cluster.num_servers


@pytest.mark.parametrize("chief", ["chief", "master"])
@pytest.mark.parametrize(
    ("kind", "index", "expected", "local"),
    [
        (None, 0, ("worker", 0), (0, 1)),
        ("worker", 0, ("worker", 1), (0, 3)),
        ("worker", "1", ("worker", 2), (1, 3)),
        ("ps", 1, ("ps", 1), (0, 1)),
    ],
)
def test_tf_config_counts_the_chief_as_the_first_worker(chief, kind, index, expected, local):
    cluster = detect(tf(kind or chief, index, {"worker": JOBS["worker"], "ps": JOBS["ps"], chief: ["a:1"]}))
    assert place(cluster) == (*expected, 3, 2)
    assert (cluster.coordinator, cluster.is_chief, cluster.has_evaluator) == ("a:1", kind is None, False)
    assert (cluster.local_rank, cluster.local_tasks) == local


def test_without_a_chief_the_first_worker_is_one():
    first, second = (detect(tf("worker", index, {"worker": ["b:1", "b:2"]})) for index in (0, 1))
    assert (first.is_chief, second.is_chief, second.coordinator) == (True, False, "b:1")


def test_an_evaluator_is_no_worker_whether_listed_or_not():
    for jobs in (JOBS, JOBS | {"evaluator": ["d:1"]}):
        evaluator = detect(tf("evaluator", 0, jobs))
        assert place(evaluator) == ("evaluator", 0, 3, 2)
        assert (evaluator.coordinator, evaluator.is_chief, evaluator.has_evaluator) == ("a:1", False, True)
        assert detect(tf(jobs=jobs)).has_evaluator == ("evaluator" in jobs)
    assert (detect(tf("evaluator", 0, {})).role, detect(tf("evaluator", 0, {})).coordinator) == ("evaluator", None)


@pytest.mark.parametrize("kind", ["chief", "evaluator"])
def test_one_worker_has_a_coordinator_only_if_it_knows_of_its_evaluator(kind):
    alone = tf(kind, 0, {"chief": ["a:1"]})
    assert detect(alone).coordinator is None
    assert detect(alone | {"PACELINE_EVALUATOR": "1"}).coordinator == "a:1"
    assert detect(tf(kind, 0, {"chief": ["a:1"], "evaluator": ["d:1"]})).coordinator == "a:1"


@pytest.mark.parametrize(
    ("environ", "flags"),
    [
        ({}, ""),
        ({"TF_CONFIG": " "}, ""),
        ({"TF_CONFIG": "{}"}, ""),
        (tf("worker", 0, {}), ""),
        (tf("chief", 0, {"chief": ["a:1"], "ps": []}), ""),
        ({}, "--job_name=tuesday --task_index=3 --ps_hosts="),
        ({}, f"-- {FLAGS}"),
        *(({}, own) for own in ("--task_id=1", "--ps_host=a:1", "--chief_hosts=a:1", "--JOB_NAME=ps", "--workers 4")),
        ({}, "--master_host=db:5432 --job_name=tuesday --task_id=3"),
        ({"RANK": "3"}, ""),
        (torchrun(nodes=1, each=1), ""),
        (sbatch(), ""),
        (sbatch() | {"SLURM_STEP_ID": "4294967290"}, ""),
        (srun(tasks=1), ""),
        (open_mpi(0, 1, 1), ""),
        (mpich(0, 1, 1), ""),
    ],
)
def test_these_are_a_lone_process_that_needs_no_secret(environ, flags):
    cluster = Cluster.detect(environ, flags.split())
    assert (place(cluster), cluster.coordinator, cluster.host) == (("worker", 0, 1, 0), None, "127.0.0.1")


@pytest.mark.parametrize(
    "environ",
    [
        {"TF_CONFIG": "\ufeff\r\n" + json.dumps(json.loads(tf()["TF_CONFIG"]), indent="\t") + "\n"},
        {"TF_CONFIG": tf()["TF_CONFIG"].upper()},
        tf(" Worker ", " 1 "),
        tf(jobs={"chief": "a:1", "worker": "b:1, b:2,", "ps ": [" b:3 ", "c:01", ""]}),
        tf(jobs=JOBS | {"worker": {"1": "b:2", "0": "b:1"}, "evaluator": None}),
        tf(environment="cloud", rpc_layer="grpc", job={"args": []}, session_master=""),
    ],
)
def test_tf_config_as_people_and_schedulers_write_it(environ):
    assert vars(detect(environ)) == vars(detect(tf()))


def test_ipv6_addresses_have_one_spelling():
    cluster = detect(tf("ps", 0, {"worker": ["[FD00:0::1]:2222"], "ps": ["[fd00::2]:2223"]}))
    assert (cluster.coordinator, cluster.advertised("[::]:2223")) == ("[fd00::1]:2222", "[fd00::2]:2223")


def test_a_model_dir_is_not_ignored_in_silence():
    with pytest.warns(PacelineWarning, match="Pass it as `directory`"):
        detect(tf(model_dir="/runs"))


@pytest.mark.parametrize(
    "flags",
    [
        FLAGS,
        FLAGS.replace("=", " "),
        FLAGS.replace("_", "-"),
        FLAGS.replace(",", ", ") + " data.csv",
        f"--task_index 0 --epochs 3 {FLAGS.replace('c:1', 'C:1,').replace('=worker', '=Worker')} --verbose",
        FLAGS.upper(),
        FLAGS.replace("task_index", "task_id"),
        FLAGS.replace("ps_hosts", "ps_host"),
        FLAGS.replace("hosts", "host").replace(",", ", "),
        "--psHosts b:3,c:1 --workerHosts a:1,b:1,b:2 --jobName worker --taskId 2",
        "--ps_hosts=b:3,c:1 --chief_hosts=a:1 --worker_hosts=b:1,b:2 --job_name=worker --task_index=1",
        "--ps_hosts=b:3,c:1 --master_host=a:1 --worker_hosts=b:1,b:2 --job_name=worker --task_index=1",
        f"{FLAGS} --chief_hosts=a:1",
        f"{FLAGS} --task_id=7 --rank=1 --ps=d:1 --workers=4",
    ],
)
def test_the_flags_are_read_and_left_for_the_script(monkeypatch, flags):
    monkeypatch.setattr(sys, "argv", ["train.py", *flags.split()])
    assert vars(Cluster.detect(SECRET)) == vars(detect(tf()))
    assert sys.argv == ["train.py", *flags.split()]


def test_the_flags_can_list_a_chief_and_an_evaluator():
    lists = "--chief_hosts=a:1 --worker_hosts=b:1,b:2 --ps_hosts=b:3,c:1 --evaluator_hosts=d:1"
    for kind in ("chief", "worker", "ps", "evaluator"):
        expected = detect(tf(kind, 0, JOBS | {"evaluator": ["d:1"]}))
        assert vars(detect(flags=f"{lists} --job_name={kind}")) == vars(expected)


@pytest.mark.parametrize("own", ["--task_id=mnist", "--rank=8", "--epochs=1", "--es_hosts=d:1", "--psql_host=d:1"])
def test_the_scripts_own_flags_may_stand_beside_the_lists(own):
    assert place(detect(flags=f"--worker_hosts=a:1,b:1 --job_name=worker {own}")) == ("worker", 0, 2, 0)


def test_importing_keras_support_leaves_a_script_its_own_flags(monkeypatch):
    """On a host with a GPU, it looks for the cluster before the script could pass its own."""
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr(sys, "argv", ["train.py", "--workers=a:1,b:1", "--job_name=worker"])
    before = dict(os.environ)
    assert "distribute" in runpy.run_module("paceline.keras.__init__")
    assert os.environ == before


def test_an_explicit_cluster_takes_lists_or_strings_and_is_a_source_like_the_others(monkeypatch):
    monkeypatch.setenv(*next(iter(SECRET.items())))
    expected = vars(detect(tf()))
    assert vars(Cluster(["a:1", "b:1", "b:2"], ("b:3", "c:1"), role="worker", index=2)) == expected
    monkeypatch.setenv("TF_CONFIG", tf()["TF_CONFIG"])
    assert vars(Cluster("a:1, b:1, b:2,", "b:3,c:1", role=" Worker", index="2")) == expected
    assert Cluster(["localhost:0"], role="master", index=0).is_chief
    with pytest.raises(ClusterError, match=r"Cluster\(...\) makes this task ps 0 .* but TF_CONFIG makes .* worker 2"):
        Cluster("a:1,b:1,b:2", "b:3,c:1", role="ps", index=0)


def test_torchrun_gives_the_coordinator_a_port_beside_its_own_store():
    cluster = detect(torchrun(3, TORCHELASTIC_RUN_ID="x"))
    assert (place(cluster), cluster.coordinator, cluster.job) == (("worker", 3, 4, 0), "a:22500", "torchrun-x")
    assert (cluster.local_rank, cluster.local_tasks) == (1, 2)
    assert detect(torchrun(MASTER_PORT="22500")).coordinator == "a:24500"
    assert detect(torchrun(MASTER_ADDR="fd00::1", PACELINE_PORT=" 7 ")).coordinator == "[fd00::1]:7"
    assert detect(torchrun(TORCHELASTIC_RUN_ID="x", PACELINE_JOB="mine")).job == "mine"


def test_srun_puts_the_coordinator_on_the_first_node_at_a_port_of_the_step():
    assert [detect(srun(rank)).local_tasks for rank in range(5)] == [2, 2, 2, 2, 1]
    cluster = detect(srun(3))
    assert (place(cluster), cluster.local_rank, cluster.job) == (("worker", 3, 5, 0), 1, "slurm-7.0")
    assert addresses.split(cluster.coordinator)[0] == "n08"
    others = [srun(), srun(SLURM_STEP_ID="1"), srun(SLURM_JOB_ID="8")]
    assert [detect(other).coordinator == cluster.coordinator for other in others] == [True, False, False]


@pytest.mark.parametrize("starter", [srun(3, 4), open_mpi(3), mpich(3)])
def test_a_missing_local_rank_comes_from_what_started_the_task(starter):
    cluster = detect(starter | exported(3, 4))
    assert (cluster.coordinator, cluster.local_rank, cluster.local_tasks) == ("a:22500", 1, 2)
    assert detect(starter | exported(3, 4) | {"LOCAL_RANK": "0"}).local_rank == 0


def test_tasks_that_a_batch_script_starts_itself_do_not_share_its_local_rank():
    assert detect(sbatch(4) | {"SLURM_LOCALID": "0"} | exported(3, 4, "localhost")).local_rank == 3


@pytest.mark.parametrize("mpirun", [open_mpi, mpich])
def test_mpirun_on_several_hosts_takes_the_first_from_master_addr_or_from_slurm(mpirun):
    cluster = detect(mpirun(3, MASTER_ADDR="a", MASTER_PORT="29501"))
    assert (place(cluster), cluster.coordinator) == (("worker", 3, 4, 0), "a:22501")
    assert (cluster.local_rank, cluster.local_tasks) == (1, 2)
    # Slurm's variables are those of the batch script, or of the step in which mpirun's daemons run.
    for slurm in (sbatch(4), srun(1, 2)):
        cluster = detect(slurm | mpirun(3, PACELINE_PORT="7"))
        assert (place(cluster), cluster.coordinator, cluster.local_rank) == (("worker", 3, 4, 0), "n08:7", 1)


def test_two_jobs_of_open_mpi_on_one_host_do_not_meet():
    first, second = (detect(open_mpi(0, 1, PMIX_NAMESPACE=name)) for name in ("2024144897", "2023096321"))
    assert first.coordinator != second.coordinator and first.job != second.job


def test_localhost_as_master_addr_under_srun_means_the_first_node():
    assert {detect(srun(rank) | exported(rank, 5, "localhost")).coordinator for rank in range(5)} == {"n08:22500"}


def test_the_first_node_may_call_itself_localhost():
    cluster = detect(torchrun(MASTER_ADDR="localhost"))
    assert cluster.coordinator_listen_address in ("0.0.0.0:22500", "[::]:22500")


@pytest.mark.parametrize(
    ("environ", "is_in_doubt"),
    [
        (torchrun(MASTER_ADDR="localhost"), True),
        (exported(0, 2, "localhost") | SECRET, True),
        (exported(0, 2, "localhost"), False),
        (torchrun(nodes=1, MASTER_ADDR="localhost") | SECRET, False),
        (open_mpi(nodes=1) | exported(0, 2, "localhost") | SECRET, False),
    ],
)
def test_localhost_stays_on_loopback_unless_other_hosts_are_certain(caplog, environ, is_in_doubt):
    caplog.set_level("INFO", "paceline")
    cluster = Cluster.detect(environ, [])
    assert (cluster.coordinator_listen_address, cluster.host) == ("127.0.0.1:22500", "127.0.0.1")
    assert ("only tasks on this host can join" in caplog.text) == is_in_doubt


def test_node_lists():
    assert expand_nodes("a,gpu[098-100,7],r[1-2]n[9-10].x") == [
        *("a", "gpu098", "gpu099", "gpu100", "gpu7"),
        *("r1n9.x", "r1n10.x", "r2n9.x", "r2n10.x"),
    ]


@pytest.mark.parametrize("launcher", [lambda rank: torchrun(rank, 5, 1), srun, lambda rank: mpich(rank, 1, 5)])
def test_the_last_ranks_can_be_servers(launcher):
    found = [place(detect(launcher(rank) | {"PACELINE_SERVERS": "2"})) for rank in (2, 3, 4)]
    assert found == [("worker", 2, 3, 2), ("ps", 0, 3, 2), ("ps", 1, 3, 2)]


@pytest.mark.parametrize(
    "environ",
    [torchrun(1, nodes=1), srun(1, 2, SLURM_STEP_NODELIST="n08"), open_mpi(1, 1), mpich(1, 1, MASTER_ADDR="a")],
)
def test_one_node_stays_on_loopback_without_a_secret(environ):
    cluster = Cluster.detect(environ | {"PACELINE_SERVERS": "1", "PACELINE_PORT": "7"}, [])
    assert (cluster.coordinator, cluster.coordinator_listen_address) == ("127.0.0.1:7", "127.0.0.1:7")
    assert (cluster.host, cluster.listen_address) == ("127.0.0.1", "127.0.0.1:*")


@pytest.mark.parametrize("environ", [tf(), torchrun(), srun(), OURS | {"PACELINE_COORDINATOR": "a:1"}])
def test_other_hosts_need_a_secret(environ):
    with pytest.raises(ClusterError, match="PACELINE_SECRET"):
        Cluster.detect(environ, [])


@pytest.mark.parametrize(
    ("followed", "other", "flags"),
    [
        (tf(), {}, FLAGS),
        (tf(), srun(4), ""),
        (tf("ps", 0), srun(0, 2), ""),
        (tf("evaluator", 0), srun(5, 6), ""),
        (tf(jobs={"master": ["a:1"], "worker": ["b:1", "b:2"]}), torchrun(2, 3, 1), ""),
        (torchrun(3), srun(1, 2), ""),
        (torchrun(3, 5, 1), srun(3) | {"GROUP_WORLD_SIZE": ""}, ""),
        (torchrun(1, 1, 2), srun(0, 1), ""),
        (torchrun(3), tf("worker", 0, {}), ""),
        (OURS, sbatch(), ""),
        (OURS, srun(3), ""),
        (OURS, open_mpi(3), ""),
        (tf(), open_mpi(4, 5, 1), ""),
        (torchrun(3), mpich(1, 2, 1), ""),
        (srun(3), {"PMI_RANK": "3", "PMI_SIZE": "5"}, ""),
        (srun(3), {"PMIX_RANK": "3"}, ""),
    ],
)
def test_sources_that_agree_or_contain_each_other_work(followed, other, flags):
    both, alone = detect(followed | other, flags), detect(followed)
    assert (place(both), both.coordinator) == (place(alone), alone.coordinator)


@pytest.mark.parametrize(
    ("environ", "flags", "message"),
    [
        (tf("ps", 0), FLAGS, r"TF_CONFIG makes this task ps 0 .* but the command line .* worker 2"),
        (tf(), FLAGS.replace("c:1", "d:1"), r"TF_CONFIG lists c:1 where the command line .* lists d:1"),
        (tf() | torchrun(), "", r"TF_CONFIG .* 3 workers and 2 servers, but torchrun .* 4 workers"),
        (tf(jobs={"worker": ["a:1", "b:1"]}) | torchrun(0, 2, 1), "", r"TF_CONFIG .* worker 1 .* torchrun .* worker 0"),
        (tf() | srun(0, 9), "", r"TF_CONFIG .* but srun .* 9 workers"),
        (torchrun(nodes=1) | srun(), "", r"torchrun .* 2 workers .* but srun .* 5 workers"),
        (exported(0, 4) | open_mpi(3), "", r"torchrun .* worker 0 .* but mpirun .* worker 3"),
        (OURS | tf(), "", r"paceline run .* but TF_CONFIG"),
        (OURS, FLAGS, r"paceline run .* but the command line"),
    ],
)
def test_sources_that_disagree_are_both_named(environ, flags, message):
    with pytest.raises(ClusterError, match=message):
        detect(environ, flags)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (tf(index=3), "worker 3, but its cluster lists 2 workers. Use index 0 or 1, or add the missing addresses"),
        (tf("chief", 0, {"worker": ["a:1"]}), "chief 0, but its cluster lists 0 chiefs"),
        (tf("evaluator", 1), "evaluator 1.* Use index 0"),
        (tf("ps", 0, {}), "ps 0, but has no cluster"),
        (tf("ps", 0, {"ps": ["a:1"]}), "lists no workers"),
        *((tf(index=index), "task index of TF_CONFIG .* whole number") for index in (-1, 0.5, True, None, "one")),
        (tf("wroker"), "'wroker'.* Did you mean 'worker'"),
        (tf(jobs={"workers": ["a:1"]}), "'workers'.* Did you mean 'worker'"),
        ({"TF_CONFIG": tf()["TF_CONFIG"].replace("cluster", "clutser")}, "'clutser'. Did you mean 'cluster'"),
        ({"TF_CONFIG": tf()["TF_CONFIG"].replace("task", "tasks")}, "'tasks'. Did you mean 'task'"),
        ({"TF_CONFIG": tf()["TF_CONFIG"].replace("index", "idx")}, "'idx'. Did you mean 'index'"),
        ({"TF_CONFIG": tf()["TF_CONFIG"].replace("cluster", "sparseCluster")}, "enableDynamicWorker"),
        ({"TF_CONFIG": tf()["TF_CONFIG"].replace('"ps"', '"Worker"')}, "'worker' twice"),
        ({"TF_CONFIG": tf()["TF_CONFIG"].replace('"', "'")}, "not JSON.*json.dumps"),
        ({"TF_CONFIG": tf()["TF_CONFIG"].replace("]", ",]")}, 'not JSON.*"a:1",]'),
        ({"TF_CONFIG": json.dumps({"cluster": JOBS})}, "which task this is"),
        ({"TF_CONFIG": json.dumps({"cluster": JOBS, "task": {"type": "ps"}})}, "which ps this is"),
        ({"TF_CONFIG": json.dumps(JOBS)}, 'Put it under "cluster"'),
        ({"TF_CONFIG": "[1]"}, "not a JSON object"),
        (tf(jobs=JOBS | {"master": ["d:1"]}), 'both a "chief" and a "master"'),
        (tf(jobs=JOBS | {"chief": ["a:1", "a:2"]}), "2 addresses for 'chief'"),
        (tf(jobs={"worker": {"1": "a:1"}}), "no address for index 0"),
        (tf(jobs=JOBS | {"ps": [2222]}), '"ps" of TF_CONFIG is .* list of addresses'),
        (tf(jobs=JOBS | {"ps": ["b:1"]}), "b:1 2 times"),
        (tf(jobs=JOBS | {"ps": ["c:0"]}), "port 0"),
        (tf(jobs=JOBS | {"ps": ["0.0.0.0:1"]}), "cannot connect to 0.0.0.0:1"),
        (tf(jobs=JOBS | {"ps": ["10.0.0.256:1"]}), "not an IP address"),
        (tf(jobs=JOBS | {"ps": ["localhost:1"]}), "no other host can reach loopback"),
        *((tf(jobs=JOBS | {"ps": [bad]}), "host:port") for bad in ("c", "c:65536", "grpc://c:1", "fd00::1:2222")),
        ("--worker_hosts=a:1,b:1 --task_index=1", "Add --job_name"),
        ("--worker_hosts=a:1,b:1 --job_name=worker --task_index", "--task_index is ''"),
        ("--worker_hosts=a:1,b:1 --ps_hosts --job_name=ps", "ps 0, but its cluster lists 0 servers"),
        ("--job_name=ps --task_index=0", "lists no hosts"),
        ("--WORKER_HOSTS=a:1,b:1 --task_id=1", "Add --job_name"),
        ("--worker_hosts=a:1,b:1 --job_name=worker --task_id=", "--task_id is ''"),
        ("--worker_hosts=a:1 --job_name=worker --ps_host=c --ps_port=1", "--ps_host: 'c' is not an address"),
        ("--worker_hosts=a:1 --job_name=worker --chief_hosts=b:1,c:1", "--chief_hosts lists 2 addresses"),
        ("--worker_hosts=a:1 --job_name=worker --ps_host=b:1 --ps_host=c:1", "both --ps_host=b:1 and --ps_host=c:1"),
        (f"{FLAGS} --TASK_INDEX=1", "both --TASK_INDEX=1 and --task_index=2"),
        *(
            (FLAGS.replace(ours, typed), f"has --{typed}=.* Did you mean --{ours}")
            for ours, near in {
                "task_index": ("task", "task_idx", "task_indx", "worker_id", "rank"),
                "ps_hosts": ("ps", "ps_hots", "parameter_servers"),
                "worker_hosts": ("workers", "wroker_hosts"),
            }.items()
            for typed in near
        ),
        ("--workers=a:1,b:1 --job_name=worker", "Did you mean --worker_hosts"),
        (f"{FLAGS} --cheif_hosts=d:1", "Did you mean --chief_hosts"),
        (torchrun(MASTER_ADDR=""), "MASTER_ADDR is not set"),
        (torchrun(RANK="4"), "rank 4 of 4"),
        (torchrun(PACELINE_SERVERS="4"), "leaves no worker"),
        (torchrun(PACELINE_PORT="65536"), "PACELINE_PORT is 65536"),
        (open_mpi(), "on which host rank 0 runs.* MASTER_ADDR"),
        (mpich(MASTER_ADDR="localhost"), "not localhost"),
        (mpich(1) | exported(1, 4, "localhost"), "not localhost"),
        ({"PMI_SIZE": "2"}, "PMI_RANK is ''"),
        ({"PMIX_RANK": "1"}, "PMIX_RANK makes this task rank 1, but nothing says of how many"),
        (srun(SLURM_STEP_NODELIST="n[1-"), "SLURM_STEP_NODELIST"),
    ],
)
def test_a_wrong_description_is_refused_by_name(given, message):
    with pytest.raises(ClusterError, match=message):
        detect(flags=given) if isinstance(given, str) else detect(given)


def test_tasks_on_one_host_share_its_cores(monkeypatch):
    assert 1 <= usable_cores() <= os.cpu_count()
    monkeypatch.setattr("paceline.cluster.cores.usable_cores", lambda: 8)
    shared = [tf(), tf("chief", 0), torchrun(each=16), srun(), srun(SLURM_CPUS_PER_TASK="6")]
    assert [share_cores(detect(environ), {}) for environ in shared] == [2, 8, 1, 4, 6]
    assert share_cores(detect(tf()), {"OMP_NUM_THREADS": "5"}) is None
    assert share_cores(detect(), {}) is share_cores(detect(OURS), {}) is None


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_listening_in_either_family(host):
    with addresses.listen(addresses.join(host, 0)) as listener:
        address = addresses.join(*listener.getsockname()[:2])
        socket.create_connection(addresses.split(address), timeout=10).close()
        with pytest.raises(OSError, match="in use"):
            addresses.listen(address)
