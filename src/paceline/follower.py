"""Keeps a serving model at a run's newest checkpoint, by reading only the rows that have changed."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from torch import Tensor, nn

from paceline.checkpoint.read import newest_loaded, weights_with_files
from paceline.checkpoint.tables import FileRows, TableLayer
from paceline.errors import CheckpointError, MismatchError, UsageError
from paceline.read_write_lock import ReadWriteLock
from paceline.storage.archive import Archive
from paceline.storage.folder import Folder, Location
from paceline.storage.manifest import Manifest
from paceline.tensors.naming import own_name
from paceline.tensors.tables.open_store import store_for
from paceline.tensors.tables.rows import RowBlock, Rows
from paceline.tensors.tables.store import RowStore
from paceline.tensors.tables.table import Table


class Follower:
    """Brings `model` to the newest checkpoint in `directory` at each `refresh`, while other threads call the model.

    Each call of the model, or of one of its modules, sees the weights of one step.
    """

    def __init__(self, directory: Location, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"A Follower takes a PyTorch module, and got a {type(model).__name__}.")
        self._archive = Archive(directory)
        self._model = model
        self._lock = ReadWriteLock()
        self._refreshing = threading.Lock()
        self._checkpoint = ""
        self._tables: dict[Table, tuple[RowStore, list[str]]] = {}
        """The store that each table was given, and the names of the checkpoints whose rows are in it."""
        self.step: int | None = None
        """Of the model's weights; None before the first `refresh`."""
        self._hooks = [
            handle
            for module in model.modules()
            for handle in (
                module.register_forward_pre_hook(lambda *_: self._lock.begin_read(), prepend=True),
                module.register_forward_hook(lambda *_: self._lock.end_read(), always_call=True),
            )
        ]

    def refresh(self) -> int:
        """Gives the newest checkpoint's step. If it raises, the model is as it was."""
        if self._lock.is_reading:
            raise UsageError("refresh() would wait for ever inside hold(), or inside a call of the model. Move it out.")
        with self._refreshing:
            if (newest := newest_loaded(self._archive, self._prepare)) is None:
                raise CheckpointError(
                    f"There is no checkpoint in {self._archive.directory}. Call refresh() again once the run has saved."
                )
            url, (step, changes) = newest
            if changes:
                with self._lock.writing():
                    for change in changes:
                        change()
                    self._checkpoint, self.step = url, step
            return step

    @contextmanager
    def hold(self) -> Iterator[int | None]:
        """Keeps the model at one step, which it gives, for several calls or for code that reads weights directly."""
        self._lock.begin_read()
        try:
            yield self.step
        finally:
            self._lock.end_read()

    def close(self) -> None:
        """Takes its hooks off the model, which keeps its weights. Call it when no thread is calling the model."""
        for handle in self._hooks:
            handle.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(self, folder: Folder, manifest: Manifest) -> tuple[int, list[Callable[[], Any]]]:
        """Reads and checks all that is needed, so that what is left is quick and cannot meet a damaged file."""
        if folder.url == self._checkpoint:
            return manifest.step, []
        saved, own = weights_with_files(folder, manifest), self._model.state_dict(keep_vars=True)
        _check_fit(saved, {own_name(name): value for name, value in own.items()}, folder.url)
        tables = {id(module.weight): module for module in self._model.modules() if isinstance(module, Table)}
        rows = {tables[id(value)]: saved[own_name(name)] for name, value in own.items() if id(value) in tables}
        dense = {name: saved[own_name(name)] for name, value in own.items() if id(value) not in tables}
        changes = [self._change_of(table, its_rows) for table, its_rows in rows.items()]
        return manifest.step, [partial(self._model.load_state_dict, dense, strict=False), *changes]

    def _change_of(self, table: Table, rows: FileRows) -> Callable[[], None]:
        store, taken = self._tables.get(table, (None, []))
        names = [layer.folder.url.rpartition("/")[2] for layer in rows.layers]
        if store is not None and table.rows is store and names[: len(taken)] == taken:
            blocks = [block for layer in rows.layers[len(taken) :] for block in _changed_rows(layer)]
            return partial(self._apply, table, store, names, blocks)
        store = store_for(rows.spec)  # It makes no steps, so no row expires here.
        for piece in rows.pieces():
            store.write(piece._replace(state={}))
        return partial(self._apply, table, store, names, [])

    def _apply(self, table: Table, store: RowStore, names: list[str], blocks: list[RowBlock]) -> None:
        for block in blocks:
            store.remove(block.ids) if block.is_of_removals else store.write(block._replace(state={}))
        table.keep(store)
        self._tables[table] = (store, names)


def _changed_rows(delta: TableLayer) -> list[RowBlock]:
    """Removals come first, since an id may have gone and come back."""
    return sorted((block for block in delta.blocks() if not block.is_of_counts), key=lambda b: not b.is_of_removals)


def _check_fit(saved: dict[str, Any], own: dict[str, Any], url: str) -> None:
    """A buffer may have another shape, since a module that resizes one does so when it loads, too."""
    for name in [*own, *saved]:
        if name not in saved or name not in own:
            difference = f"has no {name}" if name in own else f"has {name}, which the model lacks"
        elif isinstance(saved[name], Rows) != (isinstance(own[name], Tensor) and own[name].is_meta):
            difference = f"has {name} as {'a table' if isinstance(saved[name], Rows) else 'a tensor with values'}"
        elif isinstance(own[name], nn.Parameter) and saved[name].shape != own[name].shape:
            difference = f"has {name} of shape {list(saved[name].shape)}, not {list(own[name].shape)}"
        else:
            continue
        raise MismatchError(f"The checkpoint {url} {difference}. Give the Follower a model that is built as the run's.")
