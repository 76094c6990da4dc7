"""Keras's metrics as a list of sums, which add up over slices, workers and steps."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import keras
from keras import ops
from paceline.errors import UsageError
from paceline.keras.backends.base import KerasBackend, Native, VariableRoles

Logs = dict[str, Any]


class Tally:
    """Turns a model's metrics into a tally for each batch, and a sum of tallies into logs, for `Steps`.

    A tally lists the metrics' variables; then each log of a custom step, times the examples; then the examples.
    """

    def __init__(self, model: Any, backend: KerasBackend) -> None:
        self._model = model
        self._backend = backend
        self.variables = list({id(variable): variable for variable in model.metrics_variables}.values())
        self._sizes = [math.prod(variable.shape) for variable in self.variables]
        self._names: list[str] = []
        self._compute = backend.function(self._results, VariableRoles(state=self.variables), backend.mode(model))
        model.reset_metrics()
        for variable in self.variables:
            if variable.aggregation != "sum" or backend.read(variable).any():
                raise _not_a_sum(variable)
        self._zeros = [ops.zeros(variable.shape, variable.dtype) for variable in self.variables]

    @property
    def has_own_metrics(self) -> bool:
        """Whether some metrics are the user's classes, which may keep a maximum or a last value."""
        compiled = self._model._compile_metrics  # noqa: SLF001
        return any(not type(m).update_state.__module__.startswith("keras.") for m in getattr(compiled, "metrics", ()))

    def scored_twice(self, data: Any) -> list[list[Native]]:
        """The state after one batch, and after the same batch again."""
        model = self._model
        states = []
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        outputs = model(x, training=False) if model._call_has_training_arg else model(x)  # noqa: SLF001
        self.reset()
        for _ in range(2):
            model.compute_metrics(x, y, outputs, sample_weight)
            states.append([ops.copy(value) for value in self.state()])
        return states

    def check_doubled(self, once: Sequence[Native], twice: Sequence[Native]) -> None:
        """Refuses a metric that is not a sum, by the two states that `scored_twice` gave."""
        for variable, first, second in zip(self.variables, once, twice, strict=True):
            doubled = 2 * np.asarray(self._backend.numbers(first))
            if not np.allclose(doubled, self._backend.numbers(second), rtol=1e-2, equal_nan=True):
                raise _not_a_sum(variable)

    def reset(self) -> None:
        """Sets the metrics' variables to zero."""
        for variable, zeros in zip(self.variables, self._zeros, strict=True):
            variable.assign(zeros)

    def state(self) -> list[Native]:
        """The values of the metrics' variables, as the backend's tensors."""
        return [ops.convert_to_tensor(variable) for variable in self.variables]

    def of_batch(self, numbers: Sequence[list[float]], examples: int) -> list[float]:
        """One batch's tally, from the `numbers` of the metrics' state, followed by those that a custom step logged."""
        state, logged = numbers[: len(self.variables)], numbers[len(self.variables) :]
        return [*(number for value in state for number in value), *(value[0] * examples for value in logged), examples]

    def logs(self, sums: Sequence[float] | None, returned: Sequence[str] | None) -> Logs:
        """Keras's logs from summed tallies, which stay in the metrics. `returned` names a custom step's logs."""
        size = sum(self._sizes)
        sums = sums or [0.0] * (size + len(returned or ()) + 1)
        values = self._compute((), self._backend.inputs_from(np.asarray(sums[:size], np.float32)))
        logs = {name: self._plain(value) for name, value in zip(self._names, values, strict=True)}
        if returned is not None and set(returned) != set(logs):
            means = {name: total / (sums[-1] or math.nan) for name, total in zip(returned, sums[size:], strict=False)}
            logs = {name: logs[name] if name in logs and name != "loss" else means[name] for name in returned}
        return logs if sums[-1] or "loss" not in logs else logs | {"loss": math.nan}

    def _results(self, sums: Native) -> list[Native]:
        start = 0
        for variable, size in zip(self.variables, self._sizes, strict=True):
            variable.assign(ops.cast(ops.reshape(sums[start : start + size], tuple(variable.shape)), variable.dtype))
            start += size
        results = flattened(self._model.get_metrics_result())
        self._names = list(results)
        return [ops.convert_to_tensor(value) for value in results.values()]

    def _plain(self, value: Native) -> Any:
        numbers = self._backend.numbers(value)
        return numbers[0] if len(numbers) == 1 else np.asarray(numbers, np.float32).reshape(tuple(value.shape))


def flattened(logs: Mapping[str, Any]) -> Logs:
    """`logs` with the entries of nested dicts moved to the top."""
    flat: Logs = {}
    for name, value in logs.items():
        flat |= flattened(value) if isinstance(value, Mapping) else {name: value}
    return flat


def added(total: Sequence[float] | None, more: Sequence[float]) -> list[float]:
    """The sum of two tallies. `total` may be empty."""
    return [a + b for a, b in zip(total, more, strict=True)] if total else list(more)


def _not_a_sum(variable: Any) -> UsageError:
    return UsageError(
        f"The metric's variable {variable.path} is not a sum that starts at zero, so the workers' values cannot be "
        "added up. Have `update_state` only add to its variables, and combine them in `result`."
    )
