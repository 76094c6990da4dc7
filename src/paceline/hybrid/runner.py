"""Takes batches through a cut model, forward and backward.

Each worker brings examples of its own. The workers of a pipeline take each other's through it. Where
layers are split, one that has fewer than its peers makes up the number with copies of weight 0. Elsewhere it only
serves its pieces of the sharded weights.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paceline.data import batch
from paceline.data.layout import first_rows
from paceline.data.nesting import map_leaves
from paceline.errors import UsageError
from paceline.hybrid import draws, wire
from paceline.hybrid.calls import CallSpec, Forward, ForwardAndLoss, MicroBatch
from paceline.hybrid.columns import Columns, gathered
from paceline.hybrid.layout import Layout
from paceline.hybrid.local_shards import LocalShards
from paceline.hybrid.modules import Uncopyable
from paceline.hybrid.pipeline_buffers import PipelineBuffers
from paceline.hybrid.replica_group import Callers, Handlers, ReplicaGroup
from paceline.hybrid.sharded_state import ShardedState
from paceline.hybrid.side_effects import Leftovers
from paceline.hybrid.stage import schedule
from paceline.protocol.exceptions import Unavailable
from paceline.protocol.step import RunCollective
from paceline.tensors.modes import evaluating, keeping_buffers
from paceline.tensors.replica import Replica

_GATHER_LIMIT = 4096
"""From this many columns on, split outputs are not gathered for `Step.outputs` and metrics."""


class Runner(Uncopyable):
    """Runs every pass of a cut model as an operation of the replica group. The executor and inference call it.

    Each public pass has a handler, which runs on all workers, including those that have no examples of their own.
    """

    def __init__(
        self,
        group: ReplicaGroup,
        state: ShardedState,
        layout: Layout,
        replica: Replica,
        forward_and_loss: ForwardAndLoss,
    ) -> None:
        self._group = group
        self._state = state
        self._layout = layout
        self._replica = replica
        self._forward_and_loss = forward_and_loss
        self._forwards: dict[str, Forward] = {}
        """This worker's functions that run the model for inference, by name."""
        self.unit = 1.0
        """Weighted gradients are divided by this until the total weight is known. It is the same on all workers."""
        self._last_weight = 0.0
        self._has_open_gradient = False
        """A gradient has been begun and not yet summed."""
        self._have_all_finished = False
        self._kept: deque[Tensor] = deque(maxlen=256)
        """Outputs of the script's own passes in which some worker had no examples. All backpropagate zeros there."""
        self._follows_a_loss = False
        """A worker has been lost since the latest update."""
        self.pipeline_buffers = PipelineBuffers(replica.buffers)
        self.sample: tuple[Any, ...] | None = None
        """The two examples by which a pipeline was cut."""
        self.handlers: Handlers = {
            "train": self._on_train,
            "infer": self._on_infer,
            "call": self._on_call,
            "backward": self._on_backward,
        }

    @property
    def has_stages(self) -> bool:
        """This worker's layers then run on other workers' slices too."""
        return self._layout.grid.stages > 1

    @property
    def _is_split(self) -> bool:
        """This worker's layers then compute for its peers, so it takes part in each of their passes."""
        return self._layout.grid.parts > 1

    @property
    def _shards(self) -> LocalShards:
        assert self._state.shards is not None
        return self._state.shards

    def register_forward(self, name: str, forward: Forward) -> None:
        """Names a function for `infer`. Other workers may need this one to run the model with it for them."""
        self._forwards[name] = forward

    def take_have_all_finished(self) -> bool:
        """Whether every worker goes from the latest pass straight to its update. It is true only once."""
        finished, self._have_all_finished = self._have_all_finished, False
        return finished

    def note_reduced(self, weight: float) -> None:
        """Records that the gradient, of this total weight, has been summed."""
        self._has_open_gradient = self._follows_a_loss = False
        self._last_weight = weight

    def forget_last_weight(self) -> None:
        """When the ranks change. A new one has not seen it, and all need the same `unit`."""
        self._last_weight = 0.0

    def forget_passes(self) -> None:
        """Of an update in which a worker was lost."""
        if self._has_open_gradient:
            self._replica.buffers.restore()
        self._has_open_gradient = self._have_all_finished = False
        self._follows_a_loss = True
        self._kept.clear()
        self.pipeline_buffers.clear()
        if self._state.shards:
            self._state.shards.forget_passes()

    def learn_containers(self, sample: tuple[Any, ...]) -> None:
        """On a worker that joins a pipeline: it can rebuild only those classes of outputs that it has seen itself."""
        self.sample, micro = sample, self._received(sample)
        trains, forward = bool(self._replica.optimizers), self._forward_and_loss.forward
        with nullcontext() if trains else suppress(Exception):  # An `fn` may have called the model in another way.
            self._state.trace(lambda: self._with_loss(micro) if trains else forward(micro.inputs))

    def end_slice(self) -> None:
        """Without stages: this worker's next pass will be of another slice."""
        if self._state.shards:
            self._state.shards.writes.end_slice(self._group.world.rank)

    def train(self, micros: list[MicroBatch], spec: CallSpec) -> list[tuple[float, float, Any]]:
        """Runs the forward and backward passes, and gives each micro-batch's loss, weight and outputs.

        This, `backward` and `infer` raise Unavailable if the loss of a worker has made them pointless.
        """
        micros = self._with_draws(*micros)
        return list(self._group.call("train", self.handlers, spec, micros, trains=True, purpose="update"))

    def infer(self, way: str, inputs: Any, targets: Any, size: int, gathers: bool) -> Any:
        """The outputs of the function registered as `way`. Very wide logits stay split unless `gathers` is set."""
        known = targets if isinstance(targets, Tensor) else None
        micros = self._with_draws(MicroBatch(inputs, known, size))
        return self._group.call(f"infer {way}", self.handlers, CallSpec(gathers=gathers), micros, purpose="job")

    def call(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stands in for the model's `forward`, so that a script can call the model as usual."""
        if self._state.is_whole:
            return forward(*args, **kwargs)
        has_stages = self.has_stages
        learns = torch.is_grad_enabled()
        if has_stages and not wire.is_data((args, kwargs)):
            raise UsageError(
                "A pipeline takes only tensors and plain values, and this call has another object, such as a cache "
                "of keys. Leave it out; for `generate`, pass use_cache=False."
            )
        if self._group.is_in_operation:
            return forward(*args, **kwargs)
        if has_stages and learns:
            raise UsageError(
                "A pipeline runs the forward pass itself. Use session.step(inputs, targets) with the Session's "
                "`loss` in place of update(loss); or call the model under torch.no_grad()."
            )
        micros = self._with_draws(MicroBatch((args, kwargs), None, batch.count((args, kwargs))))
        name = f"call {learns:d} {self._layout.model.training:d}"
        with suppress(Unavailable):  # The session has closed without this worker, whose model is now whole.
            return self._group.call(name, self.handlers, CallSpec(), micros, trains=learns)
        return forward(*args, **kwargs)

    def backward(self, loss: Tensor, weight: float, spec: CallSpec) -> None:
        """Backpropagates a loss that the script has computed itself."""
        self._group.call("backward", self.handlers, spec, (loss, weight), trains=True, purpose="update")

    def _on_train(self, order: RunCollective, callers: Callers, own: list[MicroBatch] | None) -> Any:
        specs = _specs(callers)
        world = self._group.world
        batches = self._pipeline_batches(specs, own, self._with_loss, trains=True)
        self._begin_gradient(order, specs)
        stage, writes = self._shards.stage, self._shards.writes
        for rank, spec in specs.items():
            if spec.begins_slice:
                self.pipeline_buffers.end_slice(rank)
                writes.end_slice(rank)
        gathers = any(spec.gathers for spec in specs.values())
        passes: dict[int, tuple[Any, Tensor | None, float]] = {}
        results: dict[int | None, list[tuple[float, float, Any]]] = {}
        leftovers = Leftovers(self._layout.model, world.device)
        kind, later = (self._layout.schedule, len(stage.ranks) - 1 - stage.number) if stage else ("1f1b", 0)
        for is_forward, number in schedule(kind, later, len(batches)):
            if (entry := batches[number]) and is_forward:
                owner, micro = entry
                with (
                    leftovers.apart(owner, micro.draws, is_training=True) if stage else nullcontext(),
                    writes.of_slice(owner, micro.size if stage else 0),
                ):
                    with self._buffers_of(owner, micro.size):
                        run = partial(self._forward_and_loss.forward, micro.inputs)
                        work, outputs = stage.forward(run) if stage else (None, run())
                    loss, weight = None, 0.0
                    if stage is None or stage.is_last:
                        loss, weight = self._forward_and_loss.loss(outputs, micro.inputs, micro.targets, micro.size)
                        results.setdefault(owner, []).append((loss.item(), weight, _standalone(outputs, None, gathers)))
                passes[number] = work, loss, 0.0 if owner is None else weight
                del outputs, loss
            elif entry:
                work, loss, weight = passes.pop(number)
                # A model's own checkpointing updates the buffers again.
                with self._going_backward(entry[0], weight), self._buffers_of(entry[0], 0):
                    self._backward(loss, weight)
                    if stage:
                        stage.backward(work)
            self._shards.rendezvous.finish()
        self._kept.clear()
        if stage is None:
            return results.get(world.rank)
        stage.drain()
        for rank in stage.ranks[:-1]:
            if rank in results:
                world.send((tuple(results[rank]), leftovers.of[rank]), rank)
        if own is None:
            return None
        if stage.is_last:
            result, left = results[world.rank], leftovers.of[world.rank]
        else:
            result, left = self._forward_and_loss.to_device(world.receive(stage.ranks[-1]))
        leftovers.show(left)
        return result

    def _on_infer(self, order: RunCollective, callers: Callers, own: list[MicroBatch] | None) -> Any:
        if (forward := self._forwards.get(order.job.partition(" ")[2])) is None:
            raise UsageError(
                f"Worker {min(callers)} runs the model through an `fn` that worker {self._group.world.rank} has not "
                "been given. Under Hybrid, make that call of `evaluate` or `predict` on every worker."
            )
        gathers = any(spec.gathers for spec in _specs(callers).values())
        return self._run_each(
            callers, own, forward, lambda outputs, micro: _standalone(outputs, micro.targets, gathers)
        )

    def _on_call(self, order: RunCollective, callers: Callers, own: list[MicroBatch] | None) -> Any:
        learns, training = (word == "1" for word in order.job.split()[1:])
        model = self._layout.model
        is_everyone = len(callers) == len(self._group.world.members)

        def forward(arguments: tuple[Any, Any]) -> Any:
            # A caller is inside the model's hooks already.
            return (model.forward if own else model)(*arguments[0], **arguments[1])

        def finish(outputs: Any, micro: MicroBatch) -> Any:
            if learns and (is_everyone or not self._is_split):
                return outputs
            outputs = gathered(outputs)
            self._kept += [tensor for tensor in batch.tensors(outputs) if learns and tensor.requires_grad]
            return outputs

        with torch.set_grad_enabled(learns), nullcontext() if training else evaluating(model):
            return self._run_each(callers, own, forward, finish)

    def _on_backward(self, order: RunCollective, callers: Callers, own: tuple[Tensor, float] | None) -> None:
        self._begin_gradient(order, _specs(callers))
        if self._is_split and len(callers) < len(self._group.world.members) and self._has_one_left(own is not None):
            return
        loss, weight = own or (None, 0.0)
        with self._going_backward(self._group.world.rank, weight):
            self._backward(loss, weight, list(self._kept))
        self._kept.clear()
        self._shards.rendezvous.finish()

    def _has_one_left(self, is_caller: bool) -> bool:
        """After a loss, a worker may give a step up between a forward pass that all made and the backward pass.

        Its peers cannot go on without it, so their update is void too. A second time, the script is at fault.
        """
        has_left = self._follows_a_loss and not (is_caller or self._kept)
        if not any(self._group.world.all_gather(has_left).values()):
            return False
        self._follows_a_loss = self._have_all_finished = False
        self._kept.clear()
        if is_caller:
            self._group.begin_update()
            self._group.void_update()
        return True

    def _run_each(
        self, callers: Callers, own: list[MicroBatch] | None, forward: Forward, finish: Callable[[Any, MicroBatch], Any]
    ) -> Any:
        result = None
        leftovers = Leftovers(self._layout.model, self._group.world.device)
        for entry in self._pipeline_batches(_specs(callers), own, lambda micro: forward(micro.inputs), trains=False):
            if entry:
                owner, micro = entry
                run = partial(forward, micro.inputs)
                stage = self._shards.stage
                with (
                    keeping_buffers(self._layout.model) if owner is None else nullcontext(),
                    leftovers.apart(owner, micro.draws, is_training=False) if stage else nullcontext(),
                    self._shards.writes.of_slice(owner),
                ):
                    outputs = finish(stage.infer(run) if stage else run(), micro)
                if owner == self._group.world.rank:
                    result = outputs
            self._shards.rendezvous.finish()
        if left := leftovers.of.get(self._group.world.rank):
            leftovers.show(left)
        return result

    def _pipeline_batches(
        self, specs: dict[int, CallSpec], own: list[MicroBatch] | None, run: Callable[[MicroBatch], Any], trains: bool
    ) -> list[tuple[int | None, MicroBatch] | None]:
        """This pipeline's micro-batches, each with the worker that brought it, or with None if it is padding.

        All pipelines get a list of one length. None in it is a turn in which only others have a micro-batch.
        """
        world, grid = self._group.world, self._layout.grid
        lines = grid.lines(world.members, "stage")
        counts = [sum(specs[rank].batches for rank in line if rank in specs) for line in lines]
        pads = self._is_split and min(counts) < max(counts)
        is_uncut = self._state.needs_sample(trains)
        if (pads or is_uncut or grid.stages > 1) and not wire.is_data(own):
            raise UsageError(
                "Under this layout workers pass batches on, so a batch may hold only tensors and plain values."
            )
        if pads or is_uncut:
            first = own and first_rows(own[0].inputs, own[0].targets, own[0].size, 2)
            sample = self._received(world.broadcast(first, min(specs), world.members))
        if is_uncut:
            self.sample = (sample.inputs, sample.targets, sample.size)
            self._state.distribute_stages(lambda: run(sample), trains)
        line = grid.line(world.rank, "stage")
        batches: list[tuple[int | None, MicroBatch] | None] = [
            (rank, self._received(micro))
            for rank in line
            if rank in specs
            for micro in world.broadcast(own, rank, line)
        ]
        return batches + [(None, sample) if pads else None] * (max(counts) - len(batches))

    def _buffers_of(self, owner: int | None, examples: int) -> AbstractContextManager[None]:
        if owner is None:
            return keeping_buffers(self._layout.model)
        return self.pipeline_buffers.of_slice(owner, examples) if self.has_stages else nullcontext()

    def _with_loss(self, micro: MicroBatch) -> Any:
        outputs = self._forward_and_loss.forward(micro.inputs)
        return outputs, self._forward_and_loss.loss(outputs, micro.inputs, micro.targets, micro.size)[0]

    def _received(self, micro: tuple[Any, ...]) -> MicroBatch:
        return MicroBatch(*self._forward_and_loss.to_device(tuple(micro)))

    def _with_draws(self, *micros: MicroBatch) -> list[MicroBatch]:
        if not self.has_stages:
            return list(micros)
        device = self._group.device
        first = draws.current(device)
        return [m._replace(draws=draws.derived(first, n, device) if n else first) for n, m in enumerate(micros)]

    def _begin_gradient(self, order: RunCollective, specs: dict[int, CallSpec]) -> None:
        if all(spec.is_first for spec in specs.values()) and not order.gradient_waits:
            if self._has_open_gradient and order.job == "train":  # This worker only helped, and the update was skipped.
                self._replica.buffers.restore()
            self._shards.clear_gradients()
            self.pipeline_buffers.clear()
            weight = self._last_weight or sum(spec.examples for spec in specs.values()) or 1
            self.unit = 2.0 ** round(math.log2(weight)) / specs[min(specs)].loss_scale
        self._has_open_gradient = True
        is_everyone = len(specs) == len(self._group.world.members)
        self._have_all_finished = is_everyone and all(spec.is_last for spec in specs.values())

    @contextmanager
    def _going_backward(self, owner: int | None, weight: float) -> Iterator[None]:
        """Only the last stage knows a loss's weight, so in a pipeline a slice's writes count by its examples."""
        is_only_for_peers = owner is None or not (weight or self.has_stages)
        with (
            self._shards.writes.of_slice(owner, 0 if self.has_stages else weight, counts=False),
            self._shards.summing(is_only_for_peers),
        ):
            yield

    def _backward(self, loss: Tensor | None, weight: float, others: list[Tensor] | None = None) -> None:
        """With split layers a loss of weight 0 goes backward too, as the peers' gradients pass through this worker."""
        roots = [(tensor, torch.zeros_like(tensor)) for tensor in others or ()]
        if loss is not None and (weight or self._is_split):
            if not weight and not loss.isfinite():
                _drop_nans(loss)
            roots.append((loss, torch.full_like(loss, weight / self.unit)))
        if roots:
            torch.autograd.backward([root for root, _ in roots], [gradient for _, gradient in roots])


def _specs(callers: Callers) -> dict[int, CallSpec]:
    return {rank: CallSpec(*about) for rank, about in callers.items()}


def _standalone(outputs: Any, targets: Any, gathers: bool) -> Any:
    """Outputs that one worker can use without its peers."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Columns) and leaf.gathered is None and leaf.size(-1) >= _GATHER_LIMIT and not gathers:
            return leaf.summary(targets)
        return gathered(leaf).detach() if isinstance(leaf, Tensor) else leaf

    with torch.no_grad():
        return map_leaves(convert, outputs)


def _drop_nans(loss: Tensor) -> None:
    """A mean over nothing is NaN, and so are some gradients behind it, even times 0."""
    pending: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(pending)
    while pending:
        node = pending.pop()
        if node.next_functions:
            node.register_hook(
                lambda grads, _: tuple(g if g is None or g.is_sparse else g.nan_to_num(0) for g in grads)
            )
        fresh = {child for child, _ in node.next_functions if child is not None} - seen
        seen |= fresh
        pending += fresh
