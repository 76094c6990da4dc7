"""Runs modules on whole weights that exist only for the moment, as in ZeRO-3 (Rajbhandari et al., 2020).

A call gathers the module's weights, which replace its own parameters until it returns. What autograd saves of them is
replaced by a note, and gathered again if a backward pass gets there. So no worker has to know another's path.
"""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks

from paceline.hybrid.attributes import version_of
from paceline.hybrid.compiled import outside_graphs, untraced
from paceline.hybrid.modules import Overrides, Uncopyable, is_called
from paceline.hybrid.pass_writes import PassWrites
from paceline.hybrid.rendezvous import Rendezvous
from paceline.hybrid.sharded_weights import Parts, ShardedWeights


class Sharding(Uncopyable):
    """Makes whole the weights that are sharded, or only kept on the CPU. `LocalShards` owns it."""

    def __init__(
        self, weights: ShardedWeights, rendezvous: Rendezvous, writes: PassWrites, device: torch.device
    ) -> None:
        self._weights = weights
        self._rendezvous = rendezvous
        self._device = device
        self._writes = writes
        self.wanted: Collection[int] | None = None
        """The parameters whose gradients count. None outside the backward passes of an update."""

    def wrap(self, modules: Collection[nn.Module], indices: dict[nn.Parameter, int], overrides: Overrides) -> None:
        """Makes the modules gather these parameters when called. So do those inside, which may be computed again."""
        for module in dict.fromkeys(inner for outer in modules for inner in outside_graphs(outer)):
            sites = [
                _WeightUse(owner, attribute, parameter, indices[parameter])
                for owner in module.modules()
                for attribute, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
                if parameter in indices
            ]
            if sites and is_called(module):
                overrides.wrap(module, partial(self._writes.around, self._call, sites))

    def whole(self, index: int, piece: Tensor) -> Tensor:
        """One parameter, for code that reads it outside its module's call."""
        gathering = _Gathering(self, self.fetch([index]))
        whole = gathering.attached([piece.requires_grad])[index]
        gathering.release()
        return whole

    def write(self, index: int, change: Callable[[Tensor], Any]) -> None:
        """For a pass that writes a parameter outside its module's call."""
        before = _whole(self._parts([index])[index])
        self._writes.put(index, now := before.clone())
        change(now)
        self._writes.compare(index, [before], now)

    def fetch(self, indices: Collection[int]) -> dict[int, Tensor]:
        """Copies of these parameters, whole and on the device, as the present slice sees them."""
        return self._joined(self._parts(indices))

    def add(self, gradients: dict[int, Tensor]) -> None:
        """Takes the gradients of whole weights to the pieces."""
        if self.wanted is None:
            self._weights.mark_bare(gradients)
            return
        gradients = {index: gradient for index, gradient in gradients.items() if index in self.wanted}
        if sharded := {index: gradient for index, gradient in gradients.items() if index in self._weights.rows}:
            self._rendezvous.add(sharded)
        for index in gradients.keys() - sharded.keys():
            self._weights.accumulate(index, gradients[index])

    def _parts(self, indices: Collection[int]) -> Parts:
        sharded = [index for index in indices if index in self._weights.rows]
        parts = self._rendezvous.fetch(sharded, is_backward=self.wanted is not None) if sharded else {}
        return {i: [part.to(self._device) for part in parts.get(i) or [self._weights.piece(i)]] for i in indices}

    def _joined(self, parts: Parts) -> dict[int, Tensor]:
        wholes = {index: _whole(some) for index, some in parts.items()}
        for index, whole in wholes.items():
            self._writes.put(index, whole)
        return wholes

    def _call(self, sites: list["_WeightUse"], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # An outer module's call may have put something else there already, or `functional_call`.
        sites = [site for site in sites if getattr(site.owner, site.attribute, None) is site.parameter]
        if not sites:
            return forward(*args, **kwargs)
        learns = {site.index: site.parameter.requires_grad for site in sites}
        before = self._parts(learns)
        gathering = _Gathering(self, self._joined(before))
        wholes = gathering.attached(list(learns.values()))
        for site in sites:
            site.swap(site.parameter, wholes[site.index])
        try:
            with gathering.saving_notes():
                outputs = forward(*args, **kwargs)
        finally:
            gathering.release()
            for site in sites:
                site.swap(wholes[site.index], site.parameter)
        for index, whole in wholes.items():
            self._writes.compare(index, before[index], whole)
        return outputs


def _whole(parts: list[Tensor]) -> Tensor:
    """A new tensor. With `out`, autocast leaves it alone."""
    if len(parts) == 1:
        return parts[0].clone()
    return torch.cat(parts, out=parts[0].new_empty(sum(map(len, parts)), *parts[0].shape[1:]))


class _WeightUse(NamedTuple):
    """A module's attribute that holds a sharded parameter."""

    owner: nn.Module
    attribute: str
    parameter: Tensor
    index: int  # type: ignore[assignment]

    def swap(self, old: Tensor, new: Tensor) -> None:
        """It goes where `functional_call` looks, since an attribute would hide what that puts there."""
        parameters: dict[str, Any] = self.owner._parameters  # noqa: SLF001
        if parameters.get(self.attribute) is old:
            parameters[self.attribute] = new
            if isinstance(self.owner, nn.RNNBase) and new is self.parameter:  # It lists its weights until then.
                setattr(self.owner, self.attribute, new)


class _Note(NamedTuple):
    """Stands for a view of a whole weight in what autograd has saved."""

    parameter: int
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


class _Gathering:
    """The whole weights of one call. It lives as long as the call's graph, but has them only while they are in use."""

    def __init__(self, sharding: Sharding, wholes: dict[int, Tensor]) -> None:
        self.sharding = sharding
        self.indices = list(wholes)
        self.wholes = wholes
        self._at = {whole.data_ptr(): index for index, whole in self.wholes.items() if whole.numel()}
        self._noted = set[int]()

    def attached(self, learns: list[bool]) -> dict[int, Tensor]:
        """The weights, such that the gradients of those that learn go to the pieces."""
        wholes = _AfterModule.apply(torch.empty(0, requires_grad=any(learns)), self, learns)
        return dict(zip(self.indices, wholes, strict=True))

    def release(self) -> None:
        """Lets go of the weights, until a backward pass needs them."""
        self.wholes, self._at = {}, {}

    def saving_notes(self) -> AbstractContextManager[Any]:
        """Around the call. Hooks that are there already, as under checkpointing, keep the say on what is saved."""
        if not torch.is_grad_enabled():
            return nullcontext()
        try:
            with disable_saved_tensors_hooks("It raises if there are any."):
                return saved_tensors_hooks(self._pack, self._unpack)
        except RuntimeError:
            return nullcontext()

    @untraced
    def _pack(self, tensor: Tensor) -> Any:
        if type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested:
            index = self._at.get(tensor.untyped_storage().data_ptr())
            if index is not None and tensor.dtype == self.wholes[index].dtype:
                self._noted.add(index)
                return _Note(index, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
        return tensor.detach(), version_of(tensor)

    @untraced
    def _unpack(self, saved: Any) -> Tensor:
        if isinstance(saved, _Note):
            self.wholes = self.wholes or self.sharding.fetch(self._noted)
            return self.wholes[saved.parameter].as_strided(saved.size, saved.stride, saved.offset)
        tensor: Tensor = saved[0]
        if version_of(tensor) != saved[1]:  # Autograd leaves this check to the hooks.
            raise RuntimeError(
                f"A tensor of shape {list(tensor.shape)} that a sharded module needs for its gradient has been "
                "modified by an inplace operation. Change a copy of it instead."
            )
        return tensor


class _AfterModule(torch.autograd.Function):
    """Is older than all that uses the weights, so its backward pass comes right after the module's."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, gathering: _Gathering, learns: list[bool]) -> tuple[Tensor, ...]:
        context.gathering = gathering
        context.set_materialize_grads(False)
        wholes = tuple(whole.detach() for whole in gathering.wholes.values())
        context.mark_non_differentiable(*(whole for whole, learn in zip(wholes, learns, strict=True) if not learn))
        return wholes

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[None, None, None]:
        gathering = context.gathering
        gathering.release()
        pairs = zip(gathering.indices, gradients, strict=True)
        gathering.sharding.add({index: each.detach().to_dense() for index, each in pairs if each is not None})
        return None, None, None
