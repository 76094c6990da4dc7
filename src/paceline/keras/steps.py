"""The model's own train, test and predict steps, compiled to compute with the mirror's tensors."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

import keras
from keras import ops
from paceline.errors import PacelineWarning, UsageError
from paceline.keras import terms
from paceline.keras.backends.base import Function, KerasBackend, Native, Variable, VariableRoles
from paceline.keras.capture import ONE_UPDATE, GradientCapture
from paceline.keras.lookups import RowGradient, TableLookups
from paceline.keras.mirror import Mirror
from paceline.keras.optimizer_spec import is_linear
from paceline.keras.tally import Logs, Tally, flattened

SumOverSlices = Callable[[list[float]], list[float]]
"""Sums numbers over the slices of a batch."""
Predict = Callable[[Sequence[Tensor], Any], Any]


def overrides(model: Any, method: str) -> bool:
    """Whether the model has its own `method`, in place of that of `keras.Model`."""
    return getattr(type(model), method) is not getattr(keras.Model, method) or method in vars(model)


def is_unbuilt(model: Any) -> bool:
    """Whether the compiled loss or metrics have yet to see a batch."""
    return any(part is not None and not part.built for part in (model._compile_loss, model._compile_metrics))  # noqa: SLF001


def seeds_of(model: Any) -> list[Variable]:
    """The states of the model's seed generators: the variables that are neither weights nor metrics."""
    weights = set(map(id, [*model.weights, *model.metrics_variables]))
    return list({id(variable): variable for variable in model.variables if id(variable) not in weights}.values())


@dataclass
class SliceGradients:
    """What `train_step` computed on one slice, for `KerasExecutor`."""

    gradients: dict[int, Tensor]
    """By position in the mirror. They may share memory with each other, and with the backend."""
    of_rows: list[RowGradient]
    loss: float
    tally: list[float]


class Steps:
    """The compiled train and test steps of a `KerasSession`, for one `compile` of its model.

    `sample` is a batch. It builds the model's loss and metrics, whose variables the compiled functions must know.
    """

    def __init__(self, model: Any, mirror: Mirror, backend: KerasBackend, sample: Any) -> None:
        self._model = model
        self._mirror = mirror
        self._backend = backend
        self._lookups = TableLookups(model, mirror.tables, backend)
        if is_unbuilt(model):
            model._symbolic_build(data_batch=self._lookups.inputs(sample))  # noqa: SLF001
        self._differentiated = model.trainable_weights
        self._trained = [variable for variable in self._differentiated if id(variable) in mirror.position]
        """Without the stand-ins of tables."""
        self._seeds = seeds_of(model)
        self._positions = [mirror.position[id(variable)] for variable in self._trained]
        self._tally = Tally(model, backend)
        self._returned: dict[str, list[str]] = {}
        """The names of the logs that each custom step gives."""
        self._custom = {kind for kind in ("train", "test") if overrides(model, f"{kind}_step")}
        self._is_uneven: bool | None = None if terms.losses_of(model) else False
        self._warned = False
        self._warns_of_sparse = not is_linear(model.optimizer)
        self.compile()
        if self._tally.has_own_metrics:
            with torch.no_grad():
                twice = self._lookups.function(self._score_twice, VariableRoles(mirror.variables))
                self._tally.check_doubled(*twice(mirror.tensors, backend.inputs(sample)))

    def compile(self) -> None:
        """Makes the functions anew. A graph keeps whatever constants the layers had when it was traced."""
        model, mirror, backend = self._model, self._mirror, self._backend
        mode = backend.mode(model)
        weights = mirror.variables
        counters = model.optimizer.variables if "train" in self._custom else model.optimizer.variables[:1]
        state = [*self._seeds, *(variable for variable in counters if not variable.ndim)]
        roles = VariableRoles(weights, mirror.buffers, state, True)
        self._train = self._lookups.training_function(self._train_step, self._forward, roles)
        self._dry_pass = backend.function(self._weights_after_pass, VariableRoles(weights, (), self._seeds), mode)
        self._dry_run = backend.function(self._weights_after_step, VariableRoles(weights, (), state), mode)
        self._test = self._lookups.function(self._test_step, VariableRoles(weights, (), self._seeds))
        self._divisors = self._lookups.function(self._measure, VariableRoles(weights), "measure")

    def compute_gradients(
        self, batch: Any, examples: int, loss_scale: float | None, all_reduce: SumOverSlices | None
    ) -> SliceGradients:
        """Runs `train_step` on a slice, and takes its gradients in place of an update."""
        backend = self._backend
        tensors = self._mirror.tensors
        data = self._lookups.inputs(batch)
        factors = self._factors(data, examples, all_reduce) if all_reduce and self._is_uneven is not False else None
        scale = None if loss_scale is None else backend.inputs_from(np.asarray(loss_scale, np.float32))
        backend.set_training(self._model, True)
        with torch.enable_grad():
            (gradients, loss, state, logged), of_rows = self._train(tensors, data, scale, factors)
        if loss_scale is not None:
            of_rows = [(rows, gradient / loss_scale) for rows, gradient in of_rows]
        natives = {at: g for at, g in zip(self._positions, gradients, strict=True) if g is not None}
        found = dict(zip(natives, backend.gradients(list(natives.values())), strict=True))
        if not found and not of_rows:
            raise UsageError("No variable has a gradient. Give `compile` a loss that depends on the model's weights.")
        if len(found) < len(gradients):
            self._note_missing(found)
        losses, *numbers = backend.all_numbers([loss, *state, *logged])
        return SliceGradients(found, of_rows, losses[0], self._tally.of_batch(numbers, examples))

    def test(self, tensors: Sequence[Tensor], batch: Any, examples: int) -> list[float]:
        """Runs `test_step` with the weights `tensors`, and gives the batch's tally."""
        self._backend.set_training(self._model, False)
        with torch.no_grad():
            state, logged = self._test(tensors, self._lookups.inputs(batch))
            return self._tally.of_batch(self._backend.all_numbers([*state, *logged]), examples)

    def logs(self, kind: str, sums: Sequence[float] | None) -> Logs:
        """Keras's logs from a sum of tallies of "train" or "test" steps."""
        return self._tally.logs(sums, self._returned.get(kind))

    def needs_dry_run(self, kind: str) -> bool:
        """Whether the model has a custom step of this kind that has not run yet."""
        return kind in self._custom and kind not in self._returned

    def dry_run(self, kind: str, batch: Any) -> None:
        """Runs a custom step once and undoes it, to learn its logs and to refuse what cannot be followed."""
        backend = self._backend
        seeds = [backend.read(seed).clone() for seed in self._seeds]
        try:
            if kind == "test":
                self.test(self._copies(), batch, 1)
                return
            if changed := self._changed_by(self._dry_run, batch):
                with suppress(Exception):  # The step may call the model in a way of its own.
                    changed -= self._changed_by(self._dry_pass, batch)  # A layer may write its own weights.
            if changed:
                name = self._mirror.names[min(changed)]
                raise UsageError(f"The model's train_step changes {name} itself. {ONE_UPDATE}")
        except BaseException:
            self._returned.pop(kind, None)
            raise
        finally:
            for seed, value in zip(self._seeds, seeds, strict=True):
                backend.assign(seed, value)

    def _copies(self) -> list[Tensor]:
        return [tensor.detach().clone() for tensor in self._mirror.tensors]

    def _changed_by(self, function: Function, batch: Any) -> set[int]:
        """The positions of the trained variables that `function` gives other values for."""
        after = map(self._backend.tensor, function(self._copies(), self._backend.inputs(batch)))
        return {
            at
            for at, value in zip(self._positions, after, strict=True)
            if not torch.allclose(value, self._mirror.tensors[at], 1e-4, 1e-6, equal_nan=True)
        }

    def _train_step(self, data: Any, scale: Native | None, factors: Native | None) -> Any:
        model, backend = self._model, self._backend
        self._tally.reset()
        capture = GradientCapture(model.optimizer, self._differentiated, scale)
        with capture.active(), nullcontext() if factors is None else terms.scaled(model, factors):
            logs = flattened(backend.step(model, "train", data) or {})
        pairs = zip(self._differentiated, capture.gradients(), strict=True)
        captured = [gradient for variable, gradient in pairs if id(variable) in self._mirror.position]
        gradients = [None if gradient is None else backend.dense(gradient) for gradient in captured]
        if sparse := [v.path for v, a, b in zip(self._trained, captured, gradients, strict=True) if a is not b]:
            self._note_sparse(sparse[0])
        if scale is not None:
            gradients = [None if g is None else g / ops.cast(scale, g.dtype) for g in gradients]
        loss = next((logs[name] for name in ["loss", *logs] if name in logs and "loss" in name), 0.0)
        return gradients, ops.convert_to_tensor(loss), self._tally.state(), self._logged("train", logs)

    def _forward(self, data: Any, *_: object) -> None:
        """The part of Keras's own `train_step` that may call a table."""
        model = self._model
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        outputs = model(x, training=True) if model._call_has_training_arg else model(x)  # noqa: SLF001
        model._compute_loss(x=x, y=y, y_pred=outputs, sample_weight=sample_weight, training=True)  # noqa: SLF001

    def _weights_after_step(self, data: Any) -> list[Native]:
        self._train_step(data, None, None)
        return [ops.convert_to_tensor(variable) for variable in self._trained]

    def _weights_after_pass(self, data: Any) -> list[Native]:
        self._model(keras.utils.unpack_x_y_sample_weight(data)[0], training=True)
        return [ops.convert_to_tensor(variable) for variable in self._trained]

    def _test_step(self, data: Any) -> Any:
        self._tally.reset()
        logs = flattened(self._backend.step(self._model, "test", data) or {})
        return self._tally.state(), self._logged("test", logs)

    def _logged(self, kind: str, logs: Logs) -> list[Native]:
        if kind not in self._custom:
            return []
        self._returned[kind] = list(logs)
        return [ops.mean(ops.cast(ops.convert_to_tensor(value), "float32")) for value in logs.values()]

    def _measure(self, data: Any) -> list[Native | None]:
        with self._without_effects():
            return terms.divisors(self._model, data)

    def _score_twice(self, data: Any) -> list[list[Native]]:
        with self._without_effects():
            return self._tally.scored_twice(data)

    def _without_effects(self) -> Any:
        return keras.StatelessScope([(v, v.value) for v in self._model.variables], initialize_variables=False)

    def _factors(self, data: Any, examples: int, all_reduce: SumOverSlices) -> Native | None:
        """It costs a round trip, and on torch a forward pass, so only the models that need it go on paying."""
        self._backend.set_training(self._model, False)
        # A recurrent layer draws its masks even then, and only a worker's first slice may come by here.
        with torch.no_grad(), torch.random.fork_rng([t.device for t in self._mirror.tensors[:1] if t.is_cuda]):
            divisors = self._divisors(self._mirror.tensors, data)
        self._is_uneven = any(divisor is not None for divisor in divisors)
        if not self._is_uneven:
            return None
        own = [*(examples if d is None else self._backend.numbers(d)[0] for d in divisors), examples]
        return self._backend.inputs_from(np.asarray(terms.factors(self._model, own, all_reduce(own)), np.float32))

    def _note_sparse(self, name: str) -> None:
        if self._warns_of_sparse:
            self._warns_of_sparse = False
            warnings.warn(
                f"{name} may end unlike under plain `fit` on TensorFlow, where the optimizer squares or clips each "
                "use of an id by itself. A job first adds up the uses in a batch, as plain Keras does on torch and "
                "JAX. SGD without clipping gives the same on all.",
                PacelineWarning,
                stacklevel=2,
            )

    def _note_missing(self, found: dict[int, Tensor]) -> None:
        if not self._warned:
            self._warned = True
            missing = [self._mirror.variables[at].path for at in self._positions if at not in found]
            warnings.warn(f"Gradients do not exist for variables {missing}, so they stay as they are.", stacklevel=2)


def predictor(model: Any, mirror: Mirror, backend: KerasBackend) -> Predict:
    """A function from weights and a batch to the outputs, as tensors of their own on the CPU."""
    roles = VariableRoles(mirror.variables, (), seeds_of(model))
    lookups = TableLookups(model, mirror.tables, backend)
    compiled = lookups.function(lambda data: backend.step(model, "predict", data), roles)

    def predict(tensors: Sequence[Tensor], batch: Any) -> Any:
        backend.set_training(model, False)
        with torch.no_grad():
            outputs = compiled(tensors, lookups.inputs(batch))
        return keras.tree.map_structure(lambda output: backend.tensor(output).to("cpu", copy=True), outputs)

    return predict
