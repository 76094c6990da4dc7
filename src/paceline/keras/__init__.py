"""Keras 3 `fit` on a cluster, on the torch, TensorFlow and JAX backends. See docs/keras.md.

Importing this package imports neither Keras nor a backend, so that it can still choose the worker's GPU.
"""

from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from paceline.cluster import Cluster
from paceline.errors import ClusterError, UsageError
from paceline.keras.gpus import use_own_gpu

if TYPE_CHECKING:
    from paceline.keras.embedding import Embedding
    from paceline.keras.job import KerasJob
    from paceline.strategies import Strategy

__all__ = ["Embedding", "distribute", "use_own_gpu"]


def distribute(
    model: Any, strategy: "Strategy | str | None" = None, *, local_data: bool = False, **session_options: Any
) -> "KerasJob":
    """Opens a job for a built and compiled Keras model. `session_options` are those of `Session`.

    with paceline.keras.distribute(model, directory="runs/net") as job:
        history = job.fit(x, y, batch_size=128, epochs=10, validation_split=0.1)

    The workers share one dataset, unless `local_data` says that each brings its own.
    """
    _require_keras()
    from paceline.keras.follower import EvaluatorJob
    from paceline.keras.job import KerasJob

    cluster = session_options.get("cluster") or Cluster.detect()
    if cluster.role == "evaluator" and session_options.get("checkpoint") is None:
        return EvaluatorJob(model, cluster, local_data, session_options)
    return KerasJob(model, strategy, local_data, session_options)


def __getattr__(name: str) -> Any:
    """`Embedding` is a Keras layer, so asking for it imports Keras."""
    if name != "Embedding":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _require_keras()
    from paceline.keras.embedding import Embedding

    return Embedding


def _require_keras() -> None:
    if find_spec("keras") is None:
        raise UsageError('Keras is not installed. Run `pip install ".[keras]"` in a clone of Paceline.')


with suppress(ClusterError):  # `distribute` raises it, unless the script makes a Cluster from flags of its own.
    use_own_gpu()
