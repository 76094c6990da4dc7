"""Real processes at size: eight workers with four servers, and one tensor of more than 2 GiB."""

import gc
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import paceline

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

EXAMPLES, BATCH, EPOCHS = 320, 32, 3
ROWS, WIDTH = 2**19 + 3, 1024
"""In float32, three rows more than 2 GiB."""


def small_parts():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 4)).double()
    inputs = torch.randn(EXAMPLES, 512, dtype=torch.float64)
    return net, torch.optim.SGD(net.parameters(), 0.02, momentum=0.5), inputs, inputs[:, :4].argmax(1)


def train_under_each_strategy():
    outcomes = {}
    for strategy in ("sync", "async"):
        net, optimizer, inputs, targets = small_parts()
        data, used = (inputs, targets, torch.arange(EXAMPLES)), []
        with paceline.Session(net, optimizer, F.cross_entropy, strategy=strategy) as session:
            for x, y, ids in session.batches(data, BATCH, epochs=EPOCHS, shuffle=False):
                if session.step(x, y).applied:
                    used += ids.tolist()
        outcomes[strategy] = net.state_dict(), used, session.placement().parameters
    return outcomes


def test_eight_workers_and_four_servers():
    outcomes = paceline.launch(train_under_each_strategy, workers=8, servers=4, max_restarts=0, lease=60)
    net, optimizer, inputs, targets = small_parts()
    untrained = F.cross_entropy(net(inputs), targets)
    for x, y in list(zip(inputs.split(BATCH), targets.split(BATCH), strict=True)) * EPOCHS:
        optimizer.zero_grad()
        F.cross_entropy(net(x), y).backward()
        optimizer.step()
    assert_close(outcomes[0]["sync"][0], net.state_dict())
    assert {len(outcome["sync"][1]) for outcome in outcomes} == {EXAMPLES * EPOCHS // 8}
    for strategy in ("sync", "async"):
        weights, used, locations = zip(*(outcome[strategy] for outcome in outcomes), strict=True)
        assert_close(weights, [weights[0]] * 8, rtol=0, atol=0)
        assert sorted(example for some in used for example in some) == sorted([*range(EXAMPLES)] * EPOCHS)
        assert {location[:4] for location in locations[0]["0.weight"]} == {"ps 0", "ps 1", "ps 2", "ps 3"}
    net.load_state_dict(outcomes[0]["async"][0])
    assert F.cross_entropy(net(inputs), targets) < untrained


def huge_loss(weight, rows):
    """Small whole numbers keep it exact, and each row's gradient depends on where it is."""
    return (weight @ (torch.arange(WIDTH) % 7 + 1.0) * (rows % 251 + 1.0)).sum()


def assert_is_plain_pytorch(weight, steps):
    """Block by block, which the loss allows, so that no second copy is needed."""
    assert weight.shape == (ROWS, WIDTH) and weight.nbytes > 2**31
    for rows, block in zip(torch.arange(ROWS).split(4096), weight.split(4096), strict=True):
        plain = nn.Parameter(rows.float()[:, None].repeat(1, WIDTH))
        optimizer = torch.optim.SGD([plain], 0.5)
        for _ in range(steps):
            optimizer.zero_grad()
            huge_loss(plain, rows).backward()
            optimizer.step()
        assert torch.equal(block, plain), f"from row {rows[0]}"


def huge_session(is_blank=False, **options):
    net = nn.ParameterDict({"weight": torch.zeros(ROWS, WIDTH)})
    if not is_blank:
        net.weight.data.copy_(torch.arange(ROWS)[:, None])
    return paceline.Session(net, torch.optim.SGD(net.parameters(), 0.5), **options)


def update_on_a_server():
    session = huge_session()
    session.update(huge_loss(session.model.weight, torch.arange(ROWS)))
    assert_is_plain_pytorch(session.model.weight, steps=1)
    locations = session.placement().parameters
    session.abandon()  # Closing would take a snapshot, which is three more copies.
    return locations


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_tensor_over_2_gib_goes_to_a_server_and_back(transport, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")  # Frames go back to the kernel, so it fits in 11 GiB.
    locations = paceline.launch(update_on_a_server, workers=1, servers=1, transport=transport, max_restarts=0, lease=60)
    assert locations == [{"weight": ["ps 0"]}]


def save_and_resume(directory):
    with huge_session(directory=directory) as session:
        session.update(huge_loss(session.model.weight, torch.arange(ROWS)))
    del session
    gc.collect()
    with huge_session(is_blank=True, directory=directory) as session:
        assert_is_plain_pytorch(session.model.weight, steps=1)
        step = session.global_step
        session.abandon()
    return step


def test_a_tensor_over_2_gib_goes_into_a_checkpoint_and_out(tmp_path):
    try:
        assert paceline.launch(save_and_resume, tmp_path / "run", workers=1, max_restarts=0, lease=60) == [1]
    finally:
        shutil.rmtree(tmp_path)
