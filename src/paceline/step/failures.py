"""Finds the examples that an error in a `batches` loop belongs to, and names them in a note."""

import inspect
import logging
import os
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import CodeType

from paceline.data.culprits import Culprit, add_note, take_culprit
from paceline.data.examples import Examples
from paceline.errors import CheckpointError, DataError, PacelineError
from paceline.protocol.failures import Evidence, SliceFailure
from paceline.protocol.ledger import Span
from paceline.protocol.step import Assignment
from paceline.protocol.worker.ports import Operation
from paceline.protocol.worker.protocol import WorkerProtocol
from paceline.protocol.worker.work import SharedTask, WorkKey
from paceline.worker.driver import run

_log = logging.getLogger("paceline")
_MOST_KEYS = 4096
_BESIDE_TRAINING = ("paceline.inference.", "paceline.session.hook_runner")
_Lines = dict[tuple[int, CodeType], int]
"""The line of each frame, the innermost first. It holds no frame, which would keep the script's variables alive."""


@dataclass
class Turn:
    """One slice, from when the loader begins to load it until the loop's body is done with it."""

    span: Span
    offset: int
    """In a file."""
    step: int
    examples: Callable[[bool], Examples]
    """The slice's, or with True the whole batch's."""


class Failures:
    """The loader tells it of each turn. Only when one fails does it work anything out.

    With `mixes_slices`, a worker's passes run on other workers' examples too.
    """

    def __init__(self, protocol: WorkerProtocol, mixes_slices: bool) -> None:
        self._protocol = protocol
        self._mixes_slices = mixes_slices
        self._loop_lines: _Lines = {}
        self._has_passed = False
        """The body has come through a whole batch of this call."""
        self.checkpoint: str | None = None
        """The one that was saved before this assignment."""
        self._loading: tuple[str, SliceFailure] | None = None
        """The latest error of loading: its note, and what the coordinator is to hear if it ends the session."""
        self._unfinished: tuple[SliceFailure, _Lines | None] | None = None
        """The slice that the body has not finished, and where the script left the loop, if it has."""

    def begin_call(self) -> None:
        """At the first turn of a loop."""
        self._loop_lines, self._has_passed = _lines(), False
        self._loading = self._unfinished = self.checkpoint = None

    def begin_assignment(self, assignment: Assignment) -> None:
        """Saves first if it has failed before. A second failure would end the job."""
        self.checkpoint = None
        protocol, view = self._protocol, self._protocol.view
        if not (view.failed and protocol.membership.spec.directory):
            return
        offsets = range(assignment.offset, assignment.offset + max(assignment.size, 1) * (protocol.mode.period or 1))
        if any(span in (assignment.span, *assignment.more) and offset in offsets for span, offset in view.failed):
            name = WorkKey(f"before a failed batch {view.history} {view.step}", lasting=False)
            task = SharedTask("before a failed batch", lambda _: self._save(), chief_first=False)
            self.checkpoint = run(protocol.work.share(task, name)).value.decode() or None

    def end_batch(self) -> None:
        """The body has raised on none of this worker's slices."""
        self._has_passed = True

    def on_loading_error(self, error: Exception, turn: Turn | None) -> None:
        """Adds the note at once, since the script may catch the error. Without a `turn`, the call was beginning."""
        if isinstance(error, PacelineError) and not isinstance(error, DataError):
            return
        culprit = take_culprit(error)
        if turn:
            failure = self._failure(turn, _narrowed(turn.examples(False), culprit))
            failure.evidence = "batch"  # Other examples were read when the call began.
        elif culprit:
            examples, call = f"{culprit.kind} {culprit.name}", self._protocol.membership.point.call
            failure = SliceFailure(f"{examples} of the data", self._protocol.membership.step, call, examples)
        else:
            return
        if culprit and culprit.is_singled_out:
            failure.evidence = "example"
        when = "at" if turn else "which `batches` reads before its first epoch, at"
        self._loading = f"Raised while loading {failure.examples}, {when} global step {failure.step}.", failure
        add_note(error, self._loading[0])

    def on_unfinished(self, turn: Turn, has_left: bool) -> None:
        """The script `has_left` its loop in this turn, by `break` or by an error; or it still holds the loop."""
        failure = self._failure(turn, turn.examples(False))
        failure.examples = str(turn.examples(True)) if self._mixes_slices else failure.examples
        lines = _lines() if has_left else None
        for handled in _chain(sys.exception()) if lines else ():  # `with closing(loop)` ends it above the body.
            for frame, line in traceback.walk_tb(handled.__traceback__):
                if lines and (key := (id(frame), frame.f_code)) in lines:
                    lines[key] = max(lines[key], line)
        self._unfinished = failure, lines

    def save(self) -> str:
        """The checkpoint's path; empty if the state cannot be saved."""
        return run(self._save()).decode()

    def blame(self, error: BaseException) -> tuple[SliceFailure | None, bool]:
        """The slice that raised the error, if one did, which gets its note; and whether it was still loading."""
        if self._loading and any(self._loading[0] in getattr(each, "__notes__", ()) for each in _chain(error)):
            return self._loading[1], True
        if self._unfinished is None or not isinstance(error, Exception) or isinstance(error, PacelineError):
            return None, False
        (failure, lines), frames = self._unfinished, traceback.walk_tb(error.__traceback__)
        if any(str(frame.f_globals.get("__name__")).startswith(_BESIDE_TRAINING) for frame, _ in frames):
            return None, False
        if lines is not None and not any(self._is_from_body(each, lines) for each in _chain(error)):
            return None, False
        show_note(error, f"Raised while the loop had {failure.examples}, at global step {failure.step}.")
        return failure, False

    def _is_from_body(self, error: BaseException, left_at: _Lines) -> bool:
        """Python ends a loop alike for `break` and for an error, so only the lines tell this from a later error."""
        loop = next((key for key in left_at if key in self._loop_lines), None)
        return loop is not None and any(
            (id(frame), frame.f_code) == loop and self._loop_lines[loop] <= line <= left_at[loop]
            for frame, line in traceback.walk_tb(error.__traceback__)
        )

    def _failure(self, turn: Turn, examples: Examples) -> SliceFailure:
        place = os.path.basename(examples.file or "") if examples.batch is None else str(examples.batch)
        keys = [zlib.crc32(repr(key).encode()) for key in (examples.indices or examples.rows or ())[:_MOST_KEYS]]
        call = self._protocol.membership.point.call
        evidence: Evidence | None = "batch" if self._has_passed else None
        return SliceFailure(str(examples), turn.step, call, place, keys, turn.span, turn.offset, evidence)

    def _save(self) -> Operation[bytes]:
        try:
            return (yield from self._protocol.saving.save_now()).encode()
        except CheckpointError as error:
            _log.warning("Could not save the step before a batch that has failed: %s", error)
            return b""


def _narrowed(examples: Examples, culprit: Culprit | None) -> Examples:
    if culprit is None:
        return examples
    if culprit.kind == "example":
        named = tuple(key for key in examples.indices if repr(key) == culprit.name)
        return replace(examples, indices=named[:1] or examples.indices)
    number = int(culprit.name)
    if culprit.kind == "batch":
        return Examples(examples.epoch, batch=number)
    return replace(examples, rows=range(number, number + 1), count=None)


def _lines() -> _Lines:
    """Of the callers. Generators are left out: they only pass slices on."""
    return {
        (id(frame), frame.f_code): line
        for frame, line in traceback.walk_stack(inspect.currentframe())
        if not frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_globals is not globals()
    }


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(16):  # Causes can form a cycle.
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def show_note(error: BaseException, note: str) -> None:
    """Adds it to an error that is ending the session."""
    add_note(error, note)
    if error is getattr(sys, "last_value", None):  # The script has no `with`, and Python has printed the error.
        print(note, file=sys.stderr, flush=True)
