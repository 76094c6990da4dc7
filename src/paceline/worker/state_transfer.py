"""Gives a worker's state to the workers that are behind, and loads theirs.

The donor's header says what the state is. Another sender's tensor stands in for one of the donor's only if their
bytes have the same hash, so the result is the donor's state even where replicas differ.
"""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
import xxhash
from msgspec import Struct
from torch import Tensor

from paceline.backends.base import ModelState
from paceline.protocol.messages import LoadState, Open, SendState
from paceline.tensors import pieces, tree
from paceline.tensors.entry import dtype_name, dtype_named
from paceline.tensors.replica import SharedState
from paceline.worker.state_receiver import Holders, StateReceiver
from paceline.worker.state_sender import StateSender
from paceline.worker.user_state import UserState

_SMALL_BYTES = 1 << 16
"""A script's state up to this size goes through the coordinator, and needs no connection between workers."""


class _SentTensor(Struct, array_like=True):
    """One tensor of a state."""

    dtype: str
    shape: tuple[int, ...]
    digest: bytes
    """Empty if there is only one sender."""
    weight: str
    """Its name in the model, if it has one."""
    is_on_device: bool


class _StateHeader(Struct, array_like=True):
    """A state without its tensors' bytes. The script's part comes first, and shares no tensor with the model's."""

    script: bytes
    model: bytes
    script_tensors: int
    tensors: list[_SentTensor]


@dataclass
class _Fetched:
    """A whole state that has yet to be loaded."""

    script: Any
    model: dict[str, Any]
    header: bytes = b""
    tensors: tuple[Tensor, ...] = ()


class PeerState:
    """The protocol's `PeersPort`."""

    def __init__(self, opening: Open, model: ModelState, script: UserState) -> None:
        self._session = opening.session
        self._mode = opening.spec.mode
        self._model = model
        self._replica = model.replica
        self._context = model.context
        self._script = script
        self._sender: StateSender | None = None

    def offer(self, command: SendState, script: Any, is_hand_fed: bool) -> str:
        """Serves the live state until `withdraw`, and gives the address; none if the state is in the blob store."""
        model: dict[str, Any] = {}
        if command.model and not self._mode.is_sharded:  # There each worker has its own pieces.
            model = self._model_part(is_hand_fed)
        elif not (self._mode.servers or self._mode.is_sharded):
            model["digest"] = self._digest()
        (of_script, first), (of_model, second) = tree.outline(script), tree.outline(model)
        if "shared" not in model and len(of_script) + sum(tensor.nbytes for tensor in first) <= _SMALL_BYTES:
            self._context.job.put("state", self._key(command.command_id), tree.dumps((script, model)))
            return ""
        weights = model["shared"][0] if "shared" in model else {}
        names = {tree.identity(value): name for name, value in weights.items() if tree.is_flat(value)}

        def describe(tensor: Tensor, name: str) -> _SentTensor:
            digest = pieces.digest(tensor) if command.has_helpers else b""
            return _SentTensor(dtype_name(tensor.dtype), tuple(tensor.shape), digest, name, not tensor.is_cpu)

        described = [describe(t, "") for t in first] + [describe(t, names.get(tree.identity(t), "")) for t in second]
        header = msgspec.msgpack.encode(_StateHeader(of_script, of_model, len(first), described))
        return self._serve(command.command_id, header, (*first, *second))

    def fetch(self, command: LoadState, in_place: bool) -> _Fetched | None:
        """Gets all of a state; None if its senders are lost. Only `in_place` does that change the model."""
        assert command.transfer is not None
        job, key = self._context.job, self._key(command.transfer)
        # Before any weight is written. They may not come at all, as those of a cut model never do.
        self._script.undo_replayed_edits()
        if not command.sources:
            return _Fetched(*tree.loads(data)) if (data := job.get("state", key)) else None
        with closing(StateReceiver(key, command.sources, self._context.settings.lease, job.wait_status)) as receiver:
            encoded = receiver.headers()
            if (main := command.sources[0]) not in encoded:
                return None
            headers = {address: msgspec.msgpack.decode(data, type=_StateHeader) for address, data in encoded.items()}
            header = headers.pop(main)
            tensors = self._targets(header, in_place)
            if not receiver.fill(tensors, _holders(main, header, headers)):
                return None
        script = tree.from_outline(header.script, tensors[: header.script_tensors])
        model = tree.from_outline(header.model, tensors[header.script_tensors :])
        return _Fetched(script, model, encoded[main], tuple(tensors))

    def relay(self, transfer: int, fetched: _Fetched) -> str:
        """As `offer`, with what `fetch` gave."""
        return self._serve(transfer, fetched.header, fetched.tensors)

    def withdraw(self) -> None:
        """Stops serving. The state may change after this."""
        sender, self._sender = self._sender, None
        if sender:
            sender.close()

    def load(self, fetched: _Fetched, is_early: bool) -> bool:
        """Makes what `fetch` gave this worker's state, and says whether it needs the weights too."""
        sent = fetched.model
        self._script.load(fetched.script, generators=False, is_early=is_early)
        if "shared" in sent:
            self._model.load(SharedState(*sent["shared"]))
            self._replica.inventory.adopt_unsaved(sent["unsaved buffers"])
        for name, value in sent.get("edited buffers", {}).items():
            if (index := self._replica.inventory.names.get(name)) is not None:
                self._replica.inventory.tensor(index).data.copy_(value)
        self._script.hold_weights()
        # A script that clamps its weights has not done so for the steps that it sat out.
        return "digest" in sent and sent["digest"] != self._digest()

    def _model_part(self, is_hand_fed: bool) -> dict[str, Any]:
        part: dict[str, Any] = {}
        shared, inventory = self._model.export(with_optimizers=True, copy=False), self._replica.inventory
        entries, buffers = inventory.entries, self._model.shared.buffers.remembered()
        if not (is_hand_fed or self._mode.is_local):  # Otherwise they are of a step that is not decided yet.
            part["edited buffers"] = {entries[i].name: value for i, value in self._replica.buffers.edits().items()}
        if not shared.parameters:
            shared.weights |= {entries[i].name: v for i, v in buffers.items() if entries[i].name in inventory.names}
        part["shared"] = (shared.weights, shared.optimizers, shared.strategy, shared.parameters or inventory.digest)
        return part | {"unsaved buffers": inventory.unsaved()}

    def _targets(self, header: _StateHeader, in_place: bool) -> list[Tensor]:
        """Where each tensor's bytes go. In place, that is a parameter, or memory that an optimizer will keep."""
        own: dict[str, Tensor] = {}
        if in_place := in_place and any(described.weight for described in header.tensors):
            self._replica.follow()
            inventory = self._replica.inventory
            own = {entry.name: p.detach() for entry, p in zip(inventory.entries, inventory.parameters, strict=False)}
            for optimizer in self._replica.optimizers:  # So that there are never two states.
                getattr(optimizer, "state", {}).clear()
        targets = []
        for index, described in enumerate(header.tensors):
            dtype, target = dtype_named(described.dtype), own.get(described.weight)
            if target is None or not _can_take(target, dtype, described.shape):
                is_kept = in_place and index >= header.script_tensors and not (described.weight or self._mode.is_local)
                device = self._context.device if is_kept and described.is_on_device else "cpu"
                target = torch.empty(described.shape, dtype=dtype, device=device)
            targets.append(target)
        return targets

    def _serve(self, transfer: int, header: bytes, tensors: tuple[Tensor, ...]) -> str:
        context = self._context
        self._sender = StateSender(context.cluster.host, context.settings.lease, self._key(transfer), header, tensors)
        return self._sender.address

    def _digest(self) -> bytes:
        parameters = self._model.shared.inventory.parameters
        return xxhash.xxh3_128_digest(b"".join(pieces.digest(parameter.detach()) for parameter in parameters))

    def _key(self, transfer: int) -> str:
        return f"{self._session}/{transfer}"


def _can_take(parameter: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> bool:
    return (
        tree.is_flat(parameter) and parameter.is_contiguous() and (parameter.dtype, parameter.shape) == (dtype, shape)
    )


def _holders(main: str, header: _StateHeader, others: dict[str, _StateHeader]) -> list[Holders]:
    holders = [{main: index} for index in range(len(header.tensors))]
    for address, other in others.items():
        theirs = {described.digest: index for index, described in enumerate(other.tensors) if described.digest}
        for index, described in enumerate(header.tensors):
            if described.digest in theirs:
                holders[index][address] = theirs[described.digest]
    return holders
