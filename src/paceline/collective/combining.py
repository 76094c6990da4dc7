"""Merges one small message from each worker of a group, and gives all the same result. See `protocol.peers`."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from functools import reduce
from typing import Any

import msgspec

from paceline.collective import links
from paceline.collective.group import SPIN_SECONDS, Collective, CollectiveFailed, pauses
from paceline.collective.links import Link
from paceline.collective.ring import Ring
from paceline.protocol.peers import Mismatch, PeerMessage, merged
from paceline.tracing import phases

encode_message = msgspec.msgpack.Encoder().encode
_decode: Callable[[Any], PeerMessage] = msgspec.msgpack.Decoder(PeerMessage).decode


def merged_in_order(messages: list[bytes]) -> PeerMessage:
    """Of all ranks' encoded messages."""
    return reduce(merged, map(_decode, messages))


class Combiner(ABC):
    """One message at a time: `post`, and then `result`. A `Reducer` owns it."""

    @abstractmethod
    def post(self, own: PeerMessage) -> None:
        """Never waits."""

    @property
    def is_done(self) -> bool:
        """Whether `result` is known not to wait."""
        return False

    @abstractmethod
    def result(self, is_wanted: Callable[[], bool]) -> PeerMessage:
        """Waits for as long as that `is_wanted`, and otherwise raises CollectiveFailed."""

    def close(self) -> None:  # noqa: B027
        """Returns at once."""


class MemoryCombiner(Combiner):
    """For the workers of one host, each of which reads all messages."""

    def __init__(self, ring: Ring, collective: Collective) -> None:
        self._ring = ring
        self._collective = collective
        self._own = b""

    def post(self, own: PeerMessage) -> None:
        self._own = encode_message(own)
        self._ring.post(self._own)

    def result(self, is_wanted: Callable[[], bool]) -> PeerMessage:
        messages = self._ring.collect(is_wanted) or self._collective.gather(self._own, is_wanted)
        return merged_in_order(messages)


class NetworkCombiner(Combiner):
    """By recursive doubling, so a group of n needs log n hops. It goes on whenever it is asked."""

    def __init__(self, collective: Collective, is_wanted: Callable[[], bool]) -> None:
        self._group = collective.group
        self._hops = _hops(collective.rank, collective.size)
        peers = {peer for peer, _, _ in self._hops}
        store, seconds = collective.store_for("votes"), 3 * collective.timeout
        self._links = links.connect(store, collective.host, collective.rank, peers, seconds, is_wanted)
        self._total: PeerMessage = Mismatch()
        self._steps: Generator[tuple[Link, bool], None, None] | None = None
        self._awaited: tuple[Link, bool] | None = None

    def post(self, own: PeerMessage) -> None:
        self._total, self._steps = own, self._combine()
        self._awaited = next(self._steps, None)

    @property
    def is_done(self) -> bool:
        self._awaited = next(self._steps, None) if self._awaited and self._steps else None
        return self._awaited is None

    def result(self, is_wanted: Callable[[], bool]) -> PeerMessage:
        if not self.is_done:
            waits, before = pauses(self._group), phases.enter("wait")
            spins_until = time.monotonic() + SPIN_SECONDS
            while not self.is_done and self._awaited:
                if time.monotonic() < spins_until:
                    os.sched_yield()
                elif not (self._awaited[0].wait(next(waits), self._awaited[1]) or is_wanted()):
                    raise CollectiveFailed("The membership changed.")
            phases.enter(before)
        return self._total

    def close(self) -> None:
        for link in self._links.values():
            link.close()

    def _combine(self) -> Generator[tuple[Link, bool], None, None]:
        """Yields whenever it has to wait: the link, and whether that is to receive."""
        rank = self._group.rank
        for peer, sends, receives in self._hops:
            link = self._links[peer]
            if sends:
                link.send(encode_message(self._total))
            while receives and (data := link.receive()) is None:
                yield link, True
                link.flush()
            if receives and data:
                ours, theirs, is_final = self._total, _decode(data), not sends and peer > rank
                self._total = theirs if is_final else merged(theirs, ours) if peer < rank else merged(ours, theirs)
            while link.is_sending:
                yield link, False
                link.flush()


def _hops(rank: int, size: int) -> list[tuple[int, bool, bool]]:
    """The peers in turn, and whether this rank sends to each and receives from it.

    Beyond a power of two, the first ranks pair up. The even one of a pair leaves the work to the odd one.
    """
    power = 1 << (size.bit_length() - 1)
    pairs = size - power
    if rank < 2 * pairs and not rank % 2:
        return [(rank + 1, True, False), (rank + 1, False, True)]
    place = rank // 2 if rank < 2 * pairs else rank - pairs
    others = [place ^ (1 << bit) for bit in range(power.bit_length() - 1)]
    hops = [(2 * other + 1 if other < pairs else other + pairs, True, True) for other in others]
    return [(rank - 1, False, True), *hops, (rank - 1, True, False)] if rank < 2 * pairs else hops
