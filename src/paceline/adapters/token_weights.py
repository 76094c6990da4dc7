"""Finds how many labels a Hugging Face model's own loss is a mean over, since the frameworks pass on only the loss."""

from typing import Any

import torch
from torch import Tensor, nn

from paceline.step.padded_labels import takes_labels

_IGNORED = -100
_CAUSAL = ("ForCausalLM", "LMHeadModel")


class TokenWeights:
    """Watches the passes of every such model within `root`, until it is closed."""

    def __init__(self, root: nn.Module) -> None:
        models = (module for module in root.modules() if hasattr(module, "config") and takes_labels(module))
        self._handles = [model.register_forward_hook(self._after_pass, with_kwargs=True) for model in models]
        self._latest: tuple[Tensor, Tensor] | None = None
        """The loss, and the labels that it has predicted."""

    def of(self, loss: Tensor) -> float | None:
        """None unless `loss` is the one that the latest pass returned."""
        latest, self._latest = self._latest, None
        return float((latest[1] != _IGNORED).sum()) if latest and latest[0] is loss else None

    def close(self) -> None:
        """Removes the hooks."""
        for handle in self._handles:
            handle.remove()

    def _after_pass(self, model: Any, _: object, keywords: dict[str, Any], outputs: Any) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        loss = outputs[0] if isinstance(outputs, tuple) else getattr(outputs, "loss", None)
        labels = keywords.get("labels")
        if isinstance(loss, Tensor) and isinstance(labels, Tensor) and keywords.get("num_items_in_batch") is None:
            self._latest = loss, labels[..., 1:] if _shifts_labels(model) else labels


def _shifts_labels(model: Any) -> bool:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    is_causal = getattr(base, "loss_type", "") == _CAUSAL[0] or type(base).__name__.endswith(_CAUSAL)
    return is_causal and not getattr(base.config, "is_encoder_decoder", False)
