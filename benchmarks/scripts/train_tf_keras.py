"""A worker of legacy Keras under MultiWorkerMirroredStrategy, under which Keras 3's `fit` fails."""

import json
import os
import sys
from pathlib import Path

import tensorflow as tf
import tf_keras

from benchmarks.scripts.keras_parts import EPOCHS, build, turns
from benchmarks.workloads import WORKERS, WORKLOADS, Workload


def train(workload: Workload, folder: Path, index: int, addresses: list[str]) -> None:
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}})
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model = build(tf_keras, tf_keras.optimizers.legacy.SGD, workload)  # Its update is one fused kernel.

    def own_batches(_: tf.distribute.InputContext) -> tf.data.Dataset:
        """Given arrays, every worker would gather the whole batch and throw half of it away."""
        inputs, labels = (tf.constant(array[index::WORKERS]) for array in workload.data())
        rows = tf.data.Dataset.range(len(labels)).shuffle(len(labels)).repeat()
        batches = rows.batch(workload.batch, drop_remainder=True)
        return batches.map(lambda at: (tf.gather(inputs, at), tf.gather(labels, at))).prefetch(2)

    model.fit(
        strategy.distribute_datasets_from_function(own_batches),
        steps_per_epoch=workload.examples // (workload.batch * WORKERS),
        epochs=EPOCHS,
        verbose=0,
        callbacks=[turns(tf_keras, workload, folder, index)],
    )


if __name__ == "__main__":
    name, folder, index, *addresses = sys.argv[1:]
    train(WORKLOADS[name], Path(folder), int(index), addresses)
