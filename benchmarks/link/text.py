"""Real text that every machine has: the modules of Python's standard library, as bytes."""

import sysconfig
from pathlib import Path

import numpy as np

_HELD_OUT = 4096


def load(length: int) -> tuple[np.ndarray, np.ndarray]:
    """Texts of `length` + 1 bytes that share no target, in a fixed random order: to train on, and held out."""
    folder = Path(sysconfig.get_path("stdlib"))
    packages = ("asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "urllib", "xml")
    packages += ("pydoc_data",)
    paths = [*folder.glob("*.py"), *(path for name in packages for path in (folder / name).glob("*.py"))]
    text = np.frombuffer(b"".join(path.read_bytes() for path in sorted(paths)), np.uint8)
    texts = np.lib.stride_tricks.sliding_window_view(text, length + 1)[::length]
    texts = texts[np.random.default_rng(0).permutation(len(texts))]
    return texts[_HELD_OUT:], texts[:_HELD_OUT]
