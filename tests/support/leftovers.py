"""Finds the processes that a test has left behind."""

from contextlib import suppress

import psutil


def marked(token):
    """By the environment and not by parentage, since an orphan is exactly what we look for."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TEST_MARK") == token and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found
