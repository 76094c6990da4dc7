"""The state on which a script began an epoch, so that a restarted one runs its opening code on the same."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from paceline.data.nesting import leaves
from paceline.state import State
from paceline.tensors import tree
from paceline.tensors.replica import Replica
from paceline.worker.generators import ScriptGenerators

Opening = dict[str, Any]
"""The optimizers' groups, which parameters are trainable, the small objects of `state`, and the generators."""
_SMALL_BYTES = 1 << 16
"""A larger object, such as a copy of the model, would cost too much in each epoch."""


def capture_opening(replica: Replica, objects: Mapping[str, Any], generators: ScriptGenerators) -> Opening:
    """A private copy."""
    states = {name: value.state_dict() for name, value in objects.items()}
    small = {name: state for name, state in states.items() if _is_small(state)}
    opening: Opening = tree.detach({"groups": replica.groups(), "trainable": replica.trainable(), "objects": small})
    return opening | {"random": generators.save()}


def load_opening(
    opening: Opening, replica: Replica, objects: Mapping[str, Any], generators: ScriptGenerators, has_skipped: bool
) -> None:
    """Unless it `has_skipped` epochs, the script has its own groups, and perhaps more if it read a restored State."""
    if has_skipped:
        replica.set_groups(opening["groups"], add_missing=True)
    elif any(isinstance(value, State) for value in objects.values()):
        for optimizer, groups in zip(replica.optimizers, opening["groups"], strict=True):
            del optimizer.param_groups[len(groups) :]
    generators.follow(opening["random"])
    replica.set_trainable(opening["trainable"])
    for name in opening["objects"].keys() & objects.keys():
        objects[name].load_state_dict(tree.detach(opening["objects"][name]))


def _is_small(state: Any) -> bool:
    arrays = (leaf for leaf in leaves(state) if isinstance(leaf, Tensor | np.ndarray))
    return sum(array.nbytes for array in arrays) < _SMALL_BYTES and len(tree.dumps(state)) < _SMALL_BYTES
