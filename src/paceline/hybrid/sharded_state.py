"""Knows where a cut model's state is at any time: with the chief, in pieces, or whole again on every worker."""

import socket
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from paceline.data import batch
from paceline.errors import PacelineError, PacelineWarning, UsageError
from paceline.hybrid import limits, transfer
from paceline.hybrid.cuts import Cuts, cut
from paceline.hybrid.layout import Layout
from paceline.hybrid.local_shards import LocalShards
from paceline.hybrid.meta_init import MetaInit, assign, blank, is_blank
from paceline.hybrid.probe import probe
from paceline.hybrid.replica_group import Callers, Handlers, ReplicaGroup
from paceline.protocol.step import RunCollective
from paceline.tensors import tree
from paceline.tensors.replica import Replica, SharedState

_CHIEF = 0
_CGROUP = Path("/sys/fs/cgroup")


class ShardedState:
    """Moves the model's state between the chief and the workers' `LocalShards`, for the backend and the runner."""

    def __init__(
        self, group: ReplicaGroup, layout: Layout, replica: Replica, meta_init: MetaInit, device: torch.device
    ) -> None:
        self._group = group
        self._layout = layout
        self._replica = replica
        self._meta_init = meta_init
        self._device = device
        self.shards: LocalShards | None = None
        self.is_whole = False
        """The session has ended, and the model is as the user built it."""
        self._start: SharedState | None = None
        """On the chief, until the pieces have been distributed permanently."""
        self._is_permanent = False
        self.handlers: Handlers = {
            "distribute": self._on_distribute,
            "gather": self._on_gather,
            "digest": self._on_digest,
            "reassemble": self._on_reassemble,
            "weights": self._on_layer,
            "layer": self._on_layer,
        }

    def initialize(self, state: SharedState) -> None:
        """On the chief: distributes `state`. A pipeline waits for its first batch, which shows where to cut."""
        self._start = state
        self._load_buffers(state)
        if self._layout.grid.stages == 1:
            self._group.call("distribute", self.handlers)

    def needs_sample(self, trains: bool) -> bool:
        """Whether stages are still to be chosen. Training may call other blocks than an evaluation, so it cuts anew."""
        return self.shards is None or (trains and not self._is_permanent)

    @contextmanager
    def editable(self) -> Iterator[bool]:
        """Says whether the parameters are this worker's pieces for good. Until then, distributing overwrites them."""
        with self.shards.guards.disabled() if self.shards else nullcontext():
            yield self.shards is not None and self._is_permanent

    def distribute_stages(self, run: Callable[[], Any], trains: bool) -> None:
        """Traces `run`, cuts the model into stages and sends each worker its pieces. All workers call it."""
        layout, inventory = self._layout, self._replica.inventory
        self._release()
        self._adopt_unsaved()
        try:
            trace = probe(layout.model, layout.blocks, self._device, run, self._group.world.codec.describe)
        except PacelineError:
            raise
        except Exception as error:
            raise UsageError(
                f"The model failed on two examples and made-up weights, which is how its stages are found: {error!r}. "
                "Check the batch; if it is sound, use `shard` or `split` for this model."
            ) from error
        self._distribute(
            cut(trace, layout.blocks, inventory.parameters, layout.stages), trains or not self._replica.optimizers
        )

    def gather(self, with_optimizers: bool) -> SharedState:
        """The whole state, on this worker alone. Large tensors are mapped from temporary files."""
        state: SharedState = self._group.call("gather", self.handlers, with_optimizers, alone=True)
        return state

    def digest(self) -> str:
        """A hash of all workers' pieces of the weights."""
        return str(self._group.call("digest", self.handlers))

    def reassemble(self, state: SharedState) -> None:
        """Gives every worker the whole of `state`."""
        self._group.call("reassemble", self.handlers, own=state, alone=True)

    def load_whole(self, state: SharedState) -> None:
        """Makes the model whole without the other workers: on its device if it fits, else where `state` is."""
        self._take_whole(self._device_with_space(_size_of(state), 1) or torch.device("cpu"), state)

    def check_optimizers(self) -> None:
        """Inside an operation: raises unless a checkpoint can hold all of the optimizers' state."""
        if self.shards and self._replica.has_other_optimizers:
            limits.check_optimizers_agree(self._group.world, self._replica.optimizers, self._pieces(True))

    def close(self) -> None:
        """Undoes the changes to the model's modules."""
        if self.shards:
            self.shards.remove()
        self._start = None

    def _release(self) -> None:
        """Frees this worker's pieces and optimizer state, and leaves blanks."""
        if self.shards:
            self.shards.remove()
        inventory = self._replica.inventory
        for parameter, entry in zip(inventory.parameters, inventory.entries, strict=False):
            assign(parameter, blank(entry.shape, entry.torch_dtype, self._device))
        for optimizer in self._replica.optimizers:
            optimizer.state.clear()

    def _together(self, name: str, layer: str, work: Callable[[], Any]) -> Any:
        """The script may call a layer or read a weight by itself. Then the others have to be brought in first."""
        if self._group.is_in_operation:
            return work()
        return self._group.call(name, self.handlers, layer, work, trains=name == "layer")

    def _on_layer(self, order: RunCollective, callers: Callers, work: Callable[[], Any] | None) -> Any:
        assert self.shards is not None
        if order.job == "layer" and len(callers) < self._group.world.size:
            raise UsageError(
                f"Only worker {min(callers)}{' and some others' * (len(callers) > 1)} called a cut layer or read a cut "
                f"weight, {callers[min(callers)]}, which is split and so needs every worker. Do that on all, and give "
                "each a slice of every batch (drop_last=True); or call the whole model or its state_dict(), with "
                "which the others help."
            )
        result = work() if work else None
        self.shards.rendezvous.finish()
        return result

    def _on_distribute(self, order: RunCollective, callers: Callers, own: None) -> None:
        self._release()
        self._adopt_unsaved()
        self._distribute(None, is_permanent=True)

    def _distribute(self, cuts: Cuts | None, is_permanent: bool) -> None:
        world = self._group.world
        inventory = self._replica.inventory
        shards = LocalShards(world, self._layout, self._replica, cuts)
        boxes = shards.boxes(once=False) + self._whole_boxes(range(world.size))[len(inventory.parameters) :]
        pieces = transfer.scatter(world, _CHIEF, inventory.entries, boxes, self._initial_item)
        self._add_common(pieces, _CHIEF, self._start)
        self.shards = shards
        self._is_permanent = is_permanent
        self._start = None if is_permanent else self._start
        shards.install(pieces.weights, self._together)
        self._load_buffers(pieces)
        self._replica.load_optimizers(pieces.optimizers)
        shards.guards.enable()

    def _add_common(self, own: SharedState, source: int, whole: SharedState | None) -> None:
        """Gives every worker the source's optimizer state that belongs to no parameter."""
        world = self._group.world
        data = tree.dumps(limits.beside_parameters(whole)) if whole and world.rank == source else None
        for states, common in zip(own.optimizers, tree.loads(world.broadcast(data, source, range(world.size)))):  # noqa: B905
            states.update(common)

    def _adopt_unsaved(self) -> None:
        world, inventory = self._group.world, self._replica.inventory
        own = inventory.unsaved() if world.rank == _CHIEF else None
        inventory.adopt_unsaved(world.broadcast(own, _CHIEF, range(world.size)))

    def _load_buffers(self, state: SharedState) -> None:
        inventory = self._replica.inventory
        for index in inventory.buffers:
            inventory.tensor(index).data.copy_(state.weights[inventory.entries[index].name])
        self._replica.buffers.remember()

    def _initial_item(self, name: str) -> transfer.Item:
        assert self._start is not None
        inventory = self._replica.inventory
        weight, states = transfer.item_of(self._start, name)
        if inventory.names[name] in inventory.buffers:  # The script may have edited it since.
            return inventory.tensor(inventory.names[name]), states
        return self._meta_init.completed(name, weight), states

    def _pieces(self, with_optimizers: bool) -> SharedState:
        with self.shards.guards.disabled() if self.shards else nullcontext():
            return self._replica.export(with_optimizers, copy=False)

    def _whole_boxes(self, ranks: Sequence[int]) -> list[transfer.Boxes]:
        return [dict.fromkeys(ranks, ()) for _ in self._replica.inventory.entries]

    def _on_gather(self, order: RunCollective, callers: Callers, own: None) -> SharedState:
        ((target, with_optimizers),) = callers.items()
        inventory = self._replica.inventory
        boxes = self._whole_boxes([_CHIEF])
        pieces = self._pieces(with_optimizers)
        if self.shards:
            boxes[: len(inventory.parameters)] = self.shards.boxes(once=True)

        def piece(name: str) -> transfer.Item:
            weight, states = transfer.item_of(pieces, name) if self.shards else self._initial_item(name)
            dtype = inventory.entries[inventory.names[name]].torch_dtype
            return weight.to(dtype), states if with_optimizers else ()

        state = transfer.gather(self._group.world, target, inventory.entries, boxes, piece)
        state.optimizers += [{} for _ in self._replica.optimizers[len(state.optimizers) :] if with_optimizers]
        if with_optimizers:
            self.check_optimizers()
            self._add_common(state, _CHIEF, pieces if self.shards else self._start)
        return state

    def _on_digest(self, order: RunCollective, callers: Callers, own: None) -> str:
        held = self._pieces(with_optimizers=False) if self.shards else self._start
        tensors = [
            tensor
            for tensor in (held.weights.values() if held else ())
            if isinstance(tensor, Tensor) and not is_blank(tensor)
        ]
        return batch.digest(self._group.world.all_gather(batch.digest(tensors)))

    def _on_reassemble(self, order: RunCollective, callers: Callers, state: SharedState | None) -> None:
        world = self._group.world
        entries = self._replica.inventory.entries
        source = min(callers)
        self._release()
        size = world.broadcast(state and _size_of(state), source, range(world.size))
        hosts = world.all_gather(socket.gethostname())
        device = self._device_with_space(size, hosts.count(socket.gethostname()))
        receivers = [rank for rank, has_space in enumerate(world.all_gather(device is not None)) if has_space]
        boxes = self._whole_boxes(receivers)
        whole = transfer.scatter(world, source, entries, boxes, lambda name: transfer.item_of(state, name))  # type: ignore[arg-type]
        self._add_common(whole, source, state)
        if device is None and state:
            self.load_whole(state)  # So the weights are not lost, even without a directory.
        else:
            self._take_whole(device, whole)

    def _take_whole(self, device: torch.device | None, state: SharedState) -> None:
        self._release()
        inventory = self._replica.inventory
        self.is_whole = True
        for parameter, entry in zip(inventory.parameters, inventory.entries, strict=False):
            value = state.weights[entry.name] if device else torch.empty_like(parameter)
            assign(parameter, value.to(device or "meta"))
        if device is None:
            warnings.warn(
                "The whole model does not fit in this worker's memory, so its parameters are left on the meta "
                "device. Use the chief's model, which is mapped from files, or the Session's last checkpoint.",
                PacelineWarning,
                stacklevel=2,
            )
            return
        self._load_buffers(state)
        self._layout.model.to(device)
        self._replica.load_optimizers(state.optimizers)

    def _device_with_space(self, size: int, workers_here: int) -> torch.device | None:
        """Where `size` bytes fit, if that many workers of this host each need them; None if nowhere."""
        free = psutil.virtual_memory().available
        limit = _CGROUP / "memory.max"  # A container's is below the machine's.
        if limit.exists() and (text := limit.read_text().strip()).isdecimal():
            free = min(free, int(text) - workers_here * psutil.Process().memory_info().rss)
        if size * workers_here > 0.8 * free:
            return None
        if self._device.type == "cuda" and not self._layout.offload:
            torch.cuda.empty_cache()
            if size < 0.8 * torch.cuda.mem_get_info(self._device)[0]:
                return self._device
        return torch.device("cpu")


def _size_of(state: SharedState) -> int:
    tensors = {id(tensor): tensor for tensor in batch.tensors((state.weights, tuple(state.optimizers)))}
    return sum(tensor.numel() * tensor.dtype.itemsize for tensor in tensors.values())
