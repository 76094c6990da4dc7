"""Reads this process's Python stacks: whether the script's thread only waits, and where each thread is."""

import sys
import threading
import traceback
from types import FrameType

from paceline.coordinator.rpcs import Activity

_FOR_PEERS = ("paceline.collective.", "paceline.backends.local.background")
_FOR_OTHERS = (
    *(f"paceline.{package}." for package in ("checkpoint", "coordinator", "server", "storage", "transport")),
    *(f"paceline.worker.{module}" for module in ("checkpoint_writer", "initial_state", "state_", "table_files")),
    *(f"paceline.hybrid.{module}" for module in ("copies", "regrouping", "saving", "transfer")),
    *("paceline.worker.process", "paceline.hooks.profile", "fsspec."),
)
"""The modules in which a worker waits for a server, a transfer, a store or the coordinator."""
_AT_EXIT = ("_at_exit", "_at_end_of_script", "_end_session")
"""These close the session, and so run the script's hooks."""
_FRAMES = 40


def activity_of(script: threading.Thread) -> Activity:
    """Threads that Python did not start count as the script's, since autograd runs a GPU's backward pass on one."""
    others = {thread.ident for thread in threading.enumerate() if thread is not script and not _is_foreign(thread)}
    modules = {
        str(frame.f_globals.get("__name__"))
        for ident, innermost in _frames().items()
        if ident not in others
        for frame, _ in traceback.walk_stack(innermost)
        if frame.f_code.co_name not in _AT_EXIT
    }
    if any(module.startswith(_FOR_PEERS) for module in modules):
        return "peers"
    return "others" if any(module.startswith(_FOR_OTHERS) for module in modules) else "script"


def stacks_text(script: threading.Thread) -> str:
    """The script's thread first, in the format of `faulthandler`. It reads no file, since a disk may be what hangs."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = []
    for ident, innermost in sorted(_frames().items(), key=lambda item: item[0] != script.ident):
        lines = [
            f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}'
            for frame, line in traceback.walk_stack(innermost)
        ]
        lines[_FRAMES:] = ["  ..."] * (len(lines) > _FRAMES)
        stacks.append("\n".join([f"Thread {names.get(ident, hex(ident))} (most recent call first):", *lines]))
    return "\n\n".join(stacks)


def _frames() -> dict[int, FrameType]:
    """Of all threads but the calling one."""
    frames = sys._current_frames()  # noqa: SLF001  (documented, despite its name)
    del frames[threading.get_ident()]
    return frames


def _is_foreign(thread: threading.Thread) -> bool:
    return thread.name.startswith("Dummy-")
