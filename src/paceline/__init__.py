"""Train one PyTorch or Keras model on many processes, with the maths of one, through the death of any.

Names load on first use, so that the command line and the coordinator start without torch.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from paceline.errors import (
    CheckpointError,
    ClusterError,
    DataError,
    DivergedError,
    FaultyWorkerError,
    JobError,
    MismatchError,
    PacelineError,
    PacelineWarning,
    RestartRequired,
    UsageError,
)

if sys.platform == "win32":
    raise ImportError(
        "Paceline does not run on Windows, since it needs POSIX file locks, signals and fork. "
        "Run it in WSL 2: `wsl --install`, and then install Paceline there."
    )

if TYPE_CHECKING:
    from paceline import accelerate as accelerate
    from paceline import hooks, keras, optim
    from paceline import lightning as lightning
    from paceline import transformers as transformers
    from paceline.checkpoint.read import load_weights
    from paceline.checkpoint.warm_start import WarmStart
    from paceline.cluster import Cluster
    from paceline.data.shards import Shards
    from paceline.embedding import Embedding, EmbeddingBag
    from paceline.estimator import Estimator
    from paceline.follower import Follower
    from paceline.hashing import hash_ids
    from paceline.hooks.base import Hook
    from paceline.inference.parts import read_predictions
    from paceline.jagged import Jagged
    from paceline.launcher.function import launch
    from paceline.session.session import Session
    from paceline.state import State
    from paceline.step.result import Step
    from paceline.strategies import (
        AccumulatedGradients,
        AllReduce,
        Async,
        DiLoCo,
        ElasticAverage,
        Hybrid,
        ModelAverage,
        SyncReplicas,
    )

__all__ = [
    "AccumulatedGradients",
    "AllReduce",
    "Async",
    "CheckpointError",
    "Cluster",
    "ClusterError",
    "DataError",
    "DiLoCo",
    "DivergedError",
    "ElasticAverage",
    "Embedding",
    "EmbeddingBag",
    "Estimator",
    "FaultyWorkerError",
    "Follower",
    "Hook",
    "Hybrid",
    "Jagged",
    "JobError",
    "MismatchError",
    "ModelAverage",
    "PacelineError",
    "PacelineWarning",
    "RestartRequired",
    "Session",
    "Shards",
    "State",
    "Step",
    "SyncReplicas",
    "UsageError",
    "WarmStart",
    "hash_ids",
    "hooks",
    "keras",
    "launch",
    "load_weights",
    "optim",
    "read_predictions",
]

_MODULE_OF = {
    "AccumulatedGradients": "strategies",
    "AllReduce": "strategies",
    "Async": "strategies",
    "Cluster": "cluster",
    "DiLoCo": "strategies",
    "ElasticAverage": "strategies",
    "Embedding": "embedding",
    "EmbeddingBag": "embedding",
    "Estimator": "estimator",
    "Follower": "follower",
    "Hook": "hooks.base",
    "Hybrid": "strategies",
    "Jagged": "jagged",
    "ModelAverage": "strategies",
    "Session": "session.session",
    "Shards": "data.shards",
    "State": "state",
    "Step": "step.result",
    "SyncReplicas": "strategies",
    "WarmStart": "checkpoint.warm_start",
    "hash_ids": "hashing",
    "launch": "launcher.function",
    "load_weights": "checkpoint.read",
    "read_predictions": "inference.parts",
}


def __getattr__(name: str) -> Any:
    if name in ("hooks", "optim", "keras", "transformers", "accelerate", "lightning"):
        return import_module(f"paceline.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'paceline' has no attribute {name!r}")
    return getattr(import_module(f"paceline.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
