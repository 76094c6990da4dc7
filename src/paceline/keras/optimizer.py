"""A Keras optimizer behind PyTorch's interface, so that workers, servers and checkpoints treat it like any other.

Servers import this module, so it imports Keras only when an optimizer is built.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

from paceline.errors import UsageError
from paceline.keras import backends, optimizer_spec
from paceline.keras.backends.base import CompileMode, Variable, VariableRoles, Views
from paceline.keras.slots import Slots
from paceline.tensors import tree

_USE_ALLREDUCE = "Use AllReduce, under which each worker runs the optimizer itself."


class KerasOptimizer(optim.Optimizer):
    """On a worker it runs the user's own object. On a server it runs one that is built from its spec.

    A group holds the variables with the same traits, and the learning rate: None if a schedule gives it.
    """

    def __init__(
        self,
        params: list[dict[str, Any]],
        spec: optimizer_spec.KerasOptimizerSpec,
        _own: tuple[Any, list[Variable], CompileMode] | None = None,
    ) -> None:
        self._state: defaultdict[Tensor, Any] = defaultdict(dict)
        self._is_exported = False
        super().__init__(params, {})
        self.defaults = {"spec": spec}  # Not through the groups, which travel with every step.
        self.is_elementwise = optimizer_spec.is_elementwise(spec)
        self._tensors: list[Tensor] = [tensor for group in self.param_groups for tensor in group["params"]]
        if _own is None:
            optimizer_spec.import_keras()
            traits = [group["traits"] for group in self.param_groups for _ in group["params"]]
            values = [backends.current().native(tensor.detach().clone()) for tensor in self._tensors]
            rebuilt, variables = optimizer_spec.rebuild(spec, values, traits)
            _own = (rebuilt, variables, "xla")
        assert _own is not None
        self.keras, self._variables, mode = _own
        backend = backends.current()
        self._gradients = Views(backend)
        self._slots = Slots(self.keras, self._variables, spec["name"], backend)
        self._rate: float | None = None
        """What the learning rate's variable is known to hold."""
        roles = VariableRoles(self._variables, range(len(self._variables)), self.keras.variables)
        # XLA fuses an update into one pass over the weights. Others' optimizers may use what it cannot compile.
        fuses = mode == "graph" and not spec["module"] and (spec["schedule"] or self._has_settable_rate)
        self._apply = backend.function(self._apply_gradients, roles, "xla" if fuses else mode)

    @classmethod
    def around(cls, optimizer: Any, pairs: Sequence[tuple[Variable, Tensor]], mode: CompileMode) -> "KerasOptimizer":
        """Wraps the user's built optimizer. `pairs` are its variables, with the tensors that mirror them."""
        groups: dict[str, dict[str, Any]] = {}
        for variable, tensor in pairs:
            traits = optimizer_spec.traits_of(optimizer, variable)
            groups.setdefault(repr(traits), {"params": [], "lr": None, "traits": traits})["params"].append(tensor)
        by_tensor = {id(tensor): variable for variable, tensor in pairs}
        variables = [by_tensor[id(tensor)] for group in groups.values() for tensor in group["params"]]
        wrapped = cls(list(groups.values()), optimizer_spec.describe(optimizer), (optimizer, variables, mode))
        wrapped.take_rate()
        return wrapped

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        """A copy of the slots. The caller may change it, so the next `take_state` loads it back."""
        if not self._is_exported:
            self._state.update(zip(self._tensors, self._slots.export(), strict=True))
            self._is_exported = True
        return self._state

    @state.setter
    def state(self, state: defaultdict[Tensor, Any]) -> None:
        self._state, self._is_exported = state, bool(state)

    @property
    def has_own_schedule(self) -> bool:
        """Whether the rate comes from the user's code, which is never sent to servers."""
        return not self._has_settable_rate and not self.defaults["spec"]["schedule"]

    def state_variables(self) -> list[Variable]:
        """Those of the Keras optimizer's variables that only its updates are expected to set."""
        return self._slots.variables()

    def take_state(self) -> None:
        """Brings the Keras optimizer up to date with `state` and the groups."""
        if self._is_exported:
            if self._state:
                self._slots.load([self._state[tensor] for tensor in self._tensors])
            self._state.clear()
            self._is_exported = False
        rate = self.param_groups[0]["lr"]
        if rate != self._rate and rate is not None and self._has_settable_rate:
            self.keras.learning_rate = self._rate = rate

    def take_rate(self, of_schedule: bool = False) -> None:
        """Puts the Keras optimizer's rate into the groups, in which it travels."""
        if self._has_settable_rate or of_schedule:
            self._rate = float(self.keras.learning_rate)
            for group in self.param_groups:
                group["lr"] = self._rate

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Has the Keras optimizer apply each tensor's `grad`."""
        self.take_state()
        gradients = self._gradients.of([None if t.grad is None else t.grad.to_dense() for t in self._tensors])
        with torch.no_grad():
            self._apply(self._tensors, gradients)

    def check_runs_on_servers(self) -> None:
        """Refuses an optimizer that servers could not rebuild, or could not run on a shard."""
        spec = self.defaults["spec"]
        name, config = spec["name"], spec["config"]
        for variable in self._variables:
            if variable.constraint is not None or variable.overwrite_with_gradient:
                what = "has a constraint" if variable.constraint else "is overwritten with its gradient"
                raise UsageError(f"{variable.path} {what}, which the servers cannot honour. {_USE_ALLREDUCE}")
        if config.get("global_clipnorm") and config.get("gradient_accumulation_steps"):
            raise UsageError(
                "The servers cannot combine global_clipnorm with gradient_accumulation_steps, since no shard knows "
                f"the norm of what has accumulated. Use a larger batch_size, or clipnorm. Or: {_USE_ALLREDUCE}"
            )
        if name == "ScheduleFreeAdamW" and optimizer_spec.import_keras().config.backend() == "jax":
            raise UsageError(f"{name} computes otherwise on JAX than on torch, which the servers run. {_USE_ALLREDUCE}")
        if self._slots.unowned:
            raise UsageError(
                f"{name} keeps {', '.join(self._slots.unowned)} outside a list with one slot for each variable, "
                f"so shards cannot share it. Make slots with `add_optimizer_variables`. Or: {_USE_ALLREDUCE}"
            )
        if spec["module"]:
            self._check_config_is_complete(name)

    @property
    def _has_settable_rate(self) -> bool:
        return hasattr(optimizer_spec.rate_of(self.keras), "assign")

    def _apply_gradients(self, gradients: list[Any]) -> None:
        pairs = [pair for pair in zip(gradients, self._variables, strict=True) if pair[0] is not None]
        if pairs:
            self.keras.apply(*map(list, zip(*pairs, strict=True)))
        else:  # The update's gradients are all on other shards.
            self.keras.variables[0].assign_add(1)

    def _check_config_is_complete(self, name: str) -> None:
        """A user's class may leave settings out of its config, and would then run with its defaults."""
        try:
            spec = tree.loads(tree.dumps(self.defaults["spec"]))
            rebuilt = type(self.keras).from_config(spec["config"] | {"learning_rate": 0.0})
        except Exception as error:
            raise UsageError(f"The servers cannot build {name} from its config: {error!r}. {_USE_ALLREDUCE}") from error
        for key, value in vars(self.keras).items():
            is_setting = isinstance(value, bool | int | float | str) and key not in ("name", "built")
            if is_setting and not key.startswith("_") and getattr(rebuilt, key, value) != value:
                raise UsageError(
                    f"{name} has {key}={value!r}, which the servers would miss. Add it to `get_config`. "
                    f"Or: {_USE_ALLREDUCE}"
                )
