"""What one worker gives to the exchange of a fragment, and how all workers' parts are summed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from paceline.collective.compressed import sum_and_residual
from paceline.collective.group import Collective, CollectiveFailed
from paceline.collective.operations import cost_of_sum
from paceline.tensors import merging, rules, tree
from paceline.tensors.compression import Compressor

PIECE = 1 << 20
"""The most elements in one operation, so that it fits its timeout on a slow link."""


def cut(sizes: Mapping[int, int], count: int) -> list[list[int]]:
    """Deals whole parameters, given their sizes by index, into `count` fragments: the largest to the smallest."""
    fragments: list[list[int]] = [[] for _ in range(count)]
    filled = [0] * count
    for index in sorted(sizes, key=lambda index: (-sizes[index], index)):
        smallest = filled.index(min(filled))
        fragments[smallest].append(index)
        filled[smallest] += sizes[index]
    return [sorted(fragment) for fragment in fragments]


@dataclass
class Contribution:
    """A private copy of one worker's part in an exchange, which training does not touch."""

    step: int
    """The global step at which the exchange began."""
    weights: dict[int, Tensor]
    """The worker's own at that time, by index. Every worker has the same indices."""
    steps: dict[int, int]
    """For each of them, its local steps since that parameter's last exchange."""
    moved: set[int]
    """Those that had a gradient in these steps, or were written."""
    buffers: dict[int, Tensor] = field(default_factory=dict)
    """Those that differ from the center's, on the CPU: their values, or a counter's increment."""
    writes: merging.Writes = field(default_factory=dict)
    """To late buffers, and to parameters that have no gradient."""
    buffer_steps: int = 0
    """As `steps`, for the last two."""


@dataclass
class FragmentSum:
    """The same on every worker, but for the bytes."""

    messages: dict[int, Tensor] = field(default_factory=dict)
    """The weighted mean, for each parameter that some worker has moved."""
    buffers: dict[int, list[rules.BufferTerm]] = field(default_factory=dict)
    writes: merging.Writes = field(default_factory=dict)
    residuals: dict[int, Tensor] = field(default_factory=dict)
    """This worker's, if the sum is applied."""
    sent: int = 0
    uncompressed: int = 0


class FragmentSummer:
    """Sums contributions over one group, on any thread. Without a `collective` the worker is the whole group.

    `message` makes a parameter's message from its index, weights and steps, and `key` names its residual.
    """

    def __init__(
        self, collective: Collective | None, compressor: Compressor | None,
        message: Callable[[int, Tensor, int], Tensor], key: Callable[[int], str],
    ) -> None:  # fmt: skip
        self._collective = collective
        self._compressor = compressor
        self._message = message
        self._key = key

    @torch.no_grad()
    def sum(self, own: Contribution, is_wanted: Callable[[], bool]) -> FragmentSum:
        """Raises CollectiveFailed. It changes neither `own` nor any residual, so it can be made again."""
        collective, total = self._collective, FragmentSum()
        before = collective.sent if collective else 0
        steps, moved, has_others = self._meet(own, is_wanted)
        if has_others:
            self._gather_others(own, total, is_wanted)
        total.uncompressed = collective.sent - before if collective else 0
        kinds: dict[tuple[torch.dtype, torch.device], dict[int, Tensor]] = {}
        for index in moved:
            weights = own.weights[index]
            share = own.steps[index] / steps[index] if index in own.moved else 0.0
            term = self._message(index, weights, own.steps[index]) * share if share else torch.zeros_like(weights)
            kinds.setdefault((weights.dtype, weights.device), {})[index] = term
        for terms in kinds.values():
            self._sum_terms(terms, total, is_wanted)
        total.sent = collective.sent - before if collective else 0
        return total

    def _meet(self, own: Contribution, is_wanted: Callable[[], bool]) -> tuple[dict[int, int], list[int], bool]:
        """All workers' steps by parameter, the parameters that any has moved, and whether any has other tensors."""
        indices = list(own.weights)
        counts = [own.steps[index] * (1 if index in own.moved else -1) for index in indices]
        row = torch.tensor([own.step, bool(own.buffers or own.writes), *counts])
        rows = self._collective.gather_rows(row, is_wanted) if self._collective else row[None]
        if (rows[:, 0] != own.step).any():
            raise CollectiveFailed("The workers have begun the exchanges of different steps.")
        steps = dict(zip(indices, rows[:, 2:].abs().sum(0).tolist(), strict=True))
        moved = [index for index, flag in zip(indices, (rows[:, 2:] > 0).any(0).tolist(), strict=True) if flag]
        return steps, moved, bool(rows[:, 1].any())

    def _gather_others(self, own: Contribution, total: FragmentSum, is_wanted: Callable[[], bool]) -> None:
        plain = {name: [*map(tuple, some)] for name, some in own.writes.items()}
        workers: list[Any] = [(own.buffer_steps, own.buffers, plain)]
        if self._collective:
            workers = [tree.loads(data) for data in self._collective.gather(tree.dumps(workers[0]), is_wanted)]
        all_steps = sum(steps for steps, _, _ in workers)
        for index in dict.fromkeys(index for _, buffers, _ in workers for index in buffers):
            total.buffers[index] = [(buffers.get(index), steps / all_steps) for steps, buffers, _ in workers if steps]
        total.writes = merging.joined(writes for _, _, writes in workers)

    def _sum_terms(self, terms: dict[int, Tensor], total: FragmentSum, is_wanted: Callable[[], bool]) -> None:
        """They have one dtype and device, and travel end to end."""
        collective, compressor = self._collective, self._compressor
        if collective is None:
            total.messages |= terms
            return
        reals = {index: rules.as_real(term) for index, term in terms.items()}
        dtype, sizes = next(iter(reals.values())).dtype, [real.numel() for real in reals.values()]
        flat = torch.cat(
            [
                compressor.with_residual(self._key(i), real) if compressor else real.flatten()
                for i, real in reals.items()
            ]
        )
        left_out = []
        for piece in flat.split(PIECE):
            if compressor:
                summed, residual = sum_and_residual(collective, compressor, piece, dtype, is_wanted)
                left_out += [] if residual is None else [residual]
                piece.copy_(summed)
            else:
                collective.start_sum(piece, is_wanted)
            collective.finish(is_wanted)
        if left_out:
            total.residuals |= zip(terms, torch.cat(left_out).split(sizes), strict=True)
        for (index, term), part in zip(terms.items(), flat.split(sizes), strict=True):
            reals[index].copy_(part.view(reals[index].shape))
            total.messages[index] = term
            total.uncompressed += cost_of_sum(term, collective.size)
