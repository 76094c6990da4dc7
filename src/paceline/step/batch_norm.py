"""Makes `nn.SyncBatchNorm` use the statistics of the whole batch, on any device and synchronous strategy.

The sums go through the coordinator, which knows who takes part in this step and who has died.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from paceline.step.summing import Summing, SumOverWorkers


class _SyncedLayer:
    """What the hooks need to know of one SyncBatchNorm."""

    def __init__(self, name: str, summing: Summing) -> None:
        self.name = name
        self.summing = summing
        self.was_training = False


# Hooks travel with a copy of the module. Those look here, and do nothing.
_layers: WeakKeyDictionary[nn.Module, _SyncedLayer] = WeakKeyDictionary()


def synchronize(model: nn.Module, summing: Summing) -> list[RemovableHandle]:
    """Hooks each such layer of `model`."""
    handles = []
    for name, module in model.named_modules():
        if isinstance(module, nn.SyncBatchNorm):
            _layers[module] = _SyncedLayer(name, summing)
            handles += [
                module.register_forward_pre_hook(_before),
                module.register_forward_hook(_after, always_call=True),
            ]
    return handles


def is_synchronized(model: nn.Module) -> bool:
    """Whether some layer of it takes sums over workers."""
    return any(module in _layers for module in model.modules())


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before(module: nn.Module, inputs: object) -> None:
    """A hook cannot skip the module's own pass, but can keep it from touching the running statistics."""
    if layer := _layers.get(module):
        layer.was_training, module.training = module.training, False


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after(module: Any, inputs: tuple[Tensor], output: Tensor | None) -> Tensor | None:
    layer = _layers.get(module)
    if layer is None or not layer.was_training:
        return output
    module.training = True
    if output is None:
        return None
    x = inputs[0].to(torch.promote_types(inputs[0].dtype, torch.float32))
    axes, shape = [0, *range(2, x.dim())], [1, -1, *[1] * (x.dim() - 2)]
    variance, mean = (moment.double() for moment in torch.var_mean(x, axes, correction=0))
    own = x.numel() // x.shape[1]
    moments = torch.cat([mean, variance + mean.square(), mean.new_ones(1)]) * own
    sums = SumOverWorkers.apply(moments, layer.summing, layer.name)
    count = sums[-1].detach()
    mean, squares = (sums[:-1] / count).chunk(2)
    variance = (squares - mean.square()).clamp_min(0)
    if module.track_running_stats:
        with torch.no_grad():
            module.num_batches_tracked += 1
            momentum = 1 / float(module.num_batches_tracked) if module.momentum is None else module.momentum
            module.running_mean.lerp_(mean.to(module.running_mean.dtype), momentum)
            module.running_var.lerp_((variance * count / (count - 1)).to(module.running_var.dtype), momentum)
    y: Tensor = (x - mean.to(x.dtype).view(shape)) * (variance + module.eps).rsqrt().to(x.dtype).view(shape)
    if module.weight is not None:
        y = y * module.weight.view(shape)
    if module.bias is not None:
        y = y + module.bias.view(shape)
    return y.to(output.dtype)
