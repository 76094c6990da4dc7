"""Keras's layers and optimizers on two workers, with a resume: each is as in plain Keras, or is refused by name.

The exhibits are in keras_jobs/zoo.py. One job visits many.
"""

import re

import numpy as np
import pytest
import torch

from keras_jobs.running import SUPPORT, run_module

SAMPLE = "BatchNormalization|SpectralNormalization|a layer that sets.*|Normalization|Discretization .*|a moving.*"
# Graphs are slow to build, so the other backends leave out what has no state and no code of their own.
WITH_GRAPHS = (
    ".*Normalization.*|a layer that.*|Discretization.*|.*Lookup.*|TextVectorization.*|Hashing|JaxLayer|Embedding|LoRA|"
    "float8|constraints|MultiHeadAttention|dropouts|LSTM|Pipeline|MixUp|Adam|ScheduleFreeAdamW|a moving average|"
    "accumulation|LossScaleOptimizer"
)
OTHER_VOCABULARY = "MismatchError: The layer {}\\w* has another vocabulary"
REFUSALS = {
    "Discretization of each worker's own": OTHER_VOCABULARY.format("discretization"),
    "StringLookup of each worker's own": OTHER_VOCABULARY.format("string_lookup"),
    "TextVectorization of each worker's own": OTHER_VOCABULARY.format("text_vectorization"),
    "BatchNormalization synchronized": r"UsageError: batch_normalization\w* has synchronized=True",
    "stateful LSTM": r"UsageError: lstm\w* is stateful",
    "TorchModuleWrapper with buffers": r"UsageError: Training writes \S*running_mean",
}
REFUSED_BY_SERVERS = {"constraints", "float8"}

pytestmark = pytest.mark.timeout(3000)


def faults_of(folder, backend):
    needs_allreduce = folder.name in REFUSED_BY_SERVERS or (folder.name, backend) == ("ScheduleFreeAdamW", "jax")
    for index in range(2):
        ours = torch.load(folder / f"worker-{index}", weights_only=False)
        if folder.name in REFUSALS:
            if not re.match(REFUSALS[folder.name], ours.get("refusal", "")):
                yield f"is not refused as it should be: {ours}"
        elif "weights" not in ours or ("refusal" in ours) != needs_allreduce:
            yield ours.get("crash") or ours.get("refusal") or "is not refused by the servers"
        elif "weights" not in (plain := torch.load(folder / "plain", weights_only=False)):
            yield f"fails in plain Keras: {plain}"
        else:
            values = [[*outcome["weights"], outcome["outputs"], outcome["losses"]] for outcome in (ours, plain)]
            errors = [np.abs(np.subtract(*pair, dtype=float)).max() for pair in zip(*values, strict=True)]
            if not np.max(errors) < ours["tolerance"]:
                yield f"differs on worker {index} by {errors}"


@pytest.mark.parametrize(
    ("backend", "pattern"),
    [
        pytest.param("torch", SAMPLE, id="sample"),
        pytest.param("torch", ".*", id="torch", marks=pytest.mark.slow),
        pytest.param("tensorflow", WITH_GRAPHS, id="tensorflow", marks=pytest.mark.slow),
        pytest.param("jax", WITH_GRAPHS, id="jax", marks=pytest.mark.slow),
    ],
)
def test_each_is_right_or_refused(backend, pattern, tmp_path, tmp_path_factory):
    flags = ["--workers", 2, "--servers", 1, "--max-restarts", 0]
    script = SUPPORT / "keras_jobs/visit_zoo.py"
    compiled = tmp_path_factory.mktemp("compiled")
    run_module(backend, compiled, "paceline", "run", *flags, script, tmp_path, pattern, timeout=2900)
    folders = sorted(tmp_path.iterdir())
    faults = [f"{folder.name} {fault}" for folder in folders for fault in faults_of(folder, backend)]
    assert len(folders) >= 6 and not faults, "\n".join(faults)
