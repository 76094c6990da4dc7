"""One live job on loopback, held at a step while strangers and bad messages come. It must end as if they had not."""

import os
import re
import secrets
import sys
from contextlib import closing, suppress
from pathlib import Path

import msgspec
import pytest
import torch
import zmq
from msgspec.structs import replace

from hosts.machines import release
from hosts.wire import DEADLINE, ask, environment
from leftovers import marked
from paceline.coordinator import remote
from paceline.coordinator import rpcs as e
from paceline.coordinator.record import read_status
from paceline.coordinator.relay import RelayFileSystem
from paceline.errors import CheckpointError, ClusterError
from paceline.protocol import messages as m
from paceline.protocol.coordinator.tasks import objection
from paceline.server import messages as s
from paceline.settings import Settings
from paceline.storage.folder import Folder
from paceline.tensors import tree
from paceline.tensors.codec import Packed
from paceline.transport.channel import Channel
from paceline.transport.security import job_keys
from paceline.transport.shared_memory import Handle
from paceline.transport.sockets import MAX_FRAME
from starting.tasks import Tasks, free_addresses, tf_config
from starting.train import plain_weights

SECRET = secrets.token_hex(32)
SCRIPT = [sys.executable, Path(__file__).parents[1] / "support" / "hosts" / "small.py"]
encode = msgspec.msgpack.encode
HELLO = m.Hello("worker", 7, 1, 1)
UNREADABLE = {
    "text": b"GET / HTTP/1.1\r\n\r\n",
    "empty list": encode([]),
    "unknown tag": encode(["Launch", 1]),
    "pickle": b"\x80\x04K\x01.",
    "four billion items": b"\xdd\xff\xff\xff\xff",
    "four gigabytes": b"\x92\xdb\xff\xff\xff\xff",
    "nested": b"\x91" * 1_000_000,
    "nested in a field from the future": b"\x94" + encode(e.RpcRequest(1, e.Clock()))[1:] + b"\x91" * 1_000_000,
}


class Job:
    def __init__(self, tasks):
        self.tasks, self.directory = tasks, tasks.folder / "run"
        self.coordinator, self.server, self.spare = free_addresses(3)
        self.ps, self.chief = self.start("ps"), self.start("chief", PAUSE=7)
        self.chief.wait_for("paused")
        self.worker_name, self.server_name, generation = re.search(r"names (\w+) (\w+) (\d+)", self.chief.log).groups()
        self.generation = int(generation)

    def start(self, kind, *, jobs=(), **environ):
        cluster = tf_config({"chief": [self.coordinator], "ps": [self.server]} | dict(jobs), kind)
        ours = {"PACELINE_SECRET": SECRET, "PACELINE_JOB": "today", "RESULT": self.tasks.folder / "result"}
        return self.tasks.start([*SCRIPT, self.directory], cluster | ours | environ)

    def processes(self):
        return marked(os.environ["TEST_MARK"])

    def finish(self):
        faults = read_status(self.directory).faults
        release(self.chief)
        self.chief.finish(), self.ps.finish()
        weights = torch.load(self.tasks.folder / "result")["weights"].values()
        assert torch.cat([weight.flatten() for weight in weights]).tolist() == pytest.approx(plain_weights(), abs=1e-5)
        assert faults == []


@pytest.fixture(scope="module")
def job(tmp_path_factory, nothing_left_behind):
    with Tasks(tmp_path_factory.mktemp("job")) as tasks, environment(SECRET):
        job = Job(tasks)
        memory = {process: process.memory_info().rss for process in job.processes()}
        yield job
        for process, before in memory.items():
            assert process.memory_info().rss - before < 300 << 20, "a process died, or kept what it refused"
        job.finish()


@pytest.fixture
def coordinator(job):
    """Gives the answer to a request or an RPC of one new task, which says goodbye in the end."""
    name, numbers = secrets.token_hex(6), iter(range(1, 1000))

    def answer(body):
        if isinstance(body, e.RpcBody):
            return msgspec.msgpack.decode(ask(channel, encode(e.RpcRequest(1, body))), type=e.RpcReply).outcome
        return msgspec.msgpack.decode(ask(channel, encode(m.Request(name, next(numbers), body))), type=m.Reply).body

    with closing(Channel(job.coordinator, 10, name=name)) as channel:
        yield answer
        answer(m.Bye(True))


def assert_refused(answer, text):
    assert isinstance(answer, m.Refused) and re.search(text, answer.text), answer


@pytest.mark.parametrize(
    "variables", [{}, {"secret": SECRET[::-1]}, {"secret": SECRET, "encryption": "off"}], ids=["none", "wrong", "off"]
)
def test_strangers_are_turned_away_by_name(job, variables):
    with environment(**variables):
        client = remote.RemoteClient(job.coordinator, HELLO, Settings())
        with pytest.raises(ClusterError, match="PACELINE_SECRET"):
            client.enter()
        client.close(finished=False)
        with closing(Channel(job.server, 10)) as channel, pytest.raises(ClusterError, match="PACELINE_SECRET"):
            ask(channel, b"hello")
        assert read_status(job.directory).state in ("starting", "training")  # From the record.


def test_a_real_worker_and_server_with_a_wrong_or_no_secret_exit_with_that_error(job):
    worker = job.start("worker", jobs={"worker": [job.spare]}, PACELINE_SECRET=SECRET[::-1])
    server = job.start("ps", jobs={"ps": [job.spare]}, PACELINE_SECRET=None)
    for task in (worker, server):
        task.finish(1)
        assert re.search("ClusterError: .*PACELINE_SECRET", task.log.splitlines()[-1])


def test_the_secret_is_in_no_command_line_log_or_file(job):
    commands = [" ".join(process.cmdline()) for process in job.processes()]
    files = {}
    for path in job.tasks.folder.rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError):  # Drafts of the record come and go.
            files[path] = path.read_bytes()
    assert any("paceline.coordinator" in command for command in commands)
    assert {"events", "run.json", "manifest.json", "task-1.log"} <= {path.name for path in files}
    assert not any(SECRET in command for command in commands)
    assert not [path for path, data in files.items() if SECRET.encode() in data]


@pytest.mark.parametrize("kind", UNREADABLE)
def test_what_cannot_be_read_is_refused(job, kind):
    for address in (job.coordinator, job.server):
        with closing(Channel(address, 10)) as channel:
            reply = msgspec.msgpack.decode(ask(channel, UNREADABLE[kind]), type=m.Reply)
        assert_refused(reply.body, "cannot read this message")


def test_an_oversized_frame_costs_its_sender_the_connection(job):
    for address in (job.coordinator, job.server):
        with zmq.Context() as context, context.socket(zmq.DEALER) as sender:
            sender.linger = 0
            job_keys().present(sender)
            with sender.get_monitor_socket(zmq.EVENT_DISCONNECTED) as hang_ups:
                sender.connect(f"tcp://{address}")
                sender.send(b"small")
                assert b"cannot read" in sender.recv() and not hang_ups.poll(0)
                sender.send(bytes(MAX_FRAME + 4096), copy=False)
                assert hang_ups.poll(DEADLINE * 1000) and not sender.poll(0)
                sender.disable_monitor()


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"version": m.VERSION + 1}, "one version of Paceline"),
        ({"job": "yesterday"}, "'yesterday'.*'today'"),
        ({"servers": 2**40}, "at most 65536"),
        ({"index": 2**64 - 1}, "index"),
        ({"pid": -1}, "process id"),
        ({"host": "x" * 10**6}, "length of a name"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_task_that_does_not_fit_is_refused(coordinator, fields, text):
    assert_refused(coordinator(replace(HELLO, **fields)), text)


def test_a_server_cannot_be_added_to_a_session_that_has_no_directory():
    spec, added = m.SessionSpec(m.Mode(True), {}), replace(HELLO, role="ps", index=5)
    assert "`directory`" in objection(added, HELLO, spec)
    assert objection(added, HELLO, replace(spec, mode=m.Mode(True, takes_servers=True))) is None
    assert "no ps 5" in objection(replace(added, servers=0), replace(HELLO, servers=0), None)


def test_absurd_requests_to_the_coordinator_are_refused(job, coordinator):
    ready = m.Ready(1, m.ProgramPoint(2, False), 1, (99,), 0, 1.0, 0.0)
    assert coordinator(ready) == m.Evicted()
    assert coordinator(HELLO) == m.Ok()
    spec = m.SessionSpec(m.Mode(True), {})
    for body, text in [
        (ready, "outside a session"),
        (m.Open(0, replace(spec, agreed={"tensor": "other"})), "differ"),
        (m.Open(1, replace(spec, optimizers=2**33)), "optimizers"),
        (m.Next(m.ProgramPoint(2**60, False), "batch", m.DataSpec("", "", 1, 1, 1)), "`batches` call"),
        (m.Next(m.ProgramPoint(2, False), "batch", m.DataSpec("", "", 1, 1, 1, 2**40)), "prefetch"),
        (e.Reserve(2**40), "at most"),
        (e.Reserve(-1), "at most"),
    ]:
        assert_refused(coordinator(body), text)
    assert coordinator(e.Put("store", "key", 0, b"begun", False)) == e.Stored()
    for offset in (2**42, -1):
        assert_refused(coordinator(e.Put("store", "key", offset, b"x", True)), "offset")


def test_the_relay_serves_the_directory_and_nothing_else(job, coordinator):
    folder = job.directory.parent
    (folder / "private").write_text("private")
    (folder / "run-2").mkdir()
    before = sorted(folder.iterdir())
    for path in (folder / "private", folder / "run/../private", folder / "run-2/new", "run/new", folder):
        for action in ("look", "list", "read", "finish", "delete"):
            assert_refused(coordinator(e.FileRequest(action, str(path), length=9)), "not a file of this job")
    for path in (job.directory, job.directory / "lock.json"):
        assert_refused(coordinator(e.FileRequest("write", str(path))), "not a file of this job")
    for source in (folder / "private", job.directory / "lock.json"):
        link = e.FileRequest("link", f"{job.directory}/link", source=str(source))
        assert_refused(coordinator(link), "not a file of this job")
    assert sorted(folder.iterdir()) == before and (folder / "private").read_text() == "private"

    assert coordinator(e.FileRequest("write", f"{job.directory}/sparse", data=b"x")) == e.Stored()
    assert_refused(coordinator(e.FileRequest("finish", f"{job.directory}/sparse", offset=2**42, data=b"x")), "offset")

    relayed = Folder.at(f"{RelayFileSystem.protocol}://{job.coordinator}{job.directory}")
    try:
        data = os.urandom(17 << 20)
        relayed.replace("notes/large", data)
        relayed.link("linked", relayed / "notes", "large")
        assert (job.directory / "linked").samefile(job.directory / "notes/large")
        relayed.delete("linked")
        assert (job.directory / "notes/large").read_bytes() == data == relayed.read("notes/large")
        (relayed / "notes").remove()
        assert not (job.directory / "notes").exists()
        with pytest.raises(CheckpointError, match="not a file of this job"):
            relayed.read("../private")
    finally:
        relayed.fs.close()


def test_absurd_requests_to_a_server_are_refused(job):
    structure, _ = tree.flatten(([torch.zeros(1)], []))

    def install(dtype, shape):
        return s.Install(s.ShardLayout([], [], False, []), Packed(structure, {"0": (dtype, shape)}), b"", [])

    def answer(body, server=job.server_name, generation=job.generation, shard=0):
        request = s.ShardRequest(server, "stranger", next(numbers), generation, 0, shard, body)
        return msgspec.msgpack.decode(ask(channel, encode(request), [b"1234"]), type=s.ShardReply).body

    numbers = iter(range(1, 1000))
    with closing(Channel(job.server, 10)) as channel:
        assert answer(install("float32", (1,)), server="of another job") == s.Gone()
        assert answer(install("float32", (1,)), generation=job.generation - 1) == s.Gone()
        assert_refused(answer(install("float32", (2**20, 2**20))), "not of the size")
        assert_refused(answer(install("float32", (2**62, 2**62, 0))), "no tensor can have")
        assert_refused(answer(install("float32", (-1,))), "no tensor can have")
        assert_refused(answer(install("load", (1,))), "not a dtype")
        assert_refused(answer(s.Pull([0] * 10**5, False)), "refused")
        assert answer(s.Pull([], False), shard=2**40) == s.Gone()
        assert answer(s.Attach(Handle(os.getpid(), 0, b""))) == s.Gone()
        # Nothing reads a gradient until the coordinator commits it, and it commits none of a stranger's.
        assert answer(s.StageGradient(1, [2**40, -5], [(9, 2**40)], False)) == m.Ok()
