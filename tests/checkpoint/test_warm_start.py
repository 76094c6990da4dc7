"""WarmStart from Paceline, safetensors and PyTorch files, against plain `load_state_dict` and indexing."""

import copy
import re
import secrets

import fsspec
import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn
from torch.testing import assert_close

import paceline
from paceline.checkpoint import best
from paceline.checkpoint.contents import Contents
from paceline.checkpoint.warm_start import WarmStart
from paceline.checkpoint.write import write
from paceline.errors import CheckpointError, MismatchError, UsageError
from paceline.storage.archive import Archive
from paceline.storage.retention import Retention


def net(seed, *, words=6, classes=3, body="encoder"):
    torch.manual_seed(seed)
    encoder = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    encoder(torch.randn(8, 4))  # moves the running statistics
    return nn.ModuleDict({"embed": nn.Embedding(words, 4), body: encoder, "head": nn.Linear(4, classes)})


def tied(seed, words=6):
    model = net(seed, words=words, classes=words)
    model.head.weight = model.embed.weight
    return model


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def assert_same(actual, expected):
    assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def publish(directory, model, step=1):
    return Archive(directory).publish(write(directory, Contents(step, model.state_dict(), {})), Retention())


def saved(kind, model, folder):
    path = folder / "weights[1].bin"  # the kind is told by the contents, and brackets are no pattern
    match kind:
        case "run":
            publish(folder, net(99), 1)
            publish(folder, model, 2)
            return folder
        case "checkpoint":
            return publish(folder, model)
        case "safetensors":
            save_model(model, str(path))
        case "torch":
            torch.save(model.state_dict(), path)
        case "old torch":
            torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False)
    return path


KINDS = ["run", "checkpoint", "safetensors", "torch", "old torch"]


@pytest.fixture
def old(tmp_path):
    """The file of net(0)."""
    return saved("safetensors", net(0), tmp_path)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("build", [net, tied])
def test_each_kind_of_source_loads_into_the_same_parameters(kind, build, tmp_path):
    model = build(1)
    parameters = list(model.parameters())
    WarmStart(saved(kind, build(0), tmp_path)).apply(model)
    assert_same(model.state_dict(), build(0).state_dict())
    assert all(a is b and a.requires_grad for a, b in zip(parameters, model.parameters(), strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_a_source_may_be_in_a_store(kind, tmp_path):
    path, store, root = saved(kind, net(0), tmp_path), fsspec.filesystem("memory"), f"/{secrets.token_hex(4)}"
    for file in tmp_path.rglob("*"):
        if file.is_file():
            store.pipe_file(f"{root}/{file.relative_to(tmp_path)}", file.read_bytes())
    WarmStart(str(path).replace(str(tmp_path), f"memory:/{root}")).apply(model := net(1))
    store.rm(root, recursive=True)
    assert_same(model.state_dict(), net(0).state_dict())


@pytest.mark.parametrize(("which", "seed"), [("latest", 2), (" Best ", 3), (1, 0), ("1", 0)])
def test_any_checkpoint_of_a_run_can_be_chosen(which, seed, tmp_path):
    publish(tmp_path, net(0), 1)
    publish(tmp_path, net(2), 9)
    best.offer(tmp_path, "eval", Contents(5, net(3).state_dict(), {}), {"acc": 0.5}, [0.5], "acc")
    WarmStart(tmp_path, checkpoint=which).apply(model := net(1))
    assert_same(model.state_dict(), net(seed).state_dict())


@pytest.mark.parametrize(
    "choice",
    [
        {"include": r"encoder\..*"},
        {"include": " encoder "},
        {"include": [re.compile(r"encoder\.0"), r"encoder\.1\."]},
        {"exclude": ("embed", "head.*")},
    ],
)
def test_patterns_choose_what_loads_and_the_rest_stays_fresh(choice, tmp_path):
    WarmStart(saved("run", net(0, classes=7), tmp_path), **choice).apply(model := net(1))
    expected = net(1)
    expected.encoder.load_state_dict(net(0, classes=7).encoder.state_dict())
    assert_same(model.state_dict(), expected.state_dict())


def test_a_name_does_not_reach_a_longer_one(tmp_path):
    def build(*names):
        return nn.ModuleDict({name: nn.Linear(2, 2) for name in names})

    source, model = build("a", "fc10", "fc20"), build("fc1", "fc10", "fc2", "fc20")
    fresh = copy.deepcopy(model.fc2)
    WarmStart(saved("torch", source, tmp_path), rename={"fc1": "a"}, exclude="fc2").apply(model)
    expected = nn.ModuleDict({"fc1": source.a, "fc10": source.fc10, "fc2": fresh, "fc20": source.fc20})
    assert_same(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("rename", [{"encoder.": "body."}, {"encoder": "body"}, {"encoder.": "body"}, {"enc": "b"}])
def test_rename_maps_new_prefixes_to_old(rename, tmp_path):
    source = net(0, body="boder" if "enc" in rename else "body")
    WarmStart(saved("torch", source, tmp_path), rename=rename).apply(model := net(1))
    assert_same(model.state_dict(), net(0).state_dict())


def test_the_longest_rename_wins_and_a_training_scripts_dict_can_be_reached(tmp_path):
    path = tmp_path / "last.pt"
    torch.save({"epoch": 3, "model": net(0).state_dict(), "ema": net(2).state_dict()}, path)
    with pytest.raises(MismatchError, match=re.escape("Try rename={'': 'model.'}")):
        WarmStart(path).apply(net(1))
    WarmStart(path, rename={"head.": "ema.head.", "": "model"}).apply(model := net(1))
    expected = net(0)
    expected.head = net(2).head
    assert_same(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_rows_follow_a_changed_vocabulary_through_a_tie(form, tmp_path):
    source, model = tied(0), tied(1, words=4)
    fresh, rows = snapshot(model), form([5, -1, 0, 0])
    WarmStart(saved("safetensors", source, tmp_path), rows={"head.weight": rows, "head.bias": rows}).apply(model)
    for name in ("embed.weight", "head.bias"):
        before = source.state_dict()[name]
        assert torch.equal(model.state_dict()[name], torch.stack([before[5], fresh[name][1], before[0], before[0]]))
    assert model.head.weight is model.embed.weight


def test_a_tie_takes_one_value_and_refuses_two(tmp_path):
    source, model = net(0, classes=6), tied(1)
    path = saved("torch", source, tmp_path)
    with pytest.raises(MismatchError, match=r"ties embed\.weight to head\.weight"):
        WarmStart(path).apply(model)
    report = WarmStart(path, exclude="embed").apply(model)
    assert torch.equal(model.embed.weight, source.head.weight)
    assert report.loaded["embed.weight"] == "head.weight"


def test_a_tie_is_found_under_a_name_that_is_not_included(tmp_path):
    save_file({"embed.weight": (table := torch.randn(6, 4))}, tmp_path / "w")
    WarmStart(tmp_path / "w", include="head").apply(model := tied(1))
    assert torch.equal(model.head.weight, table)


def test_compiled_names_are_the_models_own(tmp_path):
    source, model = net(0), net(1)
    source.encoder = torch.compile(source.encoder, backend="eager")
    WarmStart(saved("torch", source, tmp_path), include=["encoder", "embed"]).apply(
        torch.compile(model, backend="eager")
    )
    assert_same(model.encoder.state_dict(), net(0).encoder.state_dict())


@pytest.mark.parametrize("transpose", [True, r".*\.weight", {"0.weight": (3, 2, 0, 1), "1": [1, 0]}])
def test_kernels_are_transposed_on_request(transpose, tmp_path):
    conv, dense = torch.randn(3, 3, 2, 5), torch.randn(4, 4)
    save_file({"0.weight": conv, "1.weight": dense}, tmp_path / "w")
    model = nn.Sequential(nn.Conv2d(2, 5, 3, bias=False), nn.Linear(4, 4, bias=False))
    with pytest.raises(MismatchError, match="name it in `transpose`"):
        WarmStart(tmp_path / "w").apply(model)
    WarmStart(tmp_path / "w", transpose=transpose).apply(model)
    assert torch.equal(model[0].weight, torch.einsum("hwio->oihw", conv))
    assert torch.equal(model[1].weight, dense.T)


def test_half_precision_is_widened(tmp_path):
    WarmStart(saved("safetensors", net(0).bfloat16(), tmp_path)).apply(model := net(1))
    assert_same(model.state_dict(), net(0).bfloat16().float().state_dict())


def test_it_prints_what_was_loaded_and_what_was_not(tmp_path, capsys):
    save_file({"top.weight": torch.ones(3, 4), "embed.weight": torch.ones(2, 4), "x": torch.ones(1)}, tmp_path / "w")
    rows = {"embed.weight": [0, 1, -1, -1, -1, -1]}
    WarmStart(tmp_path / "w", exclude="encoder", rename={"head": "top"}, rows=rows).apply(net(1))
    heading, loaded, missing, excluded, unused = capsys.readouterr().out.splitlines()
    assert heading == f"warm start from {tmp_path}/w: loaded 2 of 10 tensors"
    assert loaded == "  loaded: embed.weight (2 of 6 rows), head.weight <- top.weight"
    assert missing == "  fresh, not in the source: head.bias"
    assert excluded.startswith("  fresh, not included: encoder.0.weight, ")
    assert unused == "  unused in the source: x"


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ({}, {"include": "decoder"}, "'decoder', which matches nothing in the model.*has embed.weight"),
        ({}, {"exclude": ["head", "hed"]}, "exclude has 'hed'"),
        ({}, {"exclude": ".*"}, "leaves out all"),
        ({"body": "trunk"}, {"include": ["head", "trunk"]}, "include 'trunk' matches.*has .*encoder.0.bias"),
        ({"classes": 5}, {}, r"head.weight: the model has the shape \[5, 4\] and the source \[3, 4\].*`rows`"),
        ({"body": "trunk"}, {"rename": {"encoder": "trunk"}}, "rename of 'encoder' to 'trunk' loads nothing"),
        ({}, {"rename": {"head": "top"}}, "rename of 'head' to 'top' loads nothing"),
        ({}, {"rows": {"embed": [0]}}, "rows has 'embed'.*embed.weight"),
        ({}, {"rows": {"head.bias": [0, 1]}}, "rows has 2 numbers"),
        ({}, {"rows": {"head.bias": [0, 1, 3]}}, "row 3, but the source has 3"),
        ({}, {"transpose": "kernel"}, "transpose has 'kernel'"),
        ({}, {"transpose": "head.weight"}, r"\[4, 3\], once transposed"),
        ({}, {"transpose": {"head.bias": (1, 0)}}, "an order of 1 axes"),
        ({}, {"rename": {"encoder.1.num_batches_tracked": "head.bias"}}, "torch.int64 and the source torch.float32"),
    ],
)
def test_a_mismatch_raises_before_any_weight_changes(old, sizes, options, message):
    model = net(1, **sizes)
    with pytest.raises(MismatchError, match=message):
        WarmStart(old, **options).apply(model)
    assert_same(model.state_dict(), net(1, **sizes).state_dict())


@pytest.mark.parametrize(
    "options",
    [
        {"include": "*.weight"},
        {"include": []},
        {"exclude": 3},
        {"rename": ["a"]},
        {"rename": {"a": None}},
        {"rows": [0, 1]},
        {"rows": {"a": [0.5]}},
        {"rows": {"a": [-2]}},
        {"rows": {"a": "012"}},
        {"transpose": {"a": (1, 1)}},
    ],
)
def test_a_bad_argument_is_refused_by_name_when_it_is_given(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        WarmStart("anywhere", **options)


def test_what_is_not_weights_is_refused(tmp_path, old):
    (tmp_path / "empty").write_bytes(b"")
    (tmp_path / "cut").write_bytes(old.read_bytes()[:-8])
    torch.save(net(0), tmp_path / "whole.pt")
    torch.save([torch.ones(1)], tmp_path / "list.pt")
    for name, message in {
        "absent": "has nothing",
        "": "holds no checkpoint, only cut, empty",
        "empty": "neither a safetensors file",
        "cut": "Cannot read",
        "whole.pt": "only code could restore",
        "list.pt": "holds a list",
    }.items():
        with pytest.raises(CheckpointError, match=message):
            WarmStart(tmp_path / name).apply(net(1))
    with pytest.raises(UsageError, match="not the directory of a run"):
        WarmStart(old, checkpoint="best").apply(net(1))
    with pytest.raises(UsageError, match="no dense values yet"):
        WarmStart(old).apply(nn.ModuleDict({"head": nn.LazyLinear(3)}))


def test_a_damaged_checkpoint_is_refused(tmp_path):
    with open(f"{publish(tmp_path, net(0))}/weights.safetensors", "r+b") as file:
        file.seek(-4, 2)
        file.write(b"\1\2\3\4")
    with pytest.raises(CheckpointError, match="does not match its checksum"):
        WarmStart(tmp_path).apply(net(1))


def test_a_session_starts_warm_at_step_0_and_its_own_checkpoint_wins(old, tmp_path):
    def start():
        model = net(1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return model, paceline.Session(model, optimizer, directory=tmp_path / "run", warm_start=WarmStart(old))

    model, session = start()
    with session:
        assert session.global_step == 0
        assert_same(model.state_dict(), net(0).state_dict())
        session.update(model.head.weight.sum())
    assert_close(model.head.weight, net(0).head.weight - 0.1)
    old.unlink()
    resumed, session = start()
    session.close()
    assert_same(resumed.state_dict(), model.state_dict())
