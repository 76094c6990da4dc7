"""Reads and writes a session's state for the worker protocol: checkpoints, and the final state."""

import logging
import warnings
from collections.abc import Callable

from paceline.backends.base import ModelState
from paceline.backends.local.rule import LAGS
from paceline.checkpoint.contents import Contents
from paceline.checkpoint.pieces import writers_of
from paceline.checkpoint.read import read
from paceline.coordinator.relay import RunDirectory
from paceline.data import batch
from paceline.errors import JobError, PacelineWarning
from paceline.protocol.exceptions import Unavailable
from paceline.protocol.journal import Progress
from paceline.protocol.messages import Open
from paceline.protocol.worker.ports import TrainingState
from paceline.tensors import tree
from paceline.tensors.replica import SharedState
from paceline.tensors.tables.rows import RowsLost
from paceline.worker.checkpoint_fit import fitted
from paceline.worker.checkpoint_writer import CheckpointWriter, contents_of, state_in
from paceline.worker.initial_state import InitialState, read_or_newer
from paceline.worker.saved_residuals import SavedResiduals
from paceline.worker.table_files import TableFiles, as_data, from_data
from paceline.worker.user_state import UserState

_log = logging.getLogger("paceline")
_LARGEST_LEFT = 256 << 20
"""Bytes of a cut model's final weights that are left with the coordinator, for a script that is restarted later."""


class StateStore:
    """The protocol's `StoragePort`. It decides nothing: the protocol says which state to take, and when."""

    def __init__(
        self, opening: Open, model: ModelState, script: UserState, initial: InitialState,
        directory: Callable[[], RunDirectory], writer: CheckpointWriter | None,
    ) -> None:  # fmt: skip
        self._opening = opening
        self._mode = opening.spec.mode
        self._model = model
        self._replica = model.replica
        self._job = model.context.job
        self._script = script
        self._initial = initial
        self._directory = directory
        self._writer = writer
        self._tables = TableFiles()
        self.residuals = SavedResiduals(model, opening.spec)

    def wait_for_writer(self, only_fetch: bool = False) -> None:
        """Until the checkpoint in the background is written, or only until it has fetched its state."""
        if self._writer:
            self._writer.wait_until_fetched() if only_fetch else self._writer.wait()

    def newest(self) -> str:
        """The newest checkpoint's path; empty if there is none."""
        return self._writer.newest() if self._writer else ""

    def reach(self, path: str) -> str:
        """A path of the coordinator's, as this worker reaches it."""
        return self._directory().reach(path)

    def write(self, state: TrainingState) -> str:
        """Writes and publishes a checkpoint. Gives its path; empty if the job has gone back meanwhile."""
        assert self._writer is not None
        return self._writer.write(contents_of(state, self._replica.inventory, self.residuals.capture()))

    def write_in_background(self, fetch: Callable[[], TrainingState], anchor: bool) -> None:
        """As `write`, on a thread."""
        assert self._writer is not None
        inventory, residuals = self._replica.inventory.frozen(), self.residuals.capture()
        self._writer.start(lambda: contents_of(fetch(), inventory, residuals), anchor)

    def load_newest(self, step: int | None) -> tuple[SharedState, Progress] | None:
        """Gives the script its state from the checkpoint to start from, if there is one, and returns the rest."""
        trains, strategy = bool(self._replica.optimizers), self._opening.spec.strategy
        newest = self._initial.find(self._directory().url if self._opening.directory else None, trains)
        if newest is None:
            return None
        path, contents = newest
        self._replica.follow()
        contents = fitted(contents, self._replica.inventory, f"The checkpoint {path}", trains)
        if not trains:
            of_weights_alone = {"now": {"extra": contents.weights, "objects": {}}}
            self._script.load_objects(contents.state.get("script", of_weights_alone))
            return SharedState(contents.weights, []), Progress(contents.step)
        state = state_in(contents)
        self._script.check(state.script, f"The checkpoint {path}")
        self._script.load(state.script, generators=True)
        self.residuals.restore(contents.state, path)
        if state.shared.strategy.get(LAGS):
            warnings.warn(
                f"{path} was written while fragments were being exchanged. It has the center, which lacks part of the "
                "workers' last local steps, of up to one interval and a period. Their batches count as used.",
                PacelineWarning,
                stacklevel=2,
            )
        for other in state.shared.strategy.keys() - {strategy.partition(":")[0], LAGS}:
            warnings.warn(
                f"{path} has the state of the center's optimizer under the strategy {other}. Under "
                f"{strategy} that is reset, and everything else resumes. To keep it, use {other}.",
                PacelineWarning,
                stacklevel=2,
            )
        action = "Resuming at" if step is None else f"Going back from step {step} to"
        _log.info("%s step %d, from %s", action, state.progress.step, path)
        return state.shared, state.progress

    def start_afresh(self) -> None:
        """Applies the warm start, if there is one."""
        self._initial.start_afresh(self._replica, self._script.objects)

    def own_state(self) -> SharedState:
        """A copy of the replica's."""
        return self._replica.export(with_optimizers=True)

    def keep_tables(self, shared: SharedState, step: int) -> None:
        """Moves the tables in a copy of the servers' state to files, since a worker has no room for them."""
        self._tables.keep(shared, self._directory().url, step)

    def leave_final(self, state: TrainingState) -> str:
        """Puts the final state in a checkpoint, or else in the blob store, and says where."""
        residuals = self.residuals.capture(is_final=True) if self._writer else {}
        contents, mode = contents_of(state, self._replica.inventory, residuals), self._mode
        try:
            # Under this incarnation's name, so that an old chief that wakes cannot replace it.
            where = self._writer.write(contents, is_final=True) if self._writer else self._key(self._job.name)
            if not self._writer and self._model.context.cluster.coordinator:
                tensors, tables = as_data(contents.weights, warn=bool(self._replica.optimizers))
                if mode.is_sharded and sum(tensor.nbytes for tensor in batch.tensors(tensors)) > _LARGEST_LEFT:
                    tensors, contents.state["optimizers"] = {}, []
                self._job.put("final", where, tree.dumps((contents.step, tensors, tables, contents.state)))
        except RowsLost:
            raise Unavailable from None
        finally:
            if (mode.servers or mode.is_local) and not (mode.servers and self._replica.inventory.tables):
                self._model.load_final(state.shared, is_saved=bool(self._writer))
        if not where:
            raise Unavailable
        if not mode.is_sharded and writers_of((state.shared.weights, state.shared.optimizers)):
            state = state_in(read(where, self._initial.maps))
        self._model.finalize(state.shared)
        return self._directory().on_coordinator(where) if self._writer else where

    def load_final(self, where: str, with_script: bool, is_closing: bool) -> None:
        """Loads what `leave_final` left. A script that is closing has no further point to resume at."""
        state, model, inventory = None, self._model, self._replica.inventory
        if self._writer:
            state = state_in(read_or_newer(self.reach(where), self._directory().url, self._initial.maps))
        elif data := self._job.get("final", where):
            step, tensors, tables, rest = tree.loads(data)
            state = state_in(Contents(step, tensors | from_data(tables), rest))
        if state is None or not (state.shared.weights or model.is_final or not inventory.entries):
            raise JobError("The coordinator has lost this session's final weights. Give the Session a `directory`.")
        if not model.is_final:
            model.load_final(state.shared, is_saved=bool(self._writer))
        if with_script:
            self._script.load(state.script | {"mark": None} if is_closing else state.script, generators=False)
        for table in inventory.tables:
            table.connect(None)

    def close(self) -> None:
        """Deletes the files of `keep_tables`."""
        self._tables.release()

    def _key(self, name: int | str) -> str:
        return f"{self._opening.session}/{name}"
