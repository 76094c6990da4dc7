"""An Estimator's whole life with an embedding table."""

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn, optim

import paceline

ROWS, RATE = 40, 0.1
GENERATOR = torch.Generator().manual_seed(1)
DATA = (torch.randint(ROWS, (48, 3), generator=GENERATOR), torch.randn(48, 1, generator=GENERATOR) + 3)


def model(layers, rows, **options):
    torch.manual_seed(0)
    return nn.Sequential(layers.EmbeddingBag(rows, 4, **options), nn.Linear(4, 1))


def estimate(size, worker, strategy=None):
    """The validation targets are the opposite of the training's, so the first evaluation is the best."""
    rows, valid, run = ROWS if size == "small" else 2_000_000_000, (DATA[0], -DATA[1]), worker.folder / "run"

    def model_fn(_):
        net = model(paceline, rows)
        return {"model": net, "optimizer": optim.SGD(net.parameters(), RATE), "loss": F.mse_loss}

    def outputs(source, **options):
        batches = list(source.predict(DATA[0], 16, single_examples=False, **options))
        return torch.cat([torch.as_tensor(batch) for batch in batches]) if batches else None

    with paceline.Session(model(paceline, rows)) as session:
        result = {"first": {name: value[:ROWS] for name, value in session.state_dict().items()}}
    estimator = paceline.Estimator(model_fn, run, strategy=strategy)
    estimator.train_and_evaluate(DATA, valid, 8, every_steps=2, shuffle=False, hooks=[paceline.hooks.KeepBest()])
    result["best loss"] = estimator.evaluate(valid, 16, checkpoint="best")["loss"]
    result |= {"best outputs": outputs(estimator, checkpoint="best"), "outputs": outputs(estimator)}
    result["exported"] = load_file(estimator.export(worker.folder / "out", tables=size == "small"))
    net, start = model(paceline, rows + 5), paceline.WarmStart(run, checkpoint="best")
    with paceline.Session(net, optim.SGD(net.parameters(), RATE), warm_start=start, seed=3) as session:
        result["warm outputs"] = outputs(session)
    return result
