"""What a launcher may set for a job, as `PACELINE_*` variables. Every task reads the same ones."""

import os
from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec

from paceline.errors import UsageError

_EXPECTED = {
    "transport": "auto or tcp",
    "lease": "a number of seconds, from 0.5 to 3600",
    "copies": "a whole number, 1 or more",
    "patience": "a number of seconds above 0",
}


class Settings(msgspec.Struct, frozen=True):
    """Each field is the variable `PACELINE_<FIELD>`."""

    strategy: str = ""
    """`name:key=value,...`, used where the script passes no strategy."""
    transport: Literal["auto", "tcp"] = "auto"
    lease: Annotated[float, msgspec.Meta(ge=0.5, le=3600)] = 10.0
    """Seconds for which a task may be unreachable before the job goes on without it."""
    copies: Annotated[int, msgspec.Meta(ge=1)] = 1
    """How many servers hold each shard."""
    patience: Annotated[float, msgspec.Meta(gt=0)] = 300.0
    """Seconds to wait for a task that has not started, or has to come back."""
    imports: str = ""
    """Modules, separated by commas, that servers import to find optimizer classes."""

    @classmethod
    def read(cls, environ: Mapping[str, str] = os.environ) -> "Settings":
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
        return {f"PACELINE_{key.upper()}": str(value) for key, value in msgspec.structs.asdict(self).items()}
