"""A session's whole state as a checkpoint's contents, and the writing of it in the background."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import msgspec

from paceline import fault_points
from paceline.checkpoint.chain import Chain
from paceline.checkpoint.contents import Contents
from paceline.checkpoint.frozen import FrozenWriter
from paceline.checkpoint.write import write
from paceline.coordinator.client import CoordinatorClient
from paceline.coordinator.relay import RunDirectory
from paceline.coordinator.rpcs import Publish, Stored
from paceline.errors import PacelineError, PacelineWarning
from paceline.protocol.exceptions import Unavailable
from paceline.protocol.journal import Progress
from paceline.protocol.worker.ports import TrainingState
from paceline.storage.archive import Archive
from paceline.storage.retention import Retention
from paceline.tensors import tree
from paceline.tensors.inventory import Inventory
from paceline.tensors.replica import SharedState
from paceline.tensors.tables.rows import RowsLost
from paceline.worker.checkpoint_fit import changes_of


def contents_of(state: TrainingState, inventory: Inventory, optional: dict[str, Any] | None = None) -> Contents:
    """As a checkpoint holds it, with the `optional` entries of its state."""
    weights = named(state.shared, inventory) | state.script["now"]["extra"]
    rest = {
        "optimizers": state.shared.optimizers,
        "strategy": state.shared.strategy,
        "script": state.script,
        "changes": changes_of(state.shared.weights, state.shared.parameters, inventory),
        "progress": msgspec.msgpack.encode(state.progress),
        **tree.detach(optional or {}),
    }
    frozen = frozenset(name for name, trains in state.script["now"].get("trainable", {}).items() if not trains)
    return Contents(state.progress.step, weights, rest, frozen)


def state_in(contents: Contents) -> TrainingState:
    """The reverse of `contents_of`."""
    rest = contents.state
    progress = msgspec.msgpack.decode(rest["progress"], type=Progress)
    parameters = rest.get("changes", {}).get("parameters", "")
    shared = SharedState(contents.weights, rest["optimizers"], rest["strategy"], parameters)
    return TrainingState(shared, rest["script"], progress)


def named(shared: SharedState, inventory: Inventory) -> dict[str, Any]:
    """Under every name, as in a state dict."""
    firsts = {name: inventory.entries[index].name for name, index in inventory.names.items()}
    firsts |= {name: table.name for name, table in inventory.table_names.items() if table.name in shared.weights}
    if shared.parameters and shared.parameters != inventory.digest:  # The script's replay has yet to change its model.
        return dict(shared.weights)
    weights = {name: shared.weights[first] for name, first in firsts.items() if first in shared.weights}
    return weights | inventory.late_among(shared.weights)


class CheckpointWriter:
    """One checkpoint at a time, which bounds the memory that copies take."""

    def __init__(self, client: CoordinatorClient, directory: Callable[[], RunDirectory], retention: Retention) -> None:
        self._client = client
        self._directory = directory
        self._retention = retention
        self._frozen_writer = FrozenWriter()
        self._chain = Chain(retention.deltas)
        self._thread: threading.Thread | None = None
        self._fetching = threading.Lock()  # The thread holds it until it has the state.
        # Set by the thread, and read only after it is joined.
        self._outcome: str | PacelineError = ""
        self._published: list[str] = []

    def write(self, contents: Contents, anchor: bool = False, is_final: bool = False) -> str:
        """The checkpoint's path; empty if the job has left this history meanwhile. A final one is never a delta."""
        self.wait()
        if is_final:
            self._chain = Chain(self._retention.deltas)
        path = self._write(contents, anchor, self._client.name, self._client.view.history)
        self._published += [path] * bool(path)
        return path

    def start(self, fetch: Callable[[], Contents], anchor: bool) -> None:
        """Fetches and writes on a thread."""
        self.wait()
        task, history, fetching = self._client.name, self._client.view.history, threading.Event()

        def run() -> None:
            try:
                with self._fetching:
                    fetching.set()
                    contents = fetch()
                path = self._write(contents, anchor, task, history)
                self._outcome = "" if anchor else path
            except Unavailable:  # The job is going back, and this step with it.
                pass
            except PacelineError as error:
                self._outcome = error

        self._outcome = ""
        self._thread = threading.Thread(target=run, name="paceline-checkpoint")
        self._thread.start()
        fetching.wait()

    def wait_until_fetched(self) -> None:
        """The thread may go on writing."""
        with self._fetching:
            pass

    def wait(self) -> None:
        """Until the thread has ended. It warns if the checkpoint was not saved."""
        if self._thread is None:
            return
        self._thread.join()
        self._thread = None
        if isinstance(self._outcome, PacelineError):
            # Training goes on: the next save may succeed, and stopping would lose the steps since the last.
            warnings.warn(f"A checkpoint was not saved. {self._outcome}", PacelineWarning, stacklevel=2)
        elif self._outcome:
            self._published.append(self._outcome)

    def published(self) -> list[str]:
        """The paths that have appeared since the last call."""
        if self._thread and not self._thread.is_alive():
            self.wait()
        paths, self._published = self._published, []
        return paths

    def newest(self) -> str:
        """The path of the directory's newest checkpoint; empty if there is none."""
        archive = Archive(self._directory().url)
        return next((archive.path(manifest.name) for manifest in archive.manifests()), "")

    def _write(self, contents: Contents, anchor: bool, task: str, history: int) -> str:
        try:
            chain = None if anchor else self._chain
            url = self._directory().url
            manifest = write(url, contents, anchor=anchor, frozen_writer=self._frozen_writer, chain=chain)
        except RowsLost:
            return ""
        fault_points.reach("write")
        stored = self._client.rpc(Publish(task, history, manifest, self._retention))
        assert isinstance(stored, Stored)
        return self._directory().reach(stored.path)
