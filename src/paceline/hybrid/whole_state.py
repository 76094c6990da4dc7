"""Joins a cut model's pieces: for a worker that reads the whole, and for all at the session's end."""

import socket
import warnings
from pathlib import Path

import psutil
import torch
from torch import Tensor

from paceline.checkpoint.lazy_tensor import LazyTensor
from paceline.data import batch
from paceline.data.nesting import map_leaves
from paceline.errors import PacelineWarning
from paceline.hybrid import transfer
from paceline.hybrid.layout import Layout
from paceline.hybrid.meta_init import assign, is_blank
from paceline.hybrid.replica_group import Callers, Handlers, ReplicaGroup
from paceline.hybrid.sharded_state import ShardedState
from paceline.protocol.step import Purpose, RunCollective
from paceline.tensors.replica import Replica, SharedState

_CGROUP = Path("/sys/fs/cgroup")
_USABLE = 0.8
"""Of the memory that is free."""
_CPU = torch.device("cpu")


class WholeState:
    """Each worker gets the pieces of its own replica group. `CutModelState` calls this."""

    def __init__(self, group: ReplicaGroup, state: ShardedState, layout: Layout, replica: Replica) -> None:
        self._group = group
        self._state = state
        self._layout = layout
        self._replica = replica
        self._final: SharedState | None = None
        """From `reassemble` until the session has closed. It is empty on a worker that has no room for it."""
        self.handlers: Handlers = {
            "gather": self._on_gather,
            "digest": self._on_digest,
            "reassemble": self._on_reassemble,
        }

    def gather(self, with_optimizers: bool, purpose: Purpose) -> SharedState:
        """The whole state, on this worker alone. Large tensors are mapped from temporary files."""
        state: SharedState = self._group.call("gather", self.handlers, with_optimizers, alone=True, purpose=purpose)
        return state

    def digest(self) -> str:
        """A hash of the pieces of the weights."""
        return str(self._group.call("digest", self.handlers, purpose="job"))

    def reassemble(self) -> None:
        """Gives every worker the whole state. They keep their pieces too, since one may yet be lost."""
        self._group.call("reassemble", self.handlers, alone=True, purpose="job")

    def make_whole(self) -> bool:
        """Once the session has closed: puts what `reassemble` gave into the model. False if it gave nothing."""
        final, self._final = self._final, None
        if final is not None:
            self.load(final)
        return self._state.is_whole

    def load(self, whole: SharedState) -> None:
        """Makes the model whole without the other workers: on its device if it fits, else where `whole` is."""
        state, inventory = self._state, self._replica.inventory
        state.release()
        state.end()
        if not whole.weights and inventory.entries:
            for parameter in inventory.parameters:
                assign(parameter, torch.empty_like(parameter, device="meta"))
            warnings.warn(
                "The whole model does not fit in this worker's memory, so its parameters are left on the meta "
                "device. Use the chief's model, which is mapped from files, or the Session's last checkpoint.",
                PacelineWarning,
                stacklevel=2,
            )
            return
        tensors = {id(tensor): tensor for tensor in batch.tensors((whole.weights, tuple(whole.optimizers)))}
        size = sum(tensor.numel() * tensor.dtype.itemsize for tensor in tensors.values())
        if any(isinstance(tensor, LazyTensor) for tensor in tensors.values()) and size > _USABLE * _free_memory(1):
            weights, optimizers = map_leaves(_mapped, (whole.weights, tuple(whole.optimizers)))
            whole = SharedState(weights, list(optimizers))
        device = self._device_for(size)
        for parameter, entry in zip(inventory.parameters, inventory.entries, strict=False):
            assign(parameter, whole.weights[entry.name].to(device))
        state.load_buffers(whole)
        self._layout.model.to(device)
        self._replica.load_optimizers(whole.optimizers)

    def _on_gather(self, order: RunCollective, callers: Callers, own: None) -> SharedState:
        ((target, with_optimizers),) = callers.items()
        if with_optimizers:
            self._state.check_optimizers()
        return self._joined({target: True}, with_optimizers, target)

    def _on_digest(self, order: RunCollective, callers: Callers, own: None) -> str:
        world, held = self._group.world, self._state.held(with_optimizers=False)
        weights = held.weights.values() if held else ()
        digests = world.all_gather(batch.digest([t for t in weights if isinstance(t, Tensor) and not is_blank(t)]))
        return batch.digest(list(digests.values())[: self._layout.grid.size])

    def _on_reassemble(self, order: RunCollective, callers: Callers, own: None) -> None:
        world, host, chief = self._group.world, socket.gethostname(), min(callers)
        self._final = None
        self._state.check_optimizers()
        if self._state.shards:
            self._state.shards.copies.wait()
        hosts, sizes = zip(*world.all_gather((host, self._state.size_of_whole())).values(), strict=True)
        size = sum(sizes[: self._layout.grid.size])
        has_space = world.all_gather(size * hosts.count(host) <= _USABLE * _free_memory(hosts.count(host)))
        # The chief has it in any case, so that the weights are not lost even without a directory.
        targets = {rank: not fits for rank, fits in has_space.items() if fits or rank == chief}
        final = self._joined(targets, True, chief)
        self._final = final if world.rank in targets else SharedState({}, [])
        world.all_gather(None)  # The chief ends the session next, and every wait with it.

    def _joined(self, targets: dict[int, bool], with_optimizers: bool, chief: int) -> SharedState:
        """`targets` says of each whether it keeps large tensors in files. Buffers are those of `chief`."""
        state, world, inventory = self._state, self._group.world, self._replica.inventory
        shards, held, first = state.shards, state.held(with_optimizers), len(inventory.parameters)

        def boxes(index: int, target: int) -> transfer.Boxes:
            if shards is None:
                return {world.members[0]: ()}
            return shards.ownerships[index].boxes(self._layout.grid.group_of(target)) if index < first else {chief: ()}

        def piece(name: str) -> transfer.Item:
            weight, states = transfer.item_of(held, name) if shards and held else state.initial_item(name)
            return weight.to(inventory.entries[inventory.names[name]].torch_dtype), states if with_optimizers else ()

        whole = transfer.gather(world, targets, inventory.entries, boxes, piece)
        if with_optimizers:
            whole.optimizers += [{} for _ in self._replica.optimizers[len(whole.optimizers) :]]
            state.add_common(whole, held)
        return whole

    def _device_for(self, size: int) -> torch.device:
        device = self._group.device
        if device.type != "cuda" or self._layout.offload:
            return _CPU
        torch.cuda.empty_cache()
        return device if size < _USABLE * torch.cuda.mem_get_info(device)[0] else _CPU


def _mapped(leaf: object) -> object:
    return leaf.mapped() if isinstance(leaf, LazyTensor) else leaf


def _free_memory(workers_here: int) -> int:
    free = psutil.virtual_memory().available
    limit = _CGROUP / "memory.max"  # A container's is below the machine's.
    if limit.exists() and (text := limit.read_text().strip()).isdecimal():
        return min(free, int(text) - workers_here * psutil.Process().memory_info().rss)
    return free
