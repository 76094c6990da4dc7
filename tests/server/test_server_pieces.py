"""Each server writes its own shards of a checkpoint, which resumes anywhere to the weights of plain PyTorch."""

import resource
import shutil
from functools import partial

import psutil
import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import nn, optim
from torch.testing import assert_close

import paceline
from faults import job as faults
from faults.plan import At
from maths.jobs import Job, Layout
from paceline.checkpoint.catalog import catalog
from paceline.checkpoint.read import read
from paceline.hooks import Checkpoint
from paceline.storage.archive import Archive
from paceline.worker.process import WorkerProcess

pytestmark = pytest.mark.timeout(240)
slow = pytest.mark.slow

IDS, TARGETS = torch.arange(48) * 7 % 40, torch.linspace(-1, 1, 48).double()[:, None]
BATCH, STEPS = 8, 6
OPTIMIZERS = {
    "adam": partial(optim.Adam, lr=0.01),
    "sparse momentum": partial(optim.SGD, lr=0.01, momentum=0.9, nesterov=True),
    "adafactor": optim.Adafactor,
    "frozen": partial(optim.Adam, lr=0.01),
    "unwritable": partial(optim.Adam, lr=0.01),
}


def build(name, seed=0):
    torch.manual_seed(seed)
    width = 8192 if name == "frozen" else 512
    embedding = nn.Embedding(40, width, sparse=name == "sparse momentum").requires_grad_(name != "frozen")
    net = nn.Sequential(embedding, nn.Linear(width, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    net.register_buffer("small", torch.rand(3))
    net.register_buffer("large", torch.rand(1 << 15))
    return net, OPTIMIZERS[name]([parameter for parameter in net.parameters() if parameter.requires_grad])


def plain(name, steps=STEPS):
    net, optimizer = build(name)
    for ids, targets in list(zip(IDS.split(BATCH), TARGETS.split(BATCH), strict=True))[:steps]:
        optimizer.zero_grad()
        F.mse_loss(net(ids), targets).backward()
        optimizer.step()
    return net.state_dict()


def train(name, directory, strategy=None, seed=0):
    net, optimizer = build(name, seed)
    options = {"directory": directory, "strategy": strategy, "hooks": [Checkpoint(every_steps=2, keep=None)]}
    with paceline.Session(net, optimizer, F.mse_loss, **options) as session:
        first_step = session.global_step
        if name == "unwritable" and session.cluster.num_servers:
            tasks = WorkerProcess.of(session.cluster).client.status().tasks
            server = psutil.Process(next(task.pid for task in tasks if task.role == "ps"))
            server.rlimit(resource.RLIMIT_FSIZE, (64, resource.RLIM_INFINITY))
        for ids, targets in session.batches((IDS, TARGETS), BATCH, shuffle=False):
            session.step(ids, targets)
    return first_step, net.state_dict()


def first_start(name, worker):
    return train(name, worker.folder / "run")


def local_updates(worker):
    return train("adam", worker.folder / "run", paceline.DiLoCo(interval_steps=1))


def second_start(name, directory, strategy, _):
    return train(name, directory, strategy, seed=1)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    cases = {"local": local_updates} | {name: partial(first_start, name) for name in OPTIMIZERS}
    return Job(Layout(2, servers=2), cases, tmp_path_factory.mktemp("job"))


def checkpoint_of(job, name, step):
    job.results(name)
    (folder,) = (job.folder / name).glob(f"run/checkpoints/step-{step:08d}-*")
    return folder


def run_with_only(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "run/checkpoints" / folder.name)
    return tmp_path / "run"


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_what_servers_wrote_resumes_in_one_process(job, name, tmp_path):
    folder = checkpoint_of(job, name, 4)
    assert {path.name.split("-")[1] for path in folder.glob("*-ps*")} == {"ps0", "ps1"}
    with safe_open(folder / "weights.safetensors", "pt") as chiefs:
        assert chiefs.keys() == ["small"]
    assert (folder / "state.safetensors").stat().st_size < 30_000
    assert_close(paceline.load_weights(folder), plain(name, 4))
    assert_close(train(name, run_with_only(folder, tmp_path), seed=1), (4, plain(name)))
    assert_close(job.results(name), [(0, plain(name))] * 2)


def test_servers_write_frozen_weights_once(job):
    files = [path for step in (2, 4) for path in checkpoint_of(job, "frozen", step).glob("frozen-ps*")]
    assert (len(files), len({path.stat().st_ino for path in files})) == (4, 2)


def test_under_local_updates_servers_write_the_center_and_its_momentum(job):
    folder = checkpoint_of(job, "local", 2)
    assert len(list(folder.glob("state-ps*"))) == 2
    contents = read(folder)
    ((center,),) = contents.state["strategy"].values()
    assert center["0.weight"]["momentum_buffer"].shape == contents.weights["0.weight"].shape == (40, 512)
    assert contents.state["optimizers"][0]["0.weight"]["exp_avg"].any()


@slow
@pytest.mark.parametrize(
    ("layout", "strategy"),
    [
        (Layout(1, servers=3), None),
        (Layout(2), None),
        (Layout(2), paceline.Hybrid(shard=True)),
        (Layout(2), paceline.Hybrid(stages=2)),
    ],
    ids=["three servers", "allreduce", "shards", "stages"],
)
def test_what_servers_wrote_resumes_on_another_layout(job, layout, strategy, tmp_path):
    case = partial(second_start, "adam", run_with_only(checkpoint_of(job, "adam", 2), tmp_path), strategy)
    assert_close(Job(layout, {"resume": case}, tmp_path).results("resume"), [(2, plain("adam"))] * layout.workers)


@slow
@pytest.mark.parametrize(
    ("fault", "copies"),
    [
        (At(4, "SIGKILL", "ps 1", worker=0, point="before SavePieces"), 1),
        (At(4, "SIGKILL", "ps 1", worker=0, point="before SavePieces"), 2),
        (At(4, "SIGKILL", worker=0, point="after SavePieces"), 1),
    ],
    ids=["server", "server with copies", "chief"],
)
def test_a_kill_during_a_save_leaves_the_result_unchanged_and_no_half_checkpoint(tmp_path, fault, copies):
    plan = [fault, faults.back(18, "ps 1" if fault.target == "ps 1" else "worker 0")]
    flags = ["--workers", "2", "--servers", "2", "--copies", str(copies)]
    faults.Job(tmp_path).run(flags, plan).assert_unharmed()
    assert not Archive(tmp_path / "run").listing().unpublished
    assert not any(entry.damage for entry in catalog(tmp_path / "run", verify=True).checkpoints)
    assert list(tmp_path.glob("run/checkpoints/*/weights-ps1-0.safetensors")), "later saves work"
