"""WarmStart from TensorFlow's checkpoints: the loaded model must compute what TensorFlow's did."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from paceline.checkpoint.warm_start import WarmStart
from paceline.errors import CheckpointError, MismatchError, UsageError

TF1 = Path(__file__).parents[1] / "support" / "data" / "tf1-checkpoint"
EXPECTED = json.loads((TF1 / "expected.json").read_text())


def recorded(name):
    return torch.tensor(EXPECTED["variables"][name]["value"])


def small(words=5, hidden="hidden"):
    return nn.ModuleDict({"embedding": nn.Embedding(words, 3), hidden: nn.Linear(3, 4), "logits": nn.Linear(4, 2)})


def assert_computes_the_recording(model):
    embedding, hidden, logits = model.values()
    x, ids, output = (torch.tensor(EXPECTED["forward"][key]) for key in ("x", "ids", "output"))
    assert_close(logits(hidden(x + embedding(ids)).relu()), output)


@pytest.mark.parametrize("name", ["", "model.ckpt-3", "model.ckpt-3.index", "model.ckpt-3.data-00000-of-00001"])
def test_a_tensorflow_1_checkpoint_gives_tensorflows_outputs(name):
    report = WarmStart(TF1 / name).apply(model := small())
    assert_computes_the_recording(model)
    assert report.unused == ["global_step"]


@pytest.mark.parametrize(
    "rename",
    [{"dense": "hidden"}, {"dense.": "hidden/"}, {"dense.weight": "hidden/kernel:0", "dense.bias": "hidden/bias"}],
)
def test_its_names_can_be_mapped(rename):
    WarmStart(TF1, rename=rename, transpose=["dense.weight"]).apply(model := small(hidden="dense"))
    assert_computes_the_recording(model)


def test_rows_are_taken_across_partitions():
    model = small(words=3)
    fresh, table = model.embedding.weight[1].detach().clone(), recorded("embedding")
    WarmStart(TF1, rows={"embedding.weight": [4, -1, 2]}).apply(model)
    assert torch.equal(model.embedding.weight, torch.stack([table[4], fresh, table[2]]))


def test_only_a_layers_weight_is_transposed_unasked():
    model = nn.ParameterDict({"w": torch.zeros(3, 4)})
    WarmStart(TF1, rename={"w": "hidden/kernel"}).apply(model)
    assert torch.equal(model["w"], recorded("hidden/kernel"))
    with pytest.raises(MismatchError, match=r"hidden\.weight from hidden/kernel"):
        WarmStart(TF1, transpose=False).apply(small())


def test_it_may_be_in_a_store():
    store = fsspec.filesystem("memory")
    store.put(str(TF1), "/tf1", recursive=True)
    WarmStart("memory://tf1").apply(model := small())
    store.rm("/tf1", recursive=True)
    assert_computes_the_recording(model)


def test_a_moved_folder_still_names_its_newest_and_damage_is_found(tmp_path):
    shutil.copytree(TF1, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.ckpt-9.index").write_bytes(b"")
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "/gone/model.ckpt-3"\n')
    WarmStart(tmp_path).apply(model := small())
    assert_computes_the_recording(model)

    (tmp_path / "checkpoint").unlink()
    with pytest.raises(CheckpointError, match=r"model\.ckpt-3, model\.ckpt-9, but no file `checkpoint`"):
        WarmStart(tmp_path).apply(model)
    data = tmp_path / "model.ckpt-3.data-00000-of-00001"
    data.write_bytes(data.read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(CheckpointError, match="Cannot read"):
        WarmStart(tmp_path / "model.ckpt-3").apply(model)
    assert_computes_the_recording(model)


def test_without_tensorflow_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(UsageError, match=r'pip install "\.\[tensorflow\]"'):
        WarmStart(TF1).apply(small())


def test_tensorflow_2_object_paths_and_every_kind_of_kernel(tmp_path):
    import tensorflow as tf

    torch.manual_seed(0)

    def layer(**shapes):
        variables = {name: tf.Variable(torch.rand(shape).numpy() + 0.1) for name, shape in shapes.items()}
        return tf.train.Checkpoint(**variables)

    # Equal sizes, so that a wrong order of axes would still fit.
    old = tf.train.Checkpoint(
        conv=layer(kernel=(3, 3, 3, 3), bias=3),
        norm=layer(gamma=3, beta=3, moving_mean=3, moving_variance=3),
        depthwise=layer(depthwise_kernel=(2, 2, 3, 2)),
        up=layer(kernel=(2, 2, 6, 6)),
        dense=layer(kernel=(6, 6)),
        scale=tf.Variable(1.5, dtype=tf.bfloat16),
    )
    tf.train.Checkpoint(net=old).save(str(tmp_path / "ckpt"))
    images = torch.rand(2, 6, 6, 3)
    y = tf.nn.conv2d(images.numpy(), old.conv.kernel, 1, "VALID") + old.conv.bias
    y = tf.nn.batch_normalization(
        y, old.norm.moving_mean, old.norm.moving_variance, old.norm.beta, old.norm.gamma, 1e-5
    )
    y = tf.nn.depthwise_conv2d(y, old.depthwise.depthwise_kernel, [1] * 4, "VALID")
    y = tf.nn.conv2d_transpose(y, old.up.kernel, [2, 4, 4, 6], 1, "VALID")
    expected = torch.from_numpy((y @ old.dense.kernel).numpy()) * 1.5

    model = nn.Module()
    model.conv, model.norm = nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3).eval()
    model.depthwise, model.up = nn.Conv2d(3, 6, 2, groups=3, bias=False), nn.ConvTranspose2d(6, 6, 2, bias=False)
    model.dense, model.scale = nn.Linear(6, 6, bias=False), nn.Parameter(torch.zeros(()))
    report = WarmStart(tmp_path, rename={"": "net/", "scale": "net/scale/.ATTRIBUTES/VARIABLE_VALUE"}).apply(model)
    z = model.up(model.depthwise(model.norm(model.conv(images.permute(0, 3, 1, 2)))))
    assert_close(model.dense(z.permute(0, 2, 3, 1)) * model.scale, expected, rtol=1e-4, atol=0)
    assert (report.missing, report.unused) == (["norm.num_batches_tracked"], ["save_counter"])


WRITE_KERAS = """
import sys, json, keras, numpy as np, tensorflow as tf
model = keras.Sequential([keras.Input((3,), dtype="int32"), keras.layers.Embedding(5, 4), keras.layers.Dense(4)])
tf.train.Checkpoint(table=model.layers[0], dense=model.layers[1]).save(sys.argv[1] + "/ckpt")
module = tf.Module()
module.table, module.dense = model.layers
tf.saved_model.save(module, sys.argv[1] + "/saved")
print(json.dumps(model(np.array([[4, 0, 2]])).numpy().tolist()))
"""


@pytest.mark.slow
def test_keras_layers_in_a_checkpoint_and_in_a_saved_model(tmp_path):
    command, environ = [sys.executable, "-c", WRITE_KERAS, tmp_path], os.environ | {"KERAS_BACKEND": "tensorflow"}
    output = subprocess.run(command, env=environ, stdout=subprocess.PIPE, check=True, timeout=200).stdout
    for path in (tmp_path, tmp_path / "saved"):
        WarmStart(path).apply(model := nn.ModuleDict({"table": nn.Embedding(5, 4), "dense": nn.Linear(4, 4)}))
        assert_close(model.dense(model.table(torch.tensor([[4, 0, 2]]))), torch.tensor(json.loads(output)))
