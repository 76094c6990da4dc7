"""An entry for each Python block. Its function runs it in an empty folder, and checks what the page says of it."""

from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

import paceline
import paceline.cli
from frameworks import common
from manual.entries import cannot_run, runs
from manual.pages import find
from manual.runners import INPUTS, LABELS, Net, Python, accuracy

cannot_run("from-ddp.md", "dist.init_process_group", "It is DDP's script, and needs four GPUs.")
cannot_run("tensorflow.md", "tf.train.Server", "It is TensorFlow's script, and needs version 1.15.")
cannot_run("frameworks.md", "--adopt", "tests/adapters/ runs it for each framework.")
cannot_run("clusters.md", "node-a:2222", "It is one task of a job on four other hosts.")


def trained(directory, model=None):
    """A model that has taken a few steps in a run."""
    model = model or Net()
    with paceline.Session(model, torch.optim.SGD(model.parameters(), 0.5), F.cross_entropy, directory=directory) as s:
        for batch in s.batches((INPUTS, LABELS), 200):
            s.step(*batch)
    return model


@runs("README.md", "session.update(loss)")
def the_loop(python):
    try:
        python()
    finally:
        python["session"].close()
    assert python["session"].global_step == 30 and accuracy(python.model) > 0.9
    assert_close(paceline.load_weights("runs/net"), dict(python.model.state_dict()))


@runs("README.md", "import Trainer")
def the_one_line(python):
    assert python()["Trainer"] is paceline.transformers.Trainer


@runs("own-loop.md", "optimizer.step()")
def an_own_loop(python):
    before = F.cross_entropy(python.model(INPUTS), LABELS)
    assert python()["scheduler"].last_epoch == python["session"].global_step == 30
    assert F.cross_entropy(python.model(INPUTS), LABELS) < before / 2


@runs("own-loop.md", "session.gather")
def a_contrastive_loss(python):
    assert python()["session"].global_step == 3


@runs("transformers.md", "trainer.train()")
def the_trainer(python):
    model = common.model()
    python(model=model, texts=common.texts(), collate=common.collate)
    assert python["trainer"].state.global_step == 22
    assert_close(type(model).from_pretrained("runs/tuned").state_dict(), model.state_dict())


@runs("accelerate.md", "accelerator.prepare")
def a_loop_for_accelerate(python):
    assert python()["accelerator"].global_step == 30 and accuracy(python.model) > 0.9


@runs("lightning.md", "trainer.fit")
def a_lightning_module(python):
    from frameworks.with_lightning import Writer

    loader = torch.utils.data.DataLoader(common.texts(), 21, collate_fn=common.collate)
    python(module=Writer(common.nothing, 0.0), loader=loader)
    assert python["trainer"].global_step == 20
    assert_close(paceline.load_weights("runs/net/paceline"), dict(python["module"].state_dict()))


@runs("session.md", "import paceline")
def a_whole_script(python, capsys):
    steps = python(bare=True)["session"].global_step
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if line.startswith("epoch")]
    assert len(losses) == 10 and losses[-1] < losses[0] / 2
    assert python(bare=True)["session"].global_step == steps and "epoch" not in capsys.readouterr().out


@runs("session.md", "paceline.State")
def early_stopping_in_a_state(python):
    names = python(train=(INPUTS, LABELS), valid=(INPUTS, LABELS))
    assert names["progress"].bad_epochs == 2 and 2 < names["epoch"] < 99


@runs("session.md", "def token_loss")
def a_loss_with_its_weight(python):
    assert python()["token_loss"](SimpleNamespace(loss=0.5), torch.tensor([[1, 2, -100, 3]])) == (0.5, 2)


@runs("data.md", "session.batches((images, labels), 256)")
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def arrays_and_a_loader(python):
    with paceline.Session(python.model, python.optimizer, F.cross_entropy) as session:
        python(session=session)
    assert session.examples == 2 * len(INPUTS)


@runs("data.md", "LengthBuckets")
def a_batch_sampler(python):
    def buckets(lengths, max_tokens):
        return [[0, 1, 2], [4, 3]]

    model = nn.Linear(2, 1)
    with paceline.Session(model, torch.optim.SGD(model.parameters(), 0.1), lambda out, _: out.mean()) as session:
        python(session=session, texts=list(torch.ones(5, 2)), lengths=[2] * 5, LengthBuckets=buckets, pad=torch.stack)
    assert (session.global_step, session.examples) == (6, 15)


@runs("data.md", "streaming=True")
def a_stream(python):
    import pyarrow.parquet
    from datasets import IterableDataset

    def load_dataset(builder, data_files, split, streaming):  # The real one reports to its hub.
        return IterableDataset.from_parquet(data_files, cache_dir="cache")

    def pad(rows):
        return torch.tensor([row["ids"] for row in rows])

    Path("texts").mkdir()
    for number in range(2):
        pyarrow.parquet.write_table(pyarrow.table({"text": ["ab"] * 100}), f"texts/{number}.parquet")
    model = nn.Embedding(128, 2)
    with paceline.Session(model, torch.optim.SGD(model.parameters(), 0.1), lambda out, _: out.mean()) as session:
        python(
            session=session, load_dataset=load_dataset, pad=pad, tokenize=lambda row: {"ids": [*row["text"].encode()]}
        )
    assert (session.global_step, session.examples) == (4, 200)


@runs("data.md", "class Clicks")
def jagged_columns(python):
    import pyarrow.parquet

    Path("logs").mkdir()
    columns = {"items": [[7, 8], [], [9]], "seconds": [[0.5, 2.0], [], [1.0]], "words": [["a"], ["b", "c"], []]}
    pyarrow.parquet.write_table(pyarrow.table(columns | {"click": [1.0, 0.0, 1.0]}), "logs/0.parquet")
    assert python(pyarrow=pyarrow)["session"].examples == 3


@runs("data.md", "for items, clicks in")
def files(python):
    import pyarrow.parquet

    Path("logs").mkdir()
    for number in range(2):
        table = pyarrow.table({"item": np.arange(5000) % 7, "click": np.arange(5000) % 2})
        pyarrow.parquet.write_table(table, f"logs/{number}.parquet")
    model = nn.Embedding(7, 2)
    with paceline.Session(model, torch.optim.SGD(model.parameters(), 0.1), F.cross_entropy) as session:
        python(session=session, pyarrow=pyarrow)
    assert session.examples == 10_000


@runs("data.md", "runs/daily")
def two_days(python):
    names = python(data_of=lambda day: (INPUTS + int(day[-1]), LABELS))
    assert names["session"].examples == 2 * len(INPUTS)


@runs("embeddings.md", "EmbeddingBag(2_000_000_000")
def a_huge_table(python):
    ids = torch.tensor([[7, 1_999_999_999], [7, 8]])
    python(data=(ids, torch.ones(2, 1)))
    assert python["session"].global_step == 1 and paceline.load_weights("runs/net")["0.weight"].touched == 3


@runs("embeddings.md", "rows.pieces()")
def reading_rows(python, capsys):
    a_huge_table(Python(find("embeddings.md", "EmbeddingBag(2_000_000_000")))
    assert sorted(python()["piece"].ids.tolist()) == [7, 8, 1_999_999_999]
    assert "1999999999" in capsys.readouterr().out


@runs("embeddings.md", "hash_ids(")
def open_ids(python):
    assert python()["users"](python["ids"]).shape == (2, 32) and not python["users"](python["ids"]).any()


@runs("embeddings.md", "paceline.Follower(")
def following_a_run(python):
    trained, ids = nn.Sequential(paceline.Embedding(None, 4)), paceline.hash_ids(["a", "b", "c"])
    with paceline.Session(trained, torch.optim.SGD(trained.parameters(), 0.1), directory="runs/net") as session:
        session.update(trained(ids).sum())
    python(net=nn.Sequential(paceline.Embedding(None, 4)), ids=ids)
    assert python["step"] == 1 and torch.equal(python["scores"], trained.state_dict()["0.weight"][ids])


@runs("embeddings.md", "def look_up")
def serving_without_paceline(python):
    net = nn.Sequential(paceline.Embedding(None, 4))
    ids = torch.tensor([7, 2**62 + 1, 2**62 + 2, 2**63 + 5, 2**62 + 3, 2**63 - 1], dtype=torch.uint64)
    with paceline.Session(net, torch.optim.SGD(net.parameters(), 0.1), directory="runs/net") as session:
        for _ in range(2):
            session.update(net(ids[:4]).sum())
    paceline.cli.app(["export", "runs/net", "net.safetensors", "--sparse"], standalone_mode=False)
    with torch.no_grad():
        assert (python(bare=True)["look_up"](ids.numpy()) == net(ids).numpy()).all() and net(ids[:4]).all()


class SurfaceError(MeanMetric):
    def update(self, outputs, targets):
        super().update(F.cross_entropy(outputs, targets, reduction="none"))


@runs("estimator.md", "def model_fn")
def an_estimator(python):
    rows, shorter = [], {"50_000": "30", "2_000": "10"}
    python(shorter, Segmenter=Net, Dice=lambda: MulticlassF1Score(3), SurfaceError=SurfaceError, write=rows.append)
    assert python["scores"].keys() == {"loss", "dice", "error", "global_step"}
    (best := Net(32)).load_state_dict(safetensors.torch.load_file("seg.safetensors"))
    assert_close(torch.stack(rows), best(INPUTS).detach())


@runs("from-ddp.md", "paceline.Session")
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def after_ddp(python):
    python({"epochs(10)": "epochs(1)"})
    assert_close(dict(torch.load("net.pt")), paceline.load_weights("runs/net"))


@runs("hooks.md", "hooks = [")
def hooks(python, capsys):
    python({"every_steps=500": "every_steps=5"}, metrics={"accuracy": MulticlassAccuracy(3)})
    assert "eval: loss" in capsys.readouterr().out
    assert {"best", "summaries"} <= {path.name for path in Path("runs/net").iterdir()}


@runs("hooks.md", "values={")
def own_values(python, capsys):
    python.model.temperature = 0.25
    with paceline.Session(python.model, python.optimizer, F.cross_entropy, hooks=[python()["log"]]) as session:
        session.step(INPUTS, LABELS)
    assert "temperature 0.25" in capsys.readouterr().out


@runs("keras.md", "load_digits")
def keras_fit(python, keras):
    losses = python({"epochs=10": "epochs=2"}, bare=True)["history"].history["val_loss"]
    assert losses[1] < losses[0]
    assert_close(keras.models.load_model("digits.keras").get_weights(), python["model"].get_weights())


@runs("keras.md", "local_data=True")
def keras_on_own_data(python, keras):
    net = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    net.compile(keras.optimizers.SGD(0.1), "mse")
    assert python({"50_000": "50"}, net=net, rng=np.random.default_rng(0))["job"].global_step == 50
    assert [weight.item() for weight in net.get_weights()] == pytest.approx([3, -1], abs=0.02)


@runs("keras.md", "paceline.keras.Embedding(2")
def keras_table(python, keras):
    ids = np.random.default_rng(0).integers(1, 2_000_000_000, (8, 20))
    python(keras=keras, ids=ids, ratings=np.ones((8, 1)))
    losses = python["net"].history.history["loss"]
    assert losses[-1] < losses[0] and python["items"].rows.touched == ids.size


@runs("predicting.md", "only the chief gets rows")
def predicting(python):
    model, rows = trained("runs/net"), []
    python(write=rows.append)
    assert_close(torch.stack(rows), model(INPUTS).detach())


@runs("predicting.md", "read_predictions")
def reading_predictions(python):
    model, rows = trained("runs/net"), []
    with paceline.Session(python.model, directory="runs/net") as session:
        python(session=session, write=rows.append)
    assert_close(torch.stack(rows), model(INPUTS).detach())


@runs("storage.md", "session.store")
def writing_to_the_store(python):
    with paceline.Session(python.model, python.optimizer, directory="runs/net") as session:
        python(session=session, fsspec=fsspec, text="a sample")
    assert Path("runs/net/samples.txt").read_text() == "a sample"


@runs("tensorflow.md", "paceline.Session(")
def after_tensorflow(python):
    assert python({"10_000": "20"}, next_batch=lambda: (INPUTS, LABELS))["session"].global_step == 20


@runs("warm-start.md", "runs/pre")
def a_warm_start(python):
    before, head = trained("runs/pre"), python.model.head.weight.clone()
    python()["session"].close()
    assert_close([python.model.encoder.weight, python.model.head.weight], [before.encoder.weight, head])


@runs("warm-start.md", "last.pt")
def renaming_and_new_words(python):
    def language_model(words):
        return nn.Sequential(OrderedDict(embed=nn.Embedding(words, 4), head=nn.Linear(4, words)))

    torch.save({"model": (saved := Net()).state_dict(), "optimizer": python.optimizer.state_dict()}, "last.pt")
    old, new = language_model(3), language_model(2)
    paceline.Session(old, torch.optim.SGD(old.parameters(), 0.1), directory="runs/lm").close()
    fresh = new.embed.weight[1].clone()
    python(old_words=["a", "b", "c"], new_words=["c", "d"])
    python["nested"].apply(python.model)
    python["new_vocabulary"].apply(new)
    assert_close(python.model.state_dict(), saved.state_dict())
    assert_close(new.embed.weight, torch.stack([old.embed.weight[2], fresh]))


@runs("checkpoint-format.md", "def initial")
def the_rule_for_initial_rows(python):
    """`test_table_weights.py` compares its values with a table's."""
    values = [python(bare=True)["initial"](1, 2.0, row, 0) for row in range(200)]
    assert np.std(values) == pytest.approx(2, abs=0.4)


@runs("checkpoint-format.md", "def read_weights")
def reading_with_safetensors_alone(python):
    """`test_pieces.py` gives it a checkpoint in pieces."""
    safetensors.torch.save_file(saved := Net().state_dict(), "weights.safetensors", {"format": "pt"})
    assert_close(python(bare=True)["read_weights"]("."), dict(saved))


@runs("clusters.md", "cluster.serve()")
def a_worker_does_not_serve(python):
    assert python()["cluster"].role == "worker"


@runs("warm-start.md", "safetensors.torch.load_file")
def loading_an_export(python):
    safetensors.torch.save_file((saved := Net()).state_dict(), "net.safetensors")
    python(safetensors=safetensors)
    assert_close(python.model.state_dict(), saved.state_dict())


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.mlp = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))

    def forward(self, inputs):
        return inputs + self.mlp(self.attn(inputs))


def stack():
    torch.manual_seed(0)
    return nn.Sequential(Layer(), Layer(), nn.Linear(4, 3))


def one_hybrid_step(python):
    model = stack()
    python(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), train=(INPUTS[:64], LABELS[:64]))
    return model.state_dict()


def one_plain_step():
    model = stack()
    F.cross_entropy(model(INPUTS[:64]), LABELS[:64]).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return model.state_dict()


@runs("hybrid.md", "plan = ")
def hybrid_alone(python):
    assert_close(one_hybrid_step(python), one_plain_step())


@runs("hybrid.md", "plan = ", slow=True)
def hybrid_on_four_workers(entry):
    block = entry.block
    for weights in paceline.launch(lambda: one_hybrid_step(Python(block)), workers=4, max_restarts=0):
        assert_close(weights, one_plain_step())


@runs("hybrid.md", 'torch.device("meta")')
def built_on_the_meta_device(python):
    with python(build=stack)["session"] as session:
        assert session.step(INPUTS, LABELS).applied
    assert all(weight.isfinite().all() for weight in paceline.load_weights("runs/meta").values())


@runs("notebooks.md", "paceline.launch", slow=True)
def in_a_notebook(python):
    assert type(python(bare=True)["model"]) is python["Net"]
    assert python["model"].weight.tolist() == pytest.approx([1, -2, 0.25], abs=1)


@runs("running.md", "paceline.launch", slow=True)
def launching(python):
    weights = python()["weights"]
    assert (weights["weight"].sum() + weights["bias"]).item() == pytest.approx(1, abs=0.1)
