"""Cases for one process with `paceline.keras.Embedding`. Each compares it with Keras's layer, or meets a refusal."""

from contextlib import contextmanager, nullcontext

import numpy as np
import pytest

import keras
import paceline
from keras import callbacks, layers, ops, optimizers
from keras_jobs import recommenders
from keras_jobs.models import BATCH, assert_close, dense
from keras_jobs.recommenders import IDS, QUIET, TARGETS, WIDTH, X, Y, adam_with, pooled, ranker, table, weights_of
from paceline import DataError, PacelineWarning, UsageError, hooks
from paceline.keras import distribute


def same_training(make, x=X, y=Y, tolerance=1e-5, listed=list, **options):
    """Gives the trained twins. The batches have one size, since each size is compiled."""
    x, y = keras.tree.map_structure(lambda array: array[: 2 * BATCH], (x, y))
    plain, ours = make(False), make(True)
    first = weights_of(ours)
    expected = plain.fit(x, y, BATCH, 3, callbacks=listed(), **QUIET, **options)
    with distribute(ours) as job:
        assert_close(
            job.fit(x, y, BATCH, 3, callbacks=listed(), **QUIET, **options).history, expected.history, tolerance
        )
    assert_close(weights_of(ours), weights_of(plain), tolerance)
    assert not all(map(np.array_equal, first, weights_of(ours)))
    return ours, plain


@contextmanager
def restoring_32_bits():
    """For the cases that follow in this process."""
    mode = keras.config.x64_mode()
    try:
        yield
    finally:
        if keras.config.backend() == "jax":
            import jax

            jax.config.update("jax_enable_x64", False)
            jax.config.update("jax_explicit_x64_dtypes", "warn")
        keras.config.set_x64_mode(mode)


def tables_in_fit_evaluate_predict_and_files(folder):
    """Adagrad's epsilon is large enough for its place to matter, and every step is clipped."""

    def make(is_ours):
        return ranker(is_ours, optimizers.Adagrad(0.2, 0.01, epsilon=0.02, global_clipnorm=0.3))

    ours, plain = same_training(make, y=TARGETS)
    expected = plain.predict(X, len(X), verbose=0)
    with distribute(ours) as job:
        assert_close(job.evaluate(X, TARGETS, len(X), verbose=0), plain.evaluate(X, TARGETS, len(X), verbose=0))
        assert_close(job.predict(X, len(X), verbose=0), expected)
        assert_close(job.state_dict()["layers.0.embeddings.weight"].numpy(), plain.get_weights()[0])
    ours.save(folder / "ours.keras")
    assert_close(keras.models.load_model(folder / "ours.keras").predict(X, len(X), verbose=0), expected)


def tables_under_each_optimizer(folder):
    def halving():
        return [callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)]

    def decaying():
        return optimizers.schedules.ExponentialDecay(0.3, 2, 0.5)

    def ftrl(rate=0.3):
        return optimizers.Ftrl(rate, -0.4, 0.2, 0.002, 0.1, beta=0.3)

    def twins(optimizer, std=0.4):
        return lambda is_ours: pooled(table(is_ours, std=std), optimizer(), dtype="float32")

    same_training(twins(lambda: optimizers.SGD(0.3)), listed=halving)
    same_training(twins(lambda: optimizers.SGD(decaying())))
    same_training(twins(lambda: adam_with(optimizers.Adagrad(decaying()))))
    same_training(twins(ftrl, std=0))
    with distribute(twins(ftrl, std=0)(True)) as job, pytest.warns(PacelineWarning, match="Ftrl's learning rate"):
        job.fit(X, Y, len(X), callbacks=halving(), **QUIET)


class Factors(keras.Model):
    """It has only tables, and its loss calls one of them."""

    def __init__(self, is_ours):
        super().__init__()
        self.users, self.items = table(is_ours, "user"), table(is_ours, activity_regularizer="l2")

    def call(self, ids):
        return self.users(ids)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return ops.mean(ops.square(ops.sum(y_pred * self.items(y), axis=-1) - 1))


def tables_alone_frozen_and_in_half_precision(folder):
    def factors(is_ours):
        model = Factors(is_ours)
        model(X[:2, 0])
        model.compile(optimizers.Adagrad(optimizers.schedules.CosineDecay(0.3, 8)))
        return model

    def half(is_ours):
        layer = table(is_ours, dtype="mixed_float16")
        return pooled(layer, optimizers.LossScaleOptimizer(optimizers.SGD(0.3), 256.0))

    ours, _ = same_training(factors, X[:, 0], X[:, 1])
    assert int(ours.optimizer.iterations) == 6
    same_training(lambda is_ours: pooled(table(is_ours, trainable=False), "adam"))
    same_training(half, tolerance=1e-3)


class Thinned(layers.Layer):
    """Sets random ids to 0 in training."""

    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, ids, training=False):
        return ids * ops.cast(keras.random.uniform(ops.shape(ids), seed=self.seeds) < 0.7, "int32") if training else ids

    def compute_output_spec(self, ids, training=False):
        return keras.KerasTensor(ids.shape, ids.dtype)


def tables_with_ids_that_are_drawn_or_come_from_rows(folder):
    def drawn(is_ours):
        stack = [keras.Input((4,), dtype="int32"), Thinned(), table(is_ours), layers.Flatten(), dense(1)]
        is_on_torch = keras.config.backend() == "torch"
        return recommenders.compiled(keras.Sequential(stack), optimizers.SGD(0.3), jit_compile=not is_on_torch)

    def chained(is_ours, eagerly=True):
        ids, layer = keras.Input((4,), dtype="int32"), table(is_ours)
        rows = layer(ids)
        output = dense(1)(layers.Flatten()(rows + layer(ops.argmax(rows, axis=-1))))
        return recommenders.compiled(keras.Model(ids, output), optimizers.SGD(0.1), run_eagerly=eagerly)

    same_training(drawn)
    same_training(chained)
    if keras.config.backend() != "torch":
        with distribute(chained(True, eagerly=False)) as job, pytest.raises(UsageError, match="run_eagerly"):
            job.fit(X, Y, **QUIET)


def tables_resume_and_start_from_keras_files(folder):
    def make(is_ours=True):
        return pooled(table(is_ours), optimizers.Adagrad(0.2))

    def fit(trainer):
        halving = callbacks.ReduceLROnPlateau("loss", 0.5, patience=0, min_delta=9)
        return trainer.fit(X[:40], Y[:40], BATCH, 4, callbacks=[halving], **QUIET).history

    plain, ours = make(False), make()
    expected = fit(plain)
    with distribute(make(), directory=folder / "run", hooks=[hooks.StopAtStep(last_step=5)]) as job:
        fit(job)
    with distribute(ours, directory=folder / "run") as job:
        assert_close(fit(job), expected, 1e-5)
    assert_close(weights_of(ours), weights_of(plain), 1e-5)
    assert_close(paceline.load_weights(folder / "run")["layers.0.embeddings.weight"].numpy(), plain.get_weights()[0])

    plain.save(folder / "plain.keras")
    with distribute(warm := make(), warm_start=folder / "plain.keras"):
        assert_close(weights_of(warm), weights_of(plain), 0)
    ours.save_weights(folder / "ours.weights.h5")
    stack = [keras.Input((4,)), layers.Embedding(IDS, WIDTH), layers.GlobalAveragePooling1D(), dense(1)]
    (served := keras.Sequential(stack)).load_weights(folder / "ours.weights.h5")
    assert_close(served.get_weights(), weights_of(ours), 0)


class OwnStep(keras.Sequential):
    def train_step(self, *arguments):
        return super().train_step(*arguments)


class Branching(layers.Layer):
    def __init__(self):
        super().__init__()
        self.items = table(True)

    def call(self, ids):
        return ops.cond(ops.sum(ids) > 0, lambda: self.items(ids), lambda: self.items(ids * 0))

    def compute_output_shape(self, shape):
        return (*shape, WIDTH)


def refusals_of_tables(folder):
    def make(optimizer="sgd", layer=None):
        return pooled(layer or table(True), optimizer)

    for optimizer, words in [
        ("adam", "Adam has no rule .* table items.*MultiOptimizer"),
        (optimizers.SGD(momentum=0.9), "SGD with momentum would move every row"),
        (optimizers.Adagrad(weight_decay=0.1), "with weight_decay"),
        (optimizers.Ftrl(l2_shrinkage_regularization_strength=0.1), "with l2_shrinkage"),
        ("ftrl", "init_std=0"),
        (optimizers.SGD(clipnorm=1.0), "with clipnorm. Use global_clipnorm"),
        (optimizers.SGD(clipvalue=1.0), "with clipvalue"),
        (optimizers.SGD(loss_scale_factor=8.0), "with loss_scale_factor"),
        (optimizers.SGD(gradient_accumulation_steps=2), "with gradient_accumulation_steps"),
        (optimizers.SGD(use_ema=True), "use_ema"),
        (adam_with(optimizers.SGD(global_clipnorm=1.0)), "pass clip_norm"),
    ]:
        with pytest.raises(UsageError, match=words):
            distribute(make(optimizer))
    with pytest.raises(UsageError, match="Override compute_loss"):
        distribute(recommenders.compiled(OwnStep([keras.Input((4,)), table(True)]), "sgd"))
    with pytest.raises(UsageError, match="no `embeddings_regularizer`"):
        paceline.keras.Embedding(9, 2, embeddings_regularizer="l2")
    with pytest.raises(UsageError, match="Make input_dim None"):
        paceline.keras.Embedding(9, 2, max_rows=4)
    with pytest.raises(DataError, match="ids of float32"):
        paceline.keras.Embedding(2**24 + 1, 2)(np.ones(2, "float32"))

    with distribute(model := make()) as job:
        with pytest.raises(UsageError, match="get_weights would leave them out"):
            model.get_weights()
        with pytest.raises(UsageError, match="before `distribute`"):
            model.layers[0].set_weights([np.zeros((IDS, WIDTH))])
        with pytest.raises(UsageError, match="restore_best_weights"):
            job.fit(X, Y, callbacks=[callbacks.EarlyStopping("loss", restore_best_weights=True)], **QUIET)
        with pytest.raises(DataError, match=r"got the id 30, .* Raise input_dim"):
            job.predict(np.full((1, 4), IDS), verbose=0)
    if keras.config.backend() != "torch":
        with pytest.raises(UsageError, match="paceline export"):
            model.export(folder / "served", verbose=False)
    with pytest.raises(UsageError, match="trains only in a job"):
        model.fit(X, Y, **QUIET)
    if keras.config.backend() != "torch":
        with distribute(make(layer=Branching())) as job, pytest.raises(UsageError, match="inside a loop, a branch"):
            job.fit(X, Y, **QUIET)


def tables_with_open_ids(folder):
    with restoring_32_bits():
        ours = recommenders.open_ids(distribute, True, folder / "ours.keras")
        assert_close(ours, recommenders.open_ids(nullcontext, False, folder / "plain.keras"), 1e-5)

        limited = paceline.keras.Embedding(None, WIDTH, admit_after=3, max_rows=1)
        with distribute(pooled(limited, "sgd", dtype="int64")) as job:
            job.train_on_batch(np.array([[7, 7, 7, 5], [5, 2**40, 9, 9], [5, 2**40, 9, 1], [2**40] * 4]), Y[:4])
        assert [piece.ids.tolist() for piece in limited.rows.pieces()] == [[2**40]]
        if keras.config.backend() == "torch":
            with distribute(pooled(limited, "sgd", dtype="int64")) as job, pytest.raises(DataError, match="no uint64"):
                job.fit(X.astype(np.uint64), Y, **QUIET)
        for dtype, names in [("int64", X.astype(str)), ("string", X.astype(bytes).astype(object))]:
            with distribute(pooled(limited, "sgd", dtype=dtype)) as job, pytest.raises(DataError, match="hash_ids"):
                job.fit(names, Y, **QUIET)
        for dtype in ("int32", "float32"):
            with distribute(pooled(limited, "sgd", dtype=dtype)) as job, pytest.raises(DataError, match=dtype):
                job.predict(X, verbose=0)
            tower = keras.Sequential([keras.Input((4,), dtype="int64"), limited])
            with distribute(pooled(tower, "sgd", dtype=dtype)) as job, pytest.raises(DataError, match="do not fit"):
                job.fit(recommenders.wide(X), Y, **QUIET)
    if keras.config.backend() != "tensorflow":
        with pytest.raises(UsageError, match="has turned them off"):
            limited(X)
