"""Shards a module's weights across replicas, or keeps them on the CPU, with FSDP2.

FSDP2 replaces a module's class and parameters for good. So it is given a holder of its own, whose
whole weights hide the module's only during a pass. The user's parameters are views of its shards.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard, share_comm_ctx

from paceline.hybrid.birth import assign
from paceline.hybrid.columns import through
from paceline.hybrid.modules import Overrides


class _Holder(nn.Module):
    def __init__(self, weights: list[nn.Parameter], lend: Callable[[list[Tensor]], None], may_skip: bool) -> None:
        super().__init__()
        self.weights, self._lend, self._may_skip = nn.ParameterList(weights), lend, may_skip

    def forward(self, run: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
        weights: list[Tensor] = list(self.weights)
        self._lend(weights)
        outputs = run(*tensors)
        if not (self._may_skip and torch.is_grad_enabled()):
            return outputs
        # Replicas sum their gradients as one tensor, so all need one for every weight.
        nothing = sum(weight.flatten()[:0].sum() for weight in weights)
        return tuple(output + nothing.to(output.dtype) if output.requires_grad else output for output in outputs)  # type: ignore[union-attr]


class Shard:
    """One module's part. It is made before the weights arrive, from their shapes before sharding."""

    def __init__(
        self,
        module: nn.Module,
        shapes: dict[Tensor, tuple[int, ...]],
        mesh: DeviceMesh,
        offload: bool,
        gate: Callable[[], None],
        new: Overrides,
    ) -> None:
        self._own, self._replicas, self._gate = list(shapes), mesh.size(), gate
        self._places = [
            (owner, attribute, next(number for number, own in enumerate(self._own) if own is parameter))
            for owner in module.modules()
            for attribute, parameter in owner.named_parameters(recurse=False)
            if parameter in shapes
        ]
        self._lent = Overrides()
        self._may_skip = any(isinstance(inner, nn.ModuleList | nn.ModuleDict) for inner in module.modules())
        weights = [
            nn.Parameter(torch.empty(shape, dtype=own.dtype, device="meta"), own.requires_grad)
            for own, shape in shapes.items()
        ]
        self._holder: Any = _Holder(weights, self._lend, self._may_skip)
        on_cpu = offload or mesh.device_type == "cpu"
        policy = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if offload else OffloadPolicy()
        fully_shard(self._holder, mesh=mesh, reshard_after_forward=True, offload_policy=policy)
        # So none is fetched ahead: one that no backward pass reached would keep those weights for the next step.
        self._holder.set_modules_to_backward_prefetch([self._holder])
        self._holder.to_empty(device="cpu" if on_cpu else mesh.device_type)
        self._shards: list[Any] = list(self._holder.parameters())
        new.wrap(module, self._call)

    @staticmethod
    def share_buffers(shards: list["Shard"]) -> None:
        """Otherwise each keeps its whole gradient until the backward pass ends: a copy of the model in all."""
        share_comm_ctx([shard._holder for shard in shards])

    @torch.no_grad()
    def take_weights(self) -> None:
        """Copies the user's parameters in, unless they are views of the shards already, and makes them so."""
        for own, shard in zip(self._own, self._shards, strict=True):
            local = shard.to_local()
            if own.data_ptr() != local.data_ptr():
                local.copy_(own)
                assign(own, local.detach())

    def take_gradients(self) -> list[tuple[Tensor, Tensor]]:
        """Each parameter with the sum over replicas of its shard's gradient."""
        self.rest()
        found = []
        for own, shard in zip(self._own, self._shards, strict=True):
            if shard.grad is not None:
                gradient, shard.grad = shard.grad.to_local(), None
                found.append((own, gradient.mul_(self._replicas) if self._replicas > 1 else gradient))
        return found

    def clear_gradients(self) -> None:
        for shard in self._shards:
            shard.grad = None

    @property
    def padded(self) -> list[Tensor]:
        """The parameters that get a gradient of zeros when they are not used."""
        return self._own if self._may_skip else []

    def rest(self) -> None:
        """No backward pass is to come, so the module shows its own parameters again."""
        self._lent.undo()

    def _call(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._gate()
        for own, shard in zip(self._own, self._shards, strict=True):
            if shard.requires_grad != own.requires_grad:
                shard.requires_grad_(own.requires_grad)
        return through(self._holder, forward, *args, **kwargs)

    def _lend(self, weights: list[Tensor]) -> None:
        self._lent.undo()
        for owner, attribute, number in self._places:
            self._lent.set(owner, attribute, weights[number])
