"""Checkpoints survive kills, full disks and damage, in a directory that one job holds at a time."""

import errno
import fcntl
import json
import os
import random
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import fsspec
import pytest
import safetensors.torch
import torch
import xxhash
from msgspec.structs import replace

from paceline.checkpoint import best
from paceline.checkpoint.contents import Contents
from paceline.checkpoint.read import load_weights, read, read_newest
from paceline.checkpoint.write import write
from paceline.errors import CheckpointError, PacelineWarning, UsageError
from paceline.storage.archive import ABANDONED_SECONDS, Archive
from paceline.storage.folder import Folder
from paceline.storage.manifest import FILES, MAX_BYTES, Damaged, File, Manifest, decode, encode
from paceline.storage.retention import Retention, expired

KEEP = Retention()


@pytest.fixture
def store():
    root = f"memory://{uuid.uuid4().hex}"
    yield f"{root}/lr[0.1]"
    if fsspec.filesystem("memory").exists(root):
        fsspec.filesystem("memory").rm(root, recursive=True)


@pytest.fixture(params=["disk", "store"])
def directory(request, tmp_path, store):
    return str(tmp_path / "lr[0.1]") if request.param == "disk" else store


def contents(step, size=4):
    return Contents(step, {"w": torch.full((size,), float(step))}, {"moment": torch.ones(3), "at": (step,)})


def save(directory, step, retention=KEEP, anchor=False):
    return Archive(directory).publish(write(directory, contents(step), anchor=anchor), retention)


def steps(directory):
    return [manifest.step for manifest in Archive(directory).manifests()]


def folders(directory):
    fs, root = fsspec.url_to_fs(f"{directory}/checkpoints")
    return {Path(path).name for path in fs.ls(root, detail=False)}


def manifest(step, sequence=1, hours=0.0, **fields):
    fields = {"name": f"n{sequence}", "files": dict.fromkeys(FILES, File(1, "0" * 32))} | fields
    return Manifest(step=step, sequence=sequence, time=1e9 + hours * 3600, **fields)


@contextmanager
def python(code, *args):
    command = [sys.executable, "-c", code, *map(str, args)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_checkpoint_exists_once_it_is_published(directory):
    assert read_newest(directory) is None
    written = write(directory, contents(400))
    assert read_newest(directory) is None
    with pytest.raises(CheckpointError, match="no checkpoint"):
        load_weights(directory)
    path = Archive(directory).publish(written, KEEP)
    assert path.startswith(f"{directory}/checkpoints/step-00000400-")
    assert repr(read_newest(directory)) == repr((path, contents(400)))
    assert repr(read(path)) == repr(contents(400))
    assert load_weights(directory)["w"].tolist() == load_weights(path + "/")["w"].tolist() == [400] * 4


def test_other_tools_read_the_files_and_tied_weights_are_stored_once(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
    model[1].weight = model[0].weight
    path = Path(Archive(tmp_path).publish(write(tmp_path, Contents(1, model.state_dict(), {})), KEEP))
    plain = safetensors.torch.load_file(path / "weights.safetensors")
    torch.testing.assert_close(plain, {"0.weight": model[0].weight, "1.bias": model[1].bias})
    for name, file in json.loads((path / "manifest.json").read_text())["files"].items():
        data = (path / name).read_bytes()
        assert file == {"size": len(data), "checksum": xxhash.xxh3_128_hexdigest(data)}
    assert len({file.stat().st_mode for file in path.iterdir()}) == 1
    (path / "state.safetensors").unlink()
    weights = load_weights(tmp_path)
    assert list(weights) == list(model.state_dict())
    assert weights["1.weight"] is weights["0.weight"]


def test_weights_that_safetensors_alone_refuses(tmp_path):
    grid = torch.arange(6.0).reshape(2, 3)
    weights = {"grid": grid, "row": grid[1], "turned": grid.T, "none": grid[:0], "graph": grid.to_sparse()}
    weights |= {"wave": grid.to(torch.complex128), "_extra_state": {"calls": 3}}
    Archive(tmp_path).publish(write(tmp_path, Contents(1, weights, {})), KEEP)
    assert repr(load_weights(tmp_path)) == repr(weights)


def test_paths_as_people_give_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for given in ("~/run", "run/", "./run", Path("run"), f"file://{tmp_path}/run"):
        assert Archive(given).directory == str(tmp_path / "run")
    with pytest.raises(UsageError, match="names no directory"):
        Archive("")
    with pytest.raises(CheckpointError, match="nowhere"):
        Archive("nowhere://run")


def test_newest_means_last_published(directory):
    for step in (10, 20, 30, 15, 15):
        last = save(directory, step, Retention(keep=3))
    assert steps(directory) == [15, 30, 20]
    assert read_newest(directory)[0] == last
    assert len(folders(directory)) == 3


def test_publishing_twice_changes_nothing(tmp_path):
    first = write(tmp_path, contents(1))
    Archive(tmp_path).publish(first, KEEP)
    save(tmp_path, 2)
    Archive(tmp_path).publish(first, KEEP)
    assert steps(tmp_path) == [2, 1]


def test_anchors_last_until_the_next_checkpoint_and_cost_no_regular_one(tmp_path):
    plan = [(1, False, [1]), (2, False, [2, 1]), (3, True, [3, 2, 1]), (4, True, [4, 2, 1])]
    plan += [(5, False, [5, 2]), (5, True, [5, 2]), (6, True, [6, 5, 2])]
    for step, anchor, left in plan:
        save(tmp_path, step, Retention(keep=2), anchor)
        assert steps(tmp_path) == left


def test_hourly_checkpoints_stay():
    retention, kept = Retention(keep=2, keep_every_hours=2), []
    for step in range(12):
        kept.append(manifest(step, step + 1, hours=step * 0.75))
        kept = [one for one in kept if one not in expired(kept, retention)]
    assert [one.step for one in kept] == [0, 3, 6, 9, 10, 11]
    assert expired(kept, Retention(keep=None)) == []


@pytest.mark.parametrize("fields", [{"keep": 0}, {"keep": "5"}, {"keep_every_hours": float("nan")}])
def test_bad_retention_is_refused(fields):
    with pytest.raises(UsageError, match=next(iter(fields))):
        Retention(**fields)


def test_pruning_spares_what_people_put_there(tmp_path):
    shutil.copytree(save(tmp_path, 1), tmp_path / "checkpoints/mine")
    (tmp_path / "checkpoints/notes").mkdir()
    (tmp_path / "checkpoints/notes.txt").touch()
    later = Archive(tmp_path, clock=lambda: time.time() + 2 * ABANDONED_SECONDS)
    path = later.publish(write(tmp_path, contents(2)), Retention(keep=1))
    assert folders(tmp_path) == {"mine", "notes", "notes.txt", Path(path).name}
    assert read(tmp_path / "checkpoints/mine").step == 1


def test_unpublished_folders_go_only_when_long_abandoned(directory):
    slow = write(directory, contents(1))
    save(directory, 2)
    assert slow.name in folders(directory)
    later = Archive(directory, clock=lambda: time.time() + ABANDONED_SECONDS + 60)
    later.publish(write(directory, contents(3)), KEEP)
    assert slow.name not in folders(directory)
    with pytest.raises(CheckpointError, match="missing"):
        later.publish(slow, Retention(keep=1))
    assert steps(directory) == [3, 2]


KILLED_WRITER = """
import resource, signal, sys, torch
from paceline.checkpoint.contents import Contents
from paceline.checkpoint.write import write
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the kernel ends the process in the middle of the big file
write(sys.argv[1], Contents(2, {"w": torch.ones(4)}, {"big": torch.ones(2**20)}))
"""


def test_a_writer_killed_mid_save_costs_nothing(tmp_path):
    save(tmp_path, 1)
    with python(KILLED_WRITER, tmp_path) as writer:
        assert writer.wait() == -signal.SIGXFSZ
    assert len(folders(tmp_path)) == 2
    assert read_newest(tmp_path)[1].step == 1
    later = Archive(tmp_path, clock=lambda: time.time() + ABANDONED_SECONDS + 60)
    later.publish(write(tmp_path, contents(2)), KEEP)
    assert steps(tmp_path) == [2, 1] and len(folders(tmp_path)) == 2


@contextmanager
def full_disk(room):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_costs_no_checkpoint(tmp_path):
    archive, first = Archive(tmp_path), save(tmp_path, 1)
    archive.write_record(b"old")
    with pytest.raises(CheckpointError, match=r"step-00000002.*Free some space"), full_disk(4096):
        write(tmp_path, contents(2, size=10_000))
    assert folders(tmp_path) == {Path(first).name}
    written = write(tmp_path, contents(3))
    with pytest.raises(CheckpointError, match="Cannot publish"), full_disk(10):
        archive.publish(written, Retention(keep=1))
    with pytest.raises(CheckpointError, match=r"run\.json"), full_disk(10):
        archive.write_record(b"new" * 10)
    assert read_newest(tmp_path)[0] == first
    assert archive.read_record() == b"old"
    assert sorted(os.listdir(tmp_path)) == ["checkpoints", "run.json"]


def flip(path):
    data = bytearray(path.read_bytes())
    data[-3] ^= 1
    path.write_bytes(data)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(
    ("name", "harm"),
    [(name, harm) for name in (*FILES, "manifest.json") for harm in (flip, truncate)]
    + [(name, Path.unlink) for name in FILES],
)
def test_damage_is_named_and_passed_over(tmp_path, name, harm):
    older, newer = save(tmp_path, 1), save(tmp_path, 2)
    harm(Path(newer, name))
    with pytest.raises(CheckpointError, match=f"{newer}/{name}"):
        read(newer)
    with pytest.warns(PacelineWarning, match=f"{newer}/{name}"):
        assert read_newest(tmp_path)[0] == older
    harm(Path(older, name))
    with pytest.raises(CheckpointError, match="Every checkpoint"):
        read_newest(tmp_path)


def test_a_newer_format_is_refused_and_not_passed_over(tmp_path):
    save(tmp_path, 1)
    Path(save(tmp_path, 2), "manifest.json").write_text('{"version": 5, "parts": []}')
    with pytest.raises(CheckpointError, match=r"version 5.*Upgrade"):
        read_newest(tmp_path)


def test_a_manifest_stays_inside_its_folder(tmp_path):
    good = manifest(1)
    outside = good.files | {"../secret": File(1, "0" * 32)}
    for bad in (replace(good, name="../x"), replace(good, name=".."), replace(good, files=outside)):
        with pytest.raises(Damaged):
            decode(encode(bad))
        with pytest.raises(CheckpointError):
            Archive(tmp_path).publish(bad, KEEP)
    assert os.listdir(tmp_path) == []


def test_no_damage_to_a_manifest_goes_unnoticed():
    sound = encode(manifest(400, aliases={"head": "embedding"}))
    for bad in (b"", sound + b" " * MAX_BYTES, b'{"a":' + b"[" * 100_000, sound.replace(b": 1,", b": 3,", 1)):
        with pytest.raises(Damaged):
            decode(bad)
    rng = random.Random(0)
    for _ in range(5000):
        data, at = bytearray(sound), rng.randrange(len(sound))
        data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        try:
            got = decode(bytes(data))
        except CheckpointError:
            continue
        assert got == decode(sound)


def test_the_record_is_replaced(directory):
    archive = Archive(directory)
    assert archive.read_record() is None
    archive.write_record(b"a long first record")
    archive.write_record(b"second")
    assert Archive(directory).read_record() == b"second"


def test_one_holder_at_a_time_in_one_process(directory):
    first, second = Archive(directory), Archive(directory + "/")
    first.lock()
    with pytest.raises(CheckpointError, match=f"host {socket.gethostname()}, pid {os.getpid()}"):
        second.lock()
    second.unlock()
    first.renew()
    first.unlock()
    second.lock()
    second.unlock()


HOLDER = """
import os, sys
from paceline.errors import CheckpointError
from paceline.storage.archive import Archive
Archive(sys.argv[1]).lock()
try:
    Archive(sys.argv[1]).lock()  # being refused must not drop the first lock
except CheckpointError:
    if os.fork():
        print("torch" in sys.modules or "numpy" in sys.modules, flush=True)
    sys.stdin.read()
"""


def test_a_killed_holder_frees_the_directory_though_its_child_lives(tmp_path):
    archive = Archive(tmp_path / "run")
    with python(HOLDER, archive.directory) as holder:
        assert holder.stdout.readline() == "False\n"
        with pytest.raises(CheckpointError, match=f"pid {holder.pid}"):
            archive.lock()
        holder.kill()
        holder.wait()
        archive.lock()
        archive.unlock()
        holder.stdin.close()
        holder.stdout.read()  # ends when the child does


def test_a_lease_lapses_unless_renewed_and_its_old_holder_cannot_publish(store):
    now = 1000.0
    first, second = Archive(store, clock=lambda: now), Archive(store, clock=lambda: now)
    first.lock()
    now += 50
    first.renew()
    now += 50
    with pytest.raises(CheckpointError, match="lapses in 10 s"):
        second.lock()
    now += 11
    second.lock()
    with pytest.raises(CheckpointError, match="another job"):
        first.publish(write(store, contents(1)), KEEP)
    first.unlock()
    with pytest.raises(CheckpointError, match="another job"):
        first.lock()
    assert steps(store) == []


@pytest.mark.parametrize("next_job", ["none", "running", "finished"])
def test_a_holder_whose_directory_was_deleted_publishes_nothing(directory, next_job):
    first, second = Archive(directory), Archive(directory)
    first.lock()
    Folder.at(directory).remove()
    if next_job != "none":
        second.lock()
    theirs = Path(save(directory, 1)).name
    if next_job == "finished":
        second.unlock()
    for action in (first.renew, lambda: first.publish(write(directory, contents(2)), Retention(keep=1)), first.sweep):
        with pytest.raises(CheckpointError, match="has lost its lock"):
            action()
    first.unlock()
    second.renew()
    second.unlock()
    assert folders(directory) == {theirs}


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL])
def test_a_mount_without_posix_locks_still_has_one_holder_at_a_time(tmp_path, monkeypatch, code):
    def lockf(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "lockf", lockf)
    first, second = Archive(tmp_path), Archive(tmp_path)
    first.lock()
    with pytest.raises(CheckpointError, match=f"in use by another job .*pid {os.getpid()}"):
        second.lock()
    first.publish(write(tmp_path, contents(1)), KEEP)
    first.unlock()
    second.lock()
    second.unlock()
    assert steps(tmp_path) == [1]


def test_a_sweep_spares_a_best_checkpoint_that_an_evaluator_may_be_writing(directory):
    of_the_best = best.archive_of(directory, "eval").directory
    write(of_the_best, contents(2))
    published = best.offer(directory, "eval", contents(2), {}, [1.0], "accuracy")
    under_way = write(of_the_best, contents(3))
    Archive(directory).sweep()
    assert folders(of_the_best) == {Path(published).name, under_way.name}
