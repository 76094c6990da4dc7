"""Small models and data in float64, each with one trait that sharing could get wrong."""

import torch
import torch.nn.functional as F
from torch import nn

EXAMPLES = 23
"""Batches of 10, 10 and 3: uneven on three workers, and the last is one worker's alone."""
WORDS = 12


def _generator():
    return torch.Generator().manual_seed(1)


def points(count=EXAMPLES, shape=(4,), dtype=torch.float64):
    generator = _generator()
    return tuple(torch.randn(count, *each, generator=generator, dtype=dtype) for each in (shape, (3,)))


def labelled(count=EXAMPLES):
    inputs, targets = points(count)
    return inputs, targets.argmax(1)


def sentences(count=EXAMPLES):
    """Words, and labels that are masked beyond each sentence's length."""
    generator = _generator()
    words, labels = torch.randint(WORDS, (2, count, 5), generator=generator)
    lengths = torch.randint(1, 6, (count, 1), generator=generator)
    return words, labels.masked_fill(torch.arange(5) >= lengths, -100)


def token_loss(outputs, labels):
    return F.cross_entropy(outputs.flatten(0, 1), labels.flatten()), (labels != -100).sum()


def mlp(bias=True):
    """The first weight is large enough to be cut across two servers."""
    return nn.Sequential(nn.Linear(4, 9, bias), nn.Tanh(), nn.Linear(9, 3, bias)).double()


def normalized(kind):
    return nn.Sequential(nn.Linear(4, 9, bias=False), kind(9), nn.Tanh(), nn.Linear(9, 3)).double()


def convolution(norm=nn.Identity):
    layers = nn.Conv2d(3, 6, 2, bias=False), norm(6), nn.Tanh(), nn.Flatten(), nn.Linear(24, 3)
    return nn.Sequential(*layers).double().to(memory_format=torch.channels_last)


def language(tied=False, **options):
    model = nn.Sequential(nn.Embedding(WORDS, 16, **options), nn.Tanh(), nn.Linear(16, WORDS)).double()
    if tied:
        model[2].weight = model[0].weight
    return model


class Branches(nn.Module):
    """Only examples whose first input exceeds 1 take `rare`, and none takes `never`."""

    def __init__(self):
        super().__init__()
        self.always, self.rare, self.never = (nn.Linear(4, 3).double() for _ in range(3))

    def forward(self, inputs):
        outputs, chosen = self.always(inputs), inputs[:, :1] > 1
        return outputs + chosen * self.rare(inputs) if chosen.any() else outputs


def rarely_large():
    """In order, one slice of the first batch takes the branch, nobody in the second, and the third does."""
    inputs, targets = points()
    inputs[:, 0].clamp_(max=0.5)
    inputs[[8, 21], 0] = 2
    return inputs, targets


class SparseOrDense(nn.Module):
    """The table's gradient is dense where a slice takes the branch, and sparse elsewhere."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(WORDS, 3, sparse=True).double()

    def forward(self, inputs):
        outputs, chosen = self.table((inputs[:, 1].abs() * 5).long() % WORDS), inputs[:, :1] > 1
        return outputs + chosen * self.table.weight.mean(0) if chosen.any() else outputs


class OddShapes(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.scalar = nn.Parameter(torch.tensor(0.7, dtype=torch.float64))
        self.empty = nn.Parameter(torch.empty(0, 3, dtype=torch.float64))
        self.one_row = nn.Parameter(torch.randn(1, 200, dtype=torch.float64))
        self.transposed = nn.Parameter(torch.randn(3, 4, dtype=torch.float64).T)

    def forward(self, inputs):
        return self.body(inputs) * self.scalar + self.empty.sum(0) + self.one_row.mean() + inputs @ self.transposed


class MixedTypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(4, 5).double(), nn.Linear(5, 3)
        self.phase = nn.Parameter(torch.randn(3, dtype=torch.complex128))
        self.frozen = nn.Parameter(torch.randn(3).bfloat16(), requires_grad=False)

    def forward(self, inputs):
        return self.narrow(self.wide(inputs).float()).double() * self.phase.abs() + self.frozen


class Counting(nn.Module):
    """Buffers that are not floats: a large counter, a flag and a fixed permutation."""

    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.register_buffer("calls", torch.tensor(2**60))
        self.register_buffer("odd", torch.tensor(True))
        self.register_buffer("order", torch.randperm(4))

    def forward(self, inputs):
        self.calls += 1
        self.odd = ~self.odd
        return self.body(inputs[:, self.order]) * (1 + self.calls % 3) + self.odd


class Steep(nn.Module):
    """Its loss is its output. The gradient is the mean input, which is near the largest float16."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4, dtype=torch.float16))

    def forward(self, inputs):
        return (inputs * self.weight.float()).sum(1)
