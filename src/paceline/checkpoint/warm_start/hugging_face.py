"""Opens a folder that `save_pretrained` wrote, and finds its tensors under the names that a model has today."""

import copy
import json
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from paceline.checkpoint.dense_file import write_file
from paceline.checkpoint.warm_start.source import WeightSource
from paceline.errors import CheckpointError
from paceline.storage.folder import Folder
from paceline.tensors import tree
from paceline.tensors.naming import own_name
from paceline.tensors.tables.rows import Rows

INDEX = ".index.json"
_MODELS = ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin")


@dataclass
class PretrainedFolder(WeightSource):
    """The weights in all files of a Hugging Face folder."""

    config: dict[str, Any] = field(default_factory=dict)
    """Its `config.json`, if it has one."""
    aliases: dict[str, str] = field(default_factory=dict)
    """For a name in the model, the older one that the folder has."""

    def find(self, name: str) -> str | None:
        return self.aliases.get(name) or super().find(name)

    def convert_for(self, model: Any, names: Collection[str]) -> None:
        """Renames, joins and splits tensors as `from_pretrained` would for `model`, whose tensors have `names`."""
        try:
            from transformers import conversion_mapping
            from transformers import core_model_loading as loading
        except ImportError:  # Before version 5 a folder has the model's own names.
            return
        rules = conversion_mapping.get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        known, pending, keys = dict.fromkeys(names, True), dict[str, Any](), dict(self.keys)
        for key in sorted(self.keys, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, known)
            if name in known and pattern is None:
                self.aliases[name] = key
            elif name in known and pattern is not None:
                if name not in pending:
                    pending[name] = copy.deepcopy(by_pattern[pattern])
                pending[name].add_tensor(name, key, pattern, partial(self.read, key))
                del keys[key]
        converted: dict[str, Tensor] = {}
        for name, converter in pending.items():
            converted |= _mapped(converter.convert(name, model=model, config=model.config))
        stored = self.get
        self.keys = keys | {name: name for name in converted}
        self.get = lambda key: converted[key] if key in converted else stored(key)


def entry_file(entries: Collection[str]) -> str | None:
    """The file of weights, or the index of several, that `from_pretrained` would take among a folder's entries."""
    return next((name for model in _MODELS for name in (model, model + INDEX) if name in entries), None)


def open_folder(folder: Folder, entry: str, open_file: Callable[[str], WeightSource]) -> PretrainedFolder:
    """`entry` is the folder's file of weights or its index. `open_file` opens one file by its name."""
    config = json.loads(folder.read("config.json") or "{}")
    if config.get("quantization_config"):
        raise CheckpointError(
            f"{folder.url} holds a quantized model, whose tensors are not its weights as they stand. "
            "Load it with from_pretrained in place of a warm start, or use the model's unquantized folder."
        )
    if entry.endswith(INDEX):
        holders = _indexed(folder, entry, open_file)
    else:
        only = open_file(entry)
        holders = dict.fromkeys(only.keys, only)

    def get(name: str, in_pieces: bool = False) -> Tensor | Rows:
        return holders[name].read(name, in_pieces)

    keys = {name: name for name in holders}
    return PretrainedFolder(folder.url, keys, get, get_in_pieces=partial(get, in_pieces=True), config=config)


def _indexed(folder: Folder, index: str, open_file: Callable[[str], WeightSource]) -> dict[str, WeightSource]:
    """For each tensor that the index lists, the open file that has it."""
    remedy = "Download or save the model again."
    weight_map = json.loads(folder.read(index) or "{}").get("weight_map")
    if not isinstance(weight_map, dict):
        raise CheckpointError(f"{folder.url}/{index} has no weight_map. {remedy}")
    names = sorted(set(weight_map.values()))
    present = folder.entries()
    if absent := [name for name in names if name not in present]:
        raise CheckpointError(f"{folder.url} lacks {absent[0]}, which its {index} lists. {remedy}")
    files = {name: open_file(name) for name in names}
    holders = {}
    for key, name in weight_map.items():
        if own_name(key) not in files[name].keys:
            raise CheckpointError(f"{files[name].url} lacks {key}, which {index} says that it has. {remedy}")
        holders[own_name(key)] = files[name]
    return holders


def _mapped(results: dict[str, Any]) -> dict[str, Tensor]:
    """A converter's results, moved to a temporary file: together they may be larger than memory."""
    tensors = {name: tree.packed(value[0] if isinstance(value, list) else value) for name, value in results.items()}
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "converted")
        write_file(tensors, path)
        return load_file(path)
