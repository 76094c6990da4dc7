"""`WarmStart`: pairs a model's tensors with a source's, checks every pair, and only then copies."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from paceline.checkpoint.lazy_tensor import LazyTensor
from paceline.checkpoint.warm_start import options
from paceline.checkpoint.warm_start.fitting import KERNEL_LAYERS, fitted, from_kernel, permuted
from paceline.checkpoint.warm_start.formats import opened
from paceline.checkpoint.warm_start.options import Pattern, Patterns, matches
from paceline.checkpoint.warm_start.pretrained import PretrainedNames
from paceline.checkpoint.warm_start.report import Report, listing
from paceline.checkpoint.warm_start.source import StandsFor, WeightSource
from paceline.checkpoint.warm_start.tables import are_equal, for_table, for_tensor
from paceline.errors import MismatchError, UsageError
from paceline.storage.folder import Folder, Location, attempt
from paceline.tensors import tree
from paceline.tensors.naming import own_name, survey
from paceline.tensors.tables.rows import Rows
from paceline.tensors.tables.table import Table


class WarmStart:
    """Weights for a new run to start from. The step, the optimizer and the position in the data start afresh.

    `path` is a Paceline run or checkpoint, a Hugging Face folder, a safetensors file, a PyTorch state dict, a Keras
    file or a TensorFlow checkpoint. All patterns and keys are about the names of the model that is being loaded.

    Args:
        include, exclude: A regular expression or several, each for a whole name of a tensor or a module.
        rename: From a prefix of the model's names to the prefix that the source has in its place.
        rows: From a tensor's name to the source's row for each of its rows. -1 keeps the fresh row.
        transpose: Patterns of tensors that the source holds as [*window, in, out], or a dict from patterns
            to orders of axes. True means the weights of all linear and convolution layers, which is the
            default for a TensorFlow checkpoint. False means none.
        checkpoint: Which of a run's checkpoints: "latest", "best" or a step.
    """

    def __init__(
        self,
        path: Location,
        *,
        include: Patterns = ".*",
        exclude: Patterns | None = None,
        rename: Mapping[str, str] | None = None,
        rows: Mapping[str, Any] | None = None,
        transpose: bool | Patterns | Mapping[Pattern, Sequence[int]] | None = None,
        checkpoint: str | int = "latest",
    ) -> None:
        self.path = Folder.at(path).url
        self._checkpoint = checkpoint
        self._include = options.patterns("include", ".*" if include is None else include)
        self._exclude = options.patterns("exclude", exclude)
        self._rename = options.renames(rename)
        self._rows = options.row_maps(rows)
        self._orders = options.orders(transpose)
        self._all_kernels = transpose if isinstance(transpose, bool) else None
        if not self._include:
            raise UsageError("WarmStart's include is empty, so nothing would be loaded. Give a pattern, or omit it.")

    def __repr__(self) -> str:
        return f"WarmStart({self.path!r})"

    def apply(self, model: nn.Module) -> Report:
        """Loads the weights in place and prints what it did. If it raises, the model is as it was."""
        if not isinstance(model, nn.Module):
            raise UsageError(f"WarmStart loads into a torch.nn.Module, not a {type(model).__name__}. Pass the model.")
        tensors = _tensors(model)
        tables = {id(module.weight): module for module in model.modules() if isinstance(module, Table)}
        wanted = self._wanted(tensors)
        renames = {name: new for new in sorted(self._rename, key=len) for name in options.under(new, tensors)}
        old_names = {name: name for name in tensors}
        old_names |= {name: options.renamed(name, new, self._rename[new]) for name, new in renames.items()}
        pretrained, ties = PretrainedNames(model, tensors), _ties(tensors)

        with opened(self.path, self._checkpoint, bool(tables)) as source:
            report = Report(source.url)
            if isinstance(model, StandsFor):
                old_names |= {name: old for name, old in model.names_in(source).items() if name not in renames}
            pretrained.prepare(source)
            found = self._find(source, pretrained, old_names, renames)
            pretrained.fill_copies(found, ties)
            groups = []
            for tied in ties:
                if wanted.isdisjoint(tied):
                    report.excluded += tied
                elif held := [name for name in tied if name in found]:
                    # A file may hold a tied tensor under only one name, which need not be a wanted one.
                    through = [name for name in held if name in wanted] or held[:1]
                    groups.append((tied, through))
                    report.loaded |= {name: found[name if name in through else through[0]] for name in tied}
                else:
                    report.missing += tied
            self._check_all_is_used(report, source, renames, {n: old_names[n] for n in tensors if n in wanted})
            pretrained.check(source, report)

            layers = {own_name(f"{path}.weight").lstrip("."): layer for path, layer in _kernel_layers(model)}
            values: list[tuple[Tensor | Table, Any]] = []
            for tied, through in groups:
                # A linear layer that is tied to an embedding has the embedding's layout.
                layer = layers[tied[0]] if all(name in layers for name in tied) else None
                target: Tensor | Table = tables.get(id(tensors[tied[0]]), tensors[tied[0]])
                first, *others = (self._value(source, name, tied, target, layer, report) for name in through)
                for name, other in zip(through[1:], others, strict=True):
                    if not are_equal(first, other):
                        raise MismatchError(
                            f"The model ties {through[0]} to {name}, but {source.url} has different values for "
                            "them. Exclude the one whose values you do not want."
                        )
                values.append((target, first))
            with torch.no_grad():
                for target, value in values:
                    if isinstance(target, Table):
                        target.adopt(value)
                    elif _is_blank(target):
                        target.data = value
                    else:
                        target.copy_(value)
            used = set(report.loaded.values())
            report.unused = [name for name in source.keys if name not in used]
        print(report, flush=True)
        return report

    def _find(
        self,
        source: WeightSource,
        pretrained: PretrainedNames,
        old_names: Mapping[str, str],
        renames: Mapping[str, str],
    ) -> dict[str, str]:
        """The source's name for each of the model's tensors that it has."""
        found = {}
        for name, sought in old_names.items():
            plain = pretrained.wrappers.plain(name)
            if (new := renames.get(name)) is not None:
                plain = options.renamed(plain, pretrained.wrappers.plain(new), self._rename[new])
            if (old := pretrained.find(source, name, sought, plain)) is not None:
                found[name] = old
        return found

    def _wanted(self, tensors: Mapping[str, Tensor]) -> set[str]:
        for option, patterns in (("include", self._include), ("exclude", self._exclude)):
            for pattern in patterns:
                if not any(matches(pattern, name) for name in tensors):
                    raise MismatchError(
                        f"WarmStart's {option} has '{pattern.pattern}', which matches nothing in the model. Use a "
                        f"pattern for the whole name of a tensor or a module. The model has {listing(tensors)}."
                    )
        wanted = {name for name in tensors if _any(self._include, name) and not _any(self._exclude, name)}
        if not wanted:
            raise MismatchError("WarmStart's exclude leaves out all that its include matches. Narrow the exclude.")
        return wanted

    def _check_all_is_used(
        self, report: Report, source: WeightSource, renames: Mapping[str, str], sought: Mapping[str, str]
    ) -> None:
        """An argument that has no effect is a mistake, which would leave weights fresh or wrongly laid out."""
        loaded = report.loaded
        effective = {renames.get(name) for name in loaded}
        for new, old in self._rename.items():
            if new not in effective:
                raise MismatchError(
                    f"WarmStart's rename of {new!r} to {old!r} loads nothing. It maps a prefix of the model's names "
                    f"to one of the source's. The model wants {listing(sought)}; {source.url} has "
                    f"{listing(source.keys)}."
                )
        for pattern in self._include:
            lacking = [old for name, old in sought.items() if matches(pattern, name)]
            if lacking and not _any_name(pattern, loaded):
                raise MismatchError(
                    f"Nothing that WarmStart's include '{pattern.pattern}' matches is in {source.url}. It looked for "
                    f"{listing(lacking)}; the source has {listing(source.keys)}. {_advice(lacking, source)}"
                )
        idle = [f"rows has {name!r}" for name in self._rows if name not in loaded]
        idle += [f"transpose has '{pattern.pattern}'" for pattern in self._orders if not _any_name(pattern, loaded)]
        if idle:
            raise MismatchError(
                f"WarmStart's {idle[0]}, which is none of the tensors that it loads. "
                f"Use the model's names for them: {listing(loaded)}."
            )

    def _value(
        self,
        source: WeightSource,
        name: str,
        tied: list[str],
        fresh: Tensor | Table,
        layer: nn.Module | None,
        report: Report,
    ) -> Tensor | Rows:
        old_name = report.loaded[name]
        what = name if old_name == name else f"{name} from {old_name}"
        if isinstance(fresh, Tensor) and not _has_values(fresh):
            raise UsageError(
                f"Cannot warm start {name}: it has no dense values yet. Initialize the model, or run it once, first. "
                "For a model on the meta device, give `warm_start` to a Session with the strategy Hybrid."
            )
        orders = [order for pattern, order in self._orders.items() if _any_name(pattern, tied)]
        with attempt(f"read {old_name} from {source.url}", "Restore the file from a copy."):
            old = source.read(old_name, in_pieces=isinstance(fresh, Table) and not orders)
            if isinstance(old, LazyTensor):
                old = old.mapped() if isinstance(fresh, Tensor) and _is_blank(fresh) else old.read()

        shape, notes = old.shape, []
        all_kernels = source.has_kernels if self._all_kernels is None else self._all_kernels
        if isinstance(old, Rows):
            if orders:
                raise MismatchError(f"Cannot warm start {what}: a table cannot be transposed. Narrow `transpose`.")
        elif orders and orders[0] is not None:
            old = permuted(old, orders[0], what)
            notes += ["transposed"] * (orders[0] != tuple(range(len(shape))))
        elif len(shape) > 1 and (orders or (all_kernels and layer is not None)):
            old = from_kernel(old, layer)
            notes.append("transposed")

        maps = [self._rows[other] for other in tied if other in self._rows]
        rows = maps[0] if maps else None
        if not all(torch.equal(maps[0], other) for other in maps):
            raise UsageError(f"WarmStart's rows differ for {listing(tied)}, which are tied. Give rows for one of them.")
        value: Tensor | Rows
        if isinstance(fresh, Table):
            value = for_table(old, fresh, rows, what)
            notes += [f"resized from {len(old)} rows"] * (rows is None and len(old) != len(value))
        elif isinstance(old, Rows):
            value = for_tensor(old, fresh, rows, what)
        else:
            value = fitted(old, fresh, rows, what, is_transposed=bool(notes))
        if rows is not None:
            notes.append(f"{int((rows >= 0).sum())} of {len(rows)} rows")
        if notes:
            report.notes |= dict.fromkeys(tied, ", ".join(notes))
        return value


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    """The model's parameters and persistent buffers themselves, in the order of its state dict."""
    found = survey(model)
    own = {each.name: each.tensor for each in found.parameters + found.buffers}
    return {name: own[name] for name in map(own_name, model.state_dict(keep_vars=True)) if name in own}


def _is_blank(tensor: Tensor) -> bool:
    """Under Hybrid it has no memory yet."""
    return tensor.numel() > 1 and not any(tensor.stride())


def _has_values(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and not tensor.is_meta and tensor.layout == torch.strided


def _ties(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    groups: dict[Hashable, list[str]] = {}
    for name, tensor in tensors.items():
        groups.setdefault(tree.identity(tensor) if _has_values(tensor) else id(tensor), []).append(name)
    return list(groups.values())


def _kernel_layers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(path, m) for path, m in model.named_modules(remove_duplicate=False) if isinstance(m, KERNEL_LAYERS)]


def _any(patterns: list[re.Pattern[str]], name: str) -> bool:
    return any(matches(pattern, name) for pattern in patterns)


def _any_name(pattern: re.Pattern[str], names: Sequence[str] | Mapping[str, str]) -> bool:
    return any(matches(pattern, name) for name in names)


def _advice(lacking: list[str], source: WeightSource) -> str:
    """Names the prefix that a wrapper or a training script's dict put before the source's names."""
    prefixes = Counter(key.removesuffix(name) for name in lacking for key in source.keys if key.endswith(f".{name}"))
    if prefixes:
        return f"Try rename={{'': {prefixes.most_common(1)[0][0]!r}}}."
    return "Map the model's prefixes to the source's with `rename`."
