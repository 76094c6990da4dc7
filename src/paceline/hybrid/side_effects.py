"""Takes to the other stages what a block leaves behind besides its output, such as a router's extra loss."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline.data import batch
from paceline.data.nesting import map_leaves
from paceline.hybrid import draws
from paceline.hybrid.attributes import SET, WRITE, Attributes, Change, Path, apply, keeping_attributes, roots_of
from paceline.hybrid.columns import Columns, gathered
from paceline.hybrid.cuts import Cuts
from paceline.hybrid.draws import Draws
from paceline.hybrid.modules import Overrides, Uncopyable
from paceline.hybrid.wire import shapes_only

_SMALL = 4096
"""Elements. So many are sent even if the first batch gave no sign that they are needed."""


class Effects(NamedTuple):
    """Of one call of a block, or of a whole pass."""

    changes: tuple[Any, ...] = ()
    """To its attributes, and to the lists and dicts that it was given."""
    draws: Draws = ()
    """The generators' state after it, so that the next block draws what it would in one process."""
    hooked: tuple[Any, ...] = ()
    """The calls inside it whose forward hooks keep something: a module's name, its arguments' shapes, its output."""


class SideEffects(Uncopyable):
    """Records the effects of the blocks that a stage runs, and replays those of the others. `Stage` calls it."""

    def __init__(self, model: nn.Module, device: torch.device, cuts: Cuts, overrides: Overrides) -> None:
        self._model = model
        self._device = device
        self._read_later = cuts.read_later
        self._hooked: list[Any] | None = None
        self._places: dict[str, set[tuple[Path, Any]]] = defaultdict(set)
        """Where each block has ever put a tensor. A None there may replace one on another worker."""
        for name in cuts.hooked:
            overrides.wrap(model.get_submodule(name), partial(self._note, name))

    def record(self, name: str, roots: list[Any], compute: Callable[[], Any], is_training: bool) -> tuple[Any, Effects]:
        """Runs a block, and gives its output and its effects."""
        before, first_draws = Attributes(roots), draws.current(self._device)
        self._hooked = hooked = list[Any]()
        try:
            outputs = compute()
        finally:
            self._hooked = None
        changes = [change for change in before.changes(self._places[name]) if change.is_data]
        self._places[name] |= {(change.path, change.key) for change in changes if change.tensors}
        if is_training and name not in self._read_later and not _is_small(changes):
            # Such as attention maps. Those that could be part of a loss become blanks, so that no old value is.
            changes = [
                change if _is_small([change]) else change._replace(value=shapes_only(change.value))
                for change in changes
                if change.has_graph
            ]
        last_draws = draws.current(self._device)
        return outputs, Effects(tuple(map(_copy, changes)), last_draws * (last_draws != first_draws), tuple(hooked))

    def replay(self, roots: list[Any], effects: Effects) -> None:
        """Does here what the block has done on its own stage."""
        changes, last_draws, hooked = effects
        for name, args, kwargs, outputs in hooked:
            module, stub = self._model.get_submodule(name), Overrides()
            stub.replace(module, partial(lambda given, /, *_, **__: given, outputs))
            try:
                with keeping_attributes(roots):  # What a hook leaves there is among the changes.
                    module(*args, **kwargs)
            finally:
                stub.undo()
        apply(roots, changes)
        draws.load(last_draws, self._device)

    def _note(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outputs = forward(*args, **kwargs)
        if self._hooked is not None:
            self._hooked.append((name, shapes_only(args), shapes_only(kwargs), _copy(outputs)))
        return outputs


class Leftovers:
    """Keeps the passes of one operation from seeing what each other left in a pipeline's attributes and generators.

    Afterwards `show` gives a worker's script what its own last pass left, as if that had run here alone.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        self._device = device
        self.of: dict[int | None, Effects] = {}
        """By the worker that brought the pass."""

    @contextmanager
    def apart(self, owner: int | None, first_draws: Draws, is_training: bool) -> Iterator[None]:
        """Around a forward pass, and in training its loss. There, counters and caches go on from pass to pass."""
        before = Attributes(roots_of(self._model))
        try:
            with draws.drawing_from(first_draws or draws.derived((), 0, self._device), self._device):
                yield
                last_draws = draws.current(self._device)
        except BaseException:
            before.undo(before.about_tensors(before.changes()))
            raise
        changes = [change for change in before.about_tensors(before.changes()) if change.has_graph or not is_training]
        kept = [_copy(change._replace(kind=SET)) if change.kind == WRITE else change for change in changes]
        if is_training:
            kept = [batch.detach(change) for change in kept if change.is_data and _is_small([change])]
        self.of[owner] = Effects(tuple(kept), last_draws)
        before.undo(changes)

    def show(self, effects: Effects) -> None:
        """Takes one of `of`, from this worker or from the last stage."""
        changes, last_draws, _ = effects
        apply(roots_of(self._model), changes)
        draws.load(last_draws, self._device)


def _is_small(changes: list[Change]) -> bool:
    """Split outputs never are: gathering them takes all peers, whose batches may have other sizes."""
    tensors = [tensor for change in changes for tensor in change.tensors]
    return not any(isinstance(tensor, Columns) for tensor in tensors) and sum(t.numel() for t in tensors) <= _SMALL


def _copy(value: Any) -> Any:
    """Later code may change the tensors in place."""
    return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, gathered(value))
