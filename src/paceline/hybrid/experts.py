"""Gives each worker of a split group some of a mixture's experts, and takes the tokens to them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paceline.errors import UsageError
from paceline.hybrid.columns import gathered
from paceline.hybrid.exchanges import Peers, starts, widths
from paceline.hybrid.guards import piece
from paceline.hybrid.modules import Overrides


def owners(experts: int, parts: int) -> list[int]:
    """For each expert, the part of the split group that holds it."""
    return [part for part, count in enumerate(widths(experts, parts)) for _ in range(count)]


def split_stacked(module: Any, peers: Peers, overrides: Overrides) -> None:
    """Splits Transformers' experts: stacked weights, called with tokens, their experts and their weights."""
    sizes, expert_owners = widths(module.num_experts, peers.size), owners(module.num_experts, peers.size)
    first = starts(sizes)[peers.part]

    def forward(local: Callable[..., Tensor], tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        def work(rows: Tensor, numbers: Tensor) -> Tensor:
            if not len(rows):  # It still has to be part of the backward pass.
                return rows + torch.stack([weight.flatten()[:0].sum() for weight in _own(module).values()]).sum().to(
                    rows.dtype
                )
            pieces = Overrides()
            for name, weight in _own(module).items():
                pieces.set(module, name, weight)
            try:
                return local(rows, (numbers - first).unsqueeze(1), rows.new_ones(len(rows), 1))
            finally:
                pieces.undo()

        numbers, each = chosen.reshape(-1), chosen.size(-1)
        made = peers.route(
            [tokens.repeat_interleave(each, 0), numbers], chosen.new_tensor(expert_owners)[numbers], work
        )
        return (made.view(*chosen.shape, -1) * weights.unsqueeze(-1)).sum(-2).to(tokens.dtype)

    overrides.set(module, "num_experts", sizes[peers.part])
    overrides.wrap(module, forward)


def _own(module: nn.Module) -> dict[str, Tensor]:
    return {name: piece(getattr(module, name)) for name, _ in module.named_parameters(recurse=False)}


class ExpertList:
    """Splits a list of experts, which their parent calls in a loop of its own, skipping those without tokens.

    The parent runs twice. The first time only collects what it gives to each expert. After one exchange with
    the peers, the second time hands it the results.
    """

    def __init__(
        self, name: str, parent: nn.Module, experts: list[nn.Module], peers: Peers, overrides: Overrides
    ) -> None:
        self._name = name
        self._peers = peers
        self._experts = experts
        self._owners = owners(len(experts), peers.size)
        self._forwards = [overrides.forward_of(expert) for expert in experts]
        linears = [module for module in experts[0].modules() if isinstance(module, nn.Linear)]
        # A gated expert may list its output layer in the middle, so look for a layer with the input's width.
        sizes = [linear.out_features for linear in linears]
        self._width = None if not linears or linears[0].in_features in sizes else sizes[-1]
        self._calls: list[tuple[int, Tensor]] = []
        self._results: list[Tensor] | None = None
        for number, expert in enumerate(experts):
            overrides.replace(expert, partial(self._call, number))
        overrides.wrap(parent, self._twice)

    def _twice(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        args, kwargs = gathered((args, kwargs))
        devices = {arg.device for arg in args if isinstance(arg, Tensor) and arg.is_cuda}
        self._calls, self._results = [], None
        try:
            with torch.random.fork_rng(list(devices)):
                forward(*args, **kwargs)
            self._results = self._exchange()
            return forward(*args, **kwargs)
        finally:
            self._calls, self._results = [], None

    def _call(self, number: int, tokens: Tensor, *others: Any, **named: Any) -> Any:
        if others or named:
            raise self._split_error("its experts take more than their tokens")
        tokens = gathered(tokens)
        if self._results is None:
            self._calls.append((number, tokens))
            return tokens.new_zeros(*tokens.shape[:-1], self._width or tokens.size(-1))
        first = self._calls.pop(0) if self._calls else None
        if first is None or first[0] != number or not torch.equal(first[1].nan_to_num(), tokens.nan_to_num()):
            raise self._split_error("one expert's input depends on another's output")
        result: Tensor = self._results.pop(0)
        return result.view(*tokens.shape[:-1], result.size(-1))

    def _exchange(self) -> list[Tensor]:
        if not self._calls:
            raise self._split_error("a pass called none of them")
        rows = [tokens.reshape(-1, tokens.size(-1)) for _, tokens in self._calls]
        sizes = [len(some) for some in rows]
        device = rows[0].device
        numbers = torch.tensor([number for number, _ in self._calls], device=device)
        numbers = numbers.repeat_interleave(torch.tensor(sizes, device=device))
        expert_owners = torch.tensor(self._owners, device=device)[numbers]
        return list(self._peers.route([torch.cat(rows), numbers], expert_owners, self._work).split(sizes))

    def _work(self, rows: Tensor, numbers: Tensor) -> Tensor:
        order = numbers.argsort(stable=True)
        groups = rows[order].split(torch.bincount(numbers, minlength=len(self._experts)).tolist())
        made = [forward(some) for forward, some in zip(self._forwards, groups, strict=True) if len(some)]
        if made:
            return torch.cat(made)[order.argsort()]
        # No token came. The exchange still has to be part of the backward pass, with no gradient for any expert.
        with torch.no_grad():
            nothing: Tensor = self._forwards[self._owners.index(self._peers.part)](rows)
        return nothing + rows.sum().to(nothing.dtype).requires_grad_(torch.is_grad_enabled())

    def _split_error(self, cause: str) -> UsageError:
        return UsageError(f"{self._name} cannot be split, as {cause}. Use `shard` for its parent instead.")
