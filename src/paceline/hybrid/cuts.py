"""Chooses where a traced model is cut into stages, and what crosses each cut."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from torch import Tensor

from paceline.errors import UsageError
from paceline.hybrid.modules import Named, parents
from paceline.hybrid.probe import ModelTrace, Origin, Route

_COST_PER_TENSOR = 0.03
"""What it costs to send the largest block output across a cut, as a fraction of the whole model's cost."""


@dataclass(frozen=True)
class Cuts:
    """A pipeline's stages, as ranges of the forward pass's block calls. Every worker computes the same."""

    calls: list[str]
    starts: list[int]
    """The first call of each stage."""
    crossing: list[set[int]]
    """For each stage, the earlier calls whose outputs it or a later stage needs."""
    parameter_stages: dict[Tensor, frozenset[int]]
    """The stages that hold each parameter."""
    block_stages: dict[str, int]
    """A stage that holds all weights of each block."""
    read_later: frozenset[str]
    """The blocks that leave a tensor in an attribute for other code."""
    hooked: frozenset[str]
    """The modules inside blocks whose forward hooks keep a tensor for later code."""

    def calls_of(self, stage: int) -> range:
        """The positions in `calls` that a stage runs."""
        return range(*[*self.starts, len(self.calls)][stage : stage + 2])


def cut(trace: ModelTrace, blocks: Named, parameters: Sequence[Tensor], stages: int | Sequence[str]) -> Cuts:
    """Makes `stages` balanced stages, or starts a new stage at each of the named modules."""
    if sum(weight.numel() for weight in trace.outside_weights) > 0.9 * sum(
        parameter.numel() for parameter in parameters
    ):
        raise UsageError(
            "Most weights are used outside their blocks, by the loss or by hooks, so every stage would hold them. "
            "For a penalty on the weights, use the optimizer's weight_decay; or use `shard` in place of `stages`."
        )
    crossing = _crossing(trace)
    with_weights = [number for number, call in enumerate(trace.calls) if call.weights]
    possible = [
        number
        for number in range(1, len(trace.calls))
        if with_weights
        and with_weights[0] < number <= with_weights[-1]
        and all(origin.way != Route.HIDDEN for origin in crossing[number])
    ]
    starts = (
        _balanced(trace, crossing, possible, stages) if isinstance(stages, int) else _named(trace, possible, stages)
    )
    parameter_stages: dict[Tensor, frozenset[int]] = dict.fromkeys(trace.outside_weights, frozenset(range(len(starts))))
    block_stages: dict[str, int] = {}
    for stage, (start, stop) in enumerate(pairwise([*starts, len(trace.calls)])):
        for call in trace.calls[start:stop]:
            block_stages.setdefault(call.name, stage)
            parameter_stages |= {weight: parameter_stages.get(weight, frozenset()) | {stage} for weight in call.weights}
    stage = 0
    for name, module in blocks.items():  # One that was not called stays with its neighbour.
        stage = block_stages.setdefault(name, stage)
        if name not in (call.name for call in trace.calls) and trace.outside_weights.isdisjoint(module.parameters()):
            parameter_stages |= {
                weight: parameter_stages.get(weight, frozenset()) | {stage} for weight in module.parameters()
            }
    parameter_stages = {
        parameter: parameter_stages.get(parameter, frozenset(range(len(starts)))) for parameter in parameters
    }
    names = [call.name for call in trace.calls]
    needed = [_outputs(crossing[start]) for start in starts]
    read_later = frozenset(names[number] for number in trace.read_attributes)
    hooked = frozenset(origin.module for origin in trace.result.union(*crossing) if origin.way == Route.HOOK)
    return Cuts(names, starts, needed, parameter_stages, block_stages, read_later, hooked)


def _outputs(origins: set[Origin]) -> set[int]:
    return {origin.call for origin in origins if origin.way == Route.OUTPUT}


def _crossing(trace: ModelTrace) -> list[set[Origin]]:
    """For each call, what it or anything after it reads of the calls before it."""
    crossing = []
    wanted = set(trace.result)
    for number in reversed(range(len(trace.calls))):
        wanted = {origin for origin in wanted | trace.calls[number].reads if origin.call < number}
        crossing.append(wanted)
    return crossing[::-1] or [set()]


def _balanced(trace: ModelTrace, crossing: list[set[Origin]], possible: list[int], stages: int) -> list[int]:
    """Minimizes the cost of the costliest stage. A stage costs its share of the arithmetic or of the weights."""
    operations = [0, *accumulate(call.operations for call in trace.calls)]
    weights = [0, *accumulate(sum(weight.numel() for weight in call.weights) for call in trace.calls)]
    largest = max((call.output_bytes for call in trace.calls), default=0) or 1

    def cost(start: int, stop: int) -> float:
        if weights[stop] == weights[start]:
            return math.inf
        work = (operations[stop] - operations[start]) / (operations[-1] or 1)
        received = sum(trace.calls[number].output_bytes for number in _outputs(crossing[start])) / largest
        return max(work, (weights[stop] - weights[start]) / weights[-1]) + _COST_PER_TENSOR * received

    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for stage in range(stages):
        options = (
            (
                stop,
                [
                    (max(so_far, cost(start, stop)), [*starts, start])
                    for start, (so_far, starts) in best.items()
                    if start < stop
                ],
            )
            for stop in ([len(trace.calls)] if stage == stages - 1 else possible)
        )
        best = {stop: min(ways) for stop, ways in options if ways and min(ways)[0] < math.inf}
    if not best:
        raise UsageError(
            f"The model cannot be cut into {stages} stages. {_advice(trace, possible)} "
            "Or name modules inside a block as `stages`; `shard` works on any model."
        )
    return best[len(trace.calls)][1]


def _named(trace: ModelTrace, possible: list[int], names: Sequence[str]) -> list[int]:
    starts = []
    for name in names:
        inside = [number for number, call in enumerate(trace.calls) if name in (call.name, *parents(call.name))]
        if not inside or inside[0] not in possible:
            cause = "the forward pass does not call it"
            if inside:
                is_edge = not all(
                    any(call.weights for call in side) for side in (trace.calls[: inside[0]], trace.calls[inside[0] :])
                )
                cause = (
                    "a stage would have no weights"
                    if is_edge
                    else "an earlier module passes on a tensor that it neither returns nor keeps in an attribute"
                )
            raise UsageError(f"No stage can start at {name}, as {cause}. {_advice(trace, possible)}")
        starts.append(inside[0])
    return [0, *sorted(starts)]


def _advice(trace: ModelTrace, possible: list[int]) -> str:
    names = list(dict.fromkeys(trace.calls[number].name for number in possible if trace.calls[number].weights))
    advice = "No stage can start at any of its blocks."
    if names:
        advice = f"Stages can start at {', '.join(names[:8])}{', ...' * (len(names) > 8)}."
    if hidden := [origin.call for origins in _crossing(trace) for origin in origins if origin.way == Route.HIDDEN]:
        advice += (
            f" Later code uses a tensor that {trace.calls[min(hidden)].name} keeps where other stages cannot follow, "
            "such as a global variable or a buffer: return it, or keep it in a plain attribute of that module."
        )
    return advice
