"""Several writers save one checkpoint in pieces, and every reader gets the whole tensors."""

import json
import re
import tempfile
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import paceline
from hosts import s3
from paceline.checkpoint.catalog import catalog
from paceline.checkpoint.contents import Contents
from paceline.checkpoint.export import export
from paceline.checkpoint.lazy_tensor import LazyTensor
from paceline.checkpoint.piece_writer import PieceWriter
from paceline.checkpoint.pieces import Piece
from paceline.checkpoint.read import read, read_newest
from paceline.checkpoint.write import write
from paceline.errors import CheckpointError, PacelineWarning
from paceline.protocol.exceptions import Unavailable
from paceline.storage import manifest as manifests
from paceline.storage.archive import Archive
from paceline.storage.retention import Retention
from paceline.tensors.replica import SharedState

pytestmark = pytest.mark.timeout(60)

WEIGHT = torch.arange(300 * 200).float().view(300, 200)
BASE = torch.arange(1 << 20).float()
BOXES = [(slice(0, 100),), (slice(100, None), slice(0, 70)), (slice(100, None), slice(70, 200)), (slice(300, 300),)]


@pytest.fixture
def writer_in():
    writers = []

    def make(run):
        writers.append(PieceWriter(None, lambda: str(run), lambda: {"base"}))
        return writers[-1]

    yield make
    for writer in writers:
        writer.close()


def part(weight, box):
    state = {"step": torch.tensor(7.0), "exp_avg": Piece(-weight[box], weight.shape, box)}
    return SharedState({"weight": Piece(weight[box], weight.shape, box)}, [{"weight": state}])


def publish(run, writer, states, step=1):
    folder = writer.new_folder(step)
    for number, state in enumerate(states):
        writer.start(folder, str(number), state)
    shared = writer.collect(folder, [str(number) for number in range(len(states))], lambda: True)
    weights = shared.weights | {"tied": shared.weights["weight"], "bias": torch.ones(300)}
    manifest = write(run, Contents(step, weights, {"optimizers": shared.optimizers}))
    return Archive(run).publish(manifest, Retention(2))


def save(run, writer, step=1):
    return publish(run, writer, [part(WEIGHT + step, box) for box in BOXES], step)


def expected(step=1):
    return {"weight": WEIGHT + step, "tied": WEIGHT + step, "bias": torch.ones(300)}


def test_every_reader_gets_the_whole_tensors(tmp_path, writer_in):
    path = save(tmp_path, writer_in(tmp_path))
    contents = read(path)
    assert_close(contents.weights, expected())
    assert contents.weights["tied"] is contents.weights["weight"]
    assert_close(contents.state["optimizers"], [{"weight": {"step": torch.tensor(7.0), "exp_avg": -WEIGHT - 1}}])
    assert_close(paceline.load_weights(tmp_path), expected())
    assert_close(load_file(export(tmp_path, tmp_path / "model")), expected())
    paceline.WarmStart(tmp_path).apply(layer := nn.Linear(200, 300))
    assert_close(layer.weight, WEIGHT + 1)
    layer.weight.data = torch.zeros(()).expand(300, 200)  # As in a cut model, which has no memory yet.
    paceline.WarmStart(tmp_path).apply(layer)
    assert_close(layer.weight, WEIGHT + 1)
    assert [entry.damage for entry in catalog(tmp_path, verify=True).checkpoints] == [[]]
    assert json.loads(Path(path, "manifest.json").read_text())["version"] == 3


def test_the_manual_reads_pieces_with_safetensors_alone(tmp_path, writer_in):
    document = (Path(__file__).parents[2] / "docs/checkpoint-format.md").read_text()
    (block,) = (code for code in re.findall(r"```python\n(.*?)```", document, re.DOTALL) if "def read_weights" in code)
    exec(block, names := {})
    assert_close(
        names["read_weights"](save(tmp_path, writer_in(tmp_path))), {"weight": WEIGHT + 1, "bias": torch.ones(300)}
    )


def test_a_large_model_is_read_on_demand_even_after_its_checkpoint_is_pruned(tmp_path, writer_in):
    writer = writer_in(tmp_path)
    weight = read(path := save(tmp_path, writer), maps=True).weights["weight"]
    for step in (2, 3):
        save(tmp_path, writer, step)
    assert not Path(path).exists()
    assert isinstance(weight, LazyTensor)
    assert (weight.shape, weight.dtype) == (WEIGHT.shape, WEIGHT.dtype)
    assert_close(weight[50:150, 60:80], WEIGHT[50:150, 60:80] + 1)
    for whole in (weight.to("cpu"), weight.mapped(), torch.empty(300, 200).copy_(weight), torch.cat([weight])):
        assert type(whole) is torch.Tensor
        assert_close(whole, WEIGHT + 1)


def test_the_pieces_are_of_the_moment_of_the_start(tmp_path, writer_in):
    writer, weight = writer_in(tmp_path), WEIGHT.clone()
    writer.start(folder := writer.new_folder(1), "0", part(weight, ()))
    weight.zero_()
    shared = writer.collect(folder, ["0"], lambda: True)
    Archive(tmp_path).publish(write(tmp_path, Contents(1, shared.weights, {})), Retention(1))
    assert_close(paceline.load_weights(tmp_path), {"weight": WEIGHT})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex128, torch.bool, "sparse"])
def test_rare_tensors_come_back_as_they_were(tmp_path, writer_in, dtype):
    whole = torch.eye(5).to_sparse(1) if dtype == "sparse" else torch.eye(5).to(dtype)
    rows = [torch.arange(0, 2), torch.arange(2, 5)]
    pieces = [Piece(whole.index_select(0, some), (5, 5), (slice(some[0], some[-1] + 1),)) for some in rows]
    states = [SharedState({"weight": piece}, []) for piece in pieces]
    states[0].weights["scalar"] = Piece(torch.tensor(3.0), ())
    weights = read(publish(tmp_path, writer_in(tmp_path), states), maps=True).weights
    assert_close((weights["weight"], weights["scalar"]), (whole, torch.tensor(3.0)))


@pytest.mark.parametrize(("boxes", "flaw"), [(BOXES[1:], "are incomplete"), ([*BOXES[:2], BOXES[1]], "overlap")])
def test_pieces_that_make_no_whole_are_not_published(tmp_path, writer_in, boxes, flaw):
    with pytest.raises(CheckpointError, match=f"pieces of weight {flaw}"):
        publish(tmp_path, writer_in(tmp_path), [part(WEIGHT, box) for box in boxes])
    assert not list(tmp_path.glob("checkpoints/*"))


@pytest.mark.parametrize("flaw", ["are incomplete", "overlap", "are missing", "does not match its checksum"])
def test_damaged_pieces_are_passed_over(tmp_path, writer_in, flaw):
    save(tmp_path, writer := writer_in(tmp_path))
    folder, name = Path(save(tmp_path, writer, 2)), "weights-1-0.safetensors"
    manifest = manifests.decode((folder / "manifest.json").read_bytes())
    files = dict(manifest.files)
    if flaw == "overlap":
        (folder / "weights-9-0.safetensors").hardlink_to(folder / name)
        files["weights-9-0.safetensors"] = files[name]
    elif flaw == "are incomplete":
        del files[name]
    elif flaw == "are missing":
        files = {name: file for name, file in files.items() if not name.startswith("state-")}
    else:
        (folder / name).write_bytes((folder / name).read_bytes()[:-1] + b"x")
    (folder / "manifest.json").write_bytes(manifests.encode(replace(manifest, files=files)))
    with pytest.warns(PacelineWarning, match=flaw):
        assert_close(read_newest(tmp_path)[1].weights, expected(1))
    assert flaw in catalog(tmp_path, verify=True).checkpoints[0].damage[0]


def test_a_lost_or_failed_writer_leaves_no_folder(tmp_path, writer_in):
    writer = writer_in(tmp_path)
    writer.start(folder := writer.new_folder(1), "0", part(WEIGHT, BOXES[0]))
    writer.wait()
    with pytest.raises(Unavailable):
        writer.collect(folder, ["0", "1"], lambda: False)
    (tmp_path / "checkpoints" / (folder := writer.new_folder(2)) / "state-0-0.safetensors").mkdir(parents=True)
    writer.start(folder, "0", part(WEIGHT, ()))
    with pytest.raises(CheckpointError, match="Cannot write the checkpoint"):
        writer.collect(folder, ["0"], lambda: True)
    assert not list(tmp_path.glob("checkpoints/*"))


def test_frozen_pieces_are_written_once(tmp_path, writer_in):
    for step in (1, 2):
        states = [part(WEIGHT + step, box) for box in BOXES]
        for state, half in zip(states, (slice(0, 1 << 19), slice(1 << 19, None)), strict=False):
            state.weights["base"] = Piece(BASE[half], BASE.shape, (half,))
        publish(tmp_path, writer_in(tmp_path), states, step)
    files = list(tmp_path.glob("checkpoints/*/frozen-*"))
    assert (len(files), len({file.stat().st_ino for file in files})) == (4, 2)
    assert_close(paceline.load_weights(tmp_path), expected(2) | {"base": BASE})


def test_a_store_takes_and_gives_pieces_without_a_temporary_file(tmp_path, writer_in, monkeypatch):
    with s3.bucket("runs"):
        with monkeypatch.context() as patch:
            patch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
            path = save("s3://runs/net", writer_in("s3://runs/net"))
        assert_close(read(path).weights, expected())
        weight = read(path, maps=True).weights["weight"]
        assert isinstance(weight, LazyTensor)
        assert_close(weight.read(), WEIGHT + 1)
