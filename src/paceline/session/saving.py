"""A session's whole state as a checkpoint's contents, and the writing of it in the background."""

import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from paceline.checkpoint.contents import Contents
from paceline.checkpoint.write import write
from paceline.coordinator.errands import Publish, Stored
from paceline.coordinator.link import Link
from paceline.coordinator.relay import Store
from paceline.errors import PacelineError, PacelineWarning
from paceline.protocol import memory
from paceline.protocol.journal import Progress
from paceline.protocol.messages import News
from paceline.storage.archive import Archive
from paceline.storage.retention import Retention
from paceline.strategies.base import Unavailable
from paceline.tensors.inventory import Inventory
from paceline.tensors.replica import SharedState
from paceline.tensors.tables.rows import RowsLost


@dataclass
class Whole:
    """All that a session can be resumed from."""

    shared: SharedState
    script: dict[str, Any]
    progress: Progress

    def contents(self, inventory: Inventory) -> Contents:
        weights = named(self.shared, inventory) | self.script["now"]["extra"]
        state = {
            "optimizers": self.shared.optimizers,
            "strategy": self.shared.strategy,
            "script": self.script,
            "progress": msgspec.msgpack.encode(self.progress),
        }
        return Contents(self.progress.step, weights, state)

    @classmethod
    def of(cls, contents: Contents) -> "Whole":
        state = contents.state
        progress = msgspec.msgpack.decode(state["progress"], type=Progress)
        return cls(SharedState(contents.weights, state["optimizers"], state["strategy"]), state["script"], progress)


class SavedJournal:
    """The progress for checkpoints. A job may take one each epoch, so a past call is fetched and encoded only once."""

    def __init__(self) -> None:
        self._copy: Progress | None = None
        self.told = (0, 0, 0)

    def update(self, news: News, history: int) -> Progress:
        """Its calls are good only for counting and encoding."""
        encoded: list[Any] = [msgspec.Raw(msgspec.msgpack.encode(call)) for call in news.progress.calls]
        news.progress = msgspec.structs.replace(news.progress, calls=encoded)
        copy = self._copy = memory.updated(self._copy, news)
        assert copy is not None
        self.told = (history, len(copy.calls), len(copy.results))
        return msgspec.structs.replace(copy, calls=copy.calls.copy(), results=copy.results.copy())


def named(shared: SharedState, inventory: Inventory) -> dict[str, Any]:
    """Under every name, as in a state dict."""
    firsts = {name: inventory.entries[index].name for name, index in inventory.names.items()}
    firsts |= {name: table.name for name, table in inventory.table_names.items() if table.name in shared.weights}
    return {name: shared.weights[first] for name, first in firsts.items()}


class Writer:
    """One checkpoint at a time, which bounds the memory that copies take."""

    def __init__(self, link: Link, store: Callable[[], Store], retention: Retention) -> None:
        self._link, self._store, self._retention = link, store, retention
        self._thread: threading.Thread | None = None
        self._fetching = threading.Lock()  # The thread holds it until it has the state.
        # Set by the thread, and read only after it is joined.
        self._outcome: str | PacelineError = ""
        self._published: list[str] = []

    def write(self, contents: Contents, anchor: bool = False) -> str:
        """The checkpoint's path; empty if the job has left this history meanwhile."""
        self.wait()
        path = self._write(contents, anchor, self._link.name, self._link.view.history)
        self._published += [path] * bool(path)
        return path

    def start(self, fetch: Callable[[], Contents], anchor: bool) -> None:
        self.wait()
        task, history, fetching = self._link.name, self._link.view.history, threading.Event()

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

        self._outcome, self._thread = "", threading.Thread(target=run, name="paceline-checkpoint")
        self._thread.start()
        fetching.wait()

    def wait_until_fetched(self) -> None:
        with self._fetching:
            pass

    def wait(self) -> None:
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
        archive = Archive(self._store().url)
        return next((archive.path(manifest.name) for manifest in archive.manifests()), "")

    def _write(self, contents: Contents, anchor: bool, task: str, history: int) -> str:
        try:
            manifest = write(self._store().url, contents, anchor=anchor)
        except RowsLost:
            return ""
        stored = self._link.errand(Publish(task, history, manifest, self._retention))
        assert isinstance(stored, Stored)
        return self._store().reach(stored.path)
