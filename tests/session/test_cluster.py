"""Jobs without deaths: bad input, workers that go their own ways, other ways to start, and long runs."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import paceline
from cluster import cases
from paceline import CheckpointError, ClusterError, MismatchError, UsageError
from paceline.data.order import order
from paceline.storage.archive import Archive
from starting.tasks import free_addresses

REFUSALS = {
    "different_models": (MismatchError, "differ in tensor 0.weight"),
    "different_lengths": (MismatchError, "47 examples"),
    "different_examples": (MismatchError, "examples unlike another worker's"),
    "different_batch_sizes": (MismatchError, "a batch size"),
    "different_strategies": (MismatchError, "differ in the strategy"),
    "another_models_checkpoint": (MismatchError, "is of another model"),
    "directory_of_another_job": (CheckpointError, str(os.getpid())),
    "optimizer_that_servers_lack": (UsageError, "--import cluster.cases"),
    "optimizer_with_hidden_settings": (UsageError, "boost=2.0 outside its `defaults`"),
    "optimizer_that_fails_on_the_server": (UsageError, "Adam does not support sparse gradients"),
}
OTHERS = [
    "one_worker_breaks_off",
    "one_worker_requests_a_stop",
    "stop_at_step",
    "one_worker_gives_up",
    "only_one_worker_evaluates_or_saves",
    "quorum_out_of_reach",
    "chief_first",
    "placement",
    "second_update_after_a_death",
    "strangers_at_the_ports",
    "many_sessions",
]
each_strategy = pytest.mark.parametrize("strategy", ["sync", "async", "allreduce"])


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    other_job = Archive(folder / "taken")
    other_job.lock()
    workers = paceline.launch(cases.run_all, [*REFUSALS, *OTHERS], folder, workers=2, servers=1, max_restarts=0)
    other_job.unlock()
    return {name: [worker[name] for worker in workers] for name in workers[0]}


@pytest.mark.parametrize("name", REFUSALS)
def test_bad_input_is_named_on_every_worker(outcomes, name):
    kind, text = REFUSALS[name]
    for error in outcomes[name]:
        assert isinstance(error, kind)
        assert text in str(error)


@each_strategy
def test_the_others_take_over_the_examples_of_a_worker_that_breaks_off(outcomes, strategy):
    first, second = (worker[strategy] for worker in outcomes["one_worker_breaks_off"])
    assert sorted(first + second) == list(range(48))


@each_strategy
def test_a_stop_ends_training_everywhere(outcomes, strategy):
    first, second = (worker[strategy] for worker in outcomes["one_worker_requests_a_stop"])
    assert first == second == (first[0] if strategy == "async" else 5, True)
    assert [worker[strategy] for worker in outcomes["stop_at_step"]] == [25, 25]


@each_strategy
def test_the_job_finishes_without_a_chief_that_gives_up(outcomes, strategy):
    assert outcomes["one_worker_gives_up"][1][strategy][0] == 6


@each_strategy
def test_evaluate_waits_for_nobody_and_workers_that_save_together_make_one_checkpoint(outcomes, strategy):
    (_, _, (path, _)), (scores, loss, (same_path, weights)) = (
        worker[strategy] for worker in outcomes["only_one_worker_evaluates_or_saves"]
    )
    assert scores == {"loss": pytest.approx(loss)}
    assert path == same_path
    torch.testing.assert_close(paceline.load_weights(Path(path).parent.parent), weights)


def test_a_quorum_that_cannot_be_reached_does_not_hang(outcomes):
    assert outcomes["quorum_out_of_reach"] == [5, 5]


def test_the_chief_goes_first(outcomes):
    assert outcomes["chief_first"] == [False, True]


@each_strategy
def test_placement_reports_what_each_worker_did(outcomes, strategy):
    placement = outcomes["placement"][0][strategy]
    assert sum(worker.examples for worker in placement.workers) == 48
    assert [worker.bytes_sent for worker in placement.workers] == [401 * 4 * w.steps for w in placement.workers]
    assert placement.parameters["0.weight"] == ["every worker (cpu)" if strategy == "allreduce" else "ps 0"]


def test_no_update_counts_on_a_batch_that_will_come_again(outcomes):
    lost, joined = ["retry", "retry"], ["accumulating", "retry"]
    assert outcomes["second_update_after_a_death"][0] == [*lost, *joined, None, None, None, None]


def test_ports_are_on_loopback_and_take_no_strangers_tensors_or_pickles(outcomes):
    hosts, unpickled, before, after = outcomes["strangers_at_the_ports"][0]
    assert (hosts, unpickled) == ({"127.0.0.1"}, False)
    net = torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.Linear(1, 1))
    net.load_state_dict(before)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for ids in order(0, 0, 48).split(8):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(net(cases.DATA[0][ids]), cases.DATA[1][ids]).backward()
        optimizer.step()
    torch.testing.assert_close(after, dict(net.state_dict()))


def test_launch_sends_a_function_that_mentions_classes():
    assert paceline.launch(lambda data: torch.tensor(data.classes), SimpleNamespace(classes=3), workers=1) == [3]


def test_sessions_leave_no_files_open(outcomes):
    for (memory, files), (later_memory, later_files) in outcomes["many_sessions"]:
        assert later_files <= files + 4  # A group that was just dropped may not be gone yet.
        assert later_memory < memory + 20 * 2**20


@pytest.mark.parametrize(
    ("strategy", "steps"),
    [("async", 3000), *(pytest.param(name, 20_000, marks=pytest.mark.slow) for name in ("sync", "async", "allreduce"))],
)
@pytest.mark.timeout(900)
def test_memory_and_open_files_stay_flat(tmp_path, strategy, steps):
    early, late = paceline.launch(cases.long_run, strategy, steps, tmp_path, workers=2, servers=1, max_restarts=0)[0]
    assert early.keys() == late.keys()
    for pid, (memory, files) in early.items():
        assert late[pid][0] - memory < 3 * 2**20  # The coordinator's log fills 2 MiB before it is compacted.
        # A checkpoint that is being written holds up to 6. If each left one open, there would be 15 more.
        assert late[pid][1] - files < 10


BY_HAND = """
import sys, torch, paceline
from cluster.cases import Sign, train
role, index, *addresses = sys.argv[1:]
cluster = paceline.Cluster(addresses[:2], addresses[2:], role=role, index=index)
print(train(cluster=cluster, optimizer=lambda parameters: Sign(parameters, 0.1)))
"""


def test_listed_tasks_start_in_any_order_and_all_exit_by_themselves(tmp_path):
    addresses, environ = (
        free_addresses(3),
        os.environ | {"PYTHONPATH": str(Path(__file__).parents[1] / "support"), "TMPDIR": tmp_path},
    )
    tasks = [
        subprocess.Popen([sys.executable, "-c", BY_HAND, *task, *addresses], env=environ, stdout=subprocess.PIPE)
        for task in (("worker", "1"), ("ps", "0"), ("worker", "0"))
    ]
    try:
        assert [(task.communicate(timeout=120)[0], task.returncode) for task in tasks] == [
            (b"6\n", 0),
            (b"", 0),
            (b"6\n", 0),
        ]
    finally:
        for task in tasks:
            task.kill()
            task.wait()


def test_a_worker_without_a_coordinator_gives_up_by_name(monkeypatch):
    monkeypatch.setenv("PACELINE_PATIENCE", "0.3")
    with pytest.raises(ClusterError, match=r"coordinator at 127\.0\.0\.1:\d+ has been out of reach for 0\.3 s"):
        cases.train(cluster=paceline.Cluster(free_addresses(2), role="worker", index=1))


@pytest.mark.parametrize(
    ("workers", "role", "index", "message"),
    [
        (["localhost:1"], "worker", 3, "worker 3, but its cluster lists 1"),
        (["localhost:1"], "boss", 0, "'boss', which is unknown"),
        (["localhost"], "worker", 0, "host:port"),
        (["node-a:1", "node-b:1"], "worker", 0, "PACELINE_SECRET"),
    ],
)
def test_a_wrong_cluster_is_refused_by_name(monkeypatch, workers, role, index, message):
    monkeypatch.delenv("PACELINE_SECRET", raising=False)
    with pytest.raises(ClusterError, match=message):
        paceline.Cluster(workers, role=role, index=index)


def test_a_server_strategy_without_servers_is_refused_by_name():
    with pytest.raises(UsageError, match="needs parameter servers"):
        cases.train(strategy="async", cluster=paceline.Cluster(free_addresses(2), role="worker", index=1))
