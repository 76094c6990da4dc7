"""Keeps what passes write into a cut model's parameters apart for each slice, until the update merges it.

A parameter has a slice's writes only while a pass of that slice runs, since its pieces serve other slices in between.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from paceline.errors import UsageError
from paceline.hybrid.modules import Uncopyable
from paceline.tensors.inventory import Inventory
from paceline.tensors.merging import OVERRULED, Write, Writes, difference, merge_into
from paceline.tensors.tree import bytes_of
from paceline.tensors.writes import WriteTracker, report_data_access


class PassWrites(Uncopyable):
    """A slice is known by the worker that brought it. `LocalShards` owns this, and the runner says when passes run.

    It watches the parameters at `whole`, which are used where they are. `Sharding` reports on the gathered ones.
    `refused` has the reason for each that must not be written.
    """

    def __init__(self, inventory: Inventory, rank: int, whole: Sequence[int], refused: Mapping[int, str]) -> None:
        self._inventory = inventory
        self._rank = rank
        self._whole = set(whole)
        self._refused = refused
        self._tracker = WriteTracker(inventory.only(whole))
        self._tracker.is_on = True
        self._open: dict[int | None, dict[int, Write]] = {}
        self._weights: dict[int | None, float] = {}
        self._ended: Writes = {}
        self._current: dict[int, Write] | None = None

    @property
    def is_in_pass(self) -> bool:
        """Whether a write now is the doing of one slice, and not the script's edit of the model."""
        return self._current is not None

    @contextmanager
    def of_slice(self, owner: int | None, weight: float = 0.0, counts: bool = True) -> Iterator[None]:
        """Around a pass, which adds `weight` to its slice's. What a backward pass computes again does not count."""
        if self.is_in_pass:
            yield
            return
        self._weights[owner] = self._weights.get(owner, 0.0) + weight
        own, tracker = self._open.setdefault(owner, {}), self._tracker
        self._current = own if counts else own.copy()
        stop_reporting = report_data_access(tracker.before_access, lambda: None)
        try:
            tracker.begin("step")
            for index in own.keys() & self._whole:
                self.put(index, self._inventory.parameters[index].data)
            yield
            tracker.end_slice(1.0)
            for name, (write,) in tracker.pending.items():
                self._note(self._inventory.names[name], write)
        finally:
            self._current = None
            tracker.pending = {}
            tracker.finish()
            stop_reporting()

    def around(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For a block that the script may call by itself."""
        with self.of_slice(self._rank):
            return forward(*args, **kwargs)

    def put(self, index: int, whole: Tensor) -> None:
        """Repeats in a parameter's values what the present slice has written so far."""
        own = self._open.get(self._rank, {}) if self._current is None else self._current
        if index in own:
            merge_into(whole, [own[index]])

    def compare(self, index: int, before: Sequence[Tensor], now: Tensor) -> None:
        """During a pass: takes the runs of rows that a parameter was gathered from, and the whole as the pass left it.

        A write through `.data` shows in no version, so the values are compared.
        """
        now = now.detach()
        is_same = all(map(_have_same_bits, before, now.split([len(rows) for rows in before])))
        if write := None if is_same else difference(torch.cat(list(before)), now, 1.0):
            self._note(index, write)
        elif self._current:
            self._current.pop(index, None)

    def refuse(self, index: int) -> None:
        """Raises if a pass must not write this parameter."""
        if index in self._refused:
            raise UsageError(
                f"A forward pass writes {self._inventory.entries[index].name}, which {self._refused[index]}, so the "
                "change cannot reach all that use it. Use `shard` for this model, or change the weight between steps."
            )

    def end_slice(self, owner: int) -> None:
        """The worker's next pass will be of another slice. What evaluations have written goes with the next one."""
        if self._weights.get(owner):
            self._end(owner)

    def take(self) -> Writes:
        """After an update's last pass: the writes of the slices that have run here."""
        for owner in sorted(owner for owner in self._open if owner is not None):
            self._end(owner)
        ended, self._ended, self._open, self._weights = self._ended, {}, {}, {}
        return ended

    def _note(self, index: int, write: Write) -> None:
        assert self._current is not None
        self.refuse(index)
        self._current[index] = write

    def _end(self, owner: int) -> None:
        weight = self._weights.pop(owner, 0.0) or OVERRULED
        for index, write in self._open.pop(owner, {}).items():
            self._ended.setdefault(self._inventory.entries[index].name, []).append(write._replace(weight=weight))


def _have_same_bits(first: Tensor, second: Tensor) -> bool:
    """`torch.equal` takes as long for an element of any size, so it gets the widest that fit."""
    pair = [bytes_of(first.contiguous()), bytes_of(second.contiguous())]
    if all(len(data) % 8 == data.storage_offset() % 8 == 0 for data in pair):
        return torch.equal(*(data.view(torch.int64) for data in pair))
    return torch.equal(first, second)
