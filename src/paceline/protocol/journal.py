"""What a session has done so far. Checkpoints hold it, and a restarted script replays against it.

These structs are part of the checkpoint format: add fields with defaults, and rename none.
"""

from itertools import zip_longest
from typing import Literal

from msgspec import Struct, structs

from paceline.protocol.ledger import Ledger

INITIAL_LOSS_SCALE = 2.0**16
_GROWTH_INTERVAL = 2000

Marks = dict[str, str]
"""Hashes by which a later launch knows a call's data, each under the name of what it covers."""
VERSION_MARK = "version"
"""The mark that holds the script's own name for the data."""
ANY_LENGTH_MARK = "any length"
"""With it, other data of another length is new data too, and no mistake. Keras's `fit` has no `resume` to say so."""
Finding = Literal["known", "new", "replaces", "changed"]
"""Of a call's data: an earlier launch has read it; it comes after all that the run has read; it does so though the
run was cut short; or it differs from the journal's, whose call stands all the same."""


def same_data(recorded: Marks, marks: Marks) -> bool:
    """As far as both tell. A call that a release recorded has no marks, nor has data that is never the same twice."""
    if VERSION_MARK in marks:
        return recorded.get(VERSION_MARK) == marks[VERSION_MARK]
    return all(recorded.get(name, mark) == mark for name, mark in marks.items())


def tallied(*tallies: list[float]) -> list[float]:
    """The sum of tallies, element by element. A short one is padded with zeros."""
    return [sum(column) for column in zip_longest(*tallies, fillvalue=0.0)] if any(tallies) else []


class Call(Struct):
    """One `batches` call."""

    signature: str
    first_epoch: int
    first_step: int
    last_step: int
    ledger: Ledger
    tally: list[float] = []
    """The sum of what the script gave with each applied update, such as Keras's metrics."""
    marks: Marks = {}
    follows: int | None = None
    """If its script came here past the calls of earlier launches: the number of the script's call before it."""


class Loop(Struct, frozen=True, order=True):
    """One `epochs` loop: how many bodies have finished, and the `batches` calls begun by then."""

    finished: int = 0
    calls: int = 0


class Progress(Struct):
    """The journal: a session's counters, calls and results. The coordinator keeps it, and checkpoints store it."""

    step: int = 0
    updates: list[int] = []
    """Applied updates, for each optimizer."""
    examples: int = 0
    calls: list[Call] = []
    loops: dict[int, Loop] = {}
    results: dict[str, bytes] = {}
    """Of evaluations and saves between calls, by a key that starts with the number of calls begun."""
    loss_scale: float = INITIAL_LOSS_SCALE
    steps_at_scale: int = 0
    slices: int = 0
    """The number of slices in a batch, if the user has fixed it."""
    torch_seed: int | None = None
    """The first chief's, if the script gave no `seed`. It goes into the seed of every slice."""
    finished_at: int | None = None
    """The step at which a script last closed its session without having been stopped."""

    def begin_call(self, signature: str, length: int | None) -> Call:
        """Adds a call. Epoch numbers run on across calls, so that one call for each epoch shuffles anew each time."""
        epoch = 0
        if self.calls:
            epoch = max(self.calls[-1].ledger.next_epoch, self.calls[-1].first_epoch + 1)
            self.calls[-1].ledger.bookmarks = {}
        self.calls.append(Call(signature, epoch, self.step, self.step, Ledger(epoch, None, length)))
        return self.calls[-1]

    def count_update(self, optimizers: tuple[int, ...], examples: int, tally: list[float], is_in_call: bool) -> None:
        """Of an update that is applied: in the latest call, or on batches of the script's own."""
        self.step += 1
        self.updates = [count + (number in optimizers) for number, count in enumerate(self.updates)]
        self.examples += examples
        if is_in_call:
            call = self.calls[-1]
            call.last_step, call.tally = self.step, tallied(call.tally, tally)

    def rescale(self, finite: bool) -> None:
        """Halves the loss scale after an overflow, and doubles it after a long run without one."""
        self.steps_at_scale = self.steps_at_scale + 1 if finite else 0
        if not finite:
            self.loss_scale /= 2
        elif self.steps_at_scale == _GROWTH_INTERVAL:
            self.loss_scale, self.steps_at_scale = self.loss_scale * 2, 0

    def forget_last_results(self) -> None:
        """Makes a finished script evaluate afresh when it is run again."""
        begun = len(self.calls)
        self.results = {key: value for key, value in self.results.items() if int(key.split()[0]) < begun}


class JournalDelta(Struct, array_like=True):
    """The progress, without so many calls and results at its start, which the worker has. It is never stored."""

    calls: int
    results: int
    progress: Progress

    def applied_to(self, copy: Progress | None) -> Progress | None:
        """The whole progress, which reuses the lists of `copy`; None if an earlier delta was missed."""
        if not (self.calls or self.results):
            return self.progress
        if copy is None or len(copy.calls) < self.calls or len(copy.results) != self.results:
            return None
        copy.calls[self.calls :] = self.progress.calls
        copy.results |= self.progress.results
        return structs.replace(self.progress, calls=copy.calls, results=copy.results)
