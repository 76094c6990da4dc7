"""The points at which a script's own code runs inside a session."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from torch import nn, optim

from paceline.cluster import Cluster
from paceline.data.examples import Examples
from paceline.errors import UsageError
from paceline.placement import Placement
from paceline.step.loader import Position
from paceline.step.result import Step
from paceline.strategies import Strategy
from paceline.worker.telemetry import Telemetry


class HookSession(Protocol):
    """What Paceline's own hooks use of the session that they get. `paceline.Session` says what each member does."""

    model: nn.Module
    optimizers: list[optim.Optimizer]
    cluster: Cluster
    strategy: Strategy
    directory: str | None
    telemetry: Telemetry

    @property
    def global_step(self) -> int: ...
    @property
    def local_step(self) -> int: ...
    @property
    def scored_step(self) -> int: ...
    @property
    def examples(self) -> int: ...
    @property
    def history(self) -> int: ...
    @property
    def position(self) -> Position | None: ...
    @property
    def batch_examples(self) -> Examples | None: ...
    @property
    def store(self) -> str | None: ...
    @property
    def is_chief(self) -> bool: ...
    @property
    def is_active(self) -> bool: ...
    @property
    def is_save_due(self) -> bool: ...
    @property
    def should_stop(self) -> bool: ...
    def evaluate(
        self, data: Any, batch_size: int | None, metrics: Any, *, model: nn.Module | None, fn: Any, name: str
    ) -> dict[str, Any]: ...
    def training_metrics(self, reader: object = None) -> dict[str, Any]: ...
    def once(self, name: str, fn: Callable[[], Any]) -> Any: ...
    def placement(self) -> Placement: ...
    def request_stop(self, at_step: int = 0) -> None: ...
    def request_save(self) -> None: ...
    def expect_save(self, *, after_this_step: bool = False) -> None: ...
    def limit_updates(self, loss: float, grad_norm: float) -> None: ...
    def abandon(self, error: BaseException | None = None, *, everywhere: bool = False) -> None: ...


class Hook:
    """Override what you need. Hooks run in the order of their list. `session` is the Session."""

    chief_only: bool = False
    """Runs on one worker at a time. `begin` is called on each worker that takes that role."""

    def begin(self, session: Any) -> None:
        """The session has opened, or for a `chief_only` hook, this worker has become the chief."""

    def before_step(self, session: Any) -> None:
        """Before each update, whether or not it will be applied."""

    def after_step(self, session: Any, step: Step) -> None:
        """After each update. `step.applied` says whether it counted."""

    def between_steps(self, session: Any) -> None:
        """Once the script has done all that follows a step, and before any checkpoint of it."""

    def with_scores(self, session: Any, name: str, scores: dict[str, Any], model: nn.Module, step: int) -> None:
        """On any one worker whose `model` has the weights that earned `scores`; on another if that one dies."""

    def after_predict(self, session: Any, rows: int, total: int | None) -> None:
        """On the worker that gets the predictions, after each piece. `rows` counts all so far."""

    def after_evaluate(self, session: Any, name: str, scores: dict[str, Any]) -> None:
        """On each worker that took part in the evaluation `name`. `session.scored_step` is the weights' step."""

    def after_save(self, session: Any, path: str) -> None:
        """On the worker that wrote the checkpoint at `path`."""

    def end(self, session: Any) -> None:
        """The session is about to close. An error skips this."""

    def state_dict(self) -> dict[str, Any]:
        """The hook's state, which is checkpointed, and sent to workers that join."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` gave. It is not called for an empty state."""


class Hooks:
    """A session's hooks, in order. Each one's state is keyed by its class name and a count, as in "Log 1"."""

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

    def fire(self, event: str, session: HookSession, leading: bool, *arguments: object) -> None:
        """Calls the method `event` of each hook, after its `begin` if that is still to come.

        Unless `leading`, it skips the `chief_only` hooks. `with_scores` goes to every hook, begun or not.
        """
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
        """Whether any hook has something to save."""
        return any(hook.state_dict() for hook in self._by_key.values())

    def state_dict(self, chief_only: bool = False) -> dict[str, Any]:
        """The states of all the hooks, or of the `chief_only` ones."""
        return {key: hook.state_dict() for key, hook in self._by_key.items() if hook.chief_only or not chief_only}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Gives each hook its state, if `state` has one for it."""
        for key, hook in self._by_key.items():
            if state.get(key):
                hook.load_state_dict(state[key])
