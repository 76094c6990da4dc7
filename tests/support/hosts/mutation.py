"""Seeded mutations of valid input, and a cap on memory under which to feed them to a decoder."""

import resource
from contextlib import contextmanager

import msgspec
import psutil

NUMBERS = [0, 1, -1, 2, 255, 2**17, 2**24, 2**31, 2**40, 2**62, 2**63 - 1, -(2**63), 2**64 - 1]
FLOATS = [0.0, -1.0, 1e308, -1e308, float("inf"), float("nan")]
OTHERS = [None, True, "", "x" * 300, b"", b"\xff" * 9, [], {}, [[]], ["range", 0, 2**31, 1]]


def mutated(data, rng, codec=msgspec.msgpack):
    """Mostly with one value changed, which gets past the parser; otherwise with some bytes changed."""
    if rng.random() < 0.25:
        raw, at = bytearray(data), rng.randrange(len(data))
        raw[at : at + rng.choice([0, 1, 1, 2, len(data)])] = rng.randbytes(rng.randrange(3))
        return bytes(raw)
    root = [codec.decode(data)]
    holder, key = rng.choice(list(_places(root)))
    old = holder[key]
    if isinstance(old, list) and old and rng.random() < 0.6:
        at = rng.randrange(len(old))
        old[at : at + 1] = rng.choice([[], [old[at]] * 2])
    else:
        likely = {int: NUMBERS, type(None): NUMBERS, float: FLOATS, bool: [not old]}.get(type(old), OTHERS)
        holder[key] = rng.choice(likely if rng.random() < 0.85 else OTHERS)
    return codec.encode(root[0])


def _places(holder):
    for key in range(len(holder)) if isinstance(holder, list) else holder:
        yield holder, key
        if isinstance(holder[key], list | dict):
            yield from _places(holder[key])


@contextmanager
def little_memory(spare=1 << 30):
    """A larger allocation fails, even if its pages would never be touched."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + spare, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
