"""Lets workers that take different paths through a model agree on each collective before it starts.

Each says what it needs next, and all hear all. The pieces of a sharded weight can be served at any moment, so every
such need is met in its round. A split layer computes on all workers of its group, so they have to ask for the same.
"""

from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from paceline.collective.subgroups import Ranks, Subgroups
from paceline.errors import UsageError

Together = Callable[[str, str, Callable[[], Any]], Any]
"""Runs a function while every worker is in one operation. It gets the operation's name, and a layer's."""


class Kind(IntEnum):
    """What a worker can need of its peers."""

    FETCH = 0
    """Their pieces of some parameters."""
    ADD = 1
    """That they add their rows of its gradients to their sums."""
    EXCHANGE = 2
    """That its split group makes the same exchange."""
    PAUSE = 3
    """Nothing, but it will go on once all have come this far."""
    FINISH = 4
    """Nothing more in this pass."""


class Need(NamedTuple):
    """`subject` has a bit for each parameter, or is the hash of an exchange's name."""

    kind: int
    subject: int = 0

    @classmethod
    def of(cls, kind: Kind, indices: Iterable[int]) -> "Need":
        """A need that concerns these parameters."""
        return cls(kind, sum(1 << index for index in indices))

    def indices(self, kind: Kind) -> list[int]:
        """Its parameters in rising order, or none if it is of another kind."""
        if self.kind != kind:
            return []
        return [index for index, bit in enumerate(reversed(f"{self.subject:b}")) if bit == "1"]


Serve = Callable[[dict[int, Need], dict[int, Tensor]], dict[int, Tensor]]
"""See `ShardedWeights.serve`."""


class Rendezvous:
    """The workers of one stage that share split or sharded layers, as one of them sees it. `LocalShards` owns it."""

    def __init__(
        self, groups: Subgroups, ranks: Ranks, split_groups: Sequence[Ranks], parameters: int, serve: Serve,
        together: Together,
    ) -> None:  # fmt: skip
        self._groups = groups
        self._ranks = ranks
        self._split_groups = [group for group in split_groups if group[0] in ranks]
        self._own_group = next(group for group in split_groups if groups.rank in group)
        self._subject_bytes = max(8, parameters // 8 + 1)
        self._serve = serve
        self._together = together

    def fetch(self, indices: Iterable[int]) -> dict[int, Tensor]:
        """These sharded parameters, whole."""
        wholes: dict[int, Tensor] = self._together("weights", "", partial(self._meet, Need.of(Kind.FETCH, indices)))
        return wholes

    def add(self, gradients: dict[int, Tensor]) -> None:
        """Adds the rows of these whole gradients to the sums of the workers that hold them."""
        self._together("weights", "", partial(self._meet, Need.of(Kind.ADD, gradients), gradients))

    def exchange(self, layer: str, detail: str, run: Callable[[], Tensor]) -> Tensor:
        """Runs an exchange of a split layer, once its whole group has come to one with the same name and detail."""

        def agreed() -> Tensor:
            self._meet(Need(Kind.EXCHANGE, xxhash.xxh64_intdigest(f"{layer} {detail}".encode())), layer=layer)
            return run()

        exchanged: Tensor = self._together("layer", layer, agreed)
        return exchanged

    def pause(self) -> None:
        """Serves the peers until each has paused or finished. Call it before waiting for another stage."""
        self._meet(Need(Kind.PAUSE))

    def finish(self) -> None:
        """Serves the peers until each has finished. Every pass ends with it, also on a worker without examples."""
        self._meet(Need(Kind.FINISH))

    def _meet(self, need: Need, gradients: dict[int, Tensor] | None = None, layer: str = "") -> dict[int, Tensor]:
        while True:
            heard = self._announce(bytes([need.kind]) + need.subject.to_bytes(self._subject_bytes, "little"))
            needs = {rank: Need(data[0], int.from_bytes(data[1:], "little")) for rank, data in heard.items()}
            self._refuse_unlike_exchanges(needs, layer)
            wholes = self._serve(needs, gradients or {})
            if need.kind == Kind.EXCHANGE:
                is_met = all(needs[rank] == need for rank in self._own_group)
            else:
                is_met = need.kind < Kind.EXCHANGE or all(other.kind >= need.kind for other in needs.values())
            if is_met:
                return wholes

    def _announce(self, data: bytes) -> dict[int, bytes]:
        """Every worker's bytes, which have one length."""
        if len(self._ranks) == 1:
            return {self._groups.rank: data}
        ones = [1] * len(self._ranks)
        rows = torch.frombuffer(bytearray(data * len(ones)), dtype=torch.uint8).view(len(ones), -1)
        heard = self._groups.all_to_all(rows, ones, ones, self._ranks).numpy()
        return {rank: row.tobytes() for rank, row in zip(self._ranks, heard, strict=True)}

    def _refuse_unlike_exchanges(self, needs: dict[int, Need], layer: str) -> None:
        """One that is busy with sharded weights may still come to the exchange at which its group waits."""
        for group in self._split_groups:
            waiting = {needs[rank] for rank in group if needs[rank].kind >= Kind.EXCHANGE}
            if len(waiting) > 1 and any(need.kind == Kind.EXCHANGE for need in waiting):
                layers = self._announce(layer.encode()[:256].ljust(256))
                places = [
                    f"worker {rank} is at {layers[rank].decode(errors='ignore').strip() or 'no split layer'}"
                    for rank in group
                ]
                raise UsageError(
                    f"Workers that split layers between them took different paths: {', '.join(places)}. Each computes "
                    "its part of a split layer for all, so all have to call the same ones in the same order, and use "
                    "their outputs alike. Make the same choice on all, or use `shard` for these layers."
                )
