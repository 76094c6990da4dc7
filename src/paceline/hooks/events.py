"""One TensorBoard run: a folder of event files, in any store, to which successive chiefs add points."""

import io
import re
import secrets
import time
from collections.abc import Mapping
from typing import Any

from paceline.storage.event_files import events_in
from paceline.storage.folder import Folder, attempt

_FILE = re.compile(r"events\.out\.tfevents\.(\d+)\.")
_UPLOAD_BYTES = 2**20
"""A store cannot append, so a file there is uploaded whole each time, until it is this large."""


class EventWriter:
    """Writes the points of one run for `Summaries`. It has no thread and keeps no file open.

    It uses TensorBoard's record writer, since its `EventFileWriter` imports TensorFlow where that is installed, and
    cannot write through fsspec then. Readers take the files in order of their names, and at a START event drop every
    point from its step on: that is how a history that was rolled back goes away.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._file: str | None = None
        self._uploaded = self._pending = b""
        self._next_step: int | None = None
        """None until a START has been written."""

    def drop_from(self, step: int) -> None:
        """Has readers drop the points that were written for `step` and later."""
        self._pending += _record(step=step, session_log={"status": "START"})
        self._next_step = step

    def add(self, step: int, values: Mapping[str, float], texts: Mapping[str, str] | None = None) -> None:
        """Buffers one step's values. If that step was written before, they replace it and all after it."""
        if self._next_step is None or step < self._next_step:
            self.drop_from(step)
        points: list[dict[str, Any]] = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
        points += [_text_point(tag, text) for tag, text in (texts or {}).items()]
        self._pending += _record(step=step, summary={"value": points})
        self._next_step = step + 1

    def flush(self) -> None:
        """Writes the buffered points. After a failure they are lost, and the next one starts a new file."""
        pending, self._pending = self._pending, b""
        if not pending:
            return
        file, self._file, next_step, self._next_step = self._file, None, self._next_step, None
        with attempt(f"write summaries to {self._folder.url}"):
            files = self._files()
            if file is None or files[-1:] != [file] or len(self._uploaded) > _UPLOAD_BYTES:
                # After all others, even if the last chief's clock was ahead.
                stamp = max([int(time.time()), *(int(name.split(".")[3]) + 1 for name in files[-1:])])
                file = f"events.out.tfevents.{stamp:010d}.{secrets.token_hex(4)}"
                self._uploaded = b""
                pending = _record(file_version="brain.Event:2") + pending
                self._folder.create()
            if self._folder.is_local:
                with open(self._folder.path(file), "ab") as stream:
                    stream.write(pending)
            else:
                self._uploaded += pending
                self._folder.replace(file, self._uploaded)
        self._file, self._next_step = file, next_step

    def last_step(self) -> int | None:
        """The step of the last point that any writer added."""
        with attempt(f"read the summaries in {self._folder.url}"):
            for file in reversed(self._files()):
                if steps := [e.step for e in events_in(self._folder.read(file) or b"") if e.HasField("summary")]:
                    return int(steps[-1])
        return None

    def _files(self) -> list[str]:
        return sorted(name for name in self._folder.entries() if _FILE.match(name))


def _text_point(tag: str, text: str) -> dict[str, Any]:
    """TensorBoard reads it as Markdown, in which indented lines stay as they are."""
    verbatim = "".join(f"    {line}\n" for line in text.splitlines())
    tensor = {"dtype": "DT_STRING", "string_val": [verbatim.encode(errors="replace")]}
    return {"tag": tag, "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}


def _record(**fields: Any) -> bytes:
    # TensorBoard takes a while to import, which a script without summaries should not pay.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    buffer = io.BytesIO()
    RecordWriter(buffer).write(Event(wall_time=time.time(), **fields).SerializeToString())
    return buffer.getvalue()
