"""Sends the script's calls of `optimizer.step()` to the session, which steps when the update is decided."""

from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

from torch import optim

from paceline.errors import UsageError


def redirect_step(optimizer: optim.Optimizer, on_step: Callable[[], None], is_ours: Callable[[], bool]) -> ExitStack:
    """Until the result is closed, `optimizer.step()` calls `on_step`, unless the call `is_ours`.

    A hook could not keep the optimizer from stepping. Schedulers replace `step` in the same way.
    """
    own, original, is_on = vars(optimizer).get("step"), optimizer.step, True

    def step(_: optim.Optimizer, *arguments: Any, **options: Any) -> Any:
        if is_ours() or not is_on:
            return original(*arguments, **options)
        if any(given is not None for given in (*arguments, *options.values())):
            raise UsageError("optimizer.step() takes no closure here. Call session.backward(loss), and then step().")
        on_step()
        return None

    def undo() -> None:
        nonlocal is_on
        is_on = False
        if vars(optimizer).get("step") is redirected:  # Otherwise a later scheduler has wrapped it.
            vars(optimizer).update(step=own) if own else vars(optimizer).pop("step")

    vars(step).update(getattr(own, "__dict__", {}))  # A scheduler looks for its mark there.
    redirected = vars(optimizer)["step"] = MethodType(step, optimizer)
    stack = ExitStack()
    stack.callback(undo)
    return stack
