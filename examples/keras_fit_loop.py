"""Fits a line with Keras's `fit` in a loop, on points that each worker draws itself.

python examples/keras_fit_loop.py

hosts="--ps_hosts=localhost:2224 --worker_hosts=localhost:2222,localhost:2223"
python examples/keras_fit_loop.py $hosts --job_name=ps --task_index=0 &
python examples/keras_fit_loop.py $hosts --job_name=worker --task_index=1 &
python examples/keras_fit_loop.py $hosts --job_name=worker --task_index=0; wait
"""

import paceline.keras  # Before Keras, so that each worker can take its own GPU.

# isort: split
import argparse

import numpy as np

import keras
from paceline.hooks import StopAtStep


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000, help="the global step at which to stop")
    parser.add_argument("--directory", help="keep checkpoints here, and resume from them")
    for flag in ("--ps_hosts", "--worker_hosts", "--job_name", "--task_index"):
        parser.add_argument(flag, help="read by Paceline; see docs/clusters.md")
    arguments = parser.parse_args()

    net = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    net.compile("sgd", "mse")
    hooks = [StopAtStep(last_step=arguments.steps)]

    # A ps task serves from here on, and exits with the job.
    with paceline.keras.distribute(
        net, paceline.Async(), directory=arguments.directory, local_data=True, hooks=hooks
    ) as job:
        worker = job.cluster.index
        rng = np.random.default_rng([worker, job.global_step])
        while not job.should_stop:
            x = rng.normal(size=(8, 1))
            history = job.fit(x, 3 * x - 1, verbose=0).history
            if history and job.local_step % 50 == 1:
                print(
                    f"worker {worker}  local step {job.local_step}  global step {job.global_step}  "
                    f"loss {history['loss'][0]:.2e}",
                    flush=True,
                )
    if job.is_chief:
        slope, intercept = (weights.item() for weights in net.get_weights())
        print(f"y = {slope:.3f} x {intercept:+.3f} at global step {job.global_step}")


if __name__ == "__main__":
    main()
