"""Local-update strategies through a worker's death, and every strategy's accuracy on Fashion-MNIST."""

import os
import runpy
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.testing import assert_close

import paceline

FASHION = Path("/usr/share/datasets/fashion-mnist")
EXAMPLES, EPOCHS = 120, 2


def through_a_death(folder, strategy):
    """Worker 1 dies between two exchanges. Each example has a weight of its own, and all go the same way."""
    net = nn.ParameterDict({"seen": torch.zeros(EXAMPLES, dtype=torch.float64)})
    with paceline.Session(
        net, optim.SGD(net.parameters(), 1.0), strategy=strategy, directory=folder / "run"
    ) as session:
        for numbers in session.batches(torch.arange(EXAMPLES), 4, epochs=EPOCHS):
            session.update(net["seen"][numbers].sum())
            if session.cluster.index == 1 and session.local_step == 2 and not (folder / "killed").exists():
                (folder / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
    return net["seen"].detach(), session.examples


@pytest.mark.parametrize(
    ("strategy", "servers"),
    [
        ("diloco:interval_steps=3", 0),
        pytest.param("average:interval_steps=3", 1, marks=pytest.mark.slow),
        pytest.param("elastic:communication_period=3", 1, marks=pytest.mark.slow),
        pytest.param("agn:communication_period=3", 2, marks=pytest.mark.slow),
    ],
)
def test_the_examples_of_a_dead_workers_local_steps_are_dealt_again(tmp_path, strategy, servers):
    (seen, examples), (other, _) = paceline.launch(through_a_death, tmp_path, strategy, workers=2, servers=servers)
    assert (tmp_path / "killed").exists()
    assert examples == EPOCHS * EXAMPLES
    assert (seen < 0).all()
    assert_close([other, paceline.load_weights(tmp_path / "run")["seen"]], [seen, seen])
    if strategy.startswith("agn"):  # Every period is whole, so each use of an example adds a third.
        assert_close(seen, torch.full_like(seen, -EPOCHS / 3))


# With each, its rate and momentum. What topk holds back comes late, which much momentum would amplify.
STRATEGIES = {
    "sync": (0.05, 0.9),
    "sync:compression=none": (0.25, 0.5),
    "sync:compression=topk=0.01": (0.25, 0.5),
    **{f"sync:compression={name}": (0.05, 0.9) for name in ("zstd", "fp16", "bf16", "int8")},
    "average:interval_steps=20": (0.1, 0.9),
    "diloco:interval_steps=20,outer_momentum=0.6": (0.05, 0.9),
    "elastic:communication_period=4,moving_rate=0.4": (0.1, 0.9),
    "agn:communication_period=2": (0.2, 0.5),
}


def accuracies(load):
    train, (images, labels), found = load(FASHION, "train"), load(FASHION, "t10k"), {}
    for strategy, (rate, momentum) in STRATEGIES.items():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
        optimizer, is_local = optim.SGD(net.parameters(), rate, momentum), not strategy.startswith("sync")
        steps = 6 * 60_000 // 256  # of each worker, whose local batch is its half of a synchronous one
        schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda step, steps=steps: max(1 - step / steps, 0.02))
        with paceline.Session(net, optimizer, F.cross_entropy, strategy=strategy, scheduler=schedule) as session:
            for x, y in session.batches(train, 128 if is_local else 256, epochs=6):
                session.step(x, y)
        found[strategy] = float((net(torch.from_numpy(images)).argmax(1).numpy() == labels).mean())
    return found


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_each_strategy_and_compression_comes_within_a_point_of_sync():
    load = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "digits.py"))["load_idx"]
    found = paceline.launch(accuracies, load, workers=2, servers=1, max_restarts=0)[0]
    print(found)
    sync = max(found["sync"], found["sync:compression=none"])
    assert sync > 0.85
    assert {name: accuracy for name, accuracy in found.items() if accuracy < sync - 0.01} == {}
