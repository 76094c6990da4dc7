"""Notices what a script does to its optimizer that the servers' copy of it would miss."""

import inspect
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import optim

from paceline.errors import PacelineWarning
from paceline.tensors import optimizers, tree
from paceline.tensors.own_state import OwnState, data_attributes

_EVERY = 16
"""Steps between two looks. There is one at each end of a loop too."""


class OptimizerEdits:
    """The worker's optimizer never steps, so whatever changes in it outside its groups is the script's doing."""

    def __init__(self, optimizer: optim.Optimizer, on_release: Callable[[Callable[[], None]], object]) -> None:
        self._optimizer = optimizer
        self._on_release = on_release
        self._has_own_code = not OwnState(optimizer).is_known
        self._state: _WatchedState | None = None
        self._attributes: dict[str, Any] = {}
        self._steps = 0
        self._warned: set[str] = set()
        for missed in optimizers.missed_by_a_copy(optimizer) if self._has_own_code else ():
            self._warn(missed, "Keep settings in `defaults` or in the groups")
        self.remember()
        self._check_step()

    def remember(self) -> None:
        """Paceline has loaded the optimizer's state."""
        self._attributes = tree.detach(data_attributes(self._optimizer)) if self._has_own_code else {}

    def on_step(self) -> None:
        """Checks at some steps."""
        if self._steps % _EVERY == 0:
            self.check()
        self._steps += 1

    def check(self) -> None:
        """Warns once of each thing."""
        optimizer = self._optimizer
        self._check_step()
        if self._state is None:
            self._watch_state()
        elif optimizer.state is not self._state:
            self._warn("the `state` that the script has loaded or replaced", "Load it before the Session opens")
        for name, value in data_attributes(optimizer).items() if self._has_own_code else ():
            if name not in self._attributes or not tree.same(value, self._attributes[name]):
                self._warn(f"the script's change of `{name}`", "Keep settings that change in the groups")

    def _check_step(self) -> None:
        own = vars(self._optimizer)
        remedy = "Put that code in the `step` of a subclass"
        if "step" in own and not _only_steps(own["step"], type(self._optimizer).step):
            self._warn("the function that the script has put in place of its `step`", remedy)
        for kind in ("pre", "post"):
            for hook in own.get(f"_optimizer_step_{kind}_hooks", {}).values():
                if not _module_of(hook).startswith("paceline."):
                    self._warn(f"its step {kind}-hook {getattr(hook, '__name__', type(hook).__name__)}", remedy)

    def _watch_state(self) -> None:
        own = vars(self._optimizer)
        if type(plain := own.get("state")) is not defaultdict:
            return
        watched = self._state = own["state"] = _WatchedState(plain.default_factory, plain)
        missed = "what the script does with its `state`, which is empty or out of date on a worker"
        watched.on_use = partial(self._warn, missed, "Use `state` only before the Session opens or after it closes")

        def undo() -> None:
            watched.on_use = None
            if own["state"] is watched:
                plain.clear()
                plain.update(watched.items())
                own["state"] = plain

        self._on_release(undo)

    def _warn(self, missed: str, remedy: str) -> None:
        if missed not in self._warned:
            self._warned.add(missed)
            warnings.warn(
                f"The servers run their own copy of {type(self._optimizer).__name__}, without {missed}. "
                f"{remedy}, or use AllReduce, under which each worker runs the optimizer itself.",
                PacelineWarning,
                stacklevel=2,
            )


def _reporting(name: str) -> Any:
    plain = getattr(defaultdict, name)

    def method(state: "_WatchedState", *arguments: Any) -> Any:
        if state.on_use:
            callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
            if not any(caller.startswith("paceline.tensors.") for caller in callers):  # That saves and loads it.
                on_use, state.on_use = state.on_use, None
                on_use()
        return plain(state, *arguments)

    return method


class _WatchedState(defaultdict[Any, Any]):
    """Reports the script's first use. No comparison would show that an empty state was read or cleared."""

    on_use: Callable[[], None] | None = None
    __getitem__, __setitem__, __delitem__ = map(_reporting, ("__getitem__", "__setitem__", "__delitem__"))
    __contains__, __iter__, get, pop = map(_reporting, ("__contains__", "__iter__", "get", "pop"))
    keys, values, items, clear = map(_reporting, ("keys", "values", "items", "clear"))

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (self.default_factory,), None, None, iter(self.items())


def _only_steps(step: Any, of_class: Any) -> bool:
    """Whether it is the class's, in no other wrappers than those of a scheduler, the compiler or a session."""
    while (step := getattr(step, "__func__", step)) is not of_class:
        if _module_of(step).startswith("paceline."):  # What that wraps was checked before.
            return True
        if not (_module_of(step).startswith("torch.") and hasattr(step, "__wrapped__")):
            return False
        step = step.__wrapped__
    return True


def _module_of(function: Any) -> str:
    """Where its code is, whatever `functools.wraps` has put in `__module__`."""
    return str(getattr(function, "__globals__", {}).get("__name__", ""))
