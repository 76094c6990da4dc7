"""Tells the data of a `batches` call from what earlier launches read there, and says what follows for the script."""

import logging
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from paceline.data.base import READY, Source
from paceline.errors import PacelineWarning
from paceline.protocol.journal import VERSION_MARK, Finding, Marks
from paceline.protocol.worker.protocol import WorkerProtocol
from paceline.worker.driver import run

_log = logging.getLogger("paceline")
_READINGS = 4
"""Of data that seems new. It may only be augmented by a generator of its own."""
_CHANGED = (
    "Call {} of `batches` reads other data than it did when the run began it. The run's place in that call stands, so "
    "what was done is not done again. If this is new data, pass resume=True. If it is to be the same, seed what makes "
    "it. If the model makes it, name it: batches(data, version=f'round {{number}}')."
)
_REPLACES = (
    "The run was cut short on other data than this `batches` call reads. So the call starts at this data's beginning, "
    "with the checkpoint's weights and optimizer state. If the data is to be the same, seed any random split."
)
_UNKNOWN = (
    "This `batches` call has trained nothing, as an earlier launch has finished it. Its data changes from one reading "
    "to the next, so new data cannot be told from old. Name the data: batches(data, version='2031-05-17')."
)


@dataclass(frozen=True)
class Recognized:
    """What the journal knows a call's data by, and how many calls come before it there."""

    signature: str
    marks: Marks
    calls_before: int
    finding: Finding | None = None
    is_unsteady: bool = False
    """The data differs from one reading to the next."""


class Recognition:
    """The loader's. `in_script` goes around the script's own code that reads data."""

    def __init__(
        self, protocol: WorkerProtocol, seed: int, in_script: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._protocol = protocol
        self._seed = seed
        self._in_script = in_script
        self._has_explained = False

    def settled(self, source: Source, resume: bool) -> Source:
        """A stream that has shards is read by those, unless `slices` promise a result that no death may change.

        A call that the journal has stays as it was begun, since its ledger counts either batches or shards.
        """
        if source.by_shards is None:
            return source
        recorded = run(self._protocol.loops.recorded_signature(resume))
        is_whole = recorded.startswith(READY) or ("shards" not in recorded and self._protocol.view.slices > 0)
        return source if is_whole else source.by_shards()

    def recognize(self, source: Source, resume: bool, version: str | None) -> Recognized:
        """For the script's next `batches` call. It does not begin the call, and asking again gives the same place."""
        membership = self._protocol.membership
        signature = f"{source.extent} with seed {self._seed}"
        if resume and source.length is not None:  # Other data of the same length is not what was begun.
            signature += f" ({source.fingerprint(0)})"
        if not (resume or membership.spec.directory):
            return Recognized(signature, {}, membership.point.call)

        def read() -> Marks:
            if version is not None:
                return {VERSION_MARK: str(version)}
            if source.extent == READY and membership.point.call:  # A look would start it once more each epoch.
                return {}
            with self._in_script():
                return source.marks()

        marks = first = read()
        before, finding = run(self._protocol.loops.find_call(signature, marks, resume, is_sure=False))
        if finding not in (None, "known"):
            for _ in range(_READINGS):
                again = read() if marks else {}
                marks = {name: mark for name, mark in marks.items() if again.get(name) == mark}
            before, finding = run(self._protocol.loops.find_call(signature, marks, resume, is_sure=True))
        return Recognized(signature, marks, before, finding, marks != first)

    def announce(self, data: Recognized) -> None:
        """As the call begins."""
        if data.finding == "changed":
            _warn(_CHANGED.format(data.calls_before + 1))
        elif data.finding == "replaces":
            _warn(_REPLACES)
        elif data.finding == "new" and self._protocol.view.leader:
            _log.info("The data is new to this run, which goes on with it from step %d.", self._protocol.view.step)

    def explain_nothing(self, data: Recognized) -> None:
        """The call has ended without a batch."""
        view = self._protocol.view
        if data.finding == "known" and view.leader and not (view.stop or self._has_explained):
            self._has_explained = True
            if data.is_unsteady:
                _warn(_UNKNOWN)
            else:
                _log.info(
                    "An earlier launch has finished this `batches` call, so it trains nothing. If the data is new, "
                    "name it: batches(data, version=...)."
                )


def _warn(text: str) -> None:
    warnings.warn(text, PacelineWarning, stacklevel=2)
