"""What a launcher may set for a job, as `PACELINE_*` variables. Every task reads the same ones."""

import os
from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec

from paceline import addresses
from paceline.errors import ClusterError, UsageError

_EXPECTED = {
    "transport": "auto or tcp",
    "lease": "a number of seconds, from 0.5 to 3600",
    "copies": "a whole number, 1 or more",
    "patience": "a number of seconds above 0",
    "encryption": "on or off",
    "guards": "on or off",
    "max_slice": "a number from 1, which keeps the slices equal, to 16",
    "slices": "a whole number, from 1 to 65536",
    "may_differ": "1 or 0",
    "stall_limit": "a number of seconds, from 1 to 1000000",
}
WITHOUT_STALL_LIMIT = "A live worker is waited for. To evict it, set --stall-limit or PACELINE_STALL_LIMIT."
MAX_SLICES = 65536
_SHORTEST_SECRET = 16
_HOW_TO_MAKE_ONE = (
    'Make one with `python -c "import secrets; print(secrets.token_hex(32))"`, '
    "and set PACELINE_SECRET to that same value for every task."
)


def read_secret(environ: Mapping[str, str] = os.environ) -> str:
    """The job's secret, or "". It is not a field of Settings, so it is never printed or passed on with them."""
    secret = environ.get("PACELINE_SECRET", "").strip()
    if 0 < len(secret) < _SHORTEST_SECRET:
        raise ClusterError(
            f"PACELINE_SECRET has fewer than {_SHORTEST_SECRET} characters, so it could be guessed. {_HOW_TO_MAKE_ONE}"
        )
    return secret


def require_secret(address: str, environ: Mapping[str, str] = os.environ) -> None:
    """Raises ClusterError if `address` is not on loopback and the job has no secret."""
    if not read_secret(environ) and not addresses.is_loopback(addresses.split(address)[0]):
        raise ClusterError(
            f"{address} is not on loopback, and PACELINE_SECRET is not set, so anyone on the network could "
            f"join the job. {_HOW_TO_MAKE_ONE}"
        )


class Settings(msgspec.Struct, frozen=True):
    """A job's settings, which each task reads from its environment. Each field is `PACELINE_<FIELD>`."""

    strategy: str = ""
    """`name:key=value,...`, used where the script passes no strategy."""
    transport: Literal["auto", "tcp"] = "auto"
    lease: Annotated[float, msgspec.Meta(ge=0.5, le=3600)] = 10.0
    """Seconds for which a task may be unreachable before the job goes on without it."""
    copies: Annotated[int, msgspec.Meta(ge=1)] = 1
    """How many servers hold each shard, or under `Hybrid` how many workers hold each piece."""
    patience: Annotated[float, msgspec.Meta(gt=0)] = 300.0
    """Seconds to wait for a task that has not started, or has to come back."""
    imports: str = ""
    """Modules, separated by commas, that servers import to find optimizer classes."""
    folder: str = ""
    """What a relative `directory` starts from, where tasks do not run in the launcher's working folder."""
    encryption: Literal["on", "off"] = "on"
    """With "off", tasks prove that they know the secret when they connect, and then talk in the clear."""
    max_slice: Annotated[float, msgspec.Meta(ge=1, le=16)] | None = None
    """How many times the equal slice of a batch a fast worker may get, even if that changes the result."""
    slices: Annotated[int, msgspec.Meta(ge=1, le=MAX_SLICES)] | None = None
    """How many a batch is cut into, where the script does not say."""
    may_differ: bool = False
    """A worker with another script or other modules raises an alert, and is not refused."""
    stall_limit: Annotated[float, msgspec.Meta(ge=1, le=1e6)] | None = None
    """Seconds for which a live worker may hold a step up, before it is evicted and its process ended."""

    guards: Literal["on", "off"] = "on"
    """With "off", no gradient is suspect, and this worker has no replicas compared."""

    @classmethod
    def read(cls, environ: Mapping[str, str] = os.environ) -> "Settings":
        """The settings in `environ`, with defaults for the rest. A bad value raises UsageError."""
        values = {}
        for field in msgspec.structs.fields(cls):
            variable = f"PACELINE_{field.name.upper()}"
            if text := environ.get(variable, "").strip():
                try:
                    typed = text.lower() if field.name in _EXPECTED else text
                    values[field.name] = msgspec.convert(typed, field.type, strict=False)
                except msgspec.ValidationError:
                    raise UsageError(f"{variable} is {text!r}. Use {_EXPECTED[field.name]}.") from None
        return cls(**values)

    def environ(self) -> dict[str, str]:
        """The variables from which `read` gives these settings back."""
        values = msgspec.structs.asdict(self)
        return {f"PACELINE_{key.upper()}": "" if value is None else str(value) for key, value in values.items()}
