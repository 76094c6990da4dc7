"""Gives each task of a cluster its own GPU, by hiding the others before a backend has looked."""

import os
from collections.abc import MutableMapping

import torch

from paceline.cluster import Cluster


def use_own_gpu(cluster: Cluster | None = None) -> None:
    """Importing `paceline.keras` calls this. Call it yourself, before Keras is used, with a Cluster made by hand."""
    # The count comes from NVML, which leaves CUDA unstarted.
    if gpus := torch.cuda.device_count():
        narrow(os.environ, cluster or Cluster.detect(), gpus)
    elif torch.backends.mps.is_available() or torch.xpu.is_available():
        # Keras on torch would take Apple's or Intel's GPU, on which a Session does not run.
        os.environ.setdefault("KERAS_TORCH_DEVICE", "cpu")


def narrow(environ: MutableMapping[str, str], cluster: Cluster, gpus: int) -> None:
    """Edits `environ` so that a worker sees one of the host's `gpus`, and a server none."""
    if cluster.coordinator is None:
        return
    listed = [name.strip() for name in environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    names = listed[:gpus] or [str(number) for number in range(gpus)]
    environ["CUDA_VISIBLE_DEVICES"] = "" if cluster.role == "ps" else names[cluster.local_rank % len(names)]
    # PyTorch needs room on the same GPU, and so may another worker.
    environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
