"""State that goes from worker to worker in the simulated world, a piece at a time."""

from paceline.protocol.coordinator import transfers
from simulator.process import require

TORN = ((), ())
"""Half of one state and half of another. No history has updates without gradients."""


class Peers:
    def __init__(self, worker, session, spec, model, script):
        self._worker, self._world, self._session, self._spec = worker, worker.world, session, spec
        self._model, self._script = model, script
        self._address = None

    def offer(self, command, script, is_hand_fed):
        yield from self._worker.pause("SendState")
        weights = self._model.weights if command.model and not self._spec.mode.is_sharded else None
        if weights is None and self._world.rng.random() < 0.5:  # A small state.
            self._world.blobs[self._session, command.command_id] = (script, None)
            return ""
        return self._serve(lambda: (script, None if weights is None else self._model.weights))

    def fetch(self, command, in_place):
        yield from self._worker.pause("LoadState")
        if not command.sources:
            return self._world.blobs.get((self._session, command.transfer))
        if (state := (yield from self._read(command.sources[:1]))) is None:
            return None
        sender, _ = self._world.senders[command.sources[0]]
        sender.at = "send piece"
        self._world.faults.notice(sender)
        if state[1] is not None and in_place:
            self._model.weights = TORN
        yield from self._worker.pause("load piece")
        senders = self._world.senders
        alike = [helper for helper in command.sources[1:] if helper in senders and senders[helper][1]()[1] == state[1]]
        if (rest := (yield from self._read([*alike, command.sources[0]]))) is None:
            return None
        require(rest[1] == state[1], "a sender's weights changed while it served them")
        return state

    def relay(self, transfer, fetched):
        yield from self._worker.pause("Relay")
        return self._serve(lambda: fetched)

    def withdraw(self):
        self._world.senders.pop(self._address, None)

    def load(self, fetched, is_early):
        loops, weights = fetched
        self._script.loops |= loops
        if weights is not None:
            self._model.weights = weights
        may_differ = weights is None and not (self._spec.mode.servers or self._spec.mode.is_sharded)
        return may_differ and self._world.rng.random() < 0.1  # As if the script had clamped its weights.

    def _serve(self, read):
        self._address = f"{self._worker.name}:{self._worker.number}"
        self._world.senders[self._address] = (self._worker, read)
        return self._address

    def _read(self, addresses):
        """From the first that answers. It waits for as long as the coordinator counts on one of them."""
        world, name = self._world, self._worker.name

        def answering():
            senders = (world.senders[address] for address in addresses if address in world.senders)
            return [read for worker, read in senders if worker.alive and not worker.frozen]

        def is_expected():
            run = world.machine.run_of(name)
            return run and run.live and set(addresses) & set(transfers.sources_of(run, name))

        yield lambda: answering() or not is_expected()
        return answering()[0]() if answering() else None
