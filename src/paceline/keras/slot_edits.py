"""Notices a script that sets its optimizer's variables while the servers have the ones that count."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from paceline.errors import PacelineWarning


@contextmanager
def warning_of_assignments(variables: Sequence[Any], is_script: Callable[[], bool]) -> Iterator[None]:
    """Shadows each variable's `assign`. A worker's slots stay zero, so no comparison would show a reset."""
    has_warned = False

    def assign(variable: Any, value: Any) -> Any:
        nonlocal has_warned
        if is_script() and not has_warned:
            has_warned = True
            warnings.warn(
                f"The script has set the optimizer's variable {variable.path}, but the servers run their own copy of "
                "the optimizer, without that change. Set it before `distribute`, or use AllReduce, under which each "
                "worker runs the optimizer itself.",
                PacelineWarning,
                stacklevel=2,
            )
        return type(variable).assign(variable, value)

    for variable in variables:
        variable.__dict__["assign"] = partial(assign, variable)
    try:
        yield
    finally:
        for variable in variables:
            variable.__dict__.pop("assign", None)
