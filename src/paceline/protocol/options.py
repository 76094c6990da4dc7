"""Strategies as text, `name:key=value,...`. The launcher checks it before it starts anything."""

from typing import Annotated, Any, Literal

import msgspec

from paceline.errors import UsageError

_Option = tuple[Any, str]
_OPTIONS: dict[str, dict[str, _Option]] = {
    "allreduce": {},
    "sync": {
        "replicas_to_aggregate": (
            Annotated[int, msgspec.Meta(ge=1)] | None,
            "a whole number from 1, or None",
        ),
        "sparse_average": (Literal["batch", "row"], '"batch" or "row"'),
    },
    "async": {"max_staleness": (Annotated[int, msgspec.Meta(ge=0)] | None, "a whole number from 0, or None")},
}
_ON_SERVERS = {"sync", "async"}


def check_option(strategy: str, key: str, value: object) -> Any:
    """The option's value in its own type, from that or from text."""
    options = _OPTIONS[strategy]
    if key not in options:
        known = f"Its options are {', '.join(options)}" if options else "It takes none"
        raise UsageError(f"The strategy {strategy} has no option {key!r}. {known}.")
    kind, expected = options[key]
    typed = value.strip().strip("'\"").lower() if isinstance(value, str) else value
    try:
        return msgspec.convert(None if typed == "none" else typed, kind, strict=False)
    except msgspec.ValidationError:
        raise UsageError(f"{key} of the strategy {strategy} is {value!r}. Use {expected}.") from None


def parse_strategy(text: str) -> tuple[str, dict[str, Any]]:
    name, _, rest = text.partition(":")
    name = name.strip().lower()
    if name not in _OPTIONS:
        raise UsageError(f"There is no strategy {name!r}. Use one of {', '.join(_OPTIONS)}, as name:key=value,...")
    options = {}
    for item in filter(str.strip, rest.split(",")):
        key, _, value = item.partition("=")
        key = key.strip().lower().replace("-", "_")
        if key in options:
            raise UsageError(f"The option {key} is given twice in {text!r}. Keep one.")
        options[key] = check_option(name, key, value)
    return name, options


def needs_servers(text: str) -> bool:
    return parse_strategy(text)[0] in _ON_SERVERS
