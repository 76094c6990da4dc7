"""What a Session does to a model under Hybrid before any worker has its pieces."""

from collections.abc import Callable, Sequence

import torch
from torch import nn, optim

from paceline.hybrid.layout import HybridOptions, Layout
from paceline.hybrid.meta_init import MetaInit
from paceline.hybrid.modules import Overrides
from paceline.hybrid.recompute import recompute


class HybridPlan:
    """A model's layout and its meta init. The strategy makes it before the worker joins; the backend carries it out."""

    def __init__(
        self, options: HybridOptions, model: nn.Module, optimizers: Sequence[optim.Optimizer], workers: int, seed: int
    ) -> None:
        self.layout = Layout(options, model, optimizers, workers)  # First, as it may refuse and changes nothing.
        self.meta_init = MetaInit(model, optimizers, seed)
        self.cuts = options.cuts(workers)
        if not self.cuts:
            self.meta_init.complete_all()

    def move_buffers(self, device: torch.device) -> None:
        """Moves only the buffers, which every worker has whole. Parameters come to the device as pieces."""
        for module in self.layout.model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(device))

    def recompute_whole_model(self) -> Callable[[], None]:
        """Applies `recompute` to a model that is not cut, and gives a function that undoes it."""
        overrides = Overrides()
        recompute(self.layout.recomputed, overrides)
        return overrides.undo
