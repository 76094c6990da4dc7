"""Lets workers that take different paths through a model agree on each collective before it starts.

Each says what it needs next, and all hear all. The pieces of a sharded weight can be served at any moment, so every
such need is met in its round. A split layer computes on all workers of its group, so they have to ask for the same.

With a fetch a worker also asks for the weights that it expects to need next, which travel while it computes. A wrong
guess adds no round, so gradients are summed in the same order whatever the guesses are.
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
from paceline.hybrid.attributes import version_of
from paceline.hybrid.guesses import Guesses, Indices
from paceline.hybrid.sharded_weights import Parts, ShardedWeights, Transfer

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
    ahead: int = 0
    """A bit for each parameter that the worker expects to fetch next."""

    @classmethod
    def of(cls, kind: Kind, indices: Iterable[int], ahead: Iterable[int] = ()) -> "Need":
        """A need that concerns these parameters."""
        return cls(kind, sum(1 << index for index in indices), sum(1 << index for index in ahead))

    def indices(self, kind: Kind) -> list[int]:
        """Its parameters in rising order, or none if it is of another kind."""
        return _set_bits(self.subject) if self.kind == kind else []


class _Prefetched(NamedTuple):
    """Weights that were asked for on a guess, and the versions that this worker's pieces of them had."""

    transfer: Transfer
    versions: dict[int, int]


class Rendezvous:
    """The workers of one stage that share split or sharded layers, as one of them sees it. `LocalShards` owns it."""

    def __init__(
        self, groups: Subgroups, ranks: Ranks, split_groups: Sequence[Ranks], parameters: int,
        weights: ShardedWeights, together: Together,
    ) -> None:  # fmt: skip
        self._groups = groups
        self._ranks = ranks
        self._split_groups = [group for group in split_groups if group[0] in ranks]
        self._own_group = next(group for group in split_groups if groups.rank in group)
        self._subject_bytes = max(8, parameters // 8 + 1)
        self._weights = weights
        self._together = together
        self._guesses = Guesses()
        self._prefetched: _Prefetched | None = None

    def fetch(self, indices: Iterable[int], is_backward: bool) -> Parts:
        """All rows of these sharded parameters."""
        parts: Parts = self._together("weights", "", partial(self._fetch, tuple(sorted(indices)), is_backward))
        return parts

    def add(self, gradients: dict[int, Tensor]) -> None:
        """Adds the rows of these whole gradients to the sums of the workers that hold them, by the pass's end."""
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
        self._weights.wait_for_all()
        self.reset()

    def reset(self) -> None:
        """Forgets all that is under way, without waiting. After a pass that has failed, the sums are incomplete."""
        self._weights.forget_transfers()
        self._guesses.end_pass()
        self._prefetched = None

    def _fetch(self, indices: Indices, is_backward: bool) -> Parts:
        earlier, self._prefetched = self._prefetched, None
        # A pass may change the pieces of a split weight, as by `clamp_`.
        guessed = (
            {index for index, _ in self._versions(indices).items() & earlier.versions.items()} if earlier else set()
        )
        earlier = earlier if guessed else None
        missing = [index for index in indices if index not in guessed]
        following = self._guesses.after(indices, is_backward)
        now, ahead = self._meet(Need.of(Kind.FETCH, missing, following))
        if ahead and following:
            self._prefetched = _Prefetched(ahead, self._versions(following))
        parts = self._weights.wait(earlier.transfer) if earlier else {}
        parts = parts | (self._weights.wait(now) if now and missing else {})
        return {index: parts[index] for index in indices}

    def _versions(self, indices: Indices) -> dict[int, int]:
        return {index: version_of(self._weights.piece(index)) for index in indices}

    def _meet(
        self, need: Need, gradients: dict[int, Tensor] | None = None, layer: str = ""
    ) -> tuple[Transfer | None, Transfer | None]:
        """Takes part in rounds until the need is met. Gives the last round's transfers: for now, and for later."""
        while True:
            needs = self._announce_need(need)
            self._refuse_unlike_exchanges(needs, layer)
            fetched = {rank: other.indices(Kind.FETCH) for rank, other in needs.items()}
            added = {rank: other.indices(Kind.ADD) for rank, other in needs.items()}
            now = self._weights.start(fetched, added, gradients or {})
            guessed = {rank: _set_bits(other.ahead) for rank, other in needs.items()}
            ahead = self._weights.start(guessed, dict.fromkeys(needs, ()), {})
            if need.kind == Kind.EXCHANGE:
                is_met = all(needs[rank] == need for rank in self._own_group)
            else:
                is_met = need.kind < Kind.EXCHANGE or all(other.kind >= need.kind for other in needs.values())
            if is_met:
                return now, ahead

    def _announce_need(self, need: Need) -> dict[int, Need]:
        size = self._subject_bytes
        heard = self._announce(bytes([need.kind]) + need.subject.to_bytes(size) + need.ahead.to_bytes(size))
        return {
            rank: Need(data[0], int.from_bytes(data[1:-size]), int.from_bytes(data[-size:]))
            for rank, data in heard.items()
        }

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


def _set_bits(bits: int) -> list[int]:
    return [index for index, bit in enumerate(reversed(f"{bits:b}")) if bit == "1"]
