"""Reads `--chaos`, and decides which fault strikes which task, and when. `ChaosInjector` carries that out."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.errors import UsageError

_FROM_WITHIN = ("hang", "flip")
_KINDS = ("kill", "freeze", *_FROM_WITHIN)
_ROLES = {"worker": "worker", "ps": "ps", "server": "ps", "coordinator": "coordinator"}
_LEAST = {"seed": 0, "count": 1, "step": 0, "steps": 1}


@dataclass(frozen=True)
class ChaosSpec:
    """A parsed `--chaos`: which faults to inject, into which roles, and how often."""

    kinds: tuple[str, ...] = ("kill",)
    roles: tuple[str, ...] = ("worker",)
    every: float = 15.0
    """Seconds between faults, unless `steps` is given."""
    steps: int | None = None
    step: int | None = None
    """The global step of the first fault."""
    count: int | None = None
    seed: int = 0

    @property
    def strikes_from_within(self) -> bool:
        """Some of its faults are such that a worker has to bring them on itself."""
        return any(kind in _FROM_WITHIN for kind in self.kinds)


def parse_chaos(text: str) -> ChaosSpec:
    """Reads a list such as `kill,freeze,every=15,roles=worker+ps`."""
    kinds: set[str] = set()
    options: dict[str, str] = {}
    for item in filter(None, (item.strip() for item in text.lower().split(","))):
        key, equals, value = (part.strip() for part in item.partition("="))
        if item in _KINDS:
            kinds.add(item)
        elif not equals or key not in ("every", "roles", *_LEAST):
            raise UsageError(
                f"The chaos spec has {item!r}, which is no fault or option. Use kill, freeze, hang, flip, "
                "every=SECONDS, steps=N, step=N, count=N, seed=N or roles=worker+ps+coordinator."
            )
        elif key in options:
            raise UsageError(f"The chaos spec gives {key} twice. Keep one.")
        else:
            options[key] = value
    if not kinds and not options:
        raise UsageError("The chaos spec is empty. Name a fault: kill, freeze, hang or flip.")
    if "every" in options and "steps" in options:
        raise UsageError("The chaos spec spaces faults both by every= and by steps=. Keep one.")
    numbers = {key: _whole(key, value) for key, value in options.items() if key in _LEAST}
    spec = ChaosSpec(
        kinds=tuple(sorted(kinds)) or ChaosSpec.kinds,
        roles=_roles(options.get("roles", "worker")),
        every=_seconds(options["every"]) if "every" in options else ChaosSpec.every,
        **numbers,
    )
    if spec.strikes_from_within and "worker" not in spec.roles:
        raise UsageError("The chaos spec has hang or flip, which strike only workers. Add worker to its roles.")
    return spec


def _whole(key: str, value: str) -> int:
    if not value.isdecimal() or int(value) < _LEAST[key]:
        raise UsageError(f"The chaos spec has {key}={value}. Use a whole number, {_LEAST[key]} or more.")
    return int(value)


def _seconds(value: str) -> float:
    try:
        seconds = float(value.removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise UsageError(f"The chaos spec has every={value}. Use a number of seconds above 0.")
    return seconds


def _roles(value: str) -> tuple[str, ...]:
    names = [name.strip() for name in value.split("+")]
    roles = {_ROLES.get(name) or _ROLES.get(name.removesuffix("s"), "") for name in names}
    if "" in roles:
        raise UsageError(f"The chaos spec has roles={value}. Use worker, ps or coordinator, joined by +.")
    return tuple(sorted(roles))


class Chaos:
    """The schedule of faults in one job. A seed fixes the choices, though not the moments."""

    def __init__(self, spec: ChaosSpec) -> None:
        self._spec = spec
        self._random = random.Random(spec.seed)
        self._due_step = spec.step if spec.step is not None else spec.steps
        self._due_time: float | None = None
        self._done: Counter[str] = Counter()

    def next_fault(
        self, now: float, global_step: int, joined: Sequence[tuple[str, int]], may_hang: bool = True
    ) -> tuple[str, tuple[str, int]] | None:
        """The kind of fault that is due and its victim, by role and index. Ask only during training."""
        spec = self._spec
        if self._due_time is None:
            self._due_time = now + spec.every
        due = now >= self._due_time if self._due_step is None else global_step >= self._due_step
        victims = sorted(task for task in joined if task[0] in spec.roles)
        workers = [task for task in victims if task[0] == "worker"]
        kinds = [kind for kind in spec.kinds if (workers or kind not in _FROM_WITHIN) and (may_hang or kind != "hang")]
        if not (due and victims and kinds) or self._done.total() == spec.count:
            return None
        self._due_time = now + spec.every
        self._due_step = (global_step // spec.steps + 1) * spec.steps if spec.steps else None
        kind = self._random.choice(kinds)
        self._done[kind] += 1
        return kind, self._random.choice(workers if kind in _FROM_WITHIN else victims)

    def next_seed(self) -> int:
        """For the choices that a victim makes itself."""
        return self._random.getrandbits(63)

    def summary(self) -> str:
        """A line for the end of the job that counts the faults."""
        if not self._done:
            return "chaos: no faults, since training ended before one was due. Lower every=, step= or steps=."
        counts = (f"{count} {kind}{'s' * (count > 1)}" for kind, count in sorted(self._done.items()))
        return f"chaos: {' and '.join(counts)} in all, with seed {self._spec.seed}"
