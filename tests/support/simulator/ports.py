"""The worker protocol's other ports in the simulated world, and the driver that runs its operations there."""

from dataclasses import dataclass
from types import GeneratorType

import msgspec

from paceline.errors import JobError
from paceline.protocol.exceptions import Unavailable
from paceline.protocol.journal import Progress
from simulator.process import require

FINAL_LOST = "The coordinator has lost this session's final weights."


def drive(operation):
    """As `paceline.worker.driver.run`, except that an effect may be a generator, during which others go on."""
    try:
        effect = next(operation)
        while True:
            try:
                result = effect()
                if isinstance(result, GeneratorType):
                    result = yield from result
            except Exception as error:
                effect = operation.throw(error)
            else:
                effect = operation.send(result)
    except StopIteration as end:
        return end.value


class Script:
    """Of a script's state, only its `epochs` loops and a counter in a chief's hook."""

    def __init__(self):
        self.loops, self.hook_steps = {}, 0

    def capture(self, point, for_peer=False):
        return dict(self.loops)

    def chief_hook_state(self):
        return str(self.hook_steps).encode()

    def load_hook_state(self, state):
        self.hook_steps = int(state)

    def advance(self, *_):
        pass

    def finish_epoch(self, number, loop, *_):
        self.loops[number] = loop

    def opening(self, number):
        return b""

    skip_epochs = finish_epoch
    train = reach = settle = finish = has_passed_resume_point = advance
    begin_first = enter_loop = leave_epochs = hold_weights = undo_replayed_edits = advance


@dataclass(frozen=True)
class Checkpoint:
    weights: tuple
    progress: bytes


class Storage:
    def __init__(self, worker, session, spec, model, script):
        self._worker, self._world, self._session, self._spec = worker, worker.world, session, spec
        self._model, self._script, self._writing = model, script, False

    def wait_for_writer(self, only_fetch=False):
        if self._writing and not only_fetch:
            yield lambda: not self._writing

    def newest(self):
        return str(len(self._saved) - 1) if self._saved else ""

    def reach(self, path):
        return path

    def write(self, state):
        checkpoint = _checkpoint_of(state)
        yield from self.wait_for_writer()
        yield from self._worker.pause("Publish")
        return self._world.publish(self._worker.name, self._worker.view.history, checkpoint)

    def write_in_background(self, fetch, anchor):
        worker, checkpoint = self._worker, _checkpoint_of(fetch())
        name, history, self._writing = worker.name, worker.view.history, True

        def finish():
            self._writing = False
            if worker.alive:
                self._world.publish(name, history, checkpoint)

        self._world.after(self._world.rng.choice([5, 100]), finish)

    def load_newest(self, step):
        yield from self._worker.pause("Initialize")
        if not self._saved:
            return None
        progress = msgspec.msgpack.decode(self._saved[-1].progress, type=Progress)
        self._script.loops |= progress.loops
        return self._saved[-1].weights, progress

    def start_afresh(self):
        pass

    def own_state(self):
        return self._model.weights

    def keep_tables(self, shared, step):
        yield from self._worker.pause("CopyServerState")

    def leave_final(self, state):
        yield from self._worker.pause("Finalize")
        self._model.weights, where = state.shared, self._worker.name
        if not self._spec.directory:
            self._world.blobs[self._session, where] = _checkpoint_of(state)
        elif not (where := (yield from self.write(state))):
            raise Unavailable
        yield from self._model.finalize()
        return where

    def load_final(self, where, with_script, is_closing):
        checkpoint = self._saved[int(where)] if self._spec.directory else self._world.blobs.get((self._session, where))
        if checkpoint is None:
            raise JobError(FINAL_LOST)
        self._model.weights, self._model.is_final = checkpoint.weights, True

    @property
    def _saved(self):
        return self._world.checkpoints.get(self._spec.directory, [])


def _checkpoint_of(state):
    step = state.progress.step
    require(len(state.shared) == step, f"a checkpoint of step {step} has {len(state.shared)} updates")
    return Checkpoint(state.shared, msgspec.msgpack.encode(state.progress))


class Predictor:
    """A piece's output is its number."""

    def __init__(self, worker, statement, prepare, forward):
        self._worker, self._statement, self.prepare, self._forward = worker, statement, prepare, forward
        self.pieces = statement.pieces if statement.known_length else None

    def start_receiving(self, version, cursor, is_chief):
        return cursor or 0

    def make(self, piece, slot, keep):
        if piece >= self._statement.pieces:
            self.pieces = self._statement.pieces
            return False
        yield from self._forward()
        self._worker.world.blobs[self._worker.name, "output", slot] = piece
        return True

    def take(self, maker, slot):
        if (maker, "output", slot) not in self._worker.world.blobs:
            raise Unavailable
        return self._worker.world.blobs[maker, "output", slot]
