"""Turns a `model_fn` and an Estimator's options into Sessions."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from paceline.checkpoint.select import Which
from paceline.cluster import Cluster
from paceline.errors import UsageError
from paceline.hooks import Evaluate, Log, StopOnNan, Summaries
from paceline.hooks.base import Hook
from paceline.session.session import Session

ModelFunction = Callable[[Any], Mapping[str, Any]]

_OURS = ("directory", "checkpoint", "cluster")
_FOR_READING = ("model", "loss", "metrics", "precision", "seed", "device")


class SessionFactory:
    """Holds an Estimator's `model_fn` and options, and opens a Session for each of its calls."""

    def __init__(self, model_fn: ModelFunction, params: Any, options: Mapping[str, Any], cluster: Cluster) -> None:
        try:
            inspect.signature(model_fn).bind(params)
        except TypeError:
            raise UsageError(
                f"model_fn is a {type(model_fn).__name__} that cannot be called as model_fn(params). Pass a function "
                "that returns dict(model=..., optimizer=..., loss=...)."
            ) from None
        _check_keywords("Estimator was given", options)
        self._model_fn = model_fn
        self._params = params
        self.cluster = cluster
        self._options = {**options, "hooks": listed(options.get("hooks"))}

    def keywords(self, hooks: Iterable[Hook] | Hook | None = ()) -> dict[str, Any]:
        """Calls `model_fn` for a Session's keywords. The hooks are its own, then the Estimator's, then `hooks`."""
        made: object = self._model_fn(self._params)
        if not isinstance(made, Mapping) or "model" not in made:
            what = f"the keys {list(made)}" if isinstance(made, Mapping) else f"a {type(made).__name__}"
            raise UsageError(f"model_fn returned {what}. Return dict(model=..., optimizer=..., loss=...).")
        _check_keywords("model_fn returned", made)
        if twice := sorted(made.keys() & self._options.keys() - {"hooks"}):
            raise UsageError(f"Both model_fn and Estimator(...) give `{twice[0]}`. Give it in one place.")
        every_hook = [*listed(made.get("hooks")), *self._options["hooks"], *listed(hooks)]
        return {**made, **self._options, "hooks": every_hook}

    def trainer(self, keywords: Mapping[str, Any], directory: str, hooks: list[Hook]) -> Session:
        """Opens a Session that trains, and saves in `directory`."""
        return Session(**{**keywords, "hooks": hooks}, directory=directory, cluster=self.cluster)

    def reader(self, keywords: Mapping[str, Any], directory: str, checkpoint: Which, hooks: list[Hook]) -> Session:
        """Opens a Session that only evaluates or predicts, with the weights of one checkpoint."""
        kept = {key: value for key, value in keywords.items() if key in _FOR_READING}
        cluster = Cluster.detect({}, ()) if self.cluster.role == "evaluator" else self.cluster  # It works alone.
        return Session(**kept, directory=directory, checkpoint=checkpoint, hooks=hooks, cluster=cluster)


def listed(hooks: Iterable[Hook] | Hook | None) -> list[Hook]:
    """A list from any form of `hooks`: None, one hook, or several."""
    if hooks is None:
        return []
    return list(hooks) if isinstance(hooks, Iterable) else [hooks]


def with_defaults(hooks: list[Hook], kinds: Iterable[type[Hook]] = (StopOnNan, Log, Summaries)) -> list[Hook]:
    """`hooks`, and a new hook of each of `kinds` that they lack. The Session adds `Checkpoint` by itself."""
    return [*hooks, *(kind() for kind in kinds if not any(isinstance(hook, kind) for hook in hooks))]


def listening(hooks: list[Hook], *events: str) -> list[Hook]:
    """The hooks that do something at one of `events`, and so belong in a session that does not train."""
    heard = [hook for hook in hooks if any(getattr(type(hook), e, None) is not getattr(Hook, e) for e in events)]
    return [hook for hook in heard if not isinstance(hook, Evaluate)]


def _check_keywords(who: str, keywords: Mapping[str, Any]) -> None:
    known = [name for name in inspect.signature(Session).parameters if name not in _OURS]
    for name in keywords:
        if name not in known:
            raise UsageError(f"{who} `{name}`, which it cannot pass to a Session. Use any of: {', '.join(known)}.")
