"""Keeps a resumed script from editing the weights a second time, as it runs the code before its resume point again.

Such code prunes or decays weights when an epoch opens, or switches a schedule-free optimizer's mode.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor

from paceline.tensors import tree
from paceline.tensors.replica import Replica, SharedState

Edits = dict[str, Any]
"""For a checkpoint: under "weights", those that were different at its resume point; and whether it "is_final"."""


class ReplayedWeights:
    """`UserState` calls this. `editable` is the `ModelState`'s.

    Only a replica that `is_whole` keeps the weights of a resume point, since they go into a checkpoint by name.
    """

    def __init__(self, replica: Replica, editable: Callable[[], AbstractContextManager[bool]], is_whole: bool) -> None:
        self._replica = replica
        self._editable = editable
        self._is_whole = is_whole
        self._settled: dict[str, Tensor] = {}
        """The trained weights and the buffers at the resume point, until training goes on."""
        self._loaded: SharedState | None = None
        """What a checkpoint or a peer gave, until the replay reaches the resume point."""
        self._edits: Edits | None = None
        self._final: dict[str, Tensor] = {}
        """The finished run's values of the weights that its script edited after the resume point."""

    def settle(self) -> None:
        """The script is at a resume point."""
        self._settled = {}  # First, so that there are never two copies.
        if self._is_whole:
            replica = self._replica
            replica.rates()  # The script may have changed its model or its groups.
            indices = [*replica.scope(range(len(replica.optimizers))), *replica.inventory.buffers]
            self._settled = tree.detach(self._named(indices))

    def edits(self, is_final: bool) -> Edits | None:
        """What a checkpoint of this moment needs in order to go back to the resume point."""
        if self._loaded is not None:
            return self._edits
        names = self._replica.inventory.names
        now = self._named([names[name] for name in self._settled if name in names])
        differ = {name: self._settled[name] for name, value in now.items() if not tree.same(self._settled[name], value)}
        return {"weights": differ, "is_final": is_final} if differ else None

    def expect(self, edits: Edits | None) -> None:
        """Another state is being loaded, which came with these."""
        self.forget()
        self._edits = edits if self._is_whole else None

    def hold(self, is_hand_fed: bool) -> None:
        """The replica has that state, and a replay is about to begin."""
        with self._editable() as is_editable:
            if is_editable:
                state = self._replica.export(with_optimizers=True, copy=False)
                weights = {name: value for name, value in state.weights.items() if isinstance(value, Tensor)}
                weights, optimizers = tree.detach((weights, state.optimizers))
                self._loaded = SharedState(weights, optimizers, {}, state.parameters or self._replica.inventory.digest)
            elif self._replica.inventory.follows == "nothing":  # A pipeline before its first batch has only buffers.
                self._loaded = SharedState(tree.detach(self._named(self._replica.inventory.buffers)), [])

    def undo(self) -> None:
        """Takes back what the replay has done so far."""
        if self._loaded is not None:
            self._load(replace(self._loaded, optimizers=tree.detach(self._loaded.optimizers)))

    def resume(self) -> None:
        """The replay has reached the resume point."""
        loaded, edits = self._loaded, self._edits or {"weights": {}, "is_final": False}
        self._loaded = self._edits = None
        if loaded is not None:
            self._final = {name: loaded.weights[name] for name in edits["weights"] if edits["is_final"]}
            self._load(replace(loaded, weights=loaded.weights | edits["weights"]))

    def forget(self) -> None:
        """Training goes on."""
        if self._settled or self._final or self._loaded:
            self._settled, self._final, self._loaded = {}, {}, None

    def finish(self) -> None:
        """A finished run that was started again, and has not trained, keeps its final weights."""
        inventory = self._replica.inventory
        self._replica.follow()
        for name in self._final.keys() & inventory.names.keys():
            inventory.tensor(inventory.names[name]).data.copy_(self._final[name])

    def _load(self, state: SharedState) -> None:
        with self._editable():
            self._replica.load(state)

    def _named(self, indices: list[int] | range) -> dict[str, Tensor]:
        inventory = self._replica.inventory
        return {inventory.entries[index].name: inventory.tensor(index).detach() for index in indices}


class ReplayedBuffers(ReplayedWeights):
    """For a model on servers, of which a script can edit only the buffers.

    The servers have the loaded state, so the replay is undone by going back to what was pulled.
    """

    def __init__(self, replica: Replica) -> None:
        super().__init__(replica, lambda: nullcontext(False), is_whole=True)
        self._pulled: dict[str, Tensor] = {}
        """What the servers had at the resume point."""

    def settle(self) -> None:
        self._settled = tree.detach(self._named(self._replica.inventory.buffers))
        self._pulled = self._last_pulled()

    def edits(self, is_final: bool) -> Edits | None:
        edits = super().edits(is_final)
        if edits is None or self._loaded is not None:
            return edits
        pulled = self._last_pulled()  # Other workers' updates are no edits.
        differ = {name: t for name, t in edits["weights"].items() if tree.same(pulled[name], self._pulled[name])}
        return edits | {"weights": differ} if differ else None

    def hold(self, is_hand_fed: bool) -> None:
        """Nothing is undone before a hand-fed step, whose pass may have written the buffers by then."""
        self._loaded, self._edits = (None, None) if is_hand_fed else (SharedState({}, []), self._edits)

    def undo(self) -> None:
        if self._loaded is not None:
            self._replica.buffers.revert()

    def resume(self) -> None:
        self.undo()
        edits = self._edits or {"weights": {}}
        self._loaded = self._edits = None
        for name, buffer in self._named(self._replica.inventory.buffers).items():
            if name in edits["weights"]:
                if edits["is_final"]:
                    self._final[name] = buffer.clone()
                buffer.data.copy_(edits["weights"][name])

    def _last_pulled(self) -> dict[str, Tensor]:
        entries = self._replica.inventory.entries
        return {entries[index].name: value for index, value in self._replica.buffers.remembered().items()}
