"""Says which of two evaluations is better, for `KeepBest` and `EarlyStopping`."""

import math
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from paceline.checkpoint.best import folder_name
from paceline.errors import PacelineWarning, UsageError
from paceline.hooks.base import Hook, HookSession
from paceline.hooks.values import scalars

By = str | Sequence[str] | Callable[[dict[str, Any]], Any]


class Ranking:
    """Turns scores into a tuple of which the higher wins."""

    def __init__(self, by: By) -> None:
        self._function = by if callable(by) else None
        self._terms = [] if callable(by) else _terms(by)

    def __str__(self) -> str:
        return ", ".join(f"{'-' * (sign < 0)}{name}" for sign, name in self._terms) or "a function"

    def check(self, metrics: Collection[str]) -> None:
        """Refuses, before there are scores, a name that these metrics cannot give."""
        for _, name in self._terms:
            if not any(name == metric or name.startswith(f"{metric}/") for metric in metrics):
                raise _unknown(name, metrics)

    def rank(self, scores: Mapping[str, Any]) -> tuple[float, ...] | None:
        """The tuple to compare. None if its first entry is NaN, which never wins; a later NaN loses the tie."""
        known = scalars(scores)
        if self._function:
            entries = self._call(self._function, scores)
        elif missing := [name for _, name in self._terms if name not in known]:
            raise _unknown(missing[0], known)
        else:
            entries = [sign * known[name] for sign, name in self._terms]
        return None if math.isnan(entries[0]) else tuple(-math.inf if math.isnan(e) else e for e in entries)

    @staticmethod
    def _call(function: Callable[[dict[str, Any]], Any], scores: Mapping[str, Any]) -> list[float]:
        try:
            value = function(dict(scores))
        except KeyError as error:
            raise _unknown(error.args[0] if error.args else "", scores) from error
        try:
            return [float(entry) for entry in (value if isinstance(value, tuple | list) and value else [value])]
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(f"The `by` function returned {value!r}. Return a number, or a tuple of them.") from None


class RankingHook(Hook):
    """The base of `KeepBest` and `EarlyStopping`, which rank the evaluations of one name."""

    def __init__(self, by: By, name: str) -> None:
        self.ranking = Ranking(by)
        self.name = folder_name(name)
        self._seen: set[str] = set()

    def after_evaluate(self, session: HookSession, name: str, scores: dict[str, Any]) -> None:
        self._seen.add(name)

    def end(self, session: HookSession) -> None:
        if self._seen and self.name not in self._seen and not session.cluster.has_evaluator:
            warnings.warn(
                f"{type(self).__name__} watches the evaluation {self.name!r}, but there were only "
                f"{sorted(self._seen)}. Give it one of these as `name`.",
                PacelineWarning,
                stacklevel=2,
            )


def _terms(by: object) -> list[tuple[int, str]]:
    texts = by.split(",") if isinstance(by, str) else by
    terms = []
    if isinstance(texts, Sequence) and all(isinstance(text, str) for text in texts):
        stripped = [text.strip() for text in texts if text.strip()]
        terms = [(-1, text[1:].strip()) if text[0] == "-" else (1, text) for text in stripped]
    if not terms or not all(name for _, name in terms):
        raise UsageError(f'by is {by!r}. Use a metric\'s name, a tuple such as ("dice", "-error"), or a function.')
    if (1, "loss") in terms:
        raise UsageError('by="loss" would prefer the worst model, since higher wins. Use "-loss".')
    return terms


def _unknown(name: object, known: Collection[str]) -> UsageError:
    return UsageError(f"There is no score {name!r} to rank by. Use one of: {', '.join(known) or 'none'}.")
