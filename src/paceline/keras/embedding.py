"""The Keras layer around a `Table`: Keras sees a weight without rows, and a job supplies the rows of each call."""

import random
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np
import torch
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from msgspec import structs
from torch import Tensor

import keras
from keras import ops
from paceline import embedding
from paceline.errors import DataError, UsageError
from paceline.keras import backends, id_types
from paceline.keras.backends.base import Native, Variable
from paceline.tensors.tables.open_store import store_for
from paceline.tensors.tables.rows import RowBlock, Rows

row_sources: ContextVar[Mapping[int, Callable[[Native], Native]] | None] = ContextVar("row_sources", default=None)
"""During a job's pass: what gives the rows of some ids, by the layer's `id`."""
_lock = threading.Lock()
"""Outside a job's pass, a graph calls the tables from its own threads, and they share a connection."""

_REMEDIES = {
    "embeddings_initializer": "Use init_std, or set_weights",
    "embeddings_regularizer": "Use activity_regularizer, which penalizes the rows that a batch uses",
    "embeddings_constraint": "Normalize the layer's output",
    "weights": "Call the layer's set_weights",
    "lora_rank": "Add a narrow table to a frozen one",
}


@keras.saving.register_keras_serializable(package="paceline")
class Embedding(keras.Layer):  # type: ignore[misc]
    """As `keras.layers.Embedding`, with its rows on the servers. With None it takes any id. See docs/keras.md."""

    table: embedding.Embedding

    def __init__(
        self, input_dim: int | None, output_dim: int, *, mask_zero: bool = False, init_std: float = 0.03,
        admit_after: int = 1, ttl_steps: int | None = None, max_rows: int | None = None, **options: Any,
    ) -> None:  # fmt: skip
        for name, remedy in _REMEDIES.items():
            if options.pop(name, None) is not None:
                raise UsageError(f"paceline.keras.Embedding has no `{name}`, which needs every row. {remedy}.")
        super().__init__(**options)
        with _in_keras_words():
            table = embedding.Embedding(
                input_dim, output_dim, init_std=init_std, admit_after=admit_after, ttl_steps=ttl_steps,
                max_rows=max_rows,
            )  # fmt: skip
        table.name_as("", random.randint(1, 10**9))  # As an initializer draws its seed, so `set_random_seed` counts.
        table.name = self.name
        self.__dict__["table"] = table  # On torch, Keras would wrap the module, and take its weight for a variable.
        self.input_dim, self.output_dim = table.num_embeddings, table.embedding_dim
        self.mask_zero = self.supports_masking = bool(mask_zero)
        self.autocast = False
        self._embeddings = self.add_weight(
            shape=(0, self.output_dim), initializer="zeros", dtype="float32", autocast=False, name="embeddings"
        )
        vars(self._embeddings)["numpy"] = self._refuse_all_weights
        id_types.make_room_for(self._id_count)

    @property
    def stand_in(self) -> Variable:
        """The weight that Keras freezes, differentiates and assigns to an optimizer in place of the rows."""
        return self._embeddings

    @property
    def rows(self) -> Rows:
        """The table as it is now, which is indexed by ids."""
        return self.table.present_rows()

    def build(self, input_shape: Any = None) -> None:
        """The table does not depend on the input."""

    def call(self, inputs: Native) -> Native:
        if in_symbolic_scope():
            return ops.cast(self.zeros_for(inputs), self.compute_dtype)
        id_types.check_type(self.name, self._id_count, keras.backend.standardize_dtype(inputs.dtype))
        source = (row_sources.get() or {}).get(id(self), self._outside_a_job)
        return ops.cast(source(inputs), self.compute_dtype)

    def look_up(self, ids: Tensor) -> Tensor:
        """The row of each id. Floats are cut to whole numbers, as in Keras."""
        with _in_keras_words():
            rows: Tensor = self.table(ids.long())
        return rows

    def zeros_for(self, ids: Native) -> Native:
        """Zeros in the shape of these ids' rows."""
        return ops.expand_dims(ops.zeros_like(ids, "float32"), -1) + ops.zeros((self.output_dim,), "float32")

    def compute_mask(self, inputs: Native, mask: Any = None) -> Native | None:
        return ops.not_equal(inputs, 0) if self.mask_zero else None

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return (*input_shape, self.output_dim)

    def get_config(self) -> dict[str, Any]:
        spec = self.table.spec
        config: dict[str, Any] = super().get_config()
        config |= {"input_dim": self.input_dim, "output_dim": self.output_dim, "mask_zero": self.mask_zero}
        limits = {"admit_after": spec.admit_after, "ttl_steps": spec.ttl_steps, "max_rows": spec.max_rows}
        return config | {"init_std": spec.std, **limits}

    def get_weights(self) -> list[np.ndarray]:
        """The whole table, if it is small."""
        if not isinstance(whole := self.rows.whole_if_small(), Tensor):
            raise UsageError(f"The table {self.name} is too large for an array, or has open ids. Use layer.rows[ids].")
        return [whole.numpy()]

    def set_weights(self, weights: Any) -> None:
        """Sets every row, outside a job."""
        if len(weights) != 1:
            raise UsageError(f"The table {self.name} has one weight, and set_weights got {len(weights)}.")
        self._adopt(torch.tensor(np.asarray(weights[0]), dtype=torch.float32))

    def save_own_variables(self, store: Any) -> None:
        """A small table is saved as Keras's own layer saves it, and any other as its touched rows."""
        for key, variable in self._other_variables().items():
            store[key] = variable
        if isinstance(rows := self.rows.whole_if_small(), Tensor):
            store["0"] = rows.numpy()
            return
        rows = rows.frozen()
        ids, values = [torch.empty(0, dtype=torch.int64)], [torch.empty(0, self.output_dim, dtype=torch.float32)]
        for piece in rows.pieces():
            ids.append(piece.ids)
            values.append(piece.values)
        store["ids"], store["rows"] = torch.cat(ids).numpy(), torch.cat(values).numpy()
        store["key"], store["std"] = np.array([rows.spec.key], np.int64), np.array([rows.spec.std], np.float64)

    def load_own_variables(self, store: Any) -> None:
        """The reverse of `save_own_variables`."""
        saved = {key: np.array(store[key]) for key in store.keys()}  # noqa: SIM118
        if "0" in saved:
            self.set_weights([saved["0"]])
        else:
            ids, values = torch.from_numpy(saved["ids"]), torch.from_numpy(saved["rows"])
            first = {"key": saved["key"].item(), "std": saved["std"].item(), "width": values.shape[1]}
            rows = store_for(structs.replace(self.table.spec, **first))
            if len(ids):
                self.table.distinct(ids)  # Raises for those of a larger table.
                rows.write(RowBlock(ids, values, {}))
            self._adopt(rows)
        for key, variable in self._other_variables().items():
            variable.assign(saved[key])

    @property
    def _id_count(self) -> int:
        return self.input_dim or 2**64

    def _other_variables(self) -> dict[str, Variable]:
        """Those of a subclass, by their keys in a file."""
        own = (*self._trainable_variables, *self._non_trainable_variables)
        return {str(at): v for at, v in enumerate((v for v in own if v is not self._embeddings), 1)}

    def _adopt(self, rows: Rows | Tensor) -> None:
        if self.table.gradients is not None:
            raise UsageError(f"A job holds the table {self.name}. Set or load its rows before `distribute`.")
        self.table.adopt(rows)

    def _outside_a_job(self, ids: Native) -> Native:
        def read(ids: Tensor) -> Tensor:
            with _lock, torch.no_grad():
                return self.look_up(ids)

        # Keras tells a layer nothing of an export, and each format would fail in a way of its own, or only once served.
        if any(frame.f_code is keras.Model.export.__code__ for frame, _ in traceback.walk_stack(None)):
            raise UsageError(
                f"The model's `export` cannot take the rows of the table {self.name} along. Use `paceline export "
                "--sparse` on the run's directory, and look the rows up as docs/embeddings.md shows."
            )
        backend = backends.current()
        rows = backend.on_host(read, ids, self.output_dim)
        return backend.watch(self._embeddings, rows, self._refuse_gradient) if self._embeddings.trainable else rows

    def _refuse_gradient(self, _: Native) -> NoReturn:
        raise UsageError(
            f"The table {self.name} trains only in a job. Use paceline.keras.distribute(model) and the job's `fit`, "
            "or set the layer's `trainable` to False."
        )

    def _refuse_all_weights(self) -> NoReturn:
        raise UsageError(
            f"The rows of the table {self.name} are no Keras weight, so a model's get_weights would leave them out. "
            "Use each layer's get_weights, the job's state_dict, or model.save_weights."
        )


def tables_in(model: Any) -> list[Embedding]:
    """The model's tables, each once."""
    return [layer for layer in model._flatten_layers() if isinstance(layer, Embedding)]  # noqa: SLF001


def has_large_table(operation: Any) -> bool:
    """Whether it is a layer with more ids in one table than float32, the default of an Input, can tell apart."""
    tables = tables_in(operation) if isinstance(operation, keras.Layer) else []
    return any(not table.input_dim or table.input_dim > id_types.exact_ids("float32") for table in tables)


@contextmanager
def _in_keras_words() -> Iterator[None]:
    try:
        yield
    except (DataError, UsageError) as error:
        text = str(error).replace("num_embeddings", "input_dim").replace("embedding_dim", "output_dim")
        raise type(error)(text) from None
