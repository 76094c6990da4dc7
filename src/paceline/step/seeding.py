"""Seeds the global generators for each slice, so that its draws do not depend on the worker that carries it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import xxhash
from torch import Tensor

from paceline.data.randomness import derive_seed, python_and_numpy_state, run_seeds, seed_python_and_numpy
from paceline.protocol.worker.membership import Membership
from paceline.tensors.modes import own_generator, seed_torch
from paceline.worker.generators import FrameworkGenerators


class Seeding:
    """The transaction's. docs/data.md gives the formulas, on which a run's result depends."""

    def __init__(
        self, seed: int, membership: Membership, device: torch.device, generators: FrameworkGenerators, has_peers: bool
    ) -> None:
        self._seed = seed
        self._membership = membership
        self._device = device
        self._generators = generators
        self._has_peers = has_peers
        self._own_seed = torch.initial_seed()
        self._is_hand_fed = self._has_drawn_unseeded = False
        self._inferences = (-1, 0)
        """The step of the latest, and how many came before it at that step."""
        self._watched: tuple[list[Tensor], tuple[Any, ...]] | None = None

    @property
    def is_repeatable(self) -> bool:
        """A slice that is run again draws the same numbers, and leaves the later ones as they would have been."""
        return self._is_on and not self._has_drawn_unseeded

    def begin_slice(self, parts: int, *position: int, watch: bool = False) -> None:
        """A lone process that was given no `slices` keeps the script's own stream, as plain training would."""
        self._has_peers |= parts > 1
        if self._is_on:
            seed = self._derived("step", *position)
            seed_torch(self._device, seed)
            self._seed_others(seed)
        self._watched = (self._torch_states(), python_and_numpy_state()) if watch else None

    def end_slice(self) -> tuple[bool, int]:
        """Of a watched slice: whether it drew, and if from NumPy or `random`, a hash of the state that it drew from."""
        if self._watched is None:
            return False, 0
        (torch_states, others), self._watched = self._watched, None
        used = [before for before, now in zip(others, python_and_numpy_state(), strict=True) if before != now]
        if used:
            self._has_drawn_unseeded |= not self._membership.view.slices
            return True, xxhash.xxh32_intdigest(repr(used).encode()) or 1
        return self._generators.have_drawn() or not all(map(torch.equal, torch_states, self._torch_states())), 0

    def between_calls(self, *moment: int) -> None:
        """The script's code between `batches` calls must not go on from whichever slice this worker had last.

        PyTorch's stream follows the seed that the script had set, which may be the same on all workers or not.
        """
        if self._is_on and not self._is_hand_fed:
            seed_torch(self._device, derive_seed("between", self._own_seed, *moment))
            self._seed_others(self._derived("between", *moment))

    def for_inference(self) -> Callable[[int], AbstractContextManager[None]]:
        """For one `evaluate` or `predict`: goes around each numbered piece, so that no two draw the same noise."""
        step, count = self._inferences
        self._inferences = (self._membership.step, count + 1 if step == self._membership.step else 0)
        return partial(self._piece, torch.initial_seed(), self._inferences[1])

    def hand_fed(self, *parts: int | str) -> None:
        """Scripts seed all workers alike, which would give every worker's own batch the same dropout mask."""
        self._is_hand_fed = True
        if parts:
            seed_torch(self._device, self._derived("step", *parts))
            self._generators.seed(self._derived("step", *parts))

    @property
    def _is_on(self) -> bool:
        return self._has_peers or self._membership.view.slices > 0

    @contextmanager
    def _piece(self, *parts: int) -> Iterator[None]:
        if not self._is_on:
            yield
            return
        saved, seed = self._generators.state(), derive_seed("piece", *parts)
        with own_generator(self._device, seed):
            self._generators.seed(seed)
            try:
                yield
            finally:
                self._generators.load(saved)

    def _derived(self, label: str, *parts: int | str) -> int:
        return derive_seed(label, *run_seeds(self._seed, self._membership.view.torch_seed), *parts)

    def _seed_others(self, seed: int) -> None:
        self._generators.seed(seed)
        if self._membership.view.slices:  # Otherwise scripts may use them for choices that all workers share.
            seed_python_and_numpy(seed)

    def _torch_states(self) -> list[Tensor]:
        on_gpu = [torch.cuda.get_rng_state(self._device)] if self._device.type == "cuda" else []
        return [torch.get_rng_state(), *on_gpu]
