"""Checks a Session's arguments against each other and the cluster, and states the terms that workers share."""

from collections.abc import Iterable
from typing import Any

import torch
from msgspec import structs
from torch import nn, optim

from paceline.cluster import Cluster
from paceline.errors import UsageError
from paceline.protocol import messages as m
from paceline.strategies import AllReduce, Strategy
from paceline.tensors.replica import Replica


def listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def check_model(model: object, optimizers: Iterable[object]) -> None:
    if any(kind.__module__.startswith("keras.") for kind in type(model).__mro__):
        raise UsageError(
            "Session takes a PyTorch model. A Keras model would train wrongly in it (dropout off, `add_loss` terms "
            "lost, the loss's arguments reversed), and `paceline.keras.distribute` is not in this release."
        )
    if not isinstance(model, nn.Module):
        raise UsageError(f"model is a {type(model).__name__}. Pass a torch.nn.Module; for several, an nn.ModuleDict.")
    if any(isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel) for module in model.modules()):
        raise UsageError(
            "The model is wrapped for data parallelism, which the Session does itself. Pass the plain model."
        )
    for optimizer in optimizers:
        if not isinstance(optimizer, optim.Optimizer):
            raise UsageError(
                f"optimizer is a {type(optimizer).__name__}. Pass a torch.optim.Optimizer, or a list of them."
            )


def strategy_in_force(chosen: Strategy, cluster: Cluster, trains: bool) -> Strategy:
    """A lone worker has nobody to exchange with, and a session that only reads has nothing to exchange."""
    if not trains or (cluster.num_workers <= 1 and not cluster.num_servers):
        return AllReduce()
    if chosen.mode(cluster.num_workers).servers and not cluster.num_servers:
        raise UsageError(
            f"The strategy {chosen.name} needs parameter servers, and this job has none. "
            "Add `--servers 1`, or use allreduce."
        )
    return chosen


def opening(
    number: int, replica: Replica, strategy: Strategy, cluster: Cluster, device: torch.device, *,
    copies: int, directory: str | None, stateful: bool, options: dict[str, Any],
) -> m.Open:  # fmt: skip
    mode = strategy.mode(cluster.num_workers)
    mode = structs.replace(mode, anchored=mode.servers and copies == 1 and directory is not None)
    agreed = replica.inventory.describe() | {key: repr(value) for key, value in options.items()}
    agreed |= {
        "the strategy": str(strategy),
        "the optimizers": str([type(o).__name__ for o in replica.optimizers]),
    }
    agreed["the directory"] = "one" if directory else "none"  # Hosts may reach it by different paths.
    terms = m.Terms(
        mode, agreed, str(strategy), len(replica.optimizers), options["clip_norm"],
        options["precision"] == torch.float16, directory, stateful,
    )  # fmt: skip
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
    observed = sorted({str(parameter.device) for parameter in replica.inventory.parameters})
    return m.Open(number, terms, "+".join(observed) or str(device), gpu)
