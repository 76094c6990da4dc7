"""Merges the output of many tasks into two streams, one labelled line at a time."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import TextIO

LONGEST_PIECE = 1 << 16
_PIECE = re.compile(rb"[^\r\n]*(?:\r?\n|\r)")
_ERASE = b"\x1b[K"
# A progress line that wrapped could not be redrawn.
_NO_WRAP, _WRAP = b"\x1b[?7l", b"\x1b[?7h"

Write = Callable[[bytes], object]


def terminal_columns(stream: TextIO) -> int:
    """The width of `stream` if it is a terminal, else 0."""
    try:
        return (os.get_terminal_size(stream.fileno()).columns or 80) if stream.isatty() else 0
    except OSError:  # some editors' consoles claim to be terminals and have no descriptor
        return 0


class Lines:
    """Cuts a byte stream into pieces that end in a newline or a carriage return, or are very long."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> list[bytes]:
        """Takes more bytes, and gives the pieces that are now complete."""
        data = self._rest + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        pieces: list[bytes] = _PIECE.findall(data, 0, end)
        self._rest = data[end:]
        if len(self._rest) >= LONGEST_PIECE:
            pieces.append(self._rest)
            self._rest = b""
        return pieces

    def finish(self) -> list[bytes]:
        """Gives what is left at the end of the stream, as a line."""
        rest, self._rest = self._rest, b""
        return [rest + b"\n"] if rest else []


class Console:
    """The launcher's stdout and stderr. `columns` is the width of stderr if that is a terminal, else 0."""

    def __init__(self, stdout: Write, stderr: Write, columns: int = 0) -> None:
        self.columns = columns
        self._streams = {False: stdout, True: stderr}
        # For each stream whose line is unfinished: who wrote it, and whether it ended in a carriage return.
        self._unfinished: dict[bool, tuple[str, bool]] = {}

    def say(self, message: str) -> None:
        """Prints a line from the launcher itself, on stderr."""
        self.show("paceline", [message.encode(errors="replace") + b"\n"], error=True)

    def show(self, task: str, pieces: list[bytes], *, error: bool) -> None:
        """Prints a task's output under its name, on stderr if `error`."""
        if not pieces:
            return
        if not error and self.columns and self._unfinished.get(True, ("", False))[1]:
            del self._unfinished[True]
            self._write(True, _ERASE)  # stdout is most likely the same terminal
        self._write(error, b"".join(self._labelled(task, piece, error) for piece in pieces if piece != b"\r"))

    def finish(self) -> None:
        """Leaves the cursor on a new line."""
        while self._unfinished:
            self._write(self._unfinished.popitem()[0], b"\n")

    def _labelled(self, task: str, piece: bytes, error: bool) -> bytes:
        label = f"[{task}] ".encode()
        in_place = error and self.columns > 0
        owner, returned = self._unfinished.pop(error, ("", False))
        if not piece.endswith(b"\n"):
            self._unfinished[error] = (task, piece.endswith(b"\r"))
        if owner == task and (not returned or piece == b"\n"):
            return piece
        before = b""
        if in_place and returned:
            before = _ERASE
        elif owner not in ("", task):
            before = b"\n"
        if in_place and piece.endswith(b"\r"):
            return before + _NO_WRAP + label + piece + _WRAP
        return before + label + piece

    def _write(self, error: bool, data: bytes) -> None:
        with suppress(OSError):  # a reader that went away, such as `head`, is no reason to lose a job
            self._streams[error](data)
