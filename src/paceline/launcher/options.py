"""The options of `paceline run` and `launch` as the user gave them. An error names one as it was typed."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass

from paceline.errors import UsageError
from paceline.settings import Settings

_SETTINGS = ("strategy", "transport", "copies", "lease", "stall_limit", "slices", "max_slice", "imports")


@dataclass(frozen=True)
class LaunchOptions:
    """The options that were given, unchecked. `make_plan` reads them through the methods, which check them."""

    values: Mapping[str, object]
    as_flags: bool
    """Errors name command-line flags, and not keywords."""

    @classmethod
    def of(cls, *, as_flags: bool, **values: object) -> "LaunchOptions":
        """Takes every option as a keyword, and drops those that are None."""
        return cls({key: value for key, value in values.items() if value is not None}, as_flags)

    def name(self, key: str) -> str:
        """The option as the user would type it, for error messages."""
        return f"--{key.replace('_', '-')}".replace("--imports", "--import") if self.as_flags else key

    def integer(self, key: str, default: int, least: int) -> int:
        """The option as a whole number, `least` or more."""
        value = self.values.get(key, default)
        if not str(value).strip().isdecimal() or int(str(value)) < least:
            raise UsageError(f"{self.name(key)} is {value!r}. Use a whole number, {least} or more.")
        return int(str(value))

    def boolean(self, key: str) -> bool:
        """The option as True or False; False if it was left out."""
        if (value := self.values.get(key, False)) not in (True, False):
            raise UsageError(f"{self.name(key)} is {value!r}. Use True or False.")
        return bool(value)

    def amount(self, key: str, *, may_be_none: bool = False) -> float | None:
        """The option as a number of CPUs or GPUs that Ray accepts; None if it was left out."""
        if (value := self.values.get(key)) is None:
            return None
        try:
            amount = float(str(value))
        except ValueError:
            amount = math.nan
        if (0.001 <= amount < 1) or (amount >= 1 and amount.is_integer()) or (may_be_none and amount == 0):
            return amount
        raise UsageError(f"{self.name(key)} is {value!r}. Use a whole number, or a fraction between 0.001 and 1.")

    def strings(self, key: str) -> list[str]:
        """The values of a repeatable option, which may have been given as a single one."""
        value = self.values.get(key, ())
        return [str(item) for item in (value if isinstance(value, list | tuple) else [value])]

    def settings(self) -> Settings:
        """The settings from the environment, overridden by the options that were given."""
        given = {f"PACELINE_{key.upper()}": key for key in _SETTINGS if key in self.values}
        try:
            return Settings.read({**os.environ, **{name: ",".join(self.strings(key)) for name, key in given.items()}})
        except UsageError as error:
            message = str(error)
            for variable, key in given.items():
                message = message.replace(variable, self.name(key))
            raise UsageError(message) from None
