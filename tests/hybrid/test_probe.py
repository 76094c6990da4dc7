"""The pass on made-up weights by which a pipeline's stages are chosen."""

import weakref

import torch
from torch import nn

from paceline.hybrid.probe import Origin, Route, probe


class Block(nn.Module):
    """Notes how many earlier blocks' activations are still in memory."""

    def __init__(self, activations):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.note, self.count = activations.append, lambda: sum(each() is not None for each in activations)

    def forward(self, x):
        assert self.count() == 0
        hidden = self.linear(x)
        self.note(weakref.ref(hidden.untyped_storage()))
        return hidden.tanh()


def test_it_frees_each_blocks_activations_and_does_not_mistake_their_memory_for_a_later_tensors():
    activations = []
    model = nn.Sequential(*(Block(activations) for _ in range(12)))
    blocks = dict(model.named_children())
    trace = probe(model, blocks, torch.device("cpu"), lambda: model(torch.ones(2, 8)), lambda _: None)
    assert len(activations) == 12
    for number, call in enumerate(trace.calls):
        of_others = {origin for origin in call.reads if origin.call != number}
        assert of_others == ({Origin(number - 1, Route.OUTPUT)} if number else set())
