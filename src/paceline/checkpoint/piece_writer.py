"""Writes a worker's own pieces of a checkpoint in the background, and tells the worker that saves of them."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from paceline.checkpoint.frozen import FrozenWriter
from paceline.checkpoint.piece_files import write_part
from paceline.checkpoint.pieces import Part, PieceWriters, apart, joined, with_values
from paceline.checkpoint.write import writing
from paceline.errors import CheckpointError, PacelineError
from paceline.protocol.exceptions import Unavailable
from paceline.protocol.view import JobAccess
from paceline.storage.folder import Folder
from paceline.storage.manifest import CHECKPOINTS, File, new_name
from paceline.tensors import tree
from paceline.tensors.replica import SharedState
from paceline.tensors.spare import Spare

_FIRST_WAIT = 0.005
_LONGEST_WAIT = 0.25


class _Written(PieceWriters):
    """Workers that have finished."""

    def __init__(self, folder_name: str, files: dict[str, File]) -> None:
        self.folder_name = folder_name
        self._files = files

    def save_to(self, folder: Folder) -> dict[str, File]:
        return self._files


class PieceWriter:
    """A backend's way to a checkpoint that several workers write. Each writes *parts*, which have names.

    `collect` is for any thread, and the rest for the script's. Without a `job` this is the only worker.
    """

    def __init__(self, job: JobAccess | None, directory: Callable[[], str], frozen: Callable[[], set[str]]) -> None:
        self._job = job
        self._directory = directory
        self._frozen = frozen
        self._frozen_writers: dict[str, FrozenWriter] = defaultdict(FrozenWriter)
        self._spare = Spare()
        self._folder = ""
        self._threads: list[threading.Thread] = []
        self._reports: dict[str, bytes] = {}
        """In place of the blob store, without a job. The threads add to it, and `collect` takes from it."""

    def new_folder(self, step: int) -> str:
        """The name of a new checkpoint's folder, which the worker that saves passes to the others."""
        return new_name(step)

    def expect(self, tensors: Iterable[object]) -> None:
        """Starts to allocate, on a thread, the memory for the next `start`'s copies of these."""
        self._spare.prepare(tensors)

    def start(self, folder: str, part: str, state: SharedState) -> None:
        """Copies `state`, and writes its `Piece`s on a thread. Its other values go to the saver, so keep them small.

        It first waits for the parts of earlier folders, which bounds the memory that copies take.
        """
        if folder != self._folder:
            self.wait()
        self._folder = folder
        outline, live = apart(state)
        values = [[piece.values for piece in pieces.values()] for pieces in (live.weights, live.state)]
        outline, weights, rest = tree.detach((outline, *values), self._spare)
        copy = Part(with_values(live.weights, weights), with_values(live.state, rest))
        arguments = (self._directory(), folder, part, outline, copy, self._frozen(), self._frozen_writers[part])
        if threading.main_thread().is_alive():
            self._threads.append(threading.Thread(target=self._write, args=arguments, name="paceline-pieces"))
            self._threads[-1].start()
        else:  # No thread can start while the interpreter exits.
            self._write(*arguments)

    def collect(self, folder: str, parts: Sequence[str], is_wanted: Callable[[], bool]) -> SharedState:
        """Waits until all parts are written, and gives the state to save, with a `PiecedTensor` for each tensor.

        It raises Unavailable if a part is missing and `is_wanted` says no, and CheckpointError if a writer failed.
        """
        try:
            reports = [self._await_report(f"{folder}/{part}", is_wanted) for part in parts]
            if error := next((report for report in reports if isinstance(report, str)), None):
                raise CheckpointError(error)
            files = {name: File(*file) for _, own in reports for name, file in own.items()}
            return joined([outline for outline, _ in reports], _Written(folder, files))
        except BaseException:
            with suppress(Exception):  # What stays, or is still being written, is swept up later.
                (Folder.at(self._directory()) / CHECKPOINTS / folder).remove()
            raise

    def wait(self) -> None:
        """Until this worker's parts are written."""
        while self._threads:
            self._threads.pop().join()

    def close(self) -> None:
        """Waits, and frees what `expect` allocated."""
        self.wait()
        self._spare.drop()

    def _write(
        self, run: str, name: str, part: str, outline: Any, pieces: Part, frozen: set[str], frozen_writer: FrozenWriter
    ) -> None:
        try:
            folder = Folder.at(run) / CHECKPOINTS / name
            with writing(folder):
                files = write_part(pieces, part, folder, frozen, frozen_writer, run)
                report = tree.dumps((outline, {key: (file.size, file.checksum) for key, file in files.items()}))
        except PacelineError as error:
            report = tree.dumps(str(error))
        if self._job is None:
            self._reports[f"{name}/{part}"] = report
            return
        with suppress(PacelineError):  # The coordinator is gone, of which the script's thread will hear.
            self._job.put("pieces", f"{name}/{part}", report)

    def _await_report(self, key: str, is_wanted: Callable[[], bool]) -> Any:
        wait, was_wanted = _FIRST_WAIT, True
        while (report := self._job.get("pieces", key) if self._job else self._reports.pop(key, None)) is None:
            if not was_wanted:
                raise Unavailable
            was_wanted = is_wanted()  # It looks once more, since a writer may have finished just before it died.
            time.sleep(wait)
            wait = min(2 * wait, _LONGEST_WAIT)
        return tree.loads(report)
