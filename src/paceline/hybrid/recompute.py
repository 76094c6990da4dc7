"""Drops a module's activations after its forward pass, and computes them again for the backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from paceline.data.nesting import leaves, map_leaves
from paceline.hybrid.attributes import keeping_attributes, roots_of
from paceline.hybrid.columns import Columns
from paceline.hybrid.compiled import is_compiled, keep_order_of_graphs
from paceline.hybrid.modules import Named, Overrides
from paceline.hybrid.wrapping import through
from paceline.tensors.modes import keeping_buffers


def recompute(modules: Named, overrides: Overrides) -> None:
    """Puts activation checkpointing on these modules, until `overrides` is undone."""
    for module in modules.values():
        if any(map(is_compiled, module.modules())):
            keep_order_of_graphs()
        # A model that is not cut may be compiled as a whole.
        overrides.wrap(module, partial(_checkpointed, module), may_be_traced=True)


def _checkpointed(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Transformers' cache of keys would get each twice. Its own checkpointing leaves the cache out too.
    args, kwargs = map_leaves(lambda leaf: None if hasattr(leaf, "get_seq_length") else leaf, (args, kwargs))
    has_columns = any(isinstance(leaf, Columns) for leaf in leaves((args, kwargs)))
    first = [None if has_columns else (args, kwargs)]

    def run(*rebuilt: Any, **named: Any) -> Any:
        if first:  # The caller's own lists, since the module may add a term of the loss to one.
            given = first.pop() or (rebuilt, named)
            return forward(*given[0], **given[1])
        with keeping_buffers(module), keeping_attributes(roots_of(module, rebuilt, named)):
            return forward(*rebuilt, **named)

    return through(partial(checkpoint, use_reentrant=False), run, *args, **kwargs)
