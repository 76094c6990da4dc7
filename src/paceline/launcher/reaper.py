"""A tiny process that outlives the launcher, however that ends, to end its tasks and remove its folder.

It reads `+GROUP` and `-GROUP` lines until `end`, or until the launcher's death closes the pipe.
It is run by path and needs only the standard library.
"""

import os
import shutil
import signal
import sys
from contextlib import suppress


def guard(scratch: str) -> None:
    """Tracks the process groups that stdin names until it ends, then kills them and removes `scratch`."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    groups: set[int] = set()
    for line in sys.stdin:
        if line.startswith("+"):
            groups.add(int(line[1:]))
        elif line.startswith("-"):
            groups.discard(int(line[1:]))
        else:
            break
    for group in groups:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)  # it ends stopped processes too
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    # Ray kills the children of an actor that ends, but not theirs.
    if "--as-grandchild" in sys.argv and os.fork():
        os.wait()
    else:
        guard(sys.argv[1])
