"""A torchft replica group of one worker, on Gloo."""

import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torchft

from benchmarks.scripts.torch_parts import build, loss_of, shuffled, tensors, update
from benchmarks.timeline import Recorder
from benchmarks.workloads import WORKLOADS, Workload

_SHORT = timedelta(seconds=2)
_GROUP_OPTIONS = {"default": {}, "tuned": {"timeout": _SHORT}}
_MANAGER_OPTIONS = {
    "default": {},
    "tuned": {"timeout": _SHORT, "connect_timeout": _SHORT, "heartbeat_interval": timedelta(milliseconds=50)},
}


def train(workload: Workload, folder: Path, index: int, lighthouse: str, timeouts: str) -> None:
    recorder = Recorder(folder, index)
    model, optimizer = build(workload)
    data = tensors(workload)

    # The gradients are views of one buffer, so that a step takes a single allreduce.
    parameters = list(model.parameters())
    sizes = [parameter.numel() for parameter in parameters]
    gradients = torch.zeros(sum(sizes))
    for parameter, view in zip(parameters, gradients.split(sizes), strict=True):
        parameter.grad = view.view_as(parameter)

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(**_GROUP_OPTIONS[timeouts]),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://{lighthouse}",
        replica_id=f"worker{index}",
        **_MANAGER_OPTIONS[timeouts],
    )
    for inputs, labels in shuffled(data, workload.batch, index):
        manager.start_quorum()
        gradients.zero_()
        loss_of(workload)(model(inputs), labels).backward()
        manager.allreduce(gradients).wait()
        if manager.should_commit():
            update(model, optimizer, workload.clip_norm)
            # This counts each replica's batch, so a step by one alone is half a global step.
            recorder.step(manager.batches_committed() * workload.batch)


if __name__ == "__main__":
    name, folder, index, lighthouse, timeouts = sys.argv[1:]
    train(WORKLOADS[name], Path(folder), int(index), lighthouse, timeouts)
