"""Refuses what a script does to its model or its optimizers that the pieces of a cut model cannot follow."""

from collections.abc import Sequence
from typing import Any

import xxhash
from torch import nn, optim

from paceline.errors import UsageError
from paceline.hybrid.world import World
from paceline.tensors import tree
from paceline.tensors.inventory import cannot_follow
from paceline.tensors.naming import survey
from paceline.tensors.replica import SharedState


class FixedModel:
    """The tensors that a model had when its layout was made. They are checked before each update."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._parameters = self._parameter_ids()
        self._buffers = {name for name, _ in model.named_buffers()}

    def check_parameters(self) -> None:
        """Raises if it has others now."""
        parameters = self._parameter_ids()
        if parameters != self._parameters:
            raise UsageError(cannot_follow(min(parameters.items() ^ self._parameters.items())[0]))

    def check_buffers(self) -> None:
        """Inside an operation: raises if it has a further one that a checkpoint would need."""
        if new := {name for name, _ in self._model.named_buffers()} - self._buffers:
            if saved := [each.name for each in survey(self._model).buffers if each.path in new]:
                raise UsageError(cannot_follow(saved[0]))
            self._buffers |= new

    def _parameter_ids(self) -> dict[str, int]:
        return {name: id(parameter) for name, parameter in self._model.named_parameters()}


def beside_parameters(state: SharedState) -> list[dict[Any, Any]]:
    """What each optimizer keeps that belongs to no parameter, such as a count of steps. Every worker has all of it."""
    return [{key: value for key, value in states.items() if not isinstance(key, str)} for states in state.optimizers]


def check_optimizers_agree(world: World, optimizers: Sequence[optim.Optimizer], pieces: SharedState) -> None:
    """All workers call it. One copy of that state is saved, so it must not depend on a worker's pieces."""
    own = [xxhash.xxh3_64_hexdigest(tree.dumps(_in_order(states))) for states in beside_parameters(pieces)]
    for optimizer, *digests in zip(optimizers, *world.all_gather(own).values(), strict=True):
        if len(set(digests)) > 1:
            raise UsageError(
                f"{type(optimizer).__name__} keeps state outside `optimizer.state` that differs between the pieces of "
                "a cut model, so no checkpoint could hold it. Keep it in optimizer.state[parameter], or use allreduce."
            )


def _in_order(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return [(key, _in_order(value[key])) for key in sorted(value, key=repr)]
