"""Pairs the tensors of a Transformers or PEFT model with a source's, and refuses a start from the wrong model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from paceline.checkpoint.warm_start.hugging_face import PretrainedFolder
from paceline.checkpoint.warm_start.report import Report, listing
from paceline.checkpoint.warm_start.source import WeightSource
from paceline.errors import MismatchError
from paceline.storage.folder import attempt
from paceline.tensors.adapters import Wrappers
from paceline.tensors.naming import own_name


class PretrainedNames:
    """The other names under which a source may have a model's tensors, for `WarmStart`. A plain model has none."""

    def __init__(self, model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.wrappers = Wrappers(model)
        self._models = dict(_outermost(model, ""))
        """The Transformers models, by the prefix of their tensors' names."""

    def prepare(self, source: WeightSource) -> None:
        """Has a Hugging Face folder offer its tensors as the model's version of Transformers wants them."""
        if isinstance(source, PretrainedFolder) and self._models:
            kind = source.config.get("model_type")
            prefix = max(self._models, key=lambda prefix: self._models[prefix].config.model_type == kind)
            remedy = "Load it with from_pretrained, and save it again with save_original_format=False."
            with attempt(f"convert the tensors of {source.url}", remedy):
                source.convert_for(self._models[prefix], set(self._within(prefix).values()))

    def find(self, source: WeightSource, name: str, sought: str, plain: str) -> str | None:
        """The source's name for a tensor. `sought` is `name` after `rename`, and `plain` that without PEFT's levels."""
        names = [sought]
        if self.wrappers.adapter(name) is None:
            if self.wrappers:  # The source may be a PEFT model too, with adapters on other layers.
                owner, _, attribute = sought.rpartition(".")
                names += [plain, sought.replace(".base_layer.", "."), f"{owner}.base_layer.{attribute}"]
            for prefix, model in self._models.items():
                if name.startswith(prefix) and (base := model.base_model_prefix):
                    names += [plain.removeprefix(f"{base}."), f"{base}.{plain}"]
        return next(filter(None, map(source.find, names)), None)

    def fill_copies(self, found: dict[str, str], ties: Sequence[Sequence[str]]) -> None:
        """Lets each tensor in `modules_to_save` start as its original does, which may be found only through a tie."""
        tied_with = {name: tied for tied in ties for name in tied}
        for name in self._tensors:
            if name not in found and (original := self.wrappers.original(name)) != name:
                held = [found[other] for other in tied_with.get(original, ()) if other in found]
                found |= {name: held[0]} if held else {}

    def check(self, source: WeightSource, report: Report) -> None:
        """Raises where the tensors that stay fresh would make the model another than the pretrained one."""
        for prefix in self._models:
            if isinstance(source, PretrainedFolder) and any(name.startswith(prefix) for name in report.loaded):
                self._check_is_whole(source, prefix, report)
        bases = [name for name in report.loaded if self.wrappers.adapter(name) is None]
        for name in report.missing + report.excluded:
            adapter = self.wrappers.adapter(name)
            if adapter and (cause := adapter.dependence()) and any(base.startswith(adapter.prefix) for base in bases):
                raise MismatchError(
                    f"Cannot warm start the base weights under {name}: with {cause}, PEFT may have computed that "
                    "adapter from the weights that they would replace. Load the base model first, with "
                    "from_pretrained or WarmStart.apply, and call get_peft_model afterwards."
                )

    def _check_is_whole(self, source: PretrainedFolder, prefix: str, report: Report) -> None:
        """Only a new head may be missing, with its pooler."""
        model, names = self._models[prefix], self._within(prefix)
        is_same = type(model).__name__ in (source.config.get("architectures") or ())
        body = "" if is_same or model.base_model is model else f"{model.base_model_prefix}."
        lacking = [
            name
            for name in report.missing
            if isinstance(self._tensors[name], nn.Parameter) and name in names
            if names[name].startswith(body) and "pooler" not in names[name].split(".")
        ]
        if lacking:
            raise MismatchError(
                f"{source.url} lacks {listing(lacking)}, so the model would not be the pretrained one. Build it from "
                "that folder's config.json, or name in `exclude` what is to start fresh."
            )

    def _within(self, prefix: str) -> dict[str, str]:
        """For each base weight of that model, the name that it has in an unwrapped model by itself."""
        start = self.wrappers.plain(prefix)
        bases = (name for name in self._tensors if name.startswith(prefix) and self.wrappers.adapter(name) is None)
        return {name: self.wrappers.plain(name).removeprefix(start) for name in bases}


def _outermost(module: nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    if any(c.__name__ == "PreTrainedModel" and c.__module__.startswith("transformers.") for c in type(module).__mro__):
        yield own_name(prefix), module
    else:
        for name, child in module.named_children():
            yield from _outermost(child, f"{prefix}{name}.")
