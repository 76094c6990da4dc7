"""Runs first in each process that a test starts, where collecting garbage would take a third of the start's time."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
