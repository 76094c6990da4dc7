"""`Session.gather` and `Session.reduce`: values of all the slices of a step, with their gradients.

The coordinator knows who takes part in the step and who has died, so workers meet there. Rows go through its blob
store. After a death the result lacks a worker, and then the update does not count.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from paceline.errors import MismatchError, UsageError
from paceline.protocol.worker.protocol import WorkerProtocol
from paceline.step.summing import Summing, SumOverWorkers, note_exchange
from paceline.step.transaction import Transaction
from paceline.tensors import tree
from paceline.worker.driver import run

MAX_REDUCED = 1 << 16
"""Elements. They go into the coordinator's log."""
_OPERATIONS = ("sum", "mean", "min", "max")
_SLOTS = 3
"""A worker's blobs are reused in turn. All have read one by the time that they meet for the next."""


class _Contributor(NamedTuple):
    """What a worker tells the others about its rows."""

    position: int
    examples: int
    slot: int
    name: str


class Sharing:
    """A model or a loss may call these too, in the middle of `Session.step`."""

    def __init__(self, protocol: WorkerProtocol, transaction: Transaction, summing: Summing) -> None:
        self._protocol = protocol
        self._transaction = transaction
        self._context = transaction.executor.backend.context
        self._summing = summing
        self._slot = 0

    def gather(self, rows: Tensor) -> Tensor:
        """The rows of all slices, in the batch's order."""
        if not isinstance(rows, Tensor) or not rows.dim():
            what = "a tensor without axes" if isinstance(rows, Tensor) else f"a {type(rows).__name__}"
            raise UsageError(f"`gather` takes a tensor of rows, and got {what}. For one number, use `reduce`.")
        is_alone = self._is_alone("gather", rows)
        if self._transaction.join_slices("The script calls `gather`"):
            return self._padded(rows, rows, self._examples, is_void=True)
        if is_alone:
            return rows
        peers, pieces, is_void = self._exchange("`gather`", {"": rows.detach()})
        if len({piece.shape[1:] for piece in pieces}) > 1:
            shapes = ", ".join(str(list(piece.shape)) for piece in pieces)
            raise MismatchError(f"`gather` got the shapes {shapes}. Pad them, so that only the first axis differs.")
        meeting = self._transaction.meeting
        meeting.workers = max(meeting.workers, len(peers))
        whole = _Gather.apply(rows, self, peers, pieces)
        return self._padded(whole, rows, sum(peer.examples for peer in peers), is_void)

    def meet(self, rows: Tensor) -> Tensor:
        """The rows of whichever workers call it now, for a log. It has no gradient, and no update depends on it."""
        if self._context.cluster.coordinator is None:
            return rows
        return torch.cat(self._exchange("a value to log", {"": rows.detach()})[1])

    def reduce(self, value: Any, op: str) -> Any:
        """A mean counts each slice by its examples."""
        name = str(op).strip().lower()
        if name not in _OPERATIONS:
            raise UsageError(f"op is {op!r}. Use one of {', '.join(_OPERATIONS)}.")
        own = _as_numbers(value)
        is_alone = self._is_alone("reduce", own)
        if self._transaction.join_slices("The script calls `reduce`") or is_alone:
            total = own.clone()
        else:
            total = self._combined(own.double().flatten(), name).view(own.shape)
        if name == "mean" and not own.is_floating_point():
            total = total.to(torch.get_default_dtype() if isinstance(value, Tensor) else torch.float64)
        else:
            total = total.to(own.dtype)
        return total if isinstance(value, Tensor) else total.item() if not own.dim() else total.numpy()

    def scatter_sum(self, gradient: Tensor, peers: Sequence[_Contributor], counts: Sequence[int]) -> Tensor:
        """The backward pass of `gather`: for this worker's rows, the gradients that all workers' losses give."""
        unit, dtype = self._summing.unit(), torch.promote_types(gradient.dtype, torch.float32)
        pieces = (gradient.to(dtype) * unit).split(list(counts))
        addressed = {peer.name: piece for peer, piece in zip(peers, pieces, strict=True)}
        _, received, _ = self._exchange("the backward pass of `gather`", addressed)
        own = addressed.get(self._context.job.name, pieces[0])
        terms = [piece for piece in received if piece.shape == own.shape]
        return (torch.stack(terms).sum(0) / unit).to(gradient.dtype)

    @property
    def _examples(self) -> int:
        return self._transaction.part.size if self._transaction.part else 1

    def _is_alone(self, what: str, tensor: Tensor) -> bool:
        """Whether this worker has the step's whole batch. Raises if the step cannot share values."""
        transaction, mode = self._transaction, self._protocol.mode
        transaction.executor.checks_loss = False
        is_in_micro_batch = transaction.is_in_passes and transaction.executor.micro_batches > 1
        if is_in_micro_batch or (transaction.part and transaction.accumulate > 1):
            raise UsageError(
                f"`{what}` needs the whole batch at once, so it cannot be combined with `accumulate` or "
                "`micro_batches`. Leave those out, and use more workers or a smaller batch."
            )
        if mode.is_sharded and (transaction.is_in_passes or (tensor.requires_grad and torch.is_grad_enabled())):
            raise UsageError(
                f"Under Hybrid, `{what}` cannot be part of a pass, in which workers serve each other's weights. Use "
                "AllReduce; or call it between passes, on a detached tensor."
            )
        if (mode.quorum or 0) > 1:
            raise UsageError(f"`{what}` needs every worker in each step, unlike backup workers. Use none.")
        return self._context.cluster.coordinator is None or not mode.slices_batches

    def _combined(self, own: Tensor, op: str) -> Tensor:
        if op == "mean":
            sums = self._sum(torch.cat([own, own.new_ones(1)]) * self._examples, op)
            return sums[:-1] / sums[-1].detach()
        if op == "sum":
            return self._sum(own, op)
        met = self._protocol.commits.share_numbers(f"`reduce` {op}", own.tolist(), "min" if op == "min" else "max")
        best = own.new_tensor(run(met).values)
        if not (own.requires_grad and torch.is_grad_enabled()):
            return best
        is_best = own == best
        values, holders = self._sum(torch.cat([own.where(is_best, 0), is_best.double()]), op).chunk(2)
        return values / holders.detach()

    def _sum(self, own: Tensor, op: str) -> Tensor:
        total: Tensor = SumOverWorkers.apply(own, self._summing, f"`reduce` {op}")
        return total

    def _exchange(self, key: str, addressed: dict[str, Tensor]) -> tuple[list[_Contributor], list[Tensor], bool]:
        """Gives each peer the tensor under its name, or all the one under "". Returns those meant for this worker."""
        job, part = self._context.job, self._transaction.part
        self._slot = (self._slot + 1) % _SLOTS
        name, is_for_all = job.name, "" in addressed
        for reader, tensor in addressed.items():
            if reader != name:
                job.put("rows", f"{name} {self._slot} {reader}", tree.dumps(tensor))
        is_shared = part is not None and part.batch.is_shared and part.batch.assignment.size == 0
        position = part.batch.assignment.part if part and is_shared else self._context.cluster.index
        assignment = part.batch.assignment.number if part and is_shared else 0
        own = addressed.get("" if is_for_all else name, next(iter(addressed.values())))
        met = run(self._protocol.commits.share_numbers(key, [position, self._examples, self._slot], "list", assignment))
        numbers = torch.tensor(met.values).long().view(-1, 3).tolist()
        peers, pieces = [], []
        for peer in sorted(_Contributor._make([*row, who]) for row, who in zip(numbers, met.workers, strict=True)):
            if peer.name == name:
                pieces.append(own)
            elif data := job.get("rows", f"{peer.name} {peer.slot} {'' if is_for_all else name}"):
                pieces.append(tree.loads(data).to(own.device))
            else:
                self._transaction.meeting.is_incomplete = True  # The coordinator has lost its blobs.
                continue
            peers.append(peer)
        return peers, pieces, met.is_void

    def _padded(self, whole: Tensor, own: Tensor, examples: int, is_void: bool) -> Tensor:
        """In a step that cannot count, the script's code must still find the shapes that it expects."""
        meeting, part = self._transaction.meeting, self._transaction.part
        in_batch = part.batch.span.stop - part.batch.span.start if part and is_void else 0
        meeting.examples = max(meeting.examples, examples, in_batch)
        missing = -((examples - meeting.examples) * len(own) // self._examples)
        if not missing:
            return whole
        return torch.cat([whole, own.detach()[torch.arange(missing, device=own.device) % len(own)]])


class _Gather(torch.autograd.Function):
    """Joins the peers' rows. Every worker's loss depends on this worker's, so their gradient is a weighted sum."""

    @staticmethod
    def forward(
        context: Any, rows: Tensor, sharing: Sharing, peers: list[_Contributor], pieces: list[Tensor]
    ) -> Tensor:
        whole = torch.cat(pieces)
        context.sharing, context.peers, context.counts = sharing, peers, [len(piece) for piece in pieces]
        note_exchange(context, whole)
        return whole

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return context.sharing.scatter_sum(gradient, context.peers, context.counts), None, None, None


def _as_numbers(value: Any) -> Tensor:
    try:
        own = torch.tensor(value, dtype=torch.float64) if isinstance(value, float) else torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"`reduce` takes a number or a tensor, and got a {type(value).__name__}.") from None
    if own.is_complex() or own.numel() > MAX_REDUCED:
        raise UsageError(f"`reduce` takes at most {MAX_REDUCED} real numbers. For more, use `gather`.")
    return own.long() if own.dtype == torch.bool else own
