"""`State`: a script's own variables, in a form that a Session can save and restore."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from paceline.errors import UsageError


class State(SimpleNamespace):
    """Plain attributes for a Session's `state=`, so that they survive a restart and a resume.

    progress = paceline.State(best=math.inf, bad_epochs=0)
    with paceline.Session(model, optimizer, state={"progress": progress}) as session: ...
    """

    def __init__(self, **values: Any) -> None:
        if taken := sorted(values.keys() & {"state_dict", "load_state_dict"}):
            raise UsageError(f"A State cannot have an attribute named {taken[0]}, which is its method. Rename it.")
        super().__init__(**values)

    def state_dict(self) -> dict[str, Any]:
        """The attributes by name."""
        return dict(vars(self))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Sets these attributes. One that the script has gained since keeps its value."""
        vars(self).update(state)
