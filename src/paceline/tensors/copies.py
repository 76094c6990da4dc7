"""Lets copies of the model that a script made before its first weights arrived, such as an EMA, start from those."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from paceline.tensors import tree


@contextmanager
def copies_following(model: nn.Module, holders: Iterable[Any]) -> Iterator[None]:
    """Around the loading of weights. A holder has a state dict, in which each copy of the whole model follows.

    So do copies of the model's modules, unless the holder has weights of its own too, as a teacher has.
    """
    holders = list(holders)
    own = {tree.identity(t) for t in (*model.parameters(), *model.buffers()) if holders and _is_plain(t)}
    following = []
    for holder in holders:
        state = holder.state_dict()
        tensors = [t for t in _tensors(state) if _is_plain(t) and tree.identity(t) not in own]
        if pairs := _pairs(tensors, model, holder):
            following.append((holder, state, pairs))
    yield
    for holder, state, pairs in following:
        for copy, original in pairs:
            copy.data.copy_(original.detach())
        holder.load_state_dict(state)  # Its tensors need not be the live ones.


def _pairs(tensors: list[Tensor], model: nn.Module, holder: Any) -> list[tuple[Tensor, Tensor]]:
    """Those of a holder's `tensors` that follow, each with its original."""
    ways = [(way, module is model) for module in model.modules() for way in _ways_to_copy(module)] if tensors else []
    ways.sort(key=lambda each: -len(each[0]))
    of_model: list[tuple[Tensor, Tensor]] = []
    of_modules: list[tuple[Tensor, Tensor]] = []
    rest, start = [], 0
    while start < len(tensors):
        for originals, is_whole in ways:
            copies = tensors[start : start + len(originals)]
            if _are_copies(copies, originals) and (is_whole or any(map(_varies, copies))):
                (of_model if is_whole else of_modules).extend(zip(copies, originals, strict=True))
                start += len(copies)
                break
        else:
            rest.append(tensors[start])
            start += 1
    trained = {tree.identity(p) for p in holder.parameters() if _is_plain(p)} if isinstance(holder, nn.Module) else ()
    has_own = any(_varies(tensor) or (tensor.numel() > 1 and tree.identity(tensor) in trained) for tensor in rest)
    return of_model if has_own and not isinstance(holder, torch.optim.Optimizer) else of_model + of_modules


def _ways_to_copy(module: nn.Module) -> list[list[Any]]:
    """The selections of a module's tensors that scripts keep."""
    parameters = list(module.parameters())
    if not parameters or not all(map(_is_plain, parameters)):
        return []
    saved = [tensor for tensor in _tensors(module.state_dict(keep_vars=True)) if _is_plain(tensor)]
    joined = [*parameters, *filter(_is_plain, module.buffers())]
    floats = [[tensor for tensor in way if tensor.is_floating_point()] for way in (saved, joined)]
    ways: list[list[Any]] = [saved, joined, *floats, parameters, [p for p in parameters if p.requires_grad]]
    return list({tuple(map(id, way)): way for way in ways if way}.values())


def _are_copies(copies: list[Tensor], originals: list[Tensor]) -> bool:
    if len(copies) != len(originals) or any(a.shape != b.shape for a, b in zip(copies, originals, strict=True)):
        return False
    corner = (slice(2),) * copies[0].ndim  # It tells most apart, without converting a whole tensor.
    return _equal(copies[0][corner], originals[0][corner]) and all(map(_equal, copies, originals))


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
