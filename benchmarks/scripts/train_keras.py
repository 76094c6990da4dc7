"""Keras 3's `fit` on arrays: plain, or under `distribute` as a user would write it."""

import sys
from pathlib import Path

import keras
from benchmarks.scripts.keras_parts import EPOCHS, build, turns
from benchmarks.workloads import WORKLOADS, Workload


def train(workload: Workload, folder: Path, kind: str) -> None:
    trainer = build(keras, keras.optimizers.SGD, workload)
    index, workers = 0, 1
    if kind != "fit":
        import paceline.keras  # Only here, so that plain `fit` runs without PyTorch on the other backends.

        trainer = paceline.keras.distribute(trainer)
        index, workers = trainer.cluster.index, trainer.cluster.num_workers
    callbacks = [turns(keras, workload, folder, index)]
    trainer.fit(*workload.data(), batch_size=workload.batch * workers, epochs=EPOCHS, verbose=0, callbacks=callbacks)


if __name__ == "__main__":
    name, folder, kind = sys.argv[1:]
    train(WORKLOADS[name], Path(folder), kind)
