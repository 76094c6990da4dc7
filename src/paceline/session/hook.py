"""The points at which a script's own code runs inside a session."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from paceline.errors import UsageError

if TYPE_CHECKING:
    from torch import nn

    from paceline.session.session import Session


@dataclass(frozen=True, slots=True)
class Step:
    """What `step` and `update` return."""

    loss: float
    """Over the whole batch when the strategy is synchronous."""
    outputs: Any
    """This worker's, detached. None from `update`."""
    global_step: int
    grad_norm: float | None
    """Before clipping."""
    applied: bool
    reason: Literal["retry", "stale", "nonfinite", "accumulating"] | None = None
    weight: float = 1.0
    """What `loss` is a mean over; 0 if every label was masked."""
    tally: list[float] = field(default_factory=list, repr=False)


class Hook:
    """Override what you need. Hooks run in the order of their list."""

    chief_only: bool = False
    """Runs on one worker at a time. `begin` is called on each worker that takes that role."""

    def begin(self, session: "Session") -> None: ...

    def before_step(self, session: "Session") -> None: ...

    def after_step(self, session: "Session", step: Step) -> None: ...

    def between_steps(self, session: "Session") -> None:
        """Once the script has done all that follows a step, and before any checkpoint of it."""

    def with_scores(self, session: "Session", name: str, scores: dict[str, Any], model: "nn.Module", step: int) -> None:
        """On any one worker whose `model` has the weights that earned `scores`; on another if that one dies."""

    def after_predict(self, session: "Session", rows: int, total: int | None) -> None: ...

    def after_evaluate(self, session: "Session", name: str, scores: dict[str, Any]) -> None: ...

    def after_save(self, session: "Session", path: str) -> None: ...

    def end(self, session: "Session") -> None: ...

    def state_dict(self) -> dict[str, Any]:
        """Is checkpointed, and sent to workers that join."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Hooks:
    def __init__(self, hooks: Iterable[Hook]) -> None:
        self._by_key: dict[str, Hook] = {}
        self._begun: set[str] = set()
        seen: Counter[str] = Counter()
        for hook in hooks:
            if not isinstance(hook, Hook):
                raise UsageError(f"{hook!r} is not a hook. Pass instances of subclasses of paceline.Hook.")
            seen[type(hook).__name__] += 1
            self._by_key[f"{type(hook).__name__} {seen[type(hook).__name__]}"] = hook
        self.chief_keeps_state = any(
            hook.chief_only and type(hook).state_dict is not Hook.state_dict for hook in self._by_key.values()
        )

    def __bool__(self) -> bool:
        return bool(self._by_key)

    def fire(self, event: str, session: "Session", leading: bool, *arguments: object) -> None:
        for key, hook in self._by_key.items():
            if event == "with_scores":
                getattr(hook, event)(session, *arguments)
            elif leading or not hook.chief_only:
                if key not in self._begun:
                    self._begun.add(key)
                    hook.begin(session)
                if event != "begin":
                    getattr(hook, event)(session, *arguments)

    def have_state(self) -> bool:
        return any(hook.state_dict() for hook in self._by_key.values())

    def state_dict(self, chief_only: bool = False) -> dict[str, Any]:
        return {key: hook.state_dict() for key, hook in self._by_key.items() if hook.chief_only or not chief_only}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, hook in self._by_key.items():
            if state.get(key):
                hook.load_state_dict(state[key])
