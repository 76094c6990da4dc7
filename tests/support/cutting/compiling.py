"""Trains models whose blocks are compiled, with a backend that counts its graphs and their runs."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.debugging import aot_eager

import paceline
from cutting.in_turn import BATCH, prepared


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(6), nn.Sequential(nn.Linear(6, 9), nn.GELU(), nn.Linear(9, 6))

    def forward(self, x):
        return x + self.mlp(self.norm(x)).tanh()


class Stack(nn.Module):
    """Four like blocks, which one graph can serve."""

    block = Block

    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.ModuleList(self.block() for _ in range(4)), nn.Linear(6, 6)

    def forward(self, x, y):
        x = x.detach().requires_grad_()  # So that the first block's graph is that of the others.
        for layer in self.layers:
            x = layer(x)
        return F.mse_loss(self.head(x), y)


class Hooked(Stack):
    """Hooks change the output of a block, and keep a term of the loss from inside another."""

    def __init__(self):
        super().__init__()
        self.terms = []
        self.layers[1].register_forward_hook(lambda module, inputs, output: output * 0.5)
        self.layers[0].norm.register_forward_hook(lambda module, inputs, output: self.terms.append(output[:, 0].mean()))

    def forward(self, x, y):
        return super().forward(x, y) + self.terms.pop()


class Wide(nn.Module):
    """The output of its last layer, if that is split, stays so and goes into the next block."""

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(9, 4), nn.Linear(4, 9)

    def forward(self, x):
        return F.gelu(self.up(self.down(x * x.sigmoid()).sin())) * 2


class Widening(Stack):
    block = Wide

    def forward(self, x, y):
        x = F.pad(x, (0, 3))
        for layer in self.layers:
            x = layer(x)
        return F.mse_loss(self.head(x[:, :6]), y)


class Borrowing(Stack):
    """Each block also reads a weight of the head, and the compiler cannot put it in one graph."""

    class block(Block):
        def forward(self, x):
            x = super().forward(x)
            torch._dynamo.graph_break()
            return F.linear(x, self.others[0].weight) + self.norm.bias

    def __init__(self):
        super().__init__()
        for layer in self.layers:
            layer.others = [self.head]


@dataclass(eq=False)
class Counting:
    """A backend. For each graph it has the names of the operations, and how often it ran."""

    graphs: list = field(default_factory=list)
    runs: int = 0

    def __call__(self, graph, inputs):
        self.graphs.append({getattr(node.target, "__name__", node.target) for node in graph.graph.nodes})
        compiled = aot_eager(graph, inputs)

        def run(*arguments):
            self.runs += 1
            return compiled(*arguments)

        return run


def compile_blocks(model, way, **options):
    for number, block in enumerate(model.layers):
        if way == "in place":
            block.compile(**options)
        elif way == "forward":
            block.forward = torch.compile(block.forward, **options)
        else:
            model.layers[number] = torch.compile(block, **options)


def in_session(worker, build, strategy, way, fullgraph=False, backend=None, **options):
    """The first three batches have one shape, and the fourth another."""
    torch.compiler.reset()
    model, optimizer, data = prepared(build)
    counting, losses, counts = Counting(), [], []
    compile_blocks(model, way, backend=backend or counting, fullgraph=fullgraph)
    directory = worker.folder / "run"
    with paceline.Session(model, optimizer, strategy=strategy, directory=directory, **options) as session:
        for batch in session.batches(data, BATCH, shuffle=False):
            step = session.step(tuple(batch))
            losses += [step.loss] * step.applied
            counts.append((len(counting.graphs), counting.runs))
    runs = counting.runs
    model.layers[3](torch.ones(2, 9 if build is Widening else 6).double())
    return {
        "weights": {name.replace("_orig_mod.", ""): value.clone() for name, value in model.state_dict().items()},
        "saved": {name: value.clone() for name, value in paceline.load_weights(directory).items()},
        "losses": losses,
        "counts": counts,
        "graphs": counting.graphs,
        "stays compiled": counting.runs > runs,
    }


def refusal(worker, strategy, way, **options):
    torch.compiler.reset()
    model, optimizer, data = prepared(Stack)
    model.compile(backend="eager") if way == "whole" else compile_blocks(model, way, backend="eager", **options)
    try:
        with paceline.Session(model, optimizer, strategy=strategy) as session:
            session.step(tuple(part[worker.index :: 2] for part in data))
    except paceline.UsageError as error:
        return str(error)
    return "It ran."
