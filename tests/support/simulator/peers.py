"""State that goes from worker to worker in the simulated world."""


class Peers:
    def __init__(self, worker, session, spec, model, script):
        self._worker, self._world, self._session, self._spec = worker, worker.world, session, spec
        self._model, self._script = model, script

    def send_state(self, transfer, script, with_model, is_hand_fed):
        yield from self._worker.pause("SendState")
        weights = self._model.weights if with_model and not self._spec.mode.is_sharded else None
        self._world.blobs[self._session, transfer] = (script, weights)

    def load_state(self, transfer, is_early):
        yield from self._worker.pause("LoadState")
        if (self._session, transfer) not in self._world.blobs:
            return None
        loops, weights = self._world.blobs[self._session, transfer]
        self._script.loops |= loops
        if weights is not None:
            self._model.weights = weights
        may_differ = weights is None and not (self._spec.mode.servers or self._spec.mode.is_sharded)
        return may_differ and self._world.rng.random() < 0.1  # As if the script had clamped its weights.
