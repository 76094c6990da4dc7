"""Gives a worker's state to the workers that are behind, and loads theirs."""

from typing import Any

import xxhash

from paceline.backends.base import ModelState
from paceline.protocol.messages import Open
from paceline.tensors import codec, tree
from paceline.tensors.replica import SharedState
from paceline.worker.user_state import UserState


class PeerState:
    """The protocol's `PeersPort`."""

    def __init__(self, opening: Open, model: ModelState, script: UserState) -> None:
        self._session = opening.session
        self._mode = opening.spec.mode
        self._model = model
        self._replica = model.replica
        self._job = model.context.job
        self._script = script

    def send_state(self, transfer: int, script: Any, with_model: bool, is_hand_fed: bool) -> None:
        """Leaves it in the coordinator's blob store."""
        sent: dict[str, Any] = {"script": script}
        if with_model and not self._mode.is_sharded:  # There each worker has its own pieces.
            shared, entries = self._model.export(with_optimizers=True, copy=False), self._replica.inventory.entries
            buffers = self._model.shared.buffers.remembered()
            if not (is_hand_fed or self._mode.is_local):  # Otherwise they are of a step that is not decided yet.
                sent["edited buffers"] = {entries[i].name: value for i, value in self._replica.buffers.edits().items()}
            inventory = self._replica.inventory
            if not shared.parameters:
                shared.weights |= {entries[i].name: v for i, v in buffers.items() if entries[i].name in inventory.names}
            sent["shared"] = (shared.weights, shared.optimizers, shared.strategy, shared.parameters or inventory.digest)
            sent["unsaved buffers"] = inventory.unsaved()
        elif not (self._mode.servers or self._mode.is_sharded):
            sent["digest"] = self._digest()
        self._job.put("state", self._key(transfer), tree.dumps(sent))

    def load_state(self, transfer: int, is_early: bool) -> bool | None:
        """Loads what `send_state` left, and says whether it needs the weights too. None if it is gone."""
        if not (data := self._job.get("state", self._key(transfer))):
            return None
        sent = tree.loads(data)
        self._script.undo_replayed_edits()  # The weights may not come with it, as those of a cut model never do.
        self._script.load(sent["script"], generators=False, is_early=is_early)
        if "shared" in sent:
            self._model.load(SharedState(*sent["shared"]))
            self._replica.inventory.adopt_unsaved(sent["unsaved buffers"])
        for name, value in sent.get("edited buffers", {}).items():
            if (index := self._replica.inventory.names.get(name)) is not None:
                self._replica.inventory.tensor(index).data.copy_(value)
        self._script.hold_weights()
        # A script that clamps its weights has not done so for the steps that it sat out.
        return "digest" in sent and sent["digest"] != self._digest()

    def _digest(self) -> str:
        hasher = xxhash.xxh3_64()
        for parameter in self._model.shared.inventory.parameters:
            for chunk in codec.chunks(tree.packed(parameter)):
                hasher.update(chunk)
        return hasher.hexdigest()

    def _key(self, transfer: int) -> str:
        return f"{self._session}/{transfer}"
