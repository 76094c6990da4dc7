"""Puts the workers of one machine on NCCL: the real one if there is a GPU, else Gloo with NCCL's traits."""

import os
import socket
import threading
import time
from datetime import timedelta
from enum import Enum
from types import SimpleNamespace

import torch
import torch.distributed as dist

from paceline.collective import backends
from paceline.collective.connections import Subgroup
from paceline.collective.subgroups import Subgroups

Error = Enum("Error", "SUCCESS COMM_ERROR")
_real = SimpleNamespace(nccl=backends.nccl, name=backends.name_for_nccl)
built = []
"""The sizes of the NCCL groups that this process has made."""


def prepare(index, *, cut=False, before_building=lambda: None):
    """With `cut`, for Hybrid, whose groups stay Gloo's on the CPU."""
    # NCCL takes ranks with different host ids for different machines, and so lets them share a GPU.
    os.environ["NCCL_HOSTID"] = f"worker-{index}"
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ["NCCL_IB_DISABLE"] = "1"
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"  # As under torchrun.

    def build(store, rank, size, timeout):
        before_building()
        built.append(size)
        print(f"an NCCL group of {size}", flush=True)
        return _real.nccl(store, rank, size, timeout)

    backends.nccl = build
    if not torch.cuda.is_available():
        dist.ProcessGroupNCCL = LikeNccl
        backends.name_for_nccl = _real.name if cut else lambda device: f"worker-{index}"


class LikeNccl:
    """It connects at its first operation, with no timeout. After that a watchdog minds each operation."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        self._place, self._timeout, self._gloo = (store, rank, size), options._timeout.total_seconds(), None
        self._ends_process = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3") in "13"
        self._sleeps = 4 * int(os.environ.get("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", 15_000)) / 1000
        self._error, self._is_aborted = Error.SUCCESS, False

    def allreduce(self, tensors):
        if os.environ["NCCL_SOCKET_IFNAME"] not in dict(socket.if_nameindex()).values():
            raise dist.DistBackendError("NCCL error: no socket interface found")
        try:
            self._gloo = self._gloo or backends.gloo(*self._place, "127.0.0.1", 2 * self._timeout)
        except RuntimeError:
            threading.Event().wait()
        work = self._gloo.allreduce(tensors)
        threading.Thread(target=self._watch, args=[work], daemon=True).start()
        # Neither call reports an error that the watchdog has dealt with.
        return SimpleNamespace(is_completed=lambda: self._is_over(work), wait=lambda: True)

    def abort(self):
        self._is_aborted = True

    def get_error(self):
        return self._error

    def _is_over(self, work):
        return self._error is not Error.SUCCESS or (work.is_completed() and not _has_failed(work))

    def _watch(self, work):
        deadline = time.monotonic() + self._timeout
        while not (self._is_aborted or work.is_completed() or time.monotonic() > deadline):
            time.sleep(0.01)
        if not self._is_aborted and (not work.is_completed() or _has_failed(work)):
            if self._ends_process:
                os.abort()
            if self._sleeps:  # No test is timed, so the stall is made fatal.
                print(f"NCCL's watchdog would stall this worker for {self._sleeps:g} s.", flush=True)
                os._exit(1)
            self._error = Error.COMM_ERROR


def _has_failed(work):
    try:
        return not work.wait()
    except RuntimeError:
        return True


def abort_next_sum():
    """NCCL's `wait` returns from an operation that was aborted, whose tensor then holds partial sums."""
    start_sum = Subgroups.start_sum

    def aborted(groups, tensor, *arguments, **options):
        Subgroups.start_sum = start_sum
        failed = LikeNccl(None, 0, 1, SimpleNamespace(_timeout=timedelta()))
        failed._error = Error.COMM_ERROR
        groups.connections._subgroups["aborted"] = Subgroup(failed, is_nccl=True)
        return start_sum(groups, tensor.clone(), *arguments, **options)

    Subgroups.start_sum = aborted
