"""Any flipped bit shows in a step's sample within the stated number of steps."""

import random

import pytest
import torch
from torch import nn

from paceline.protocol.comparison import ROTATION_STEPS
from paceline.step.weight_hasher import WeightHasher
from paceline.tensors import checksums
from paceline.tensors.replica import Replica


def mixed_model():
    torch.manual_seed(0)
    convolution = nn.Conv2d(9, 31, 3).to(memory_format=torch.channels_last)
    model = nn.Sequential(nn.Linear(300, 211), nn.Linear(7, 3).bfloat16(), convolution, nn.Linear(33, 51).double())
    model.scalar, model.empty = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.empty(0, 3))
    return model


def flip(tensor, draw):
    memory = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    memory[draw.choice([0, len(memory) - 1, draw.randrange(len(memory))])] ^= 1 << draw.randrange(8)


def samples(model, steps):
    replica = Replica(model, [])
    hasher = WeightHasher(replica, lambda: {"": range(len(replica.inventory.parameters))})
    return [hasher.begin_step(step) or hasher.take_sample() for step in steps]


@pytest.mark.parametrize("updates_a_batch", [1, 2, 5])
def test_a_flipped_bit_in_any_parameter_shows_within_one_rotation(updates_a_batch):
    draw, steps = random.Random(updates_a_batch), range(37, 38 + ROTATION_STEPS, updates_a_batch)
    clean = samples(mixed_model(), steps)
    assert samples(mixed_model(), steps) == clean
    for name in 3 * [name for name, parameter in mixed_model().named_parameters() if parameter.numel()]:
        flip((model := mixed_model()).get_parameter(name), draw)
        pairs = list(zip(samples(model, steps), clean, strict=True))
        assert all(a.keys() == b.keys() for a, b in pairs)
        assert 1 <= sum(a != b for a, b in pairs) <= 4, name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_checksum_for_a_gpu_changes_with_any_bit(dtype):
    draw, tensor = random.Random(0), torch.randn(40, 25, generator=torch.Generator().manual_seed(0)).to(dtype)
    for _ in range(200):
        before = checksums.on_device(tensor, 0, 1000)
        flip(tensor, draw)
        assert checksums.on_device(tensor, 0, 1000) != before
