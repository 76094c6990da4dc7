"""Makes a loader of global batches from a framework's loader, whose batches are for one device."""

from collections.abc import Sized
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from paceline.data.grouped import Grouped
from paceline.errors import UsageError

_KEPT = (
    "collate_fn", "num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context",
    "prefetch_factor", "persistent_workers",
)  # fmt: skip


def global_loader(loader: Any, devices: int, accumulate: int) -> DataLoader[Any]:
    """Each of its batches is `devices` times `accumulate` of the loader's."""
    if not isinstance(loader, DataLoader):
        raise UsageError(f"The training data is a {type(loader).__name__}. Pass one torch.utils.data.DataLoader.")
    count, options = devices * accumulate, {name: getattr(loader, name) for name in _KEPT}
    if loader.batch_sampler is None:
        if count == 1:
            return loader
        raise UsageError(
            f"The DataLoader has batch_size=None, and {count} of its batches cannot be made one global batch. Let the "
            "dataset give single examples, and set batch_size or batch_sampler."
        )
    # With accumulation the frameworks keep an epoch's last, shorter window.
    drop_last = accumulate == 1 and bool(getattr(loader.batch_sampler, "drop_last", False))
    if isinstance(loader.dataset, IterableDataset):
        return DataLoader(loader.dataset, (loader.batch_size or 1) * count, drop_last=drop_last, **options)
    batches = Grouped(loader.batch_sampler, count, drop_last=drop_last)
    return DataLoader(loader.dataset, batch_sampler=batches, **options)


def length_of(loader: Sized) -> int | None:
    """None for a stream."""
    with suppress(TypeError, NotImplementedError):
        return len(loader)
    return None


class WithLength:
    """Stands in for a loader where a framework asks how many batches an epoch has."""

    def __init__(self, loader: Any, length: int | None) -> None:
        self.loader = loader
        self._length = length

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("A stream has no length.")
        return self._length

    def __iter__(self) -> Any:
        return iter(self.loader)

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name == "loader" else getattr(self.loader, name)
