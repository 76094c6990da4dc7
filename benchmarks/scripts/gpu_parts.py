"""The device and the turns that every entry of the gpu suite uses."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.gpu import ORDER
from benchmarks.timeline import Recorder


def one_device(index: int) -> torch.device:
    """The first GPU for every worker, or the CPU where there is none."""
    # NCCL refuses two ranks on one GPU unless it takes them for two hosts.
    os.environ["NCCL_HOSTID"] = f"worker-{index}"
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def take_turns(losses: Iterator[float | Tensor], device: torch.device, folder: Path, index: int) -> None:
    """Takes as many steps as the harness writes on the pipe, and notes the time when the device has finished them.

    All workers stop after the same step: one left waiting in a collective would keep the GPU busy in another's turn.
    """
    os.mkfifo(path := folder / f"{index}.turns")
    pipe = os.open(path, os.O_RDWR)
    recorder = Recorder(folder, index)
    is_gpu = device.type == "cuda"
    steps = 0
    while True:
        recorder.step(steps)
        [count] = ORDER.unpack(os.read(pipe, ORDER.size))
        for _ in range(count):
            loss = next(losses)
        steps += count
        if is_gpu:
            torch.cuda.synchronize(device)
            (folder / f"{index}.peak").write_text(str(torch.cuda.max_memory_allocated(device)))
            torch.cuda.reset_peak_memory_stats(device)
        if not math.isfinite(loss):
            raise SystemExit(f"The loss of step {steps} is {loss}, so its time would mean nothing.")
