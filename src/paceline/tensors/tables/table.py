"""The module behind `Embedding` and `EmbeddingBag`: a weight on the meta device that stands for the rows."""

from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
import xxhash
from msgspec import structs
from torch import Tensor, nn

from paceline.errors import DataError, UsageError
from paceline.tensors import row_sums, rules
from paceline.tensors.tables.rows import SMALL, DenseRows, Rows, Spec
from paceline.tensors.tables.stand_in import StandIn
from paceline.tensors.tables.store import RowStore

_unnamed = count()


class Found(NamedTuple):
    """The result of a lookup: the distinct ids, where each given id is among them, and their rows."""

    ids: Tensor
    """Distinct, and in rising order."""
    inverse: Tensor
    values: Tensor


class Remote(Protocol):
    """How a table reaches its rows while a session keeps them on the servers."""

    def find(self, table: "Table", ids: Tensor, training: bool) -> Found:
        """Fetches the rows of `ids`."""

    def rows(self, table: "Table") -> Rows:
        """The whole table as the servers have it, read on demand."""

    def expect(self, data: Any) -> None:
        """Notes the batch that is about to go through the model, so that its lookups can be fetched together."""


class Table(nn.Module):
    """An embedding table: it looks rows up, in this process or on the servers, and collects their gradients.

    Optimizers are given `weight`, which has no values. A `Replica` takes the gradients and applies them.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.weight = StandIn.of_shape(spec.rows, spec.width)
        self.spec = spec
        self.name = "weight"
        self.remote: Remote | None = None
        self.gradients: list[Tensor] | None = None
        """Sparse, one for each use since the last update. None outside a session."""
        self._rows: Rows | None = None
        self._like = torch.empty(0, dtype=torch.float32, device="cpu")

    @property
    def rows(self) -> Rows:
        """The rows in this process. During a session with servers, they are those that it started from."""
        if self._rows is None:  # It is read before any session has named it.
            self.name_as(f"table {next(_unnamed)}", torch.initial_seed())
        assert self._rows is not None
        return self._rows

    @property
    def store(self) -> RowStore:
        """The rows in this process, in a form that can be updated. Rows in files are read into memory first."""
        if not isinstance(self.rows, RowStore):
            self._rows = RowStore.of(self.rows)
        assert isinstance(self._rows, RowStore)
        return self._rows

    def connect(self, remote: Remote | None) -> None:
        """Looks rows up on the servers from now on, or with None in this process."""
        self.remote = remote

    def present_rows(self) -> Rows:
        """The rows as they are now: the servers' if it is connected, or else its own."""
        return self.remote.rows(self) if self.remote else self.rows

    def name_as(self, name: str, seed: int) -> None:
        """Names the table. The name and `seed` decide its initial values, unless it has rows already."""
        self.name = name
        if self._rows is None:
            self._rows = RowStore(
                structs.replace(self.spec, key=xxhash.xxh3_64_intdigest(f"{seed} {name}".encode()) >> 1)
            )

    def adopt(self, rows: Rows | Tensor) -> None:
        """Loads `rows` in place of its own. A large table that is in files stays there until it is needed."""
        if tuple(rows.shape) != (self.spec.rows, self.spec.width):
            raise UsageError(f"The table {self.name} has shape {list(self.weight.shape)}, not {list(rows.shape)}.")
        rows = DenseRows(self.spec, rows) if isinstance(rows, Tensor) else rows
        stays_in_source = not isinstance(rows, DenseRows | RowStore) and 4 * rows.touched * self.spec.width > SMALL
        self._rows = rows if stays_in_source else RowStore.of(rows)

    def distinct(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Checks `ids`, and returns the distinct ones, sorted, and where each of `ids` is among them."""
        if ids.is_meta:
            raise DataError(f"The table {self.name} got ids on its own weight's device, meta. Use session.device.")
        if ids.dtype not in (torch.int64, torch.int32):
            raise DataError(f"The table {self.name} got ids of {ids.dtype}. Pass int64 or int32 ids.")
        flat = ids.detach().cpu().numpy().ravel().astype(np.int64, copy=False)
        if len(flat) and not 0 <= (lowest := flat.min()) <= flat.max() < self.spec.rows:
            raise DataError(
                f"The table {self.name} got the id {lowest if lowest < 0 else flat.max()}, but its ids go from 0 to "
                f"{self.spec.rows - 1}. Raise num_embeddings, or take the ids modulo that."
            )
        sorted_ids, order = row_sums.sort(flat)
        is_first = row_sums.first_occurrences(sorted_ids)
        inverse = np.empty_like(flat)
        inverse[order] = is_first.cumsum() - 1
        return torch.from_numpy(sorted_ids[np.flatnonzero(is_first)]), torch.from_numpy(inverse).view(ids.shape)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def look_up(self, ids: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """The distinct rows, `ids` as positions among them, and the padding's position if it is one of them."""
        training = torch.is_grad_enabled() and self.weight.requires_grad
        if self.remote:
            found = self.remote.find(self, ids, training)
        else:
            distinct, inverse = self.distinct(ids)
            found = Found(distinct, inverse, self.store.read(distinct, keep=training and self.gradients is not None))
        values = _RecordGradient.apply(self.weight, self, found) if training else found.values
        padding = [] if self.spec.padding is None else (found.ids == self.spec.padding).nonzero().ravel().tolist()
        return values.to(ids.device, self._like.dtype), found.inverse.to(ids.device), next(iter(padding), None)

    def gradient(self) -> Tensor | None:
        """The sum of the gradients of all uses, as one coalesced sparse tensor, or None if there are none."""
        if self.gradients and len(self.gradients) > 1:
            self.gradients = [rules.combine_gradients([(gradient, 1.0) for gradient in self.gradients])]
        return self.gradients[0] if self.gradients else None

    def scale_gradient(self, factor: float) -> None:
        """Multiplies the gradient so far, if there is one."""
        if (gradient := self.gradient()) is not None:
            self.gradients = [rules.sparse(gradient.indices(), gradient.values() * factor, gradient.shape)]

    def reset_gradients(self, collect: bool) -> None:
        """Forgets the gradients so far. Without `collect`, as outside a session, a backward pass raises."""
        self.gradients = [] if collect else None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and not isinstance(value, StandIn):
            raise UsageError("A table's weight cannot be replaced. Use its load_state_dict({'weight': rows}).")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "remote": None, "gradients": None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Rows stay in float32 on the CPU. Outputs take the module's dtype, and the device of the ids."""
        self._like = fn(self._like)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if keep_vars:
            destination[f"{prefix}weight"] = self.weight
        else:
            if self._rows is None:  # As a Session with the default seed would.
                self.name_as(f"{prefix}weight", 0)
            destination[f"{prefix}weight"] = self.present_rows().whole_if_small()

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *_: Any
    ) -> None:
        if f"{prefix}weight" not in state:
            missing.append(f"{prefix}weight")
        elif self.remote:
            raise UsageError(f"The servers hold the table {self.name}. Load its rows before the Session opens.")
        else:
            self.adopt(state[f"{prefix}weight"])


class _RecordGradient(torch.autograd.Function):
    """Makes looked-up rows depend on the table's weight, and in the backward pass gives the table their gradient."""

    @staticmethod
    def forward(context: Any, weight: Tensor, table: Table, found: Found) -> Tensor:
        context.table, context.ids = table, found.ids
        return found.values.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, None]:
        table = context.table
        if table.gradients is None:
            raise UsageError(f"The table {table.name} trains only in a Session. Open one, or use torch.no_grad().")
        table.gradients.append(rules.sparse(context.ids[None], gradient.contiguous(), table.weight.shape))
        return None, None, None
