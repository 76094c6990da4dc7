"""Strategies as text, `name:key=value,...`. The launcher checks it before it starts anything."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from paceline.errors import UsageError

_Option = tuple[Any, str]
_PERIOD = (Annotated[int, Meta(ge=1, le=100_000)], "a whole number of steps, from 1 to 100,000")
_COMPRESSION = {"compression": (str | None, "zstd, fp16, bf16, int8, int4, topk=SHARE (above 0, up to 1) or None")}
_FRAGMENTS = {
    "fragments": (Annotated[int, Meta(ge=1, le=100_000)] | None, "a whole number from 1, or None"),
    "local_share": (Annotated[float, Meta(ge=0, lt=1)] | None, "a number from 0 and below 1, or None"),
}
_MODULES = 'names of modules, such as ("head", "blocks.*.mlp"); as text, head+blocks.*.mlp'
_COUNT = Annotated[int, Meta(ge=1, le=4096)]
_OPTIONS: dict[str, dict[str, _Option]] = {
    "allreduce": _COMPRESSION,
    "sync": {
        "replicas_to_aggregate": (Annotated[int, Meta(ge=1)] | None, "a whole number from 1, or None"),
        "sparse_average": (Literal["batch", "row"], '"batch" or "row"'),
        **_COMPRESSION,
    },
    "async": {"max_staleness": (Annotated[int, Meta(ge=0)] | None, "a whole number from 0, or None"), **_COMPRESSION},
    "average": {"interval_steps": _PERIOD, **_FRAGMENTS, **_COMPRESSION},
    "elastic": {
        "communication_period": _PERIOD,
        "moving_rate": (Annotated[float, Meta(gt=0, le=1)] | None, "a number above 0 and up to 1, or None"),
        "rho": (Annotated[float, Meta(ge=0, le=1e30)], "a number from 0"),
        **_COMPRESSION,
    },
    "agn": {"communication_period": _PERIOD, **_COMPRESSION},
    "diloco": {
        "interval_steps": _PERIOD,
        "outer_lr": (Annotated[float, Meta(gt=0, le=1e30)], "a number above 0"),
        "outer_momentum": (Annotated[float, Meta(ge=0, lt=1)], "a number from 0, and below 1"),
        **_FRAGMENTS,
        **_COMPRESSION,
    },
    "hybrid": {
        "stages": (_COUNT, f"a number from 1, or for the starts of the later stages the {_MODULES}"),
        "split": (tuple[()], f"the {_MODULES}"),
        "split_size": (_COUNT | None, "a number of workers from 1, or None"),
        "shard": (bool, f"True for every block, or the {_MODULES}"),
        "shard_size": (_COUNT | None, "a number of workers from 1, or None"),
        "recompute": (bool, f"True for every block, or the {_MODULES}"),
        "offload": (bool, "True or False"),
        "schedule": (Literal["1f1b", "gpipe"], '"1f1b" or "gpipe"'),
    },
}
_SWITCHES = ("shard", "recompute", "offload")
_TAKE_MODULES = ("stages", "split", "shard", "recompute")
_ON_SERVERS = {"sync", "async", "elastic", "agn"}


def has_option(strategy: str, key: str) -> bool:
    """False for any option of a strategy that a script defines itself."""
    return key in _OPTIONS.get(strategy, ())


def check_option(strategy: str, key: str, value: object) -> Any:
    """The option's value in its own type, from that or from text."""
    options = _OPTIONS[strategy]
    if key not in options:
        raise UsageError(f"The strategy {strategy} has no option {key!r}. Its options are {', '.join(options)}.")
    kind, expected = options[key]
    typed = value.strip().strip("'\"").lower() if isinstance(value, str) else value
    if key in _TAKE_MODULES and key != "stages" and isinstance(typed, str) and typed.isdecimal():
        hint = "A number of workers is split_size" if key == "split" else "For every block, use true"
        raise UsageError(f"{key} is {value!r}, which is ambiguous. {hint}; for the module of that name, use [{typed}].")
    try:
        checked = msgspec.convert(None if typed == "none" else typed, kind, strict=False)
        return _compression(checked) if key == "compression" and checked is not None else checked
    except (msgspec.ValidationError, ValueError):
        is_count = key == "stages" and str(typed).lstrip("-").isdecimal()
        if key in _TAKE_MODULES and not is_count and (modules := _modules(value)) is not None:
            return modules
        raise UsageError(f"{key} of the strategy {strategy} is {value!r}. Use {expected}.") from None


def _modules(value: object) -> tuple[object, ...] | None:
    """Names, or in a script also modules and their classes."""
    if isinstance(value, str):
        names = tuple(filter(None, re.split(r"[\s+,()\[\]'\"]+", value)))
        return () if [name.lower() for name in names] == ["none"] else names
    items = value if isinstance(value, list | tuple) else () if value is None else [value]
    if not all(isinstance(item, str) or callable(item) for item in items):
        return None
    return tuple(item.strip() if isinstance(item, str) else item for item in items)


def _compression(text: str) -> str:
    method, has_share, share = map(str.strip, text.partition("="))
    if method == "topk" and 0 < (value := float(share) if has_share else 0.01) <= 1:
        return f"topk={value}"
    if method in ("zstd", "fp16", "bf16", "int8", "int4") and not has_share:
        return method
    raise ValueError(text)


def parse_strategy(text: str) -> tuple[str, dict[str, Any]]:
    """The strategy's name and its checked options."""
    name, _, rest = text.partition(":")
    name = name.strip().lower()
    if name not in _OPTIONS:
        raise UsageError(f"There is no strategy {name!r}. Use one of {', '.join(_OPTIONS)}, as name:key=value,...")
    options = {}
    # Under hybrid, a comma that no option follows goes on with a list of modules.
    commas = rf"(?i),(?=[^,]*=|\s*(?:{'|'.join(_SWITCHES)})\s*(?:,|$))" if name == "hybrid" else ","
    for item in filter(str.strip, re.split(commas, rest.rstrip(", "))):
        key, _, value = item.partition("=")
        value = "true" if key.strip().lower() in _SWITCHES and not value.strip() else value
        key = key.strip().lower().replace("-", "_")
        if key in options:
            raise UsageError(f"The option {key} is given twice in {text!r}. Keep one.")
        options[key] = check_option(name, key, value)
    return name, options


def needs_servers(text: str) -> bool:
    """Whether the strategy keeps the weights on parameter servers."""
    return parse_strategy(text)[0] in _ON_SERVERS
