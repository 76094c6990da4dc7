"""Our own decoders, fed seeded mutations of valid input: only named errors come out, in bounded memory."""

import io
import logging
import os
from collections import OrderedDict, deque
from contextlib import closing, suppress
from random import Random

import msgspec
import numpy as np
import pytest
import torch
from rich.console import Console

import paceline
from hosts.mutation import little_memory, mutated
from hosts.wire import environment
from paceline.checkpoint.contents import Contents
from paceline.checkpoint.read import read
from paceline.checkpoint.write import write
from paceline.cli.status_view import render
from paceline.coordinator import rpcs as e
from paceline.coordinator.core import RunRecord
from paceline.coordinator.event_log import EventLog
from paceline.coordinator.record import read_status
from paceline.coordinator.service import Service
from paceline.errors import CheckpointError, UsageError
from paceline.protocol import messages as m
from paceline.protocol.coordinator.status import Fault, Status, TaskStatus
from paceline.server import messages as s
from paceline.server.service import ServerService
from paceline.settings import Settings
from paceline.storage import manifest
from paceline.storage.archive import Archive
from paceline.storage.retention import Retention
from paceline.tensors import codec, optimizers, placement, tree
from paceline.tensors.compression import Compressor, unpack
from paceline.tensors.replica import Replica
from paceline.transport.shared_memory import Handle
from simulator.world import World

encode = msgspec.msgpack.encode
SCALE = int(os.environ.get("FUZZ_SCALE", 1))
STATE = {
    "tensors": [torch.arange(6.0).view(2, 3), torch.ones(2, dtype=torch.complex128), torch.eye(2).to_sparse()],
    "arrays": (np.arange(4), np.float32(1), np.zeros(2, [("a", "f4", (2,))])),
    "rest": [OrderedDict(a=1), deque([1], 3), range(3), {1: {2}}, 2**70, torch.Size([2]), torch.float16],
}


class Outbox:
    """Takes a Listener's place."""

    address = "127.0.0.1:1"

    def __init__(self):
        self.sent = []

    def send(self, peer, header, frames=(), copy=False):
        self.sent.append(header)
        return True

    def has_lost_a_connection(self):
        return True


def assert_did_not_run_out_of_memory(text):
    assert "MemoryError" not in text and "allocate" not in text


def conversation(seed):
    """The events of a simulated job, with no directory for the coordinator to lock."""
    events = []
    World(seed, lambda what: events.append(encode(what)) if isinstance(what, m.Event) else None).run()
    events = [msgspec.msgpack.decode(event, type=m.Event) for event in events[:150]]
    for event in events:
        if isinstance(body := getattr(event, "body", None), m.Open):
            body.directory = None
    return events


RPCS = [
    e.Put("store", "key", 0, b"data", False),
    e.Put("store", "key", 4, b"more", True),
    e.Get("store", "key", 2),
    e.AskWaitStatus("worker0.1"),
    e.Describe(),
    e.Reserve(2),
    e.Locate(0),
    e.Clock(),
    m.Absent(9),
]


@pytest.mark.parametrize("seed", range(12 * SCALE))
def test_the_coordinator_outlives_any_message(seed, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.CRITICAL, "paceline")
    rng, events = Random(seed), conversation(seed)
    for attempt in range(8):
        (scratch := tmp_path / str(attempt)).mkdir()
        service = Service(outbox := Outbox(), scratch, Settings())
        start = rng.randrange(len(events))
        with little_memory():
            for number, event in enumerate(events):
                if isinstance(event, m.Heartbeat):
                    service.on_message(b"caller", mutated(encode(e.RpcRequest(1, event)), rng), [])
                    continue
                if not isinstance(event, m.Request):
                    service.feed(event)
                    continue
                is_harmed = number >= start and rng.random() < 0.3
                service.on_message(
                    event.sender.encode(), mutated(encode(event), rng) if is_harmed else encode(event), []
                )
                if is_harmed:
                    service.on_message(b"caller", mutated(encode(e.RpcRequest(1, rng.choice(RPCS))), rng), [])
                    assert b"cannot follow" not in outbox.sent[-1]
            service.tick(1.0)
            service.on_message(b"caller", encode(e.RpcRequest(1, e.Describe())), [])
        assert isinstance(msgspec.msgpack.decode(outbox.sent[-1], type=e.RpcReply).outcome, e.Described)
        assert not any(b"MemoryError" in header for header in outbox.sent)
        service.close()
        with closing(EventLog(scratch / "events")) as log:
            log.recover()


def test_a_server_answers_any_message_and_keeps_its_weights():
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    replica = Replica(model, [optimizer])
    pieces = [placement.TensorPart(index, entry) for index, entry in enumerate(replica.inventory.entries)]
    values = [parameter.detach() for parameter in model.parameters()]
    packed, frames = codec.pack((values, [{}], {}, {}))
    install = s.Install(
        s.ShardLayout(pieces, [optimizers.recipe_of(optimizer)], False, []), packed, replica.rates(), []
    )
    service = ServerService(outbox := Outbox(), None, outbox.address, Settings())
    service.store.apply(m.Reset(1))

    def send(task, number, shard, body, harm=lambda data: data):
        service.on_request(
            b"peer", harm(encode(s.ShardRequest(service.store.name, task, number, 1, 0, shard, body))), frames
        )

    for shard in (0, 7):
        send("worker", 1, shard, install)
    bodies = [s.StageGradient(1, [0, 1], [(0, 12)], False), s.Pull([-1, -1], False), s.Read(), s.Release()]
    bodies += [s.Attach(Handle(os.getpid(), 0, b""))]
    rng = Random(0)
    with little_memory():
        for number in range(800 * SCALE):
            body = rng.choice(bodies) if number % 2 else install
            # A valid Install is obeyed, so only its body is harmed, and it goes to a shard of its own.
            if body is install:
                send(str(number), 1, 7, msgspec.Raw(mutated(encode(body), rng)))
            else:
                send(str(number), 1, 0, body, lambda data: mutated(data, rng))
    answers = [msgspec.msgpack.decode(header, type=s.ShardReply).body for header in outbox.sent]
    assert {m.Ok, m.Refused, s.Gone, s.Pulled} <= set(map(type, answers))
    assert_did_not_run_out_of_memory(str([answer for answer in answers if isinstance(answer, m.Refused)]))
    assert all(map(torch.equal, service.store.shards[0].values, values))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("decoder", ["loads", "unflatten", "unpack"])
def test_state_is_decoded_or_refused(decoder):
    (structure, tensors), (packed, frames) = tree.flatten(STATE), codec.pack(STATE)
    valid, decode = {
        "loads": (tree.dumps(STATE), tree.loads),
        "unflatten": (structure, lambda data: tree.unflatten(data, tensors)),
        "unpack": (encode(packed), lambda data: codec.unpack(msgspec.msgpack.decode(data, type=codec.Packed), frames)),
    }[decoder]
    assert tree.same(decode(valid), STATE)
    rng, refusals = Random(0), []
    with little_memory():
        for _ in range(1000 * SCALE):
            try:
                decode(mutated(valid, rng))
            except (msgspec.DecodeError, UnicodeDecodeError):
                assert decoder == "unpack"  # Of its header, which a server decodes with the rest of the request.
            except UsageError as error:
                refusals.append(str(error))
    assert len(refusals) > 100
    assert_did_not_run_out_of_memory(str(refusals))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", ["zstd", "fp16", "int8", "int4", "topk=0.2"])
def test_a_compressed_tensor_has_the_expected_shape_or_is_refused(method):
    rng, refusals, dense = Random(0), [], torch.arange(600.0).view(200, 3)
    with little_memory():
        for tensor in (dense, dense.to_sparse(1)):
            valid = Compressor(method).pack(0, tensor)
            for _ in range(150 * SCALE):
                try:
                    assert unpack(mutated(valid, rng), torch.float32, dense.shape).shape == dense.shape
                except UsageError as error:
                    refusals.append(str(error))
    assert len(refusals) > 50
    assert_did_not_run_out_of_memory(str(refusals))


@pytest.mark.parametrize(
    "node",
    [
        ["sparse", ["range", 0, 2**31, 1], ["range", 0, 2**31, 1], [2], False],
        ["scalar", ["tuple", "f4", ["range", 0, 2**31, 1]], b"1234"],
        ["scalar", "O", b"12345678"],
    ],
)
def test_a_few_bytes_cannot_ask_for_gigabytes_or_for_pointers(node):
    with little_memory(), pytest.raises(UsageError) as refusal:
        tree.unflatten(encode(node), {})
    assert_did_not_run_out_of_memory(str(refusal.value))


def test_a_manifest_with_a_good_checksum_and_bad_fields_is_refused_or_harmless(tmp_path):
    tied = torch.ones(2)
    written = write(tmp_path, Contents(3, {"a": tied, "b": tied}, {"state": 1}))
    folder = Archive(tmp_path).publish(written, Retention())
    valid, rng, refused = manifest.encode(written), Random(0), 0
    for _ in range(250 * SCALE):
        data = mutated(valid, rng, msgspec.json)
        with suppress(ValueError):
            data = manifest.encode(msgspec.json.decode(data, type=manifest.Manifest))
        with open(f"{folder}/manifest.json", "wb") as file:
            file.write(data)
        try:
            assert torch.equal(read(folder).weights["a"], tied)
        except CheckpointError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("name", ["../../../outside", "OUTSIDE", "weights.safetensors/../../../../outside"])
def test_a_manifest_cannot_name_a_file_outside_its_folder(tmp_path, name):
    written = write(tmp_path / "run", Contents(3, {"a": torch.ones(2)}, {}))
    folder = tmp_path / "run" / "checkpoints" / written.name
    (folder / manifest.WEIGHTS).rename(tmp_path / "outside")
    written.files[name.replace("OUTSIDE", str(tmp_path / "outside"))] = written.files.pop(manifest.WEIGHTS)
    (folder / manifest.MANIFEST).write_bytes(manifest.encode(written))
    with pytest.raises(CheckpointError, match="must list exactly"):
        paceline.load_weights(folder)


def test_a_run_record_is_shown_or_called_damaged(tmp_path):
    tasks, faults = [TaskStatus("worker", 0, "node", 1, "training")], [Fault(1e9, 3, "ps", 0, "it died")]
    valid = msgspec.json.encode(RunRecord(Status("training", "sync", 5, 1.5, tasks=tasks, faults=faults), 1e9, "", 1))
    rng, console, refused = Random(0), Console(file=io.StringIO()), 0
    nested = b'{"later":' + b"[" * 100_000
    with environment():
        for data in (nested, *(mutated(valid, rng, msgspec.json) for _ in range(250 * SCALE))):
            (tmp_path / "run.json").write_bytes(data)
            try:
                console.print(render(read_status(tmp_path)))
            except CheckpointError as error:
                refused += "run.json is damaged" in str(error)
    assert refused > 50
