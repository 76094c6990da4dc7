"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), from Debian's package, and the accuracy of weights on it."""

import gzip
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks.link.recipes import WIDTHS

FOLDER = Path("/usr/share/datasets/fashion-mnist")
_MEAN, _DEVIATION = 72.9, 90.0  # Of the training images' pixels.


def load(part: str) -> tuple[np.ndarray, np.ndarray]:
    """`part` is "train" or "t10k"."""
    images = np.frombuffer(gzip.decompress((FOLDER / f"{part}-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16)
    labels = np.frombuffer(gzip.decompress((FOLDER / f"{part}-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    pixels = images.reshape(len(labels), -1).astype(np.float32)
    pixels -= _MEAN
    pixels /= _DEVIATION
    return pixels, labels.astype(np.int64)


def accuracy(weights: np.ndarray, data: tuple[np.ndarray, np.ndarray]) -> float:
    """`weights` are each layer's matrix and then its bias, in one vector."""
    values, labels = data
    for layer, (inputs, outputs) in enumerate(pairwise(WIDTHS)):
        matrix, bias, weights = np.split(weights, [outputs * inputs, outputs * (inputs + 1)])
        values = (np.maximum(values, 0) if layer else values) @ matrix.reshape(outputs, inputs).T + bias
    return float((values.argmax(1) == labels).mean())
