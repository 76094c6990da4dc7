"""Models with tables, each of which is built with Paceline's layer or with Keras's own, from the same rows."""

import numpy as np

import keras
import paceline.keras
from keras import layers, ops, optimizers
from keras_jobs.models import EXAMPLES, dense

IDS, WIDTH = 30, 4
QUIET = {"verbose": 0, "shuffle": False}
_rng = np.random.default_rng(3)
X = _rng.integers(1, IDS - 5, (EXAMPLES, 4))
X[_rng.random(X.shape) < 0.3 * (np.arange(4) > 1)] = 0
Y = (X[:, :1] % 3 - 1.0).astype("float32")


@keras.saving.register_keras_serializable(package="tests")
class Embedding(layers.Embedding):
    """Keras's own. On TensorFlow the product has it add up the uses of an id, as it does on torch and JAX."""

    @property
    def embeddings(self):
        return ops.multiply(self._embeddings, 1.0)


def table(is_ours, name="items", ids=IDS, std=0.4, **options):
    if is_ours:
        layer = paceline.keras.Embedding(ids, WIDTH, init_std=std, name=name, **options)
    else:
        layer = Embedding(ids, WIDTH, embeddings_initializer="zeros", name=name, **options)
        layer.build()
    if std:
        layer.set_weights([np.random.default_rng(len(name)).normal(0, std, (ids, WIDTH)).astype("float32")])
    return layer


def compiled(model, optimizer, loss="mse", **options):
    rng = np.random.default_rng(0)
    for variable in model.weights:
        if variable.name != "embeddings":
            variable.assign(rng.normal(0, 0.4, variable.shape).astype("float32"))
    model.compile(optimizer, loss, **options)
    return model


def pooled(layer, optimizer, *middle, dtype="int32", **options):
    stack = [keras.Input((4,), dtype=dtype), layer, layers.GlobalAveragePooling1D(), *middle, dense(1)]
    return compiled(keras.Sequential(stack), optimizer, **options)


def ranker(is_ours, optimizer, std=0.4, **options):
    """Two tables, one of which is called twice, on ids that the model cuts and computes; and a masked loss."""
    ids = keras.Input((4,), dtype="int32")
    users, items = table(is_ours, "user", 7, std), table(is_ours, std=std, mask_zero=True)
    history = items(ids[:, 1:])
    parts = [users(ops.mod(ids[:, 0], 7)), layers.GlobalAveragePooling1D()(history), items(ids[:, :1])[:, 0]]
    hidden = dense(5, "tanh")(ops.concatenate(parts, axis=1))
    outputs = [dense(1, name="score")(hidden), dense(1, name="tags")(history)]
    return compiled(keras.Model(ids, outputs), optimizer, ["mse", "mse"], **options)


TARGETS = [Y, (X[:, 1:, None] % 2).astype("float32")]


def adam_with(for_tables):
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.Adam(0.02), {".*/embeddings": for_tables}))


def weights_of(model):
    return [weight for layer in model.layers for weight in layer.get_weights()]


def wide(ids):
    """Ids that are all alike in their lower 32 bits, and 0 only for 0."""
    return ids * 2**32 * np.where(ids % 2, -(2**25), 1)


def open_ids(trainer_of, is_ours, path):
    """One update admits every id, and trains only the rest of the model. From then on a table is as Keras's."""
    layer = table(is_ours, ids=None if is_ours else IDS, std=0, mask_zero=True)
    model, x = pooled(layer, optimizers.SGD(0.3), dtype="int64" if is_ours else "int32"), wide(X) if is_ours else X
    with trainer_of(model) as trainer:
        trainer.fit(x, Y, len(x), **QUIET)
        if not is_ours:
            layer.set_weights([np.zeros((IDS, WIDTH), "float32")])
        history = trainer.fit(x, Y, 20, 2, callbacks=[keras.callbacks.ModelCheckpoint(path)], **QUIET).history
    rows = layer.rows[wide(np.arange(IDS))].numpy() if is_ours else layer.get_weights()[0]
    assert np.abs(rows[1 : IDS - 5]).min() > 0
    return [history, rows, model.predict(x, len(x), verbose=0), ops.convert_to_numpy(keras.models.load_model(path)(x))]
