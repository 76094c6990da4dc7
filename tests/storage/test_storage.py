"""A run's directory under real jobs: on S3, which cannot rename, on hosts that share no disk, and once deleted."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import s3fs
import torch
import torch.nn.functional as F

import paceline
from hosts import s3
from hosts.machines import kill_together, machines
from hosts.wire import environment
from leftovers import marked
from paceline import addresses
from paceline.checkpoint.export import export
from paceline.coordinator import rpcs as e
from paceline.coordinator.record import read_status
from paceline.coordinator.rpc_client import RpcClient
from paceline.errors import CheckpointError
from paceline.hooks import Checkpoint
from paceline.settings import Settings
from paceline.storage.archive import Archive
from paceline.storage.folder import Folder
from starting.network import needs_namespaces
from starting.tasks import Tasks, free_addresses, tf_config
from starting.train import BATCH, EPOCHS, INPUTS, TARGETS, build, plain_weights

SCRIPT = [sys.executable, Path(__file__).parents[1] / "support" / "hosts" / "small.py"]
STEPS = 12


@pytest.fixture(scope="module")
def requests():
    with s3.bucket("runs") as requests:
        yield requests


@pytest.fixture
def tasks(tmp_path):
    with Tasks(tmp_path) as tasks:
        yield tasks


def assert_plain(weights):
    trained = torch.cat([weight.flatten() for name, weight in weights.items() if name != "ballast"])
    assert trained.tolist() == pytest.approx(plain_weights(), abs=1e-5)


def assert_finished(directory, result, first_step):
    assert torch.load(result)["seen"] == list(range(first_step, STEPS))
    assert_plain(paceline.load_weights(directory))
    assert (read_status(directory).state, read_status(directory).global_step) == ("finished", STEPS)


def test_a_script_saves_to_s3_is_killed_and_resumes(requests, tasks):
    directory, environ = "s3://runs/lr[0.1]", {"RESULT": tasks.folder / "result", "BALLAST": 1 << 20}
    first = tasks.start([*SCRIPT, directory], environ | {"PAUSE": 7}).wait_for("paused")
    with pytest.raises(CheckpointError, match=f"in use by another job .*pid {first.process.pid}"):
        Archive(directory).lock()
    first.kill()

    tasks.start([*SCRIPT, directory], environ).finish()
    assert_finished(directory, environ["RESULT"], first_step=7)
    assert [manifest.step for manifest in Archive(directory).manifests()] == [12, 10]
    store = s3fs.S3FileSystem(skip_instance_cache=True)
    assert len(store.find("runs/lr[0.1]")) == 2 * 4 + 2, "two checkpoints, the record and the history, and no lock"
    assert not [request for request in requests if request[2]], "a copy, which is how S3 renames"
    written = [path for method, path, _ in requests if method == "PUT" and "/step-00000012" in path]
    assert written[-1].endswith("/manifest.json")


@pytest.mark.slow
def test_a_job_with_a_server_saves_to_s3_is_killed_and_resumes(requests, tasks):
    directory, result = "s3://runs/job", tasks.folder / "result"
    jobs = dict(zip(("chief", "ps"), ([address] for address in free_addresses(2)), strict=True))

    def start(**environ):
        environ |= {"RESULT": result, "BALLAST": 101 << 20, "PACELINE_LEASE": 5}  # Enough for an upload in parts.
        return [tasks.start([*SCRIPT, directory], tf_config(jobs, kind) | environ) for kind in jobs]

    first = start(PAUSE=9)
    first[0].wait_for("paused")
    status = subprocess.check_output([sys.executable, "-m", "paceline", "status", directory, "--json"], timeout=120)
    assert json.loads(status)["global_step"] <= 9
    kill_together(marked(os.environ["TEST_MARK"]))
    for task in first:
        task.kill()
    for task in start():
        task.finish()
    assert_finished(directory, result, first_step=9)
    assert any(method == "POST" and path.endswith("weights.safetensors") for method, path, _ in requests)


@pytest.mark.parametrize(
    ("old", "new", "takes_over"),
    [
        ("node-0:2222", "node-0:2222", True),
        ("node-0:2222", "node-0:2223", False),
        ("127.0.0.1:2222", "127.0.0.1:2222", False),
        ("0.0.0.0:2222", "0.0.0.0:2222", False),
        ("", "", False),
    ],
)
def test_a_coordinator_that_comes_back_at_its_address_takes_over_its_lock(requests, tmp_path, old, new, takes_over):
    first, second = (Archive(f"s3://runs/{tmp_path.name}") for _ in range(2))
    first.lock(old)
    if takes_over:
        second.lock(new)
        first.unlock()
        with pytest.raises(CheckpointError, match="in use"):
            first.lock("node-1:2222")
    else:
        with pytest.raises(CheckpointError, match=r"in use by another job.* lapses in"):
            second.lock(new)


def test_a_bucket_that_is_not_there_is_named_and_not_made(requests):
    with pytest.raises(CheckpointError, match="s3://misspelt/run"):
        Archive("s3://misspelt/run").lock()
    assert not s3fs.S3FileSystem(skip_instance_cache=True).exists("misspelt")


def train(directory):
    model, optimizer = build()
    hooks = [Checkpoint(every_steps=5, keep=1)]
    with paceline.Session(model, optimizer, F.mse_loss, hooks=hooks, directory=directory) as session:
        for inputs, targets in session.batches((INPUTS, TARGETS), BATCH, epochs=EPOCHS, shuffle=False):
            session.step(inputs, targets)


@pytest.mark.filterwarnings("error::paceline.errors.PacelineWarning")
@pytest.mark.parametrize("hides_absence", [False, True])
def test_rights_to_one_prefix_are_enough(requests, monkeypatch, tmp_path, hides_absence):
    monkeypatch.setattr(requests, "answer", s3.limited_to(f"team/{tmp_path.name}/", hides_absence))
    directory = f"s3://runs/team/{tmp_path.name}"
    train(directory)
    assert_plain(paceline.load_weights(directory))
    assert [manifest.step for manifest in Archive(directory).manifests()] == [STEPS]
    assert export(directory, f"{directory}/model.safetensors") == f"{directory}/model.safetensors"
    with pytest.raises(CheckpointError, match="Access Denied"):
        Archive("s3://runs/other-team").read_record()


def test_a_file_that_is_rewritten_during_its_read_comes_whole(requests, monkeypatch):
    store, answer = s3fs.S3FileSystem(skip_instance_cache=True), requests.answer
    versions = [b"the first"]
    store.pipe_file("runs/busy/run.json", versions[0])

    def rewrite_before_each_read(request, moto):
        if request.method in ("GET", "HEAD"):
            versions.append(versions[-1] + b", and more")
            store.pipe_file("runs/busy/run.json", versions[-1])
        return answer(request, moto)

    monkeypatch.setattr(requests, "answer", rewrite_before_each_read)
    assert Archive("s3://runs/busy").read_record() in versions
    assert Folder.at("s3://runs/busy").read("run.json") in versions
    assert Folder.at("s3://runs/busy").read("run.json", 5) == b"the f"
    store.pipe_file("runs/busy/empty", b"")
    assert Folder.at("s3://runs/busy").read("empty", 5) == b""


@pytest.mark.parametrize(
    "launcher", [(), pytest.param(("-m", "paceline", "run", "--workers", 1), marks=pytest.mark.slow)]
)
def test_a_job_whose_directory_was_deleted_fails_and_leaves_the_next_job_alone(tasks, launcher):
    directory, gate = tasks.folder / "run", tasks.folder / "gate"
    os.mkfifo(gate)
    command = [sys.executable, *launcher, SCRIPT[1], directory]
    first = tasks.start(command, {"RESULT": tasks.folder / "result", "PAUSE": 7, "GATE": gate}).wait_for("paused")
    shutil.rmtree(directory)
    train(directory)
    left = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    gate.write_text("go on\n")
    first.finish(status=1)
    assert "has lost its lock" in first.log
    assert {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()} == left


def test_a_finished_job_leaves_no_unpublished_folder(tmp_path):
    left_by_a_kill, mine = tmp_path / "checkpoints/step-00000400-3fa9c1d2", tmp_path / "checkpoints/mine"
    for folder in (left_by_a_kill, mine):
        folder.mkdir(parents=True)
        (folder / "state.msgpack").touch()
    with pytest.raises(ZeroDivisionError), paceline.Session(*build(), directory=tmp_path):
        raise ZeroDivisionError
    assert left_by_a_kill.exists(), "until the job has finished, a worker may be writing there"
    train(tmp_path)
    assert sorted(name[:13] for name in os.listdir(tmp_path / "checkpoints")) == ["mine", "step-00000012"]


def test_without_a_secret_the_coordinator_relays_no_file(tasks):
    with environment(), addresses.listen("127.0.0.1:0") as door:
        command = [sys.executable, "-m", "paceline.coordinator", "--fd", str(door.fileno()), "--scratch", tasks.folder]
        coordinator = tasks.enter_context(subprocess.Popen(command, pass_fds=[door.fileno()]))
        tasks.callback(coordinator.kill)
        rpc_client = tasks.enter_context(closing(RpcClient(addresses.join(*door.getsockname()), Settings())))
        with pytest.raises(CheckpointError, match="same directory as an absolute path, or set PACELINE_SECRET"):
            rpc_client.run(e.FileRequest("look", str(tasks.folder)))


@needs_namespaces
@pytest.mark.slow
def test_a_worker_on_another_disk_saves_large_files_and_a_new_job_resumes_from_them(tasks):
    chief, worker = machines(tasks, "chief", "worker")
    directory, size = chief.mount / "run", 20 << 20

    def boot(host, **environ):
        return host.boot("small.py", directory, RESULT=host.mount / "result", BALLAST=size, **environ)

    boot(chief, LEAVE=3), boot(worker, PAUSE=9).wait_for("paused")
    assert [manifest.step for manifest in Archive(chief.disk / "run").manifests()] == [9, 8]
    chief.crash(), worker.crash()
    chief.wipe("tmp")

    boot(chief), boot(worker)
    chief.task.finish(), worker.task.finish()
    assert_finished(chief.disk / "run", worker.disk / "result", first_step=9)
    assert torch.equal(paceline.load_weights(chief.disk / "run")["ballast"], torch.arange(size // 4).int())
    assert not (worker.disk / "run").exists()


@needs_namespaces
@pytest.mark.slow
def test_a_server_on_another_disk_writes_its_own_pieces(tasks):
    chief, server = machines(tasks, "chief", "ps")
    directory, size = chief.mount / "run", 20 << 20
    for host in (chief, server):
        host.boot("small.py", directory, RESULT=host.mount / "result", BALLAST=size)
    chief.task.finish(), server.task.finish()
    assert "This worker wrote shard" not in chief.task.log
    (folder,) = (chief.disk / "run/checkpoints").glob("step-00000010-*")
    assert (folder / "weights-ps0-0.safetensors").stat().st_size > size
    assert torch.equal(paceline.load_weights(folder)["ballast"], torch.arange(size // 4).int())
    assert not (server.disk / "run").exists()
