"""Runs one stage of an unchanged model, and the schedule in which stages take their micro-batches.

Every stage runs the model's own forward pass. A block of an earlier stage is not computed: it gives
what that stage sent, or blanks where only the shape is used. The pass ends at the next stage's first block.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paceline.data import batch
from paceline.data.nesting import map_leaves
from paceline.errors import UsageError
from paceline.hybrid.columns import gathered
from paceline.hybrid.cuts import Cuts
from paceline.hybrid.meta_init import blank
from paceline.hybrid.modules import Named, Overrides, Uncopyable, has_weights
from paceline.hybrid.wire import Hollow
from paceline.hybrid.world import Sending, World, finish


def schedule(kind: str, later_stages: int, count: int) -> Iterator[tuple[bool, int]]:
    """Whether each turn is a forward pass, and its micro-batch.

    GPipe (Huang et al., 2019) does all forward passes first. 1F1B (Narayanan et al., 2021) takes as
    long, and keeps the activations of no more micro-batches than there are stages left.
    """
    ahead = count if kind == "gpipe" else min(count, later_stages)
    for turn in range(count + ahead):
        if turn < count:
            yield True, turn
        if turn >= ahead:
            yield False, turn - ahead


@dataclass
class StagePass:
    seed: int
    outputs: list[Any] = field(default_factory=list)
    """Of each call so far, with hollow tensors where no later stage needs the values."""
    calls: int = 0
    received: list[Tensor] = field(default_factory=list)
    sent: list[Tensor] = field(default_factory=list)
    sending: Sending = field(default_factory=list)


class _EndOfStage(Exception):
    pass


class Stage(Uncopyable):
    def __init__(self, world: World, ranks: tuple[int, ...], cuts: Cuts, blocks: Named, overrides: Overrides) -> None:
        self.ranks, self.number = ranks, ranks.index(world.rank)
        self.is_last = self.number == len(ranks) - 1
        self._world, self._cuts, self._own = world, cuts, cuts.calls_of(self.number)
        # On NCCL a send holds up a later receive in the same group.
        self._onward, self._back = world.groups.subgroup(ranks), world.groups.subgroup(ranks, "back")
        self._pass: StagePass | None = None
        self._is_training = self._is_inside = False
        self._returning: Sending = []
        for name, module in blocks.items():
            overrides.wrap(module, partial(self._call, name, has_weights(module)))

    def forward(self, run: Callable[[], Any], seed: int) -> tuple[StagePass, Any]:
        """The model's outputs on the last stage; None on the others."""
        work, result = StagePass(seed), None
        if self.number:
            work.outputs = list(self._world.receive(self.ranks[self.number - 1], self._onward))
            work.received = [tensor for tensor in batch.tensors(tuple(work.outputs)) if tensor.requires_grad]
        try:
            result = self._run(run, work, training=True)
            if not self.is_last or work.calls < len(self._cuts.calls):
                raise self._off_course("ended", work.calls)
        except _EndOfStage:
            needed = self._cuts.crossing[self.number + 1]
            message = tuple(value if call in needed else _hollow(value) for call, value in enumerate(work.outputs))
            work.sent = [tensor for tensor in batch.tensors(message) if tensor.requires_grad]
            work.sending = self._world.start_send(message, self.ranks[self.number + 1], self._onward)
        work.outputs = []
        return work, result

    def backward(self, work: StagePass) -> None:
        """On the last stage, call it after the loss's own backward pass."""
        if not self.is_last:
            gradients = self._world.receive(self.ranks[self.number + 1], self._back)
            finish(work.sending)
            pairs = [(t, g.to(t.device)) for t, g in zip(work.sent, gradients, strict=True) if g is not None]
            if pairs:
                torch.autograd.backward(*zip(*pairs, strict=True))
        if self.number:
            gradients = tuple(tensor.grad for tensor in work.received)
            self._returning += self._world.start_send(gradients, self.ranks[self.number - 1], self._back)

    def drain(self) -> None:
        finish(self._returning)
        self._returning = []

    def infer(self, run: Callable[[], Any], seed: int) -> Any:
        """All stages get every block's output, so this suits any code that calls the blocks."""
        return self._run(run, StagePass(seed), training=False)

    def _run(self, run: Callable[[], Any], work: StagePass, training: bool) -> Any:
        device = self._world.device
        self._pass, self._is_training = work, training
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                self._reseed(work)
                return run()
        finally:
            self._pass, self._is_inside = None, False

    def _call(self, name: str, has_weights: bool, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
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

        if self._is_training:
            outputs = self._in_training(name, work, compute)
        elif has_weights:
            source = self.ranks[self._cuts.runners[name]]
            outputs = self._world.broadcast(
                gathered(compute()) if source == self._world.rank else None, source, self.ranks
            )
            outputs = batch.to_device(outputs, self._world.device, torch.float32)
        else:
            outputs = compute()
        work.calls += 1
        self._reseed(work)
        return outputs

    def _in_training(self, name: str, work: StagePass, compute: Callable[[], Any]) -> Any:
        number = work.calls
        if self._cuts.calls[number : number + 1] != [name]:
            raise self._off_course(f"called {name}", number)
        if number >= self._own.stop:
            raise _EndOfStage
        if number >= self._own.start:
            outputs = compute()
            if self.is_last:
                return outputs
            if number not in self._cuts.crossing[self.number + 1]:
                work.outputs.append(_hollow(outputs))
                return outputs
            work.outputs.append(gathered(outputs))
        return map_leaves(self._copied, work.outputs[number])

    def _copied(self, leaf: Any) -> Any:
        """The code between the blocks runs on every stage, and may change its tensors in place."""
        if isinstance(leaf, Hollow):
            return blank(leaf.shape, leaf.dtype, self._world.device).clone()
        return leaf.to(self._world.device, copy=True) if isinstance(leaf, Tensor) else leaf

    def _reseed(self, work: StagePass) -> None:
        """So that the code between the blocks draws the same numbers on every stage."""
        torch.default_generator.manual_seed(work.seed + work.calls)
        if self._world.device.type == "cuda":
            torch.cuda.manual_seed(work.seed + work.calls)

    def _off_course(self, what: str, number: int) -> UsageError:
        expected = f"called {self._cuts.calls[number]}" if number < len(self._cuts.calls) else "ended"
        return UsageError(
            f"The forward pass {what} where that of the first batch {expected}. A pipeline needs the same blocks in "
            "the same order at every step. Move the choice inside one block."
        )


def _hollow(value: Any) -> Any:
    return map_leaves(lambda leaf: Hollow(tuple(leaf.shape), leaf.dtype) if isinstance(leaf, Tensor) else leaf, value)
