"""Keeps a script from taking this worker's piece of a parameter for the whole.

While the script's code runs, such a parameter is of a class that has the whole's shape. Reading it
gathers the whole from the peers, with its gradient, and writing to it changes the piece.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from paceline.data.nesting import leaves, map_leaves
from paceline.errors import UsageError
from paceline.hybrid.compiled import never_trace

_OF_THE_SHAPE = {"shape", "size", "numel", "nelement", "nbytes", "__len__"}
_OF_THE_PIECE = {
    *["dtype", "device", "layout", "ndim", "dim", "ndimension", "itemsize", "element_size", "grad", "grad_fn", "names"],
    *["_version", "requires_grad", "requires_grad_", "retains_grad", "register_hook", "__hash__", "_backward_hooks"],
}
_ALIASES = {"data", "detach"}
_POINTWISE_WRITES = {
    *["copy_", "fill_", "zero_", "add_", "sub_", "mul_", "div_", "lerp_", "masked_fill_"],
    *["clamp_", "clamp_min_", "clamp_max_"],
}
_SITE = "_paceline_site"


@dataclass(frozen=True)
class ParameterSite:
    """What a guarded parameter knows of the whole: its shape, this worker's box of it, and how to gather it."""

    name: str
    shape: tuple[int, ...]
    box: tuple[slice, ...] | None
    """None if this worker has nothing of it."""
    gather: Callable[[Tensor], Tensor]
    write_in_pass: Callable[[Callable[[Tensor], Any], bool], bool]
    """Takes a change of the whole, and whether tensors go into it. False if it is to be made to the piece."""
    write_copies: Callable[[Callable[[Tensor, tuple[slice, ...]], Any]], None]
    """Makes a change of a piece and its box to the copies that this worker keeps for others."""


class Guards:
    """Switches the class of a worker's cut parameters to `Guarded` and back. `LocalShards` owns it."""

    def __init__(self, sites: dict[Tensor, ParameterSite]) -> None:
        self._sites = sites
        self._classes = {parameter: type(parameter) for parameter in sites}
        self.are_on = False

    def enable(self) -> None:
        """From now on the parameters act as whole ones."""
        self.are_on = True
        for parameter, site in self._sites.items():
            vars(parameter)[_SITE] = site
            parameter.__class__ = Guarded

    def disable(self) -> None:
        """Gives the parameters their own classes back, so that they act as the pieces that they are."""
        self.are_on = False
        for parameter, kind in self._classes.items():
            parameter.__class__ = kind
            vars(parameter).pop(_SITE, None)

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Around Paceline's own work on the pieces, such as the optimizer's step."""
        self.disable()
        try:
            yield
        finally:
            self.enable()


def piece(tensor: Tensor) -> Tensor:
    """This worker's piece of a parameter as a plain tensor, through which gradients still reach it."""
    return tensor.as_subclass(Tensor) if isinstance(tensor, Guarded) else tensor


def is_elsewhere(tensor: Tensor) -> bool:
    """Whether this worker has nothing of a parameter, so that its piece is a placeholder."""
    return isinstance(tensor, Guarded) and _site(tensor).box is None


@never_trace
class Guarded(nn.Parameter):
    """A piece of a parameter that acts as the whole. What cannot be done that way raises UsageError."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function.__name__
        first = args[0] if args else kwargs.get("tensor")  # torch.nn.init passes it by keyword.
        if kwargs.get("max_norm") is not None and name.startswith("embedding") and isinstance(args[1], Guarded):
            _refuse(_site(args[1]), "`max_norm` cannot change it outside its own layer")
        if not isinstance(first, Guarded):
            return function(*map_leaves(_whole, args), **map_leaves(_whole, kwargs))
        site = _site(first)
        is_setter = name == "__set__"
        name = function.__self__.__name__ if name in ("__get__", "__set__") else name
        if name in _OF_THE_PIECE or name.startswith("is_"):
            return nn.Parameter.__torch_function__(function, types, args, kwargs)
        if name in _OF_THE_SHAPE:
            return function(torch.empty(site.shape, dtype=first.dtype, device="meta"), *args[1:], **kwargs)
        if name in _ALIASES and not is_setter:
            alias = piece(first).detach().as_subclass(Guarded)
            vars(alias)[_SITE] = site
            return alias
        if name in _POINTWISE_WRITES and args and not any(isinstance(leaf, Guarded) for leaf in leaves(args[1:])):
            _write(function, first, args[1:], kwargs)
            return first
        is_write = name.endswith("_") and not name.startswith("__")
        if is_setter or is_write or name in ("__setitem__", "data_ptr", "untyped_storage") or name[:3] == "__i":
            _refuse(site, f"`{name}` cannot work on it")
        return function(*map_leaves(_whole, args), **map_leaves(_whole, kwargs))

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        _refuse(_site(self), "it cannot be saved by itself")

    def __deepcopy__(self, memo: object) -> NoReturn:
        _refuse(_site(self), "it cannot be copied")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{_site(self).name}, cut across workers>"


def _site(guarded: Guarded) -> ParameterSite:
    site: ParameterSite = vars(guarded)[_SITE]
    return site


def _whole(leaf: Any) -> Any:
    if not isinstance(leaf, Guarded):
        return leaf
    if (site := _site(leaf)).box is None:
        _refuse(site, "this worker, which has none of it, cannot read it")
    return site.gather(piece(leaf))


def _write(function: Callable[..., Any], target: Guarded, args: Any, kwargs: Any) -> None:
    site = _site(target)

    def change(values: Tensor, box: tuple[slice, ...]) -> None:
        def cut(leaf: Any) -> Any:
            return leaf.expand(site.shape)[box].to(values.device) if isinstance(leaf, Tensor) else leaf

        function(values, *map_leaves(cut, args), **map_leaves(cut, kwargs))

    has_tensors = any(isinstance(leaf, Tensor) for leaf in leaves((args, kwargs)))
    with torch.no_grad():
        if site.box is not None:
            if site.write_in_pass(lambda whole: function(whole, *args, **kwargs), has_tensors):
                return
            change(piece(target), site.box)
        site.write_copies(change)


def _refuse(site: ParameterSite, consequence: str) -> NoReturn:
    raise UsageError(
        f"{site.name} is cut across workers while the Session is open, so {consequence}. For the weights, use the "
        "whole model's state_dict() and load_state_dict(); for a penalty on them, the optimizer's weight_decay."
    )
