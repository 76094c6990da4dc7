"""The digits example on three hosts that share no disk, while one of them dies and comes back."""

import time
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from sklearn import datasets
from torch import nn

import paceline
from hosts.machines import machines, release
from paceline.data.order import order
from paceline.storage.archive import Archive
from starting.network import needs_namespaces
from starting.tasks import Tasks

pytestmark = needs_namespaces
slow = pytest.mark.slow
EPOCHS, BATCH, STEPS = 2, 64, 23
MIDWAY = STEPS + 3
KINDS = {"sync": ("chief", "worker", "ps"), "allreduce": ("chief", "worker", "worker")}


@cache
def plain_weights():
    images, labels = map(torch.as_tensor, datasets.load_digits(return_X_y=True))
    is_training = torch.arange(len(labels)) % 5 != 0
    images, labels = images[is_training] / 16, labels[is_training]
    torch.manual_seed(0)
    layers = [nn.Linear(*sizes, dtype=torch.float64) for sizes in ((64, 512), (512, 512), (512, 10))]
    model = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), nn.Identity(), layers[2])
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * STEPS)
    for epoch in range(EPOCHS):
        for rows in order(0, epoch, len(labels)).split(BATCH):
            optimizer.zero_grad()
            F.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
            scheduler.step()
    return dict(model.state_dict())


def assert_plain(weights):
    torch.testing.assert_close(dict(weights), plain_weights(), rtol=0, atol=1e-8)


class Job:
    def __init__(self, tasks, strategy, directory=None):
        self.strategy, self.folder = strategy, tasks.folder
        self.hosts = machines(tasks, *KINDS[strategy])
        self.directory = directory or self.hosts[0].mount / "run"

    def boot(self, number, **environ):
        arguments = ["--epochs", EPOCHS, "--directory", self.directory]
        return self.hosts[number].boot("digits.py", *arguments, RESULT=self.folder / f"result-{number}", **environ)

    def reach_midway(self, **chiefs):
        self.boot(2), self.boot(1)
        chief = self.boot(0, PAUSE=MIDWAY, **chiefs).wait_for("paused")
        archive = Archive(self.hosts[0].disk / "run")
        while self.strategy == "sync" and STEPS not in [manifest.step for manifest in archive.manifests()]:
            time.sleep(0.05)  # This epoch's anchor is written in the background.
        return chief

    def finish(self, numbers=(0, 1, 2)):
        """The global steps at which each worker began a step."""
        printed = "".join(self.hosts[number].task.finish() for number in numbers)
        assert printed.count("test accuracy") == 1
        results = {n: torch.load(self.folder / f"result-{n}") for n in numbers if KINDS[self.strategy][n] != "ps"}
        for result in results.values():
            assert result["strategy"] == self.strategy
            assert_plain(result["weights"])
        if self.directory.parent == self.hosts[0].mount:
            assert_plain(paceline.load_weights(self.hosts[0].disk / "run"))
            assert not any((host.disk / "run").exists() for host in self.hosts[1:])
        return {number: result["seen"] for number, result in results.items()}


@pytest.fixture
def tasks(tmp_path):
    with Tasks(tmp_path) as tasks:
        yield tasks


@slow
@pytest.mark.parametrize(("strategy", "turns"), [("sync", (0, 2, 1)), ("allreduce", (2, 0, 1))])
def test_tasks_that_start_one_after_another_match_one_process(tasks, strategy, turns):
    job = Job(tasks, strategy)
    for number in turns:
        job.boot(number).wait_for("opening")
    assert all(seen == list(range(EPOCHS * STEPS)) for seen in job.finish().values())


@pytest.mark.parametrize(
    ("strategy", "lost"),
    [
        ("sync", ["tmp"]),
        pytest.param("sync", [], marks=slow),
        pytest.param("allreduce", [], marks=slow),
        pytest.param("allreduce", ["tmp", "run"], marks=slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value) or "nothing",
)
def test_the_chiefs_host_dies_and_comes_back(tasks, strategy, lost):
    job = Job(tasks, strategy)
    job.reach_midway()
    job.hosts[0].crash()
    for folder in lost:
        job.hosts[0].wipe(folder)
    job.boot(0)
    seen = job.finish()[1]
    if strategy == "sync" and lost:
        assert f"step {STEPS}, from" in job.hosts[0].task.log + job.hosts[1].task.log
        assert seen.count(STEPS) == 2
    else:
        assert seen == sorted(seen), "no step is lost"


@slow
@pytest.mark.parametrize("strategy", KINDS)
def test_a_workers_host_dies_and_comes_back(tasks, strategy):
    job = Job(tasks, strategy)
    chief = job.reach_midway(AWAIT=MIDWAY + 2)
    job.hosts[1].crash()
    release(chief)
    job.boot(1)
    seen = job.finish()
    assert seen[0] == sorted(seen[0]) and seen[1][0] >= MIDWAY


@slow
def test_the_servers_host_dies_and_comes_back(tasks):
    job = Job(tasks, "sync")
    chief = job.reach_midway()
    job.hosts[2].crash()
    release(chief)
    job.boot(2)
    job.finish()
    assert f"Going back from step {MIDWAY} to step {STEPS}" in chief.log


@slow
def test_a_worker_that_comes_back_too_late_leaves_the_result_alone(tasks):
    job = Job(tasks, "allreduce", tasks.folder / "shared")
    chief = job.reach_midway()
    job.hosts[1].crash()
    release(chief)
    job.finish((0, 2))

    late = job.boot(1)
    assert late.finish() == "" and "has finished without this worker" in late.log
    assert_plain(paceline.load_weights(job.directory))

    job.directory = job.hosts[1].mount / "run"  # Where it cannot see the record, it can only give up.
    late = job.boot(1, PACELINE_PATIENCE=1)
    late.finish(1)
    assert "ClusterError" in late.log and "that the job has not ended" in late.log
