"""Notices a script that changes weights between steps, which the next pull would undo in silence."""

import math
import warnings
from collections.abc import Container
from typing import Any

from torch import Tensor

from paceline.errors import PacelineWarning
from paceline.tensors import rules, tree
from paceline.tensors.inventory import Inventory
from paceline.tensors.replica import Replica


class EditDetector:
    """An edit through `.data` leaves the version alone, so contents are compared too, on ever fewer steps."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._versions: list[int] = []
        self._squares: list[float] = []
        self._pulls = 0
        self._warned = False

    def forget(self) -> None:
        """The weights have been replaced on purpose."""
        self._versions, self._squares = [], []

    def remember(self) -> None:
        """After each pull."""
        self._pulls += 1
        self._versions = [parameter._version for parameter in self._inventory.parameters]  # noqa: SLF001
        is_due = self._pulls < 8 or self._pulls.bit_count() == 1 or self._pulls % 1009 == 0
        self._squares = self._measure() if is_due else []

    def find(self, written: Container[int]) -> list[int]:
        """The parameters that have changed since. It warns of the first that is not one which passes write."""
        now = [parameter._version for parameter in self._inventory.parameters]  # noqa: SLF001
        if now == self._versions and not self._squares:
            return []
        before = self._squares or self._versions
        pairs = zip(self._measure() if self._squares else now, before, strict=False)
        edited = [index for index, (a, b) in enumerate(pairs) if a != b and not math.isnan(b)]
        lost = [index for index in edited if index not in written]
        if lost and not self._warned:
            self._warned = True
            warnings.warn(
                f"The script changed {self._inventory.entries[lost[0]].name} between steps, but the servers hold "
                "the weights and overwrite the change. Use AllReduce, or apply the constraint in `forward`, "
                "or set the weights before the Session opens.",
                PacelineWarning,
                stacklevel=2,
            )
        return edited

    def _measure(self) -> list[float]:
        return [rules.squared_norm([parameter.detach()]) for parameter in self._inventory.parameters]


def edits_to_keep(replica: Replica, final: dict[str, Any], is_saved: bool) -> dict[str, Tensor]:
    """The parameters that the script has set after the last update, which the replica had pulled.

    They stay in the closed model. A checkpoint has the `final` ones, since training may go on from it.
    """
    entries = replica.inventory.entries
    edited = {
        index: parameter.detach()
        for index, parameter in enumerate(replica.inventory.parameters)
        if entries[index].name in final and not tree.same(parameter.detach(), final[entries[index].name])
    }
    by_script = [index for index in edited if index not in replica.writes.written]
    if by_script and is_saved:
        warnings.warn(
            f"The script changed {entries[by_script[0]].name} after the last step. The closed model keeps the change, "
            "but the checkpoint has the servers' weights, without it. Save the model yourself, or use AllReduce.",
            PacelineWarning,
            stacklevel=2,
        )
    return {entries[index].name: value for index, value in edited.items()} if by_script else {}
