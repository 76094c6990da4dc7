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
    def __init__(self, weights: list[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self, run: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
        return run(list(self.weights), *tensors)


class ShardedModule(Uncopyable):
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
        self._holder: Any = _WeightHolder(weights)
        on_cpu = offload or mesh.device_type == "cpu"
        policy = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if offload else OffloadPolicy()
        fully_shard(self._holder, mesh=mesh, reshard_after_forward=True, offload_policy=policy)
        # So none is fetched ahead: one that no backward pass reached would keep those weights for the next step.
        self._holder.set_modules_to_backward_prefetch([self._holder])  # type: ignore[operator]
        self._holder.to_empty(device="cpu" if on_cpu else mesh.device_type)
        self._shards: list[Any] = list(self._holder.parameters())
        new.wrap(module, self._call)

    @staticmethod
    def share_buffers(shards: list["ShardedModule"]) -> None:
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
        """The module shows its own parameters again."""
        self._lent.undo()

    def _call(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._gate()
        for own, shard in zip(self._own, self._shards, strict=True):
            if shard.requires_grad != own.requires_grad:
                shard.requires_grad_(own.requires_grad)
        outputs = through(
            lambda run, *tensors: self._holder(partial(self._run, run), *tensors), forward, *args, **kwargs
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
            self._lend(weights)  # Layers inside may be computed again.

        self._lend(weights)
        try:
            outputs = list(run(*tensors))
        finally:
            self.rest()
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

    def _lend(self, weights: list[Tensor]) -> None:
        self._lent.undo()
        for owner, attribute, number in self._places:
            self._lent.set(owner, attribute, weights[number])
