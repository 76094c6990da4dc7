"""Cuts layers across a group of workers, each of which keeps its own examples.

A split layer computes its part of the output for the whole group's examples, and all else runs
on a worker's own. So no work is done twice, and the code between the layers needs no change.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.errors import UsageError
from paceline.hybrid import experts
from paceline.hybrid.columns import Columns, LocalColumns, gathered, local_columns
from paceline.hybrid.compiled import refusing_fullgraph
from paceline.hybrid.exchanges import Peers, starts, widths
from paceline.hybrid.guards import piece
from paceline.hybrid.modules import Named, Overrides, compiled_parts
from paceline.tensors.naming import own_name


@dataclass
class Splits:
    """How the layers named in `split` are cut, and the changes that make them run that way. `Layout` holds it."""

    axes: dict[Tensor, int] = field(default_factory=dict)
    """The axis along which a parameter is cut."""
    owners: dict[Tensor, int] = field(default_factory=dict)
    """The one part that has an expert's parameter."""
    changes: dict[nn.Module, Callable[[Peers, Overrides], object]] = field(default_factory=dict)
    whole: set[str] = field(default_factory=set)
    """Modules that have to stay on one stage."""

    def apply(self, model: nn.Module, peers: Peers, overrides: Overrides) -> None:
        """Replaces the forward passes of the split layers, until `overrides` is undone."""
        names = {module: name for name, module in model.named_modules()}
        for module, change in self.changes.items():
            change(replace(peers, layer=own_name(f"{names[module]}.")[:-1]), overrides)
        for name, module in compiled_parts(model).items():
            if not self.changes.keys().isdisjoint(module.modules()):
                overrides.wrap(module, partial(refusing_fullgraph, name))


def plan(model: nn.Module, chosen: Named, parts: int) -> Splits:
    """Decides how to cut the linear layers, embeddings, attention and experts inside `chosen`. It changes nothing."""
    splits = Splits()
    done = set[nn.Module]()
    users: dict[Tensor, Named] = {}
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            users.setdefault(parameter, {})[name] = module

    def visit(name: str, module: nn.Module) -> None:
        if module in done:
            return
        if _cut_experts(splits, model, name, module, parts) or _cut_attention(splits, module, parts):
            done.update(module.modules())
        elif _is_linear(module) or _is_embedding(module):
            layers_of_weight = users.get(module.weight, {name: module})  # type: ignore[arg-type]
            tied = [layer for layer in layers_of_weight.values() if _is_linear(layer) or _is_embedding(layer)]
            if _cut_layers(splits, tied, parts):
                done.update(tied)
        else:
            for child_name, child in module.named_children():
                visit(f"{name}.{child_name}", child)

    for name, module in chosen.items():
        visit(name, module)
        if done.isdisjoint(module.modules()):
            raise UsageError(
                f"{name} ({type(module).__name__}) cannot be split {parts} ways: it has no linear layer, embedding, "
                f"attention or `experts` of that size. Leave it out of `split`; `shard` and `stages` take any module."
            )
    return splits


def _is_linear(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward or _is_transposed(module)


def _is_transposed(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [in, out]."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def _is_embedding(module: nn.Module) -> bool:
    is_plain = isinstance(module, nn.Embedding) and module.max_norm is None and not module.scale_grad_by_freq
    return is_plain and type(module).forward is nn.Embedding.forward


def _cut_layers(splits: Splits, layers: list[nn.Module], parts: int) -> bool:
    """Cuts the layers that share one weight along its longer axis, or by rows if one is an embedding."""
    weight: Any = layers[0].weight
    if not isinstance(weight, nn.Parameter):
        return False
    outputs = int(_is_transposed(layers[0]))
    axis = 0 if any(map(_is_embedding, layers)) else outputs ^ (weight.size(1 - outputs) > weight.size(outputs))
    if weight.size(axis) < parts:
        return False
    splits.axes[weight] = axis
    sizes = widths(weight.size(axis), parts)
    for layer in layers:
        if _is_embedding(layer):
            forward = _look_up
        elif axis == int(_is_transposed(layer)):
            forward = _by_columns
            splits.axes |= {bias: 0 for bias in [layer.bias] if isinstance(bias, Tensor)}
        else:
            forward = _by_rows
        splits.changes[layer] = partial(_replace, layer, forward, sizes)
    return True


def _replace(
    layer: nn.Module, forward: Callable[..., Any], sizes: list[int], peers: Peers, overrides: Overrides
) -> None:
    overrides.replace(layer, partial(forward, layer, peers, sizes))


def _weight(layer: Any) -> Any:
    return piece(layer.weight).t() if _is_transposed(layer) else piece(layer.weight)


def _by_columns(layer: Any, peers: Peers, sizes: list[int], input: Tensor) -> Tensor:
    input = gathered(input)
    own, counts = peers.counted(input.reshape(-1, input.size(-1)))
    block = F.linear(peers.gather(own, counts), _weight(layer), piece(layer.bias))
    rows = torch.arange(len(own), device=own.device).view(input.shape[:-1])
    return Columns.of(LocalColumns(peers, block, counts, sizes, rows))


def _by_rows(layer: Any, peers: Peers, sizes: list[int], input: Tensor) -> Tensor:
    local = local_columns(input)
    if local and local.is_whole and local.columns == sizes:
        block, counts = local.block, local.counts
    else:
        own, counts = peers.counted(gathered(input).reshape(-1, input.size(-1)))
        block = peers.to_columns(own, counts, sizes)
    terms = peers.scatter_rows(F.linear(block, _weight(layer)), counts)
    output = terms.sum(0, dtype=terms.dtype).view(*input.shape[:-1], terms.size(-1))
    return output if layer.bias is None else output + layer.bias.to(output.dtype)


def _look_up(layer: Any, peers: Peers, sizes: list[int], input: Tensor) -> Tensor:
    ids, firsts = input.reshape(-1).long(), starts(sizes)
    if ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < sum(sizes):
        raise IndexError("index out of range in self")
    first = firsts[peers.part]
    has_padding = layer.padding_idx is not None and 0 <= layer.padding_idx - first < sizes[peers.part]

    def rows(wanted: Tensor) -> Tensor:
        padding = layer.padding_idx - first if has_padding else None
        return F.embedding(wanted - first, piece(layer.weight), padding, sparse=layer.sparse)

    owners = torch.bucketize(ids, ids.new_tensor(firsts[1:]), right=True)
    return peers.route([ids], owners, rows).view(*input.shape, layer.embedding_dim)


def _cut_attention(splits: Splits, module: nn.Module, parts: int) -> bool:
    """torch's attention takes its weights as arguments, so they are cut, and joined for each call."""
    if not isinstance(module, nn.MultiheadAttention):
        return False
    weights = {name: len(weight) for name, weight in module.named_parameters() if name.endswith("weight")}
    splits.axes |= {module.get_parameter(name): 0 for name in weights}

    def with_whole_weights(peers: Peers, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        joined = Overrides()
        for name, rows in weights.items():
            path, _, attribute = name.rpartition(".")
            owner = module.get_submodule(path)
            joined.set(owner, attribute, peers.gather(piece(getattr(owner, attribute)), widths(rows, parts)))
        try:
            return forward(*gathered(args), **gathered(kwargs))
        finally:
            joined.undo()

    splits.changes[module] = lambda peers, overrides: overrides.wrap(module, partial(with_whole_weights, peers))
    return True


def _cut_experts(splits: Splits, model: nn.Module, name: str, module: nn.Module, parts: int) -> bool:
    router, _, attribute = name.removesuffix("._orig_mod").rpartition(".")
    if "experts" not in attribute.lower():
        return False
    if isinstance(module, nn.ModuleList | nn.ModuleDict) and len(module) >= parts:
        members = list(module.children())
        for expert, owner in zip(members, experts.owners(len(members), parts), strict=True):
            splits.owners |= dict.fromkeys(expert.parameters(), owner)
        splits.whole.add(router.removesuffix("._orig_mod"))
        splits.changes[module] = partial(experts.ExpertList, name, model.get_submodule(router), members)
        return True
    stacked = list(module.parameters(recurse=False))
    if stacked and all(p.dim() > 1 and len(p) == getattr(module, "num_experts", 0) >= parts for p in stacked):
        splits.axes |= dict.fromkeys(stacked, 0)
        splits.changes[module] = partial(experts.split_stacked, module)
        return True
    return False
