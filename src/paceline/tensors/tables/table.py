"""The module behind `Embedding` and `EmbeddingBag`: a weight on the meta device that stands for the rows."""

from collections.abc import Callable
from copy import copy
from itertools import count
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
import xxhash
from msgspec import structs
from torch import Tensor, nn

from paceline.errors import DataError, UsageError
from paceline.tensors import row_sums, rules
from paceline.tensors.tables.open_store import store_for, store_of
from paceline.tensors.tables.rows import SMALL, DenseRows, Rows, Spec
from paceline.tensors.tables.stand_in import StandIn
from paceline.tensors.tables.store import RowStore

ID_TYPES = (torch.int64, torch.uint64, torch.int32)
"""A uint64 stands for the int64 with the same bits."""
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
        self._examples: list[Tensor] = []
        """As `gradients`, with each id's number of examples, if the table counts them."""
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
            self._rows = store_of(self.rows)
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
            self._rows = store_for(
                structs.replace(self.spec, key=xxhash.xxh3_64_intdigest(f"{seed} {name}".encode()) >> 1)
            )

    def adopt(self, rows: Rows | Tensor) -> None:
        """Loads `rows` in place of its own. A large table that is in files stays there until it is needed."""
        if tuple(rows.shape) != (self.spec.rows, self.spec.width):
            shapes = [[shape[0] or None, *shape[1:]] for shape in (self.weight.shape, rows.shape)]
            raise UsageError(f"The table {self.name} has shape {shapes[0]}, not {shapes[1]}.")
        stays_in_source = (
            not isinstance(rows, Tensor | DenseRows | RowStore) and 4 * rows.touched * self.spec.width > SMALL
        )
        self._rows = self.as_own(rows) if stays_in_source else store_of(self.as_own(rows))

    def keep(self, store: RowStore) -> None:
        """As `adopt`, for a store of the right shape that becomes the table's own, without a copy."""
        self._rows = store

    def as_own(self, rows: Rows | Tensor) -> Rows:
        """Those rows, under this table's rules for admission and eviction."""
        if isinstance(rows, Tensor):
            return DenseRows(self.spec, rows)
        if (spec := rows.spec.with_limits_of(self.spec)) != rows.spec:
            rows = copy(rows.frozen())
            rows.spec = spec
        return rows

    def distinct(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Checks `ids`, and returns the distinct ones, sorted, and where each of `ids` is among them."""
        if ids.is_meta:
            raise DataError(f"The table {self.name} got ids on its own weight's device, meta. Use session.device.")
        if ids.dtype not in ID_TYPES:
            raise DataError(f"The table {self.name} got ids of {ids.dtype}. Pass int64, uint64 or int32 ids.")
        flat = ids.detach().cpu().numpy().ravel().astype(np.int64, copy=False)
        if self.spec.rows and len(flat) and not 0 <= (lowest := flat.min()) <= flat.max() < self.spec.rows:
            raise DataError(
                f"The table {self.name} got the id {lowest if lowest < 0 else flat.max()}, but its ids go from 0 to "
                f"{self.spec.rows - 1}. Raise num_embeddings, or make it None for any id."
            )
        sorted_ids, order = row_sums.sort(flat, is_stable=False)
        is_first = row_sums.first_occurrences(sorted_ids)
        inverse = np.empty_like(flat)
        inverse[order] = is_first.cumsum() - 1
        return torch.from_numpy(sorted_ids[np.flatnonzero(is_first)]), torch.from_numpy(inverse).view(ids.shape)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def look_up(self, ids: Tensor, offsets: Tensor | None = None) -> tuple[Tensor, Tensor, int | None]:
        """The distinct rows, `ids` as positions among them, and the padding's position if it is one of them.

        An example is an index of the first axis, or with `offsets` a bag.
        """
        if not isinstance(ids, Tensor):
            raise DataError(
                f"The table {self.name} got a {type(ids).__name__}. Pass a tensor of ids, or paceline.Jagged(column) "
                "for an Arrow column of lists. paceline.hash_ids makes ids from strings."
            )
        training = torch.is_grad_enabled() and self.weight.requires_grad
        if self.remote:
            found = self.remote.find(self, ids, training)
        else:
            distinct, inverse = self.distinct(ids)
            found = Found(distinct, inverse, self.store.read(distinct, keep=training and self.gradients is not None))
        values = _RecordGradient.apply(self.weight, self, found, offsets) if training else found.values
        padding = [] if self.spec.padding is None else (found.ids == self.spec.padding).nonzero().ravel().tolist()
        return values.to(ids.device, self._like.dtype), found.inverse.to(ids.device), next(iter(padding), None)

    def gradient(self) -> Tensor | None:
        """The sum of the gradients of all uses, as one coalesced sparse tensor, or None if there are none."""
        if self.gradients and len(self.gradients) > 1:
            self.gradients = [rules.combine_gradients([(gradient, 1.0) for gradient in self.gradients])]
        return self.gradients[0] if self.gradients else None

    def examples(self) -> Tensor | None:
        """As `gradient`, with one column: in how many examples each id was. None unless the table counts them."""
        terms = [(each, 1.0) for each in self._examples]
        return rules.combine_gradients(terms) if len(terms) > 1 else next(iter(self._examples), None)

    def record(self, found: Found, offsets: Tensor | None, gradient: Tensor) -> None:
        """Adds the gradient of one lookup."""
        if self.gradients is None:
            raise UsageError(f"The table {self.name} trains only in a Session. Open one, or use torch.no_grad().")
        self.gradients.append(rules.sparse(found.ids[None], gradient.contiguous(), self.weight.shape))
        if self.spec.admit_after > 1:
            self._examples.append(rules.sparse(found.ids[None], _count_examples(found, offsets)[:, None], (0, 1)))

    def scale_gradient(self, factor: float) -> None:
        """Multiplies the gradient so far, if there is one."""
        if (gradient := self.gradient()) is not None:
            self.gradients = [rules.sparse(gradient.indices(), gradient.values() * factor, gradient.shape)]

    def reset_gradients(self, collect: bool) -> None:
        """Forgets the gradients so far. Without `collect`, as outside a session, a backward pass raises."""
        self.gradients, self._examples = [] if collect else None, []

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and not isinstance(value, StandIn):
            raise UsageError("A table's weight cannot be replaced. Use its load_state_dict({'weight': rows}).")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "remote": None, "gradients": None, "_examples": []}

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
    def forward(context: Any, weight: Tensor, table: Table, found: Found, offsets: Tensor | None) -> Tensor:
        context.table, context.found, context.offsets = table, found, offsets
        return found.values.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, None, None]:
        context.table.record(context.found, context.offsets, gradient)
        return None, None, None, None


def _count_examples(found: Found, offsets: Tensor | None) -> Tensor:
    positions = found.inverse.numpy().ravel()
    if offsets is not None:
        owners = offsets.cpu().numpy().searchsorted(np.arange(len(positions)), side="right")
    else:
        owners = np.arange(len(positions)) // max(found.inverse.shape[1:].numel(), 1)
    pairs = np.sort(owners * len(found.ids) + positions)
    distinct = pairs[row_sums.first_occurrences(pairs)] % max(len(found.ids), 1)
    return torch.from_numpy(np.bincount(distinct, minlength=len(found.ids)).astype(np.float32))
