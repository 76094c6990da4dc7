"""Sorts a Keras optimizer's variables by the weight that each belongs to, as PyTorch keeps optimizer state."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from paceline.errors import MismatchError
from paceline.keras.backends.base import KerasBackend, Variable
from paceline.keras.optimizer_spec import rate_of


class Slots:
    """Exports and loads a Keras optimizer's variables, for `KerasOptimizer.state`.

    A slot is named after the list that holds it, such as "momentums". Every weight gets a copy of the counters.
    """

    def __init__(self, optimizer: Any, weights: Sequence[Variable], name: str, backend: KerasBackend) -> None:
        self._backend = backend
        self._name = name
        self._of_weights: list[dict[str, Variable]] = [{} for _ in weights]
        left = {id(variable): variable for variable in optimizer.variables if variable is not rate_of(optimizer)}
        indices = [optimizer._get_variable_index(weight) for weight in weights]  # noqa: SLF001
        count = len(optimizer._trainable_variables)  # With the stand-ins of tables.  # noqa: SLF001
        for attribute, value in vars(optimizer).items():
            if isinstance(value, list) and len(value) == count and not attribute.endswith("_variables"):
                for slots, index in zip(self._of_weights, indices, strict=True):
                    if id(value[index]) in left:
                        slots[attribute.lstrip("_")] = left.pop(id(value[index]))
                for index in set(range(count)).difference(indices):
                    left.pop(id(value[index]), None)
        names = {id(value): attribute.lstrip("_") for attribute, value in vars(optimizer).items()}
        others = {names.get(key, f"variable_{number}"): value for number, (key, value) in enumerate(left.items())}
        self._counters = {name: variable for name, variable in others.items() if not variable.ndim}
        self.unowned = {name: variable for name, variable in others.items() if variable.ndim}
        """Tensors that cannot be told to belong to one weight. They are saved with the first."""
        self._of_weights[0] |= self.unowned

    def variables(self) -> list[Variable]:
        """The slots and the counters, without the moving averages, which callbacks swap in and out."""
        named = (pair for slots in (*self._of_weights, self._counters) for pair in slots.items())
        return [variable for name, variable in named if "moving_average" not in name]

    def export(self) -> list[dict[str, Any]]:
        """For each weight, a copy of its slots and of the counters, with the optimizer's name."""
        counters = {name: self._backend.read(variable).item() for name, variable in self._counters.items()}
        return [
            {"optimizer": self._name, **counters, **{k: self._backend.read(v).clone() for k, v in slots.items()}}
            for slots in self._of_weights
        ]

    def load(self, states: Sequence[dict[str, Any]]) -> None:
        """Loads what `export` gave. Raises MismatchError if that was another kind of optimizer's."""
        for slots, state in zip(self._of_weights, states, strict=True):
            if state.get("optimizer") != self._name or state.keys() != {"optimizer", *self._counters, *slots}:
                raise MismatchError(
                    f"The saved optimizer is {state.get('optimizer', 'none')} with {sorted(state)}, and this model's "
                    f"is {self._name} with {sorted([*self._counters, *slots])}. Compile and freeze the model as the "
                    "run did, or use a new directory with warm_start= the old one."
                )
            for name, variable in slots.items():
                self._backend.assign(variable, state[name])
        for name, variable in self._counters.items():
            value = states[0][name]
            variable.assign(value.item() if isinstance(value, Tensor) else value)
