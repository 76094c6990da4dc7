"""Embedding layers whose rows live on the servers, and take memory only once they are touched."""

import math

import torch.nn.functional as F
from torch import Tensor

from paceline.errors import UsageError
from paceline.tensors.row_sums import bags
from paceline.tensors.tables.rows import Spec
from paceline.tensors.tables.table import Table
from paceline.timer import positive


class _Layer(Table):
    """What `Embedding` and `EmbeddingBag` share: their arguments, checked, and the table that those describe."""

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None, init_std: float) -> None:
        rows, width = _whole(num_embeddings), _whole(embedding_dim)
        positive("num_embeddings", rows or 0)
        positive("embedding_dim", width or 0)
        if rows * width >= 2**61:
            raise UsageError(f"A table of {rows} x {width} has more than 2**61 elements. Use fewer rows.")
        if padding_idx is not None and not (isinstance(_whole(padding_idx), int) and -rows <= padding_idx < rows):
            raise UsageError(f"padding_idx is {padding_idx!r}. Use one of the table's {rows} ids, or None.")
        if not (isinstance(init_std, int | float) and 0 <= init_std < math.inf):
            raise UsageError(f"init_std is {init_std!r}. Use a number from 0.")
        self.num_embeddings = rows
        self.embedding_dim = width
        self.padding_idx = None if padding_idx is None else int(padding_idx) % rows
        super().__init__(Spec(rows, width, float(init_std), self.padding_idx))

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


class Embedding(_Layer):
    """As `nn.Embedding(sparse=True)`, for a table of any size. See docs/embeddings.md."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, *, padding_idx: int | None = None, init_std: float = 1.0
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx, init_std)

    def forward(self, input: Tensor) -> Tensor:
        """The row of each id in `input`."""
        rows, positions, padding = self.look_up(input)
        return F.embedding(positions, rows, padding)


class EmbeddingBag(_Layer):
    """As `nn.EmbeddingBag(sparse=True)`, for a table of any size."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        padding_idx: int | None = None,
        init_std: float = 1.0,
        include_last_offset: bool = False,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx, init_std)
        self.mode = str(mode).strip().lower()
        self.include_last_offset = include_last_offset
        if self.mode not in ("sum", "mean"):
            raise UsageError(f'mode is {mode!r}. Use "sum" or "mean".')

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        """The sum or the mean of each bag's rows."""
        rows, positions, padding = self.look_up(input)
        pooled: Tensor = bags(
            positions,
            rows,
            None if offsets is None else offsets.long(),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )
        return pooled


def _whole(value: int) -> int:
    """A NumPy or PyTorch integer as a Python one, since a table's size is often `ids.max() + 1`."""
    return value.item() if hasattr(value, "item") else value
