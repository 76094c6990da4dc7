"""Shards a module's weights across replicas, or keeps them on the CPU, with FSDP2.

FSDP2 replaces a module's class and parameters for good. So it is given a holder of its own, whose
whole weights hide the module's only during a pass. The user's parameters are views of its shards.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard, share_comm_ctx

from paceline.data.nesting import leaves
from paceline.errors import UsageError
from paceline.hybrid.meta_init import assign
from paceline.hybrid.modules import Overrides, Uncopyable
from paceline.hybrid.wrapping import through


class _WeightHolder(nn.Module):
    """The module that FSDP2 is applied to, in place of the user's."""

    def __init__(self, weights: list[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self, run: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
        return run(list(self.weights), *tensors)


class ShardedModule(Uncopyable):
    """Runs one module on weights that FSDP2 gathers for each pass. `LocalShards` has one for each sharded module.

    It is made from the shapes that the weights have before sharding.
    """

    def __init__(
        self,
        module: nn.Module,
        shapes: dict[Tensor, tuple[int, ...]],
        mesh: DeviceMesh,
        offload: bool,
        barrier: Callable[[], None],
        overrides: Overrides,
    ) -> None:
        self._own = list(shapes)
        self._replicas = mesh.size()
        self._barrier = barrier
        self._sites = [
            (owner, attribute, next(number for number, own in enumerate(self._own) if own is parameter))
            for owner in module.modules()
            for attribute, parameter in owner.named_parameters(recurse=False)
            if parameter in shapes
        ]
        self._substitutes = Overrides()
        self._may_skip = any(isinstance(inner, nn.ModuleList | nn.ModuleDict) for inner in module.modules())
        weights = [
            nn.Parameter(torch.empty(shape, dtype=own.dtype, device="meta"), own.requires_grad)
            for own, shape in shapes.items()
        ]
        self.holder: Any = _WeightHolder(weights)
        on_cpu = offload or mesh.device_type == "cpu"
        policy = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if offload else OffloadPolicy()
        fully_shard(self.holder, mesh=mesh, reshard_after_forward=True, offload_policy=policy)
        # So none is prefetched: one that no backward pass reached would keep those weights for the next step.
        self.holder.set_modules_to_backward_prefetch([self.holder])  # type: ignore[operator]
        self.holder.to_empty(device="cpu" if on_cpu else mesh.device_type)
        self._shards: list[Any] = list(self.holder.parameters())
        overrides.wrap(module, self._call)

    @staticmethod
    def share_buffers(shards: list["ShardedModule"]) -> None:
        """Makes them share FSDP2's buffers. Otherwise each keeps its whole gradient until the backward pass ends."""
        share_comm_ctx([shard.holder for shard in shards])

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
        self.restore_parameters()
        found = []
        for own, shard in zip(self._own, self._shards, strict=True):
            if shard.grad is not None:
                gradient, shard.grad = shard.grad.to_local(), None
                found.append((own, gradient.mul_(self._replicas) if self._replicas > 1 else gradient))
        return found

    def clear_gradients(self) -> None:
        """Drops the gradients that FSDP2 has accumulated."""
        for shard in self._shards:
            shard.grad = None

    @property
    def padded(self) -> list[Tensor]:
        """The parameters that get a gradient of zeros when they are not used."""
        return self._own if self._may_skip else []

    def restore_parameters(self) -> None:
        """The module shows its own parameters again."""
        self._substitutes.undo()

    def _call(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._barrier()
        for own, shard in zip(self._own, self._shards, strict=True):
            if shard.requires_grad != own.requires_grad:
                shard.requires_grad_(own.requires_grad)
        outputs = through(
            lambda run, *tensors: self.holder(partial(self._run, run), *tensors), forward, *args, **kwargs
        )
        for leaf in leaves(outputs):
            if not isinstance(leaf, Tensor) and any(
                getattr(v, "grad_fn", 0) for v in getattr(leaf, "__dict__", {}).values()
            ):
                raise UsageError(
                    f"A sharded module returns a {type(leaf).__name__}, in which FSDP2 cannot follow the tensors. "
                    "Name the layers inside that module as `shard` instead."
                )
        return outputs

    def _run(self, run: Callable[..., tuple[Tensor, ...]], weights: list[Tensor], *tensors: Tensor) -> Any:
        def before_backward(_: Tensor) -> None:
            if torch.is_grad_enabled():
                raise UsageError("FSDP2 takes no second derivative, as a gradient penalty needs. Use `split` instead.")
            self._substitute(weights)  # Layers inside may be computed again.

        self._substitute(weights)
        try:
            outputs = list(run(*tensors))
        finally:
            self.restore_parameters()
        for number, output in enumerate(outputs):
            if not (output.requires_grad and torch.is_grad_enabled()):
                continue
            if self._may_skip:  # Replicas sum their gradients as one tensor, so all need one for every weight.
                output = output + torch.stack([weight.flatten()[:0].sum() for weight in weights]).sum().to(output.dtype)
            else:  # A change in place would take FSDP2's hook off a view.
                output = output.clone()
            output.register_hook(before_backward)
            outputs[number] = output
        return tuple(outputs)

    def _substitute(self, weights: list[Tensor]) -> None:
        self._substitutes.undo()
        for owner, attribute, number in self._sites:
            self._substitutes.set(owner, attribute, weights[number])
