"""A task of TensorFlow's parameter server, under MonitoredTrainingSession."""

import itertools
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

from benchmarks.timeline import Recorder
from benchmarks.workloads import ADAGRAD_RATE, LEARNING_RATE, MOMENTUM, WORKERS, WORKLOADS, Layers


def _summed_rows(workload: Layers, ids: tf.Tensor) -> tf.Tensor:
    """Only the distinct rows travel."""
    table = tf.get_variable("table", (workload.rows, workload.widths[0]), initializer=tf.random_normal_initializer())
    distinct, positions = tf.unique(tf.reshape(ids, [-1]))
    rows = tf.nn.embedding_lookup(table, distinct)
    return tf.reduce_sum(tf.gather(rows, tf.reshape(positions, ids.shape)), axis=1)


def _loss(workload: Layers, inputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    if workload.rows:
        inputs = _summed_rows(workload, inputs)
    for number, shape in enumerate(workload.layers):
        weight = tf.get_variable(f"weight{number}", shape)
        bias = tf.get_variable(f"bias{number}", shape[1:], initializer=tf.zeros_initializer())
        inputs = tf.nn.bias_add(tf.matmul(tf.nn.relu(inputs) if number else inputs, weight), bias)
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=inputs))


def train(workload: Layers, folder: Path, mode: str, role: str, index: int, addresses: list[str]) -> None:
    tf.disable_eager_execution()
    cluster = tf.train.ClusterSpec({"ps": addresses[:1], "worker": addresses[1:]})
    worker = f"/job:worker/task:{index}"
    # An operation has one thread, as in PyTorch. A second may run beside it, so that sending overlaps computing.
    config = tf.ConfigProto(
        intra_op_parallelism_threads=1, inter_op_parallelism_threads=2, device_filters=["/job:ps", worker]
    )
    server = tf.train.Server(cluster, role, index, config=config)
    if role == "ps":
        server.join()

    recorder = Recorder(folder, index)
    data = workload.data()
    with tf.device(worker):
        batch = [tf.placeholder(array.dtype, (workload.batch, *array.shape[1:])) for array in data]
        # Dense examples are large, and stay in the worker's graph so that no step pays for a feed. Ids are fed.
        kept = [] if workload.rows else data
        feeds = [tf.placeholder(array.dtype, array.shape) for array in kept]
        local = [tf.Variable(feed, trainable=False, collections=[]) for feed in feeds]
        if local:
            rows = tf.random.uniform([workload.batch], maxval=workload.examples, dtype=tf.int32)
            batch = [tf.gather(variable, rows) for variable in local]
    rng = np.random.default_rng(index)

    def next_feed() -> dict[tf.Tensor, np.ndarray]:
        if local:
            return {}
        chosen = rng.integers(workload.examples, size=workload.batch)
        return {feed: array[chosen] for feed, array in zip(batch, data, strict=True)}

    with tf.device(tf.train.replica_device_setter(cluster=cluster, worker_device=worker)):
        global_step = tf.train.get_or_create_global_step()
        if workload.rows:
            optimizer = tf.train.AdagradOptimizer(ADAGRAD_RATE)
        else:
            optimizer = tf.train.MomentumOptimizer(LEARNING_RATE, MOMENTUM)
        if mode == "sync":
            optimizer = tf.train.SyncReplicasOptimizer(optimizer, WORKERS, WORKERS)
        update = optimizer.minimize(_loss(workload, *batch), global_step)
        # Spare tokens would let a worker run ahead, and have its gradients dropped as stale.
        hooks = [optimizer.make_session_run_hook(index == 0, num_tokens=0)] if mode == "sync" else []

    # A worker that found the chief unready would sleep for 30 s before it looked again.
    while index and not (folder / "initialized").exists():
        time.sleep(0.05)
    with tf.train.MonitoredTrainingSession(server.target, index == 0, config=config, hooks=hooks) as session:
        (folder / "initialized").touch()
        session.run([variable.initializer for variable in local], dict(zip(feeds, kept, strict=True)))
        for step in itertools.count(1):
            if mode == "sync":
                step = session.run([update, global_step], next_feed())[1]
            else:
                session.run(update, next_feed())
            recorder.step(step * workload.batch * WORKERS)


if __name__ == "__main__":
    name, folder, mode, role, index, *addresses = sys.argv[1:]
    train(WORKLOADS[name], Path(folder), mode, role, int(index), addresses)
