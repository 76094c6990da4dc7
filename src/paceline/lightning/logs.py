"""Makes what a `training_step` logs that of the whole batch, and keeps a logger's files through a change of chief."""

import csv
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import xxhash
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torchmetrics import Metric

from paceline.step.result import Step

_OWN_SLICES = (
    "In training_step, {} covers this worker's slices alone, including any that came twice. Log a mean or a sum, "
    "under the same names for every slice; or compute it in validation_step, where each worker sees all data."
)


class BatchLogs:
    """Holds back each slice's `self.log` calls. Their values travel in the update's tally."""

    def __init__(self, module: Any, warn_once: Callable[[str], None], has_peers: bool) -> None:
        self._has_peers = has_peers
        self._metrics = [
            (name, each) for name, each in module.named_modules() if isinstance(each, Metric) and has_peers
        ]
        self._module = module
        self._warn_once = warn_once
        self._calls: dict[str, tuple[float, float, dict[str, Any]]] = {}
        """Of the latest slice, by name: the value, its weight, and the other arguments."""

    @contextmanager
    def held_back(self, size: int) -> Iterator[None]:
        """Around `training_step` on a slice of so many examples."""
        module, log = self._module, self._module.log
        self._calls, updates = {}, [metric.update_count for _, metric in self._metrics]

        def hold(name: str, value: Any, *more: Any, batch_size: int | None = None, **options: Any) -> None:
            options |= dict(zip(("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx"), more, strict=False))
            is_additive = _is_sum(options) or options.get("reduce_fx", "mean") in ("mean", "avg", torch.mean)
            if not is_additive and self._has_peers:
                self._warn_once(_OWN_SLICES.format(f"the value {name!r}"))
            if is_additive and (isinstance(value, int | float) or (torch.is_tensor(value) and value.numel() == 1)):
                self._calls[name] = (float(torch.as_tensor(value).detach()), batch_size or size, options)
            else:
                log(name, value, batch_size=batch_size or size, **options)

        vars(module)["log"] = hold
        try:
            yield
        finally:
            del vars(module)["log"]
        for (name, metric), count in zip(self._metrics, updates, strict=True):
            if metric.update_count > count:
                self._warn_once(_OWN_SLICES.format(f"the Metric {name}"))

    def tally(self) -> list[float]:
        """The latest slice's. It begins with what tells whether all slices have logged the same names."""
        tally = [1.0, float(self._names)]
        for _, (value, weight, options) in sorted(self._calls.items()):
            tally += [value * (1 if _is_sum(options) else weight), weight]
        return tally

    def release(self, step: Step) -> None:
        """Logs each value once: the mean over the batch's slices, or their sum if `reduce_fx` is that."""
        tally = step.tally
        if not tally or tally[1] != tally[0] * self._names:
            self._warn_once(_OWN_SLICES.format("each value, as the names differ between slices,")) if tally else None
            tally = self.tally()
        sums = dict(zip(sorted(self._calls), zip(tally[2::2], tally[3::2], strict=False), strict=False))
        hook, self._module._current_fx_name = self._module._current_fx_name, "training_step"  # noqa: SLF001
        for name, (_, _, options) in self._calls.items():
            total, weight = sums[name]
            self._module.log(name, total if _is_sum(options) else total / weight, batch_size=int(weight), **options)
        self._module._current_fx_name = hook  # noqa: SLF001

    @property
    def _names(self) -> int:
        return xxhash.xxh32_intdigest(repr(sorted(self._calls)).encode())


def _is_sum(options: dict[str, Any]) -> bool:
    return options.get("reduce_fx") in ("sum", torch.sum, sum)


def versions_of(loggers: list[Any]) -> list[int | str | None]:
    """Of the loggers that number their folders. Each worker would otherwise take the next free number."""
    return [logger.version if isinstance(logger, CSVLogger | TensorBoardLogger) else None for logger in loggers]


def set_versions(loggers: list[Any], versions: list[int | str | None]) -> None:
    """The reverse of `versions_of`, for loggers that the script has given none."""
    for logger, version in zip(loggers, versions, strict=False):
        if isinstance(logger, CSVLogger | TensorBoardLogger) and logger._version is None:  # noqa: SLF001
            logger._version = version  # noqa: SLF001


def take_over(logger: Any) -> None:
    """On a worker that has become the chief. A CSVLogger would begin by deleting what the last one wrote."""
    if not isinstance(logger, CSVLogger):
        return
    files, path = logger._fs, f"{logger.log_dir}/metrics.csv"  # noqa: SLF001
    if files.exists(path):
        files.mv(path, kept := f"{logger.log_dir}.csv")
        writer = logger.experiment
        files.mv(kept, path)
        with files.open(path, "r", newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])
