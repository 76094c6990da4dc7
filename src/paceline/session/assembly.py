"""Checks a Session's arguments against each other and the cluster, and states the terms that workers share."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from msgspec import structs
from torch import nn, optim

from paceline.cluster import Cluster
from paceline.collective import backends
from paceline.errors import UsageError
from paceline.hybrid.plan import Plan
from paceline.protocol import messages as m
from paceline.settings import Settings
from paceline.storage.folder import Folder, Location
from paceline.strategies import AllReduce, Async, Hybrid, Strategy, SyncReplicas
from paceline.tensors.replica import Replica


def listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def check_model(model: object, optimizers: Iterable[object]) -> None:
    if any(kind.__module__.startswith("keras.") for kind in type(model).__mro__):
        raise UsageError(
            "Session takes a PyTorch model. A Keras model would train wrongly in it (dropout off, `add_loss` terms "
            "lost, the loss's arguments reversed), so use `paceline.keras.distribute(model)`."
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


def place(model: nn.Module, others: Iterable[object], plan: Plan | None, device: torch.device) -> None:
    if plan and plan.cuts:
        plan.move_buffers(device)
    else:
        model.to(device)
    for module in others:
        if isinstance(module, nn.Module):
            module.to(device)


def cluster_in_force(cluster: Cluster, trains: bool) -> Cluster:
    """A server never returns from this, and an evaluator works alone."""
    if cluster.role == "ps":
        cluster.serve()
    if cluster.role != "evaluator":
        return cluster
    if trains:
        raise UsageError(
            "This task is the job's evaluator, which does not train. Use Estimator.train_and_evaluate, "
            'or open a Session without an optimizer where `Cluster.detect().role` is "evaluator".'
        )
    return Cluster.detect({}, ())


def directory_url(directory: Location | None, start: str) -> str | None:
    if directory is None:
        return None
    url, text = Folder.at(directory).url, os.path.expanduser(directory)
    return Folder.at(os.path.join(start, text)).url if start and "://" not in text else url


def strategy_in_force(chosen: Strategy, cluster: Cluster, trains: bool, tables: list[str]) -> Strategy:
    """A lone worker has nobody to exchange with, and a session that only reads has nothing to exchange."""
    is_alone = cluster.num_workers <= 1 and not cluster.num_servers
    if tables and not (is_alone and cluster.is_chief):
        if not cluster.num_servers or (trains and not isinstance(chosen, SyncReplicas | Async)):
            lack = f"the strategy {chosen.name} cannot train it" if cluster.num_servers else "this job has none"
            raise UsageError(
                f"The table {tables[0]} lives on parameter servers, and {lack}. Use sync or async with "
                "`--servers 1` or more; or, for a table that fits a worker, nn.Embedding(sparse=True)."
            )
        return chosen if trains else SyncReplicas()
    if isinstance(chosen, Hybrid):
        return chosen
    needs_servers = chosen.mode(cluster.num_workers, cluster.num_servers).servers
    if not trains or (is_alone and (needs_servers or cluster.coordinator is None)):  # Otherwise others may join.
        return AllReduce()
    if needs_servers and not cluster.num_servers:
        raise UsageError(
            f"The strategy {chosen.name} needs parameter servers, and this job has none. "
            "Add `--servers 1`, or use allreduce."
        )
    return chosen


def opening(
    number: int, replica: Replica, strategy: Strategy, cluster: Cluster, device: torch.device, *,
    settings: Settings, home: str | None, stateful: bool, options: dict[str, Any],
) -> m.Open:  # fmt: skip
    directory = home if replica.optimizers else None
    mode = strategy.mode(cluster.num_workers, cluster.num_servers)
    mode = structs.replace(
        mode,
        anchored=mode.servers and settings.copies == 1 and directory is not None,
        max_slice=1.0 if mode.ranks else settings.max_slice,
    )
    agreed = replica.inventory.describe() | {key: repr(value) for key, value in options.items()}
    agreed |= {
        "the strategy": str(strategy),
        "the optimizers": str([type(o).__name__ for o in replica.optimizers]),
    }
    agreed["the directory"] = "one" if directory else "none"  # Hosts may reach it by different paths.
    terms = m.Terms(
        mode, agreed, str(strategy), len(replica.optimizers), None if mode.period else options["clip_norm"],
        options["precision"] == torch.float16 and not mode.period, directory, stateful,
    )  # fmt: skip
    gpu = backends.name_for_nccl(device) if settings.transport == "auto" else ""
    observed = sorted({str(device if mode.ranks else parameter.device) for parameter in replica.inventory.parameters})
    if (
        device.type == "cuda"
        and (visible := os.environ.get("CUDA_VISIBLE_DEVICES", "").strip()).isdecimal()
        and int(visible)
    ):
        observed = [f"{name} (GPU {visible})" for name in observed]  # It sees only that one, as cuda:0.
    may_share = settings.transport == "auto" and device.type == "cpu" and not gpu
    remembers = cluster.coordinator is not None and not cluster.supervised
    return m.Open(number, terms, "+".join(observed) or str(device), gpu, home, remembers, may_share=may_share)
