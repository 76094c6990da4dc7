"""Runs one stage of an unchanged model, and the schedule in which stages take their micro-batches.

Every stage runs the model's own forward pass. A block of an earlier stage is not computed: it gives
what that stage sent, or blanks where only the shape is used, and has the side effects that it had there. The
pass ends at the next stage's first block.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paceline.collective.subgroups import SendGroup
from paceline.data import batch
from paceline.data.nesting import map_leaves
from paceline.errors import UsageError
from paceline.hybrid.attributes import roots_of
from paceline.hybrid.columns import gathered
from paceline.hybrid.cuts import Cuts
from paceline.hybrid.meta_init import blank
from paceline.hybrid.modules import Named, Overrides, Uncopyable, has_weights
from paceline.hybrid.rendezvous import Rendezvous
from paceline.hybrid.side_effects import Effects, SideEffects
from paceline.hybrid.wire import ShapeOnly, shapes_only
from paceline.hybrid.world import Sending, World, finish


def schedule(kind: str, later_stages: int, count: int) -> Iterator[tuple[bool, int]]:
    """A stage's passes in order: whether each is a forward pass, and its micro-batch.

    GPipe (Huang et al., 2019) does all forward passes first. 1F1B (Narayanan et al., 2021) takes as long, and keeps
    the activations of no more micro-batches than there are stages left.
    """
    warmup = count if kind == "gpipe" else min(count, later_stages)
    for tick in range(count + warmup):
        if tick < count:
            yield True, tick
        if tick >= warmup:
            yield False, tick - warmup


@dataclass
class StagePass:
    """What a stage keeps of one micro-batch between its forward and its backward pass."""

    outputs: list[Any] = field(default_factory=list)
    """Of each block call so far; only the shapes where no later stage needs the values."""
    effects: list[Effects] = field(default_factory=list)
    calls: int = 0
    received: list[Tensor] = field(default_factory=list)
    sent: list[Tensor] = field(default_factory=list)
    sending: Sending = field(default_factory=list)


class _EndOfStage(Exception):
    """Ends the model's `forward` once this stage's last block has run."""


class Stage(Uncopyable):
    """This worker's stage of a pipeline. It wraps every block of the model, and the runner calls it for each pass."""

    def __init__(
        self, world: World, ranks: tuple[int, ...], cuts: Cuts, blocks: Named, rendezvous: Rendezvous,
        side_effects: SideEffects, overrides: Overrides,
    ) -> None:  # fmt: skip
        self.ranks = ranks
        self.number = ranks.index(world.rank)
        self.is_last = self.number == len(ranks) - 1
        self._world = world
        self._cuts = cuts
        self._rendezvous = rendezvous
        self._side_effects = side_effects
        self._own = cuts.calls_of(self.number)
        # On NCCL a send holds up a later receive in the same group.
        self._forward_group = SendGroup(ranks, "forward")
        self._backward_group = SendGroup(ranks, "backward")
        self._pass: StagePass | None = None
        self._is_training = self._is_inside = False
        self._returning: Sending = []
        for name, module in blocks.items():
            overrides.wrap(module, partial(self._call, name, module, has_weights(module)))

    def connect(self) -> None:
        """All stages of the pipeline call it, each time that they have new process groups."""
        self._returning = []
        self._world.groups.open(self._forward_group)
        self._world.groups.open(self._backward_group)

    def forward(self, run: Callable[[], Any]) -> tuple[StagePass, Any]:
        """Runs this stage's part of `run`. Gives the pass for `backward`, and on the last stage the model's outputs."""
        work = StagePass()
        result = None
        if self.number:
            message = self._world.receive(self.ranks[self.number - 1], self._forward_group)
            work.outputs, work.effects = map(list, message)
            work.received = [tensor for tensor in batch.tensors(message) if tensor.requires_grad]
        try:
            result = self._run(run, work, training=True)
            if not self.is_last or work.calls < len(self._cuts.calls):
                raise self._order_error("ended", work.calls)
        except _EndOfStage:
            needed = self._cuts.crossing[self.number + 1]
            outputs = tuple(value if call in needed else shapes_only(value) for call, value in enumerate(work.outputs))
            message = outputs, tuple(work.effects)
            work.sent = [tensor for tensor in batch.tensors(message) if tensor.requires_grad]
            work.sending = self._world.start_send(message, self.ranks[self.number + 1], self._forward_group)
        work.outputs, work.effects = [], []
        return work, result

    def backward(self, work: StagePass) -> None:
        """Backpropagates from the next stage to the previous one. The last stage calls it after the loss's backward."""
        if not self.is_last:
            gradients = self._world.receive(self.ranks[self.number + 1], self._backward_group)
            finish(work.sending)
            pairs = [(t, g.to(t.device)) for t, g in zip(work.sent, gradients, strict=True) if g is not None]
            if pairs:
                torch.autograd.backward(*zip(*pairs, strict=True))
        if self.number:
            gradients = tuple(tensor.grad for tensor in work.received)
            self._returning += self._world.start_send(gradients, self.ranks[self.number - 1], self._backward_group)

    def drain(self) -> None:
        """Waits until all gradients have been sent to the previous stage."""
        finish(self._returning)
        self._returning = []

    def infer(self, run: Callable[[], Any]) -> Any:
        """Runs `run` without training. All stages get every block's output, so any code may call the blocks."""
        return self._run(run, StagePass(), training=False)

    def _run(self, run: Callable[[], Any], work: StagePass, training: bool) -> Any:
        self._pass = work
        self._is_training = training
        try:
            return run()
        finally:
            self._pass = None
            self._is_inside = False

    def _call(
        self, name: str, module: nn.Module, has_weights: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        work = self._pass
        if self._is_inside:
            return forward(*args, **kwargs)
        if work is None:
            raise UsageError(
                f"{name} is one block of a pipeline, and was called outside the model's forward pass. Use `step`, or "
                "`evaluate` and `predict` with an `fn`; in place of the model's own checkpointing, use `recompute`."
            )

        def compute() -> Any:
            self._is_inside = True
            outputs = forward(*args, **kwargs)
            self._is_inside = False
            return outputs

        roots = roots_of(module, args, kwargs)
        if self._is_training:
            outputs = self._in_training(name, roots, work, compute)
        elif has_weights:
            outputs = self._in_inference(name, roots, compute)
        else:
            outputs = compute()
        work.calls += 1
        return outputs

    def _in_training(self, name: str, roots: list[Any], work: StagePass, compute: Callable[[], Any]) -> Any:
        number = work.calls
        if self._cuts.calls[number : number + 1] != [name]:
            raise self._order_error(f"called {name}", number)
        if number >= self._own.stop:
            raise _EndOfStage
        if number < self._own.start:
            self._side_effects.replay(roots, map_leaves(self._copied, work.effects[number]))
        elif self.is_last:
            return compute()
        else:
            outputs, effects = self._side_effects.record(name, roots, compute, is_training=True)
            work.effects.append(effects)
            if number not in self._cuts.crossing[self.number + 1]:
                work.outputs.append(shapes_only(outputs))
                return outputs
            work.outputs.append(gathered(outputs))
        return map_leaves(self._copied, work.outputs[number])

    def _in_inference(self, name: str, roots: list[Any], compute: Callable[[], Any]) -> Any:
        source = self.ranks[self._cuts.block_stages[name]]
        is_source = source == self._world.rank
        own = gathered(self._side_effects.record(name, roots, compute, is_training=False)) if is_source else None
        self._rendezvous.pause()
        outputs, effects = self._world.broadcast(own, source, self.ranks)
        if not is_source:
            self._side_effects.replay(roots, map_leaves(self._copied, effects))
        return batch.to_device(outputs, self._world.device, torch.float32)

    def _copied(self, leaf: Any) -> Any:
        """The code between the blocks runs on every stage, and may change its tensors in place."""
        if isinstance(leaf, ShapeOnly):
            return blank(leaf.shape, leaf.dtype, self._world.device).clone()
        return leaf.to(self._world.device, copy=True) if isinstance(leaf, Tensor) else leaf

    def _order_error(self, what: str, number: int) -> UsageError:
        expected = f"called {self._cuts.calls[number]}" if number < len(self._cuts.calls) else "ended"
        return UsageError(
            f"The forward pass {what} where that of the first batch {expected}. A pipeline needs the same blocks in "
            "the same order at every step. Move the choice inside one block."
        )
