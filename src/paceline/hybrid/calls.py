"""What a session hands to the runner of a cut model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from paceline.errors import PacelineError
from paceline.hybrid.draws import Draws
from paceline.protocol.step import CollectiveRequest, RunCollective

Forward = Callable[[Any], Any]


class MicroBatch(NamedTuple):
    """The examples of one forward pass. In a pipeline, `draws` is the generators' state at its start."""

    inputs: Any
    targets: Any
    size: int
    draws: Draws = ()


class CallSpec(NamedTuple):
    """What a worker that asks for a pass tells the others about its part of it."""

    batches: int = 1
    gathers: bool = False
    examples: int = 0
    is_first: bool = False
    """It is the first of the calls that make up one update."""
    loss_scale: float = 1.0
    begins_slice: bool = False
    is_last: bool = False
    """The worker offers its gradient right after it."""


@dataclass
class ForwardAndLoss:
    """The session's functions from a batch to a loss, which the runner also calls on other workers' batches."""

    forward: Forward
    loss: Callable[[Any, Any, Any, int], tuple[Tensor, float]]
    to_device: Callable[[Any], Any]


@dataclass
class Collectives:
    """The requests that the worker protocol makes for a cut model."""

    run: Callable[[CollectiveRequest, Callable[[RunCollective], Any]], Any]
    announce_pieces: Callable[[], None]
    """For these two, see `CollectiveOperations`."""
    fail: Callable[[PacelineError], PacelineError | None]
    """See `Membership.fail`."""
