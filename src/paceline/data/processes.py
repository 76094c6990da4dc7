"""Runs a DataLoader's processes so that they end with the training process, and not with a signal to the job.

Schedulers send SIGTERM to every process of a job. If a loader process died of it, PyTorch would raise in the
training process, wherever that is, and it could neither finish its step nor save.
"""

import atexit
import copy
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.util import Finalize
from typing import Any

from torch.utils.data import DataLoader

_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_PARENT_POLL_SECONDS = 0.5
_BEFORE_QUEUES_CLOSE = 20


class LoaderProcesses:
    """One reading of a DataLoader that has `num_workers`. It ends when it is closed or collected, or at exit."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        iteration = self._iteration = _Iteration()
        # At exit multiprocessing sends its daemons SIGTERM and waits, so they must have ended before. Finalize
        # does that in any process; atexit does it earlier where it can, while PyTorch still ends them cleanly.
        self._end = Finalize(None, iteration.end, exitpriority=_BEFORE_QUEUES_CLOSE)
        atexit.register(self._end)
        self._unregister = partial(atexit.unregister, self._end)  # When Python collects this, modules may be gone.
        try:
            iteration.start(loader)
        except BaseException:
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        """False once the processes have been ended, by `close` or at exit."""
        return self._end.still_active()

    def __iter__(self) -> "LoaderProcesses":
        return self

    def __next__(self) -> Any:
        return next(self._iteration.batches)

    def close(self) -> None:
        """Ends the processes, and kills any that is stuck. It may be called twice."""
        self._end()
        self._unregister()

    __del__ = close


class _Iteration:
    """PyTorch's iterator and its processes. Exit handlers hold this, so that its owner can still be collected."""

    def __init__(self) -> None:
        self.batches: Any = None
        self._processes: list[Any] = []

    def start(self, loader: DataLoader[Any]) -> None:
        context = loader.multiprocessing_context or multiprocessing.get_context()
        if context.get_start_method() == "forkserver":  # Its server dies of the signals, and its children follow.
            context = multiprocessing.get_context("spawn")
        own: Any = copy.copy(context)
        own.Process = partial(self._make_process, context.Process)
        loader = copy.copy(loader)
        loader.multiprocessing_context = own
        loader.worker_init_fn = partial(_prepare_process, os.getpid(), loader.worker_init_fn)
        # A new process inherits the mask, which protects it until `_prepare_process` runs.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            self.batches = iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def end(self) -> None:
        processes, self._processes = self._processes, []
        for process in processes:  # PyTorch ends one that is stuck by this method, which would send SIGTERM.
            process.terminate = partial(_kill, process)
        try:
            if self.batches is not None:
                self.batches.__del__()  # It has no close(), and a traceback may keep it from being collected.
        finally:
            for process in processes:
                _kill(process)
                del process.terminate

    def _make_process(self, make: Callable[..., Any], **options: Any) -> Any:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # Starting Python's resource tracker unblocks SIGTERM.
        self._processes.append(make(**options))
        return self._processes[-1]


def _kill(process: Any) -> None:
    if process.is_alive():
        os.kill(process.pid, signal.SIGKILL)
        process.join()


def _prepare_process(parent: int, worker_init_fn: Callable[[int], None] | None, index: int) -> None:
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)  # Not SIG_IGN, which programs that the dataset runs would inherit.
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    threading.Thread(target=_exit_after, args=(parent,), name="paceline-watch-parent", daemon=True).start()
    if worker_init_fn is not None:
        worker_init_fn(index)


def _exit_after(parent: int) -> None:
    """PyTorch looks only between batches, and misses a parent that dies while this process starts."""
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)
