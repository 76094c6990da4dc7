"""The optimizer that a model was compiled with, taken apart into what a Session needs."""

from typing import Any

from torch import optim

import keras
from paceline.errors import UsageError
from paceline.keras import backends, optimizer_spec
from paceline.keras.backends.base import CompileMode
from paceline.keras.mirror import Mirror
from paceline.keras.optimizer import KerasOptimizer
from paceline.keras.table_optimizer import TableOptimizer
from paceline.protocol.journal import INITIAL_LOSS_SCALE

REOPEN_REMEDY = "Close this job, and call `distribute` again, with a new directory if it has one."


class CompiledOptimizer:
    """A model's optimizer as the `KerasOptimizer`s that its `KerasSession` trains with.

    The job's loss scale takes the place of a LossScaleOptimizer, and a MultiOptimizer becomes one for each member.
    A member's tables get a `TableOptimizer`.
    """

    def __init__(self, model: Any, mirror: Mirror, mode: CompileMode) -> None:
        self._model = model
        self._outer = model.optimizer
        self._trained = list(map(id, model.trainable_weights))
        if not self._outer.built:
            self._outer.build(model.trainable_weights)
        scales = isinstance(self._outer, keras.optimizers.LossScaleOptimizer)
        self._inner = inner = self._outer.inner_optimizer if scales else self._outer
        self.scale_ratio: float | None = self._outer.initial_scale / INITIAL_LOSS_SCALE if scales else None
        """Keras's loss scale divided by the job's; None without a LossScaleOptimizer."""
        self._members = [member for member in getattr(inner, "optimizers", [inner]) if member.built]
        by_key = {inner._var_key(variable): variable for variable in model.trainable_weights}  # noqa: SLF001
        keys = [[inner._var_key(variable) for variable in member._trainable_variables] for member in self._members]  # noqa: SLF001
        if {key for some in keys for key in some} != by_key.keys():
            raise UsageError(
                "The optimizer was built for other weights than are trainable now. Compile the model with a new one."
            )
        self.optimizers: list[KerasOptimizer] = []
        self._of_tables: list[TableOptimizer] = []
        for member, some in zip(self._members, keys, strict=True):
            own = {id(by_key[key]): by_key[key] for key in some}
            if tables := [layer for layer in mirror.tables if id(layer.stand_in) in own]:
                self._of_tables.append(TableOptimizer(member, tables, is_member=member is not inner))
            if pairs := [(own[key], mirror.tensors[mirror.position[key]]) for key in own if key in mirror.position]:
                self.optimizers.append(KerasOptimizer.around(member, pairs, mode))
        self.for_session: list[optim.Optimizer] = [*self.optimizers, *(each.rule for each in self._of_tables)]
        self._with_rates = [*self.optimizers, *(each.rule for each in self._of_tables if not each.has_schedule)]
        self._settings = self._present_settings()
        self._counts = {id(o): (o.variables[0], int(o.variables[0])) for o in (inner, *self._members)}
        self.has_averages = any(member.use_ema for member in self._members)
        if self.has_averages and self._of_tables:
            raise UsageError("The optimizer has use_ema, and a table's rows cannot be averaged. Leave it out.")

    @property
    def clip_norm(self) -> float | None:
        """`global_clipnorm`, where the Session can apply it for the servers."""
        inner = self._inner
        if not inner.global_clipnorm or inner.gradient_accumulation_steps:
            return None
        return float(inner.global_clipnorm * (inner.loss_scale_factor or 1))

    def check_runs_without_allreduce(self) -> None:
        """Refuses an optimizer that works only under AllReduce."""
        if any(member.global_clipnorm for member in self._members if member is not self._inner):
            raise UsageError(
                "A member of the MultiOptimizer has global_clipnorm, which only AllReduce can apply to a part of "
                "the model. Use that, or clipnorm."
            )

    def check_unchanged(self) -> None:
        """Raises if the script has changed the optimizer, its settings or the trainable weights since."""
        if self._model.optimizer is not self._outer:
            raise UsageError(f"The model was compiled with another optimizer than this job shares. {REOPEN_REMEDY}")
        if list(map(id, self._model.trainable_weights)) != self._trained:
            raise UsageError(f"The model has other trainable weights than this job shares. {REOPEN_REMEDY}")
        if self._present_settings() != self._settings:
            raise UsageError(
                f"The optimizer's settings have changed, and only a plain learning_rate may. {REOPEN_REMEDY}"
            )

    def count(self, step: int, on_servers: bool) -> None:
        """Sets `iterations` of the optimizers that do not run on this worker."""
        for optimizer in self.optimizers:
            optimizer.take_state()
        for of_tables in self._of_tables:
            of_tables.take_state()
        for key, (variable, first) in self._counts.items():
            if on_servers or all(key != id(optimizer.keras) for optimizer in self.optimizers):
                backends.current().assign_integers(variable, first + step)

    def take_rates(self) -> None:
        """Notes the learning rates that the script has set."""
        for optimizer in self.optimizers:
            optimizer.take_rate()
        for of_tables in self._of_tables:
            if not of_tables.has_schedule:
                of_tables.take_rate()

    def schedule_tables(self, step: int, on_servers: bool) -> None:
        """Sets their rates for the update that follows `step`. A table's rule takes a number, and no schedule."""
        if scheduled := [each for each in self._of_tables if each.has_schedule]:
            self.count(step, on_servers)
            for of_tables in scheduled:
                of_tables.take_rate()

    def rates(self) -> list[float | None]:
        """Each optimizer's learning rate. None where the rate is left to a schedule."""
        return [optimizer.param_groups[0]["lr"] for optimizer in self._with_rates]

    def set_rates(self, rates: list[float | None]) -> None:
        """Sets the rates, as `rates` gave them on the chief."""
        for optimizer, rate in zip(self._with_rates, rates, strict=True):
            for group in optimizer.param_groups:
                group["lr"] = rate

    def _present_settings(self) -> list[Any]:
        return [(optimizer_spec.describe(member), id(optimizer_spec.rate_of(member))) for member in self._members]
