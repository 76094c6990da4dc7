"""Builds and checks the Gloo and NCCL backends of all process groups."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_RECOVERABLE = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",  # After an error, abort the group. torchrun presets 1, to end the process.
    "TORCH_NCCL_BLOCKING_WAIT": "0",  # It would turn off the watchdog that aborts.
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",  # Otherwise the watchdog sleeps a minute before it aborts.
}


WITHOUT_TIMEOUT = timedelta(days=365)
_UNUSED_TAG = 2**20


def gloo(store: dist.Store, rank: int, size: int, host: str, timeout: float, is_lazy: bool = False) -> Any:
    """A Gloo backend that listens only on `host`. It blocks until all ranks have connected, unless it `is_lazy`.

    Then two ranks connect when they first need each other, so a ring forms in linear time.
    """
    kind: Any = dist.ProcessGroupGloo  # noqa: TID251
    options = kind._Options()  # noqa: SLF001
    options._devices = [kind.create_device(hostname=host, lazy_init=is_lazy)]  # noqa: SLF001
    options._timeout = timedelta(seconds=timeout)  # noqa: SLF001
    options._threads = 2  # noqa: SLF001
    return kind(store, rank, size, options)


def abort_gloo(backend: Any, peers: Iterable[int]) -> None:
    """Makes all its operations fail, here and on the `peers`. If it is still connecting to any, that ends the process.

    Gloo's `abort` does nothing. But a receive that times out closes every connection, unless its own is closed already.
    A failed operation needs this too: if data still comes for it, Gloo spins, and deleting the backend never returns.
    """
    for peer in peers:
        with suppress(RuntimeError):
            backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def start_gloo_sum(backend: Any, tensor: torch.Tensor, timeout: timedelta) -> Any:
    """An all-reduce with a timeout of its own."""
    options = dist.AllreduceOptions()
    options.timeout = timeout
    return backend.allreduce([tensor], options)


def start_gloo_swap(backend: Any, ours: torch.Tensor, theirs: torch.Tensor, timeout: timedelta) -> Any:
    """Between two ranks: each gets the other's tensor."""
    options = dist.AllToAllOptions()
    options.timeout = timeout
    rows = [len(ours) * (rank != backend.rank()) for rank in range(2)]
    return backend.alltoall_base(theirs, ours, rows, rows, options)


def end_foreign_group() -> None:
    """Ends the default group that a framework has made for itself, from its launcher's variables."""
    if dist.is_initialized():
        dist.destroy_process_group()  # noqa: TID251


def name_for_nccl(device: torch.device) -> str:
    """Identifies a GPU, since NCCL refuses two ranks on the same one. Empty if NCCL cannot use this device."""
    if device.type != "cuda" or not dist.is_nccl_available():
        return ""
    return f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID', '')}"


@contextmanager
def recoverable_errors() -> Iterator[None]:
    """An error in an NCCL group that is made inside aborts the group, not the process. Other groups are unaffected."""
    # Otherwise any operation may be the first of its kind and connect, which blocks for ever on a dead peer.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    before = {name: os.environ.get(name) for name in _RECOVERABLE}
    os.environ.update(_RECOVERABLE)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def nccl(store: dist.Store, rank: int, size: int, timeout: float) -> Any:
    """An NCCL backend whose errors are recoverable. It does not connect until its first operation."""
    kind: Any = dist.ProcessGroupNCCL  # noqa: TID251
    options = kind.Options()
    options._timeout = timedelta(seconds=timeout)  # noqa: SLF001
    with recoverable_errors():
        return kind(store, rank, size, options)


def check(backend: Any) -> None:
    """Raises if NCCL has aborted an operation, which then seems complete but leaves partial sums. Gloo's raise."""
    is_nccl = isinstance(backend, getattr(dist, "ProcessGroupNCCL", ()))
    if is_nccl and (error := backend.get_error().name) != "SUCCESS":
        raise dist.DistBackendError(f"NCCL has aborted an operation: {error}.")


def is_connection_error(error: Exception) -> bool:
    """Whether an operation failed because of a peer or the network. Gloo raises plain RuntimeErrors."""
    return isinstance(error, dist.DistError) or "gloo" in str(error).lower()
