"""Metrics over data that several workers saw. They merge by their state, never by their values."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from paceline.data.nesting import map_leaves
from paceline.errors import UsageError

if TYPE_CHECKING:
    from torchmetrics import Metric

State = list[dict[str, Any]]
"""Of every metric, and of the metrics inside it."""


class Meter:
    """Works on copies, so the user's own metric objects stay as they are."""

    def __init__(self, metrics: Mapping[str, "Metric"] | None, device: torch.device) -> None:
        self.metrics: dict[str, Metric] = {}
        self._parts: list[Metric] = []
        self._device = device
        if metrics is None:
            return
        import torchmetrics  # It takes seconds, and whoever passes a metric has paid them.

        if not hasattr(metrics, "items") or not all(isinstance(m, torchmetrics.Metric) for _, m in metrics.items()):
            raise UsageError('metrics must be a dict of torchmetrics, such as {"accuracy": MulticlassAccuracy(10)}.')
        if "loss" in metrics:
            raise UsageError('A metric is named "loss", which is the name of the Session\'s loss. Rename it.')
        self.metrics = {name: copy.deepcopy(metric).to(device) for name, metric in metrics.items()}
        self._parts = [
            p for metric in self.metrics.values() for p in metric.modules() if isinstance(p, torchmetrics.Metric)
        ]
        for part in self._parts:
            part.distributed_available_fn = _never  # The script's default process group is not ours.
        self.reset()

    def reset(self) -> None:
        """Forgets all batches."""
        for metric in self.metrics.values():
            metric.reset()

    def update(self, outputs: Any, targets: Any) -> None:
        """Adds one batch."""
        for metric in self.metrics.values():
            metric.update(outputs) if targets is None else metric.update(outputs, targets)

    def take(self) -> State:
        """The state so far, after which it starts again."""
        state = [
            {k: list(v) if isinstance(v, list) else v for k, v in part.metric_state.items()} for part in self._parts
        ]
        self.reset()
        return state

    def compute(self, states: Sequence[State]) -> dict[str, Any]:
        """The metrics' values over all that is behind these states from `take`."""
        if not states:
            return {}
        states = map_leaves(lambda leaf: leaf.to(self._device) if isinstance(leaf, Tensor) else leaf, list(states))
        for number, part in enumerate(self._parts):
            _merge(part, [state[number] for state in states])
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", message=".*was called before the ``update``")
                return {name: map_leaves(_plain, metric.compute()) for name, metric in self.metrics.items()}
        finally:
            self.reset()


def _merge(metric: "Metric", states: list[dict[str, Any]]) -> None:
    """Through `sync`, which reduces as torchmetrics does across processes; `merge_state` refuses many metrics.

    `sync` asks for the peers of each tensor in the state, so each is a marker that stands for its name.
    """
    peers: dict[int, list[Tensor]] = {}
    lists = {}
    for name, empty in metric.metric_state.items():
        if isinstance(empty, list):
            lists[name] = [item for state in states for item in state[name]]
        else:
            peers[id(empty)] = [state[name] for state in states]
    merged = {}
    if peers:
        metric.sync(lambda tensor, group: peers.get(id(tensor), [tensor]), distributed_available=lambda: True)
        merged = metric.metric_state
        metric.unsync()
    for name, value in (merged | lists).items():
        setattr(metric, name, value)


def _plain(leaf: Any) -> Any:
    return (leaf.item() if leaf.dim() == 0 else leaf.cpu()) if isinstance(leaf, Tensor) else leaf


def _never() -> bool:
    return False
