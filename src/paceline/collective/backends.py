"""Builds stand-alone Gloo and NCCL groups. All use of torch's private options is here."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist


def gloo(store: dist.Store, rank: int, size: int, host: str, timeout: float) -> Any:
    kind: Any = dist.ProcessGroupGloo
    options = kind._Options()
    options._devices = [kind.create_device(hostname=host)]
    options._timeout = timedelta(seconds=timeout)
    options._threads = 2
    return kind(store, rank, size, options)


def keep_nccl_from_exiting() -> None:
    # By default torch's watchdog ends the whole process when a peer fails; 2 only aborts the group.
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
    os.environ.setdefault("TORCH_NCCL_ENABLE_MONITORING", "0")
    os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
    os.environ.setdefault("TORCH_NCCL_PROPAGATE_ERROR", "0")


def nccl(store: dist.Store, rank: int, size: int, timeout: float) -> Any:
    keep_nccl_from_exiting()
    kind: Any = dist.ProcessGroupNCCL
    options = kind.Options()
    options._timeout = timedelta(seconds=timeout)
    return kind(store, rank, size, options)
