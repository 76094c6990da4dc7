"""Lets copies of the model that a script made before its first weights arrived, such as an EMA, start from those."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from paceline.tensors import tree


@contextmanager
def copies_following(model: nn.Module, holders: Iterable[Any]) -> Iterator[None]:
    """Around the loading of weights. A holder has a state dict, and follows if its weights equal the model's so far.

    It may copy one module of the model. One with any weights of its own, such as a teacher, keeps them all.
    """
    holders = list(holders)
    own = {tree.identity(t) for t in (*model.parameters(), *model.buffers()) if holders and _is_plain(t)}
    following = []
    for holder in holders:
        state = holder.state_dict()
        tensors = [t for t in _tensors(state) if _is_plain(t) and tree.identity(t) not in own]
        if pairs := _pairs(tensors, model, may_have_more=isinstance(holder, torch.optim.Optimizer)):
            following.append((holder, state, pairs))
    yield
    for holder, state, pairs in following:
        for copy, original in pairs:
            copy.data.copy_(original.detach())
        holder.load_state_dict(state)  # Its tensors need not be the live ones.


def _pairs(tensors: list[Tensor], model: nn.Module, may_have_more: bool) -> list[tuple[Tensor, Tensor]]:
    """Each of `tensors` with its original. Beside a copy there may be single numbers, such as a count or a decay."""
    for module in model.modules() if tensors else ():
        parameters = list(module.parameters())
        for originals in _ways_to_copy(module, parameters) if parameters else ():
            for start in range(len(tensors) - len(originals) + 1 if originals else 0):
                stop = start + len(originals)
                pairs = list(zip(tensors[start:stop], originals, strict=True))
                is_whole = may_have_more or all(t.numel() <= 1 for t in tensors[:start] + tensors[stop:])
                if is_whole and all(a.shape == b.shape for a, b in pairs) and all(_equal(*pair) for pair in pairs):
                    return pairs if module is model or any(_varies(copy) for copy, _ in pairs) else []
    return []


def _ways_to_copy(module: nn.Module, parameters: list[nn.Parameter]) -> Iterator[list[Any]]:
    if all(map(_is_plain, parameters)):
        yield [tensor for tensor in _tensors(module.state_dict(keep_vars=True)) if _is_plain(tensor)]
        yield parameters
        yield [parameter for parameter in parameters if parameter.requires_grad]


def _tensors(state: Any) -> Iterator[Tensor]:
    if isinstance(state, Tensor):
        yield state
    elif isinstance(state, Mapping | list | tuple):
        for value in state.values() if isinstance(state, Mapping) else state:
            yield from _tensors(value)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta


def _equal(copy: Tensor, original: Tensor) -> bool:
    return torch.equal(copy, original.detach().to(copy))


def _varies(tensor: Tensor) -> bool:
    """Zeros or ones are equal without having been copied."""
    return bool(tensor.numel()) and bool((tensor != tensor.reshape(-1)[0]).any())
