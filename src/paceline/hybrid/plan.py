"""What a Session does to a model under Hybrid before any worker has its pieces."""

from collections.abc import Callable, Sequence

import torch
from torch import nn, optim

from paceline.hybrid.layout import Layout, Options
from paceline.hybrid.meta_init import MetaInit
from paceline.hybrid.modules import Overrides
from paceline.hybrid.recompute import recompute


class HybridPlan:
    def __init__(
        self, options: Options, model: nn.Module, optimizers: Sequence[optim.Optimizer], workers: int, seed: int
    ) -> None:
        self.layout = Layout(options, model, optimizers, workers)  # First, as it may refuse and changes nothing.
        self.meta_init = MetaInit(model, optimizers, seed)
        self.cuts = options.cuts(workers)
        if not self.cuts:
            self.meta_init.complete_all()

    def move_buffers(self, device: torch.device) -> None:
        """Every worker has all of those. Parameters come to the device as pieces."""
        for module in self.layout.model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(device))

    def recompute_whole_model(self) -> Callable[[], None]:
        """Gives what undoes it."""
        overrides = Overrides()
        recompute(self.layout.recomputed, overrides)
        return overrides.undo
