"""The state of PyTorch's generators as plain bytes, which travels through a pipeline with its micro-batch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import xxhash

Draws = tuple[bytes, ...]
"""The CPU's generator, and the GPU's if the worker has one."""


def current(device: torch.device) -> Draws:
    """The state now."""
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return tuple(state.numpy().tobytes() for state in (torch.get_rng_state(), *on_gpu))


def load(draws: Draws, device: torch.device) -> None:
    """Goes on from this state. An empty one changes nothing."""
    states = [torch.frombuffer(bytearray(state), dtype=torch.uint8) for state in draws]
    if states:
        torch.set_rng_state(states[0])
    if states[1:] and device.type == "cuda":
        torch.cuda.set_rng_state(states[1], device)


def derived(draws: Draws, number: int, device: torch.device) -> Draws:
    """Another stream, for a micro-batch that starts before the one ahead of it has made all its draws."""
    seed = xxhash.xxh32_intdigest(b"".join(draws), number)
    devices = [torch.device("cpu"), *[device] * (device.type == "cuda")]
    return tuple(torch.Generator(each).manual_seed(seed).get_state().numpy().tobytes() for each in devices)


@contextmanager
def drawing_from(draws: Draws, device: torch.device) -> Iterator[None]:
    """Uses this state for the block, and then the worker's own again."""
    own = current(device)
    load(draws, device)
    try:
        yield
    finally:
        load(own, device)
