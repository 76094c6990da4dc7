"""The faults of `--chaos` that a worker has to bring on itself: a hang, and a flipped bit."""

import logging
import os
import random
import secrets
import time
from collections import deque

import numpy as np
import torch
from torch import nn

from paceline.coordinator.rpcs import Strike
from paceline.hybrid.guards import is_elsewhere, piece

_log = logging.getLogger("paceline")
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class OwnFaults:
    """The responder's thread adds to `due`, and the script's thread takes from it between two steps."""

    def __init__(self) -> None:
        self.due: deque[Strike] = deque(maxlen=16)
        self._key = os.environ.get("PACELINE_CHAOS_KEY", "")
        """Only a launcher with such faults sets it, for its own workers."""
        self._latest: Strike | None = None

    def accept(self, strike: Strike) -> None:
        """Ignores one that is not from this worker's launcher, or is a repeat."""
        if self._key and secrets.compare_digest(strike.key.encode(), self._key.encode()) and strike != self._latest:
            self._latest = strike
            self.due.append(strike)

    def inject(self, model: nn.Module, step: int) -> None:
        """Carries out all that are due. After a hang it does not return."""
        while self.due:
            strike = self.due.popleft()
            if strike.kind == "hang":
                _hang_for_chaos()
            _log.warning("chaos: %s after step %d", flip_bit(model, strike.seed), step)


def flip_bit(model: nn.Module, seed: int) -> str:
    """Flips one bit of the weights that this worker holds, unseen by autograd, and says which."""
    own = {
        name: piece(weight).data
        for name, weight in model.named_parameters()
        if not (nn.parameter.is_lazy(weight) or is_elsewhere(weight))
    }
    held = [
        (name, torch.view_as_real(values) if values.is_complex() else values)
        for name, values in own.items()
        if values.layout == torch.strided and values.numel() and not values.is_meta
    ]
    if not held:
        return "found no weight to flip"
    chooser = random.Random(seed)
    ((name, values),) = chooser.choices(held, [values.numel() for _, values in held])
    place = tuple(map(int, np.unravel_index(chooser.randrange(values.numel()), values.shape)))
    bits = 8 * values.element_size()
    bit = chooser.randrange(bits)
    values.view(_INTEGERS[values.element_size()])[place] ^= -(1 << bit) if bit == bits - 1 else 1 << bit
    return f"flipped bit {bit} of {name}{list(place)}"


def _hang_for_chaos() -> None:
    while True:
        time.sleep(3600)
