"""Settles a session's cluster, strategy, directory and device from its arguments, before it joins any job."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import structs
from torch import nn, optim

from paceline import strategies
from paceline.check.way import Way
from paceline.cluster import Cluster
from paceline.collective import backends
from paceline.errors import UsageError
from paceline.hybrid.plan import HybridPlan
from paceline.protocol import messages as m
from paceline.protocol.program import Program
from paceline.session import structure
from paceline.session.options import SessionOptions, check_model, listed
from paceline.session.script_code import running_code
from paceline.step import devices
from paceline.storage.folder import Folder, Location
from paceline.strategies import AllReduce, Async, Hybrid, Strategy, SyncReplicas
from paceline.strategies.local_updates import LocalUpdates
from paceline.tensors.inventory import Inventory
from paceline.tensors.optimizers import check_runs_in_parts
from paceline.tensors.replica import Replica
from paceline.worker.initial_state import InitialState
from paceline.worker.process import WorkerProcess

_USUAL_MAX_SLICE = 1.5


@dataclass(frozen=True)
class Setup:
    """What `prepare` has settled. The model is on its device."""

    model: nn.Module
    optimizers: list[optim.Optimizer]
    options: SessionOptions
    cluster: Cluster
    process: WorkerProcess
    chosen: Strategy
    """By the script or the launcher."""
    strategy: Strategy
    """The one in force. It is AllReduce where there is nothing to exchange."""
    mode: m.Mode
    plan: HybridPlan | None
    directory: str | None
    device: torch.device
    half: torch.dtype | None
    replica: Replica
    initial_state: InitialState
    program: Program

    @property
    def has_remote_tables(self) -> bool:
        """Some of the model is on the servers alone."""
        return self.mode.servers and bool(self.replica.inventory.tables)

    def notice_if_alone(self) -> str:
        """Tells the user what the strategy comes to without other workers; empty if there are some."""
        if self.cluster.coordinator and self.strategy.name == self.chosen.name:
            return ""
        notice = f", so the strategy {self.chosen} is plain training" if self.chosen != self.strategy else ""
        notice = ", so no part of the model is on another worker" if self.plan else notice
        notice += ", and global_step counts every step" * (
            isinstance(self.chosen, LocalUpdates) and not self.mode.is_local
        )
        return f"Training alone on {self.device}{notice}."

    def opening(self, number: int, stateful: bool, torch_seed: int) -> m.Open:
        """The request that opens the script's `number`-th session, with all that workers must agree on."""
        options, mode, replica = self.options, self.mode, self.replica
        writes_to = self.directory if replica.optimizers else None
        agreed = replica.inventory.describe() | {
            "seed": repr(options.seed),
            "clip_norm": repr(options.clip_norm),
            "precision": repr(self.half),
            "state": repr(sorted(options.objects)),
            "slices": repr(options.slices),
            "the strategy": str(self.strategy),
            "the workers of one replica group": str(mode.group_size),
            "the optimizers": str([type(optimizer).__name__ for optimizer in replica.optimizers]),
            "the directory": "one" if writes_to else "none",  # Hosts may reach it by different paths.
        }
        spec = m.SessionSpec(
            mode, agreed, str(self.strategy), len(replica.optimizers), None if mode.is_local else options.clip_norm,
            self.half == torch.float16 and not mode.is_local, writes_to, stateful,
            options.slices or self.process.settings.slices or 0, None if options.has_seed else torch_seed, self.program,
        )  # fmt: skip
        may_choose = self.process.settings.transport == "auto"
        gpu = backends.name_for_nccl(self.device) if may_choose else ""
        keeps_journal = self.cluster.coordinator is not None and not self.cluster.supervised
        may_share = may_choose and self.device.type == "cpu" and not gpu
        return m.Open(number, spec, self._devices_in_use(), gpu, self.directory, keeps_journal, may_share=may_share)

    def _devices_in_use(self) -> str:
        parameters = self.replica.inventory.parameters
        names = sorted({str(self.device if self.mode.is_sharded else parameter.device) for parameter in parameters})
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").strip()
        if self.device.type == "cuda" and visible.isdecimal() and int(visible):
            names = [f"{name} (GPU {visible})" for name in names]  # It sees only that one, as cuda:0.
        return "+".join(names) or str(self.device)


def prepare(model: nn.Module, options: SessionOptions, is_pytorch: bool, modules: Iterable[tuple[str, Any]]) -> Setup:
    """Checks the arguments against each other and the cluster. A server never returns from this."""
    optimizers = listed(options.optimizer)
    trains = bool(optimizers)
    cluster = _cluster_in_force(options.cluster or Cluster.detect(), trains)
    process = WorkerProcess.of(cluster)
    process.refuse_second_session()
    check_model(model, optimizers)
    InitialState.check(options.warm_start, options.checkpoint, trains)
    options.check_numbers()
    settings = process.settings
    program = Program()
    if cluster.coordinator:  # Before Hybrid changes the model, in another way on each worker.
        program = Program(running_code(), *structure.describe(modules, trains), settings.may_differ)
    chosen, plan = strategies.choose(options.strategy, settings.strategy, cluster.num_servers), None
    if isinstance(chosen, Hybrid):
        if not is_pytorch:
            raise UsageError("Hybrid cuts PyTorch modules, and cannot take a Keras model. Use another strategy.")
        plan = chosen.plan(model, optimizers, cluster.num_workers, options.seed)
    is_cut = bool(plan and plan.cuts)
    if is_cut and (settings.copies > 1 or cluster.index >= cluster.num_workers):
        for optimizer in optimizers:
            check_runs_in_parts(optimizer, has_replicas=True)
    inventory = Inventory(model)
    inventory.name_tables(options.seed)
    strategy = _strategy_in_force(chosen, cluster, trains, list(inventory.table_names))
    directory = directory_url(options.directory, settings.folder)
    half = devices.half_dtype(options.precision)
    device = devices.choose_device(options.device, model, cluster)
    replica = Replica(inventory, optimizers)
    if device.type != "cpu" or options.device is not None:
        plan.move_buffers(device) if plan and is_cut else model.to(device)
        for module in (options.loss, *options.objects.values()):
            if isinstance(module, nn.Module):
                module.to(device)
        replica = Replica(model, optimizers)
        if not is_cut:
            replica.load(replica.export(with_optimizers=True, copy=False))  # The optimizers' state follows.
    mode = strategy.mode(cluster.num_workers, cluster.num_servers)
    is_movable = mode.servers and not mode.is_local and trains and directory is not None
    mode = structs.replace(
        mode,
        anchored=mode.servers and settings.copies == 1 and trains and directory is not None,
        takes_servers=is_movable and _takes_servers(strategy, optimizers, cluster, settings.imports),
        max_slice=1.0 if mode.is_sharded else settings.max_slice or _USUAL_MAX_SLICE,
        always_resizes=settings.max_slice is not None,
        group_size=plan.layout.grid.size if plan and is_cut else 0,
        copies=settings.copies if is_cut else 1,
        shares_passes=bool(plan and plan.layout.grid.stages * plan.layout.grid.parts > 1),
    )
    replica.inventory.follows = "nothing" if is_cut else "buffers" if mode.servers or mode.is_local else "everything"
    initial_state = InitialState(model, options.warm_start, options.checkpoint, maps=is_cut)
    return Setup(
        model, optimizers, options, cluster, process, chosen, strategy, mode, plan, directory, device, half, replica,
        initial_state, program,
    )  # fmt: skip


def _takes_servers(strategy: Strategy, optimizers: list[optim.Optimizer], cluster: Cluster, imports: str) -> bool:
    """What lossy compression has left out belongs to one cut of the model.

    A new server must find a user's optimizer, which is known to work in shards only if the job has several already.
    """
    known = set(map(str.strip, imports.split(","))) if cluster.num_servers > 1 else set()
    modules = {type(optimizer).__module__ for optimizer in optimizers} - known
    is_exact = isinstance(strategy, SyncReplicas | Async) and strategy.compression in (None, "zstd")
    return is_exact and all(name.startswith(("torch.", "paceline.")) for name in modules)


def directory_url(directory: Location | None, start: str) -> str | None:
    """A relative path is taken from the folder `start`, if the launcher has named one.

    Under `paceline check` it is a scratch folder instead.
    """
    if directory is None:
        return None
    url, text = Folder.at(directory).url, os.path.expanduser(directory)
    url = Folder.at(os.path.join(start, text)).url if start and "://" not in text else url
    return way.in_place_of(url) if (way := Way.of_this_process()) else url


def _cluster_in_force(cluster: Cluster, trains: bool) -> Cluster:
    """An evaluator works alone."""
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


def _strategy_in_force(chosen: Strategy, cluster: Cluster, trains: bool, tables: list[str]) -> Strategy:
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
    is_plain_alone = cluster.coordinator is None and strategies.is_built_in(chosen)  # With one, others may join.
    if not trains or (is_alone and (needs_servers or is_plain_alone)):
        return AllReduce()
    if needs_servers and not cluster.num_servers:
        raise UsageError(
            f"The strategy {chosen.name} needs parameter servers, and this job has none. "
            "Add `--servers 1`, or use allreduce."
        )
    return chosen
