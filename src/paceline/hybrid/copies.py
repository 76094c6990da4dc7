"""Keeps copies of other workers' pieces in CPU memory, for a job that has no replica to take them from.

A keeper gets the owner's summed gradient before each vote, and runs the optimizer on its copy too. So a step sends
only the gradient, and a copy is never behind a step that counts.
"""

import copy
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn, optim

from paceline.checkpoint.pieces import Box
from paceline.collective.subgroups import SendGroup
from paceline.errors import PacelineWarning
from paceline.hybrid import transfer
from paceline.hybrid.layout import Ownership
from paceline.hybrid.world import World, finish
from paceline.tensors.own_state import data_attributes
from paceline.tensors.replica import Replica

_SAMPLED = 32
"""Elements of each tensor that owner and keeper compare at each step."""
_DRIFT, _MISSED = 1e-5, 1e-3
"""Relative differences: beyond the first a tensor is sent again, and the second is more than another device rounds."""


class Copy:
    """One other worker's pieces, as far as this worker has none that are the same."""

    def __init__(self, optimizers: int) -> None:
        self.parameters: dict[int, nn.Parameter] = {}
        self.states: list[dict[Any, Any]] = [defaultdict(dict) for _ in range(optimizers)]
        """Each optimizer's, by the parameters above."""
        self.gradients: dict[int, Tensor] = {}
        """Of the update that is being decided."""

    def item(self, index: int) -> transfer.Item:
        """A piece with its optimizer state."""
        parameter = self.parameters[index]
        return parameter.detach(), tuple(states.get(parameter) or None for states in self.states)

    def put(self, index: int, item: transfer.Item) -> None:
        """The reverse of `item`."""
        old, new = self.parameters.get(index), nn.Parameter(item[0], item[0].is_floating_point())
        self.parameters[index] = new
        for states, state in zip(self.states, item[1], strict=False):
            states.pop(old, None)
            if state is not None:
                states[new] = dict(state)


class Copies:
    """Both sides: the copies that this worker keeps, and its keepers. `LocalShards` owns it.

    All methods but `write` run inside an operation, with the guards off.
    """

    def __init__(self, world: World, replica: Replica, ownerships: Sequence[Ownership], group_size: int) -> None:
        self._world = world
        self._replica = replica
        self._ownerships = ownerships
        self._size = group_size
        self._copies: dict[int, Copy] = {}
        """By their owner's position."""
        self._owners: list[int] = []
        self._keepers: list[int] = []
        self._is_edited = False
        self._has_warned = False
        self._thread = ThreadPoolExecutor(1, "paceline-copies")
        self._updating: list[Future[None]] = []

    def arrange(self, keepers: list[list[int]]) -> None:
        """Connects owners and keepers, and fills the new copies. The others stay until the next update."""
        world = self._world
        pairs = [(owner, keeper) for owner, some in zip(world.members, keepers, strict=False) for keeper in some]
        self._owners = [owner for owner, keeper in pairs if keeper == world.rank]
        self._keepers = [keeper for owner, keeper in pairs if owner == world.rank]
        for pair in pairs:
            if world.rank in pair:
                world.groups.open(_channel(*pair))
        self._send_what_differs()

    def note_edit(self) -> None:
        """Paceline itself may change this worker's pieces, so its keepers will get them again."""
        self._is_edited = True

    def exchange(self, gradients: dict[int, Tensor]) -> None:
        """Before the vote on an update: gives the keepers these gradients of this worker's pieces."""
        world = self._world
        self._send_what_differs()
        sending = [
            send
            for keeper in self._keepers
            for some in [{i: gradients[i] for i in self._kept(world.rank, keeper) if i in gradients}]
            for send in world.start_send(some, keeper, _channel(world.rank, keeper))
        ]
        for owner in self._owners:
            self._copies[owner % self._size].gradients = world.receive(owner, _channel(owner, world.rank))
        finish(sending)

    def apply(self, optimizers: Sequence[int], scale: float) -> None:
        """Before the user's optimizers take their step, so that counters of their own are as the owner has them."""
        self.wait()
        self._copies = {owner % self._size: self._copies[owner % self._size] for owner in self._owners}
        for kept in self._copies.values():
            gradients, kept.gradients = kept.gradients, {}
            twins = [self._twin(number, kept) for number in optimizers]
            if self._replica.has_other_optimizers:  # They may share more with their twins than we know of.
                _update(kept, twins, gradients, scale)
            else:
                self._updating.append(self._thread.submit(_update, kept, twins, gradients, scale))

    def write(self, index: int, change: Callable[[Tensor, Box, int], Any]) -> None:
        """Calls `change` with each copy of a piece of this parameter, its box, and its owner's position."""
        self.wait()
        for position, kept in self._copies.items():
            if index in kept.parameters:
                change(kept.parameters[index].data, self._ownerships[index].box(position) or (), position)

    def item(self, position: int, index: int) -> transfer.Item:
        """The copy of that worker's piece."""
        self.wait()
        return transfer.dense(self._copies[position].item(index))

    def wait(self) -> None:
        """Until the copies have had the latest update."""
        while self._updating:
            self._updating.pop().result()

    def clear(self) -> None:
        """Frees the copies."""
        self.wait()
        self._copies, self._owners, self._keepers = {}, [], []

    def close(self) -> None:
        """Also ends the thread."""
        self.clear()
        self._thread.shutdown()

    def _kept(self, owner: int, keeper: int) -> list[int]:
        boxes = ((ownership.box(owner), ownership.box(keeper)) for ownership in self._ownerships)
        return [index for index, (theirs, own) in enumerate(boxes) if theirs not in (None, own)]

    def _own_item(self, index: int) -> transfer.Item:
        parameter = self._replica.inventory.parameters[index]
        return parameter.detach(), tuple(each.state.get(parameter) or None for each in self._replica.optimizers)

    def _send_what_differs(self) -> None:
        """An optimizer's hook, or an edit on one worker alone, does not reach a copy by itself."""
        world, rank = self._world, self._world.rank
        self.wait()
        sending = []
        for keeper in self._keepers:
            samples = None if self._is_edited else _samples([self._own_item(i) for i in self._kept(rank, keeper)])
            sending += world.start_send(samples, keeper, _channel(rank, keeper))
        wanted = {owner: self._stale(owner, world.receive(owner, _channel(owner, rank))) for owner in self._owners}
        for owner, indices in wanted.items():
            sending += world.start_send(indices, owner, _channel(owner, rank))
        for keeper in self._keepers:
            for index in world.receive(keeper, _channel(rank, keeper)):
                sending += world.start_send(transfer.dense(self._own_item(index)), keeper, _channel(rank, keeper))
        for owner, indices in wanted.items():
            for index in indices:
                self._copies[owner % self._size].put(index, world.receive(owner, _channel(owner, rank)))
        finish(sending)
        self._is_edited = False

    def _stale(self, owner: int, theirs: tuple[list[int], Tensor] | None) -> list[int]:
        indices = self._kept(owner, self._world.rank)
        kept = self._copies.setdefault(owner % self._size, Copy(len(self._replica.optimizers)))
        if theirs is None or len(kept.parameters) < len(indices):
            return indices
        counts, ours = _samples([kept.item(index) for index in indices])
        stale = []
        for index, own, other in zip(indices, ours.split(counts), theirs[1].split(theirs[0]), strict=True):
            dtype = kept.parameters[index].dtype
            rounding = torch.finfo(dtype).eps if dtype.is_floating_point else 0.0
            difference = _difference(own, other)
            if difference > _DRIFT + 2 * rounding:
                stale.append(index)
            if difference > _MISSED + 8 * rounding and not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"{self._replica.inventory.entries[index].name} or its optimizer state has changed on worker "
                    f"{owner} in a way that its copy cannot follow, as by an optimizer's hook or an edit on one worker "
                    "alone. The copy is mended at the next update, so a death before that loses the change. Make such "
                    "edits on every worker, or use replicas in place of --copies.",
                    PacelineWarning,
                    stacklevel=2,
                )
        return stale

    def _twin(self, number: int, kept: Copy) -> optim.Optimizer:
        """The user's optimizer as it is now, on the copy's tensors, and without the script's hooks."""
        optimizer, index_of = self._replica.optimizers[number], self._replica.inventory.index_of
        twin = object.__new__(type(optimizer))
        for name, value in vars(optimizer).items():
            if name not in ("step", "zero_grad"):  # Schedulers and Paceline set them, bound to the user's.
                is_hooks = name.startswith("_optimizer_")
                vars(twin)[name] = OrderedDict() if is_hooks else value.clone() if type(value) is Tensor else value
        vars(twin).update(copy.deepcopy(data_attributes(optimizer)))
        twin.state = kept.states[number]  # type: ignore[assignment]
        twin.state.update(copy.deepcopy({k: v for k, v in optimizer.state.items() if not isinstance(k, Tensor)}))
        twin.param_groups = []
        for group in optimizer.param_groups:
            own = {
                key: value.to("cpu", copy=True) if isinstance(value, Tensor) else value for key, value in group.items()
            }
            indices = (index_of[id(parameter)] for parameter in group["params"])
            own["params"] = [kept.parameters[index] for index in indices if index in kept.parameters]
            twin.param_groups.append(own | {"capturable": False} if "capturable" in own else own)
        return twin


def _update(kept: Copy, twins: list[optim.Optimizer], gradients: dict[int, Tensor], scale: float) -> None:
    for index, gradient in gradients.items():
        kept.parameters[index].grad = gradient if scale == 1 else gradient.mul_(scale)
    for twin in twins:
        twin.step()
    for index in gradients:
        kept.parameters[index].grad = None


def _channel(owner: int, keeper: int) -> SendGroup:
    return SendGroup(tuple(sorted((owner, keeper))), f"copy of {owner}", on_cpu=True)


def _samples(items: list[transfer.Item]) -> tuple[list[int], Tensor]:
    """A row of evenly spaced elements for each tensor, and how many rows each item has."""
    rows, counts = [torch.empty(0, _SAMPLED, dtype=torch.float64)], []
    for weight, states in items:
        values = (state[key] for state in states if state for key in sorted(state))
        tensors = [weight, *(value for value in values if isinstance(value, Tensor))]
        counts.append(len(tensors))
        for tensor in tensors:
            flat = tensor.to_dense().reshape(-1) if tensor.numel() else weight.new_zeros(1)
            picked = flat[torch.arange(_SAMPLED, device=flat.device) * len(flat) // _SAMPLED]
            rows.append((picked.abs() if picked.is_complex() else picked).double().unsqueeze(0))
    return counts, torch.cat([row.cpu() for row in rows]).nan_to_num()


def _difference(ours: Tensor, theirs: Tensor) -> float:
    """The greatest in any row, relative to that row's largest element."""
    if ours.shape != theirs.shape:
        return torch.inf
    return float(((ours - theirs).abs().amax(1) / theirs.abs().amax(1).clamp(min=1e-30)).max())
