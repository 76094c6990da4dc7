"""Small Keras models and their data. Weights come from NumPy, which is quicker than each backend's initializers."""

import numpy as np

import keras
from keras import layers, ops

EXAMPLES, BATCH = 43, 20
"""Three workers get 7, 7 and 6 examples, and then one of them gets the last 3."""


def started(model, seed=0):
    rng = np.random.default_rng(seed)
    for variable in model.weights:
        if "moving" not in variable.name:
            variable.assign(rng.normal(0, 0.4, variable.shape).astype("float32"))
    return model


def dense(units, activation=None, **options):
    return layers.Dense(units, activation, kernel_initializer="zeros", **options)


def table(examples=EXAMPLES, seed=1):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(examples, 5)).astype("float32")
    return x, (x[:, :3] + rng.normal(0, 0.5, (examples, 3))).argmax(1)


def classifier(optimizer=None, *middle, seed=0, metrics=("accuracy",), **first):
    model = keras.Sequential([keras.Input((5,)), dense(8, "tanh", **first), *middle, dense(3, "softmax")])
    model.compile(optimizer or keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=list(metrics))
    return started(model, seed)


class Penalty(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.supports_masking = True

    def call(self, x):
        self.add_loss(0.3 * ops.mean(ops.square(x)))
        return x


def texts():
    """Lengths rise along a batch, so that its slices have very different numbers of tokens."""
    rng = np.random.default_rng(2)
    tokens = rng.integers(1, 9, (EXAMPLES, 6))
    tokens[np.arange(6) > (np.arange(EXAMPLES) % BATCH // 4)[:, None]] = 0
    x = {"tokens": tokens.astype("int32"), "extra": rng.normal(size=(EXAMPLES, 2)).astype("float32")}
    y = {"tags": tokens % 3, "score": rng.normal(size=(EXAMPLES, 1)).astype("float32")}
    return x, y, rng.uniform(0.2, 2, (EXAMPLES, 1)).astype("float32")


def tagger():
    """Two inputs and outputs, a masked loss beside a summed one, `add_loss` and a regularizer."""
    tokens, extra = keras.Input((6,), dtype="int32", name="tokens"), keras.Input((2,), name="extra")
    embedded = Penalty()(layers.Embedding(9, 4, embeddings_initializer="zeros", mask_zero=True)(tokens))
    tags = dense(3, "softmax", name="tags", kernel_regularizer=keras.regularizers.L2(0.05))(embedded)
    score = dense(1, name="score")(ops.concatenate([layers.GlobalAveragePooling1D()(embedded), extra], axis=1))
    model = keras.Model({"tokens": tokens, "extra": extra}, {"tags": tags, "score": score})
    model.compile(
        keras.optimizers.SGD(0.1, momentum=0.9),
        {"tags": "sparse_categorical_crossentropy", "score": keras.losses.MeanSquaredError(reduction="sum")},
        loss_weights={"tags": 1.0, "score": 0.03},
        metrics={"tags": ["accuracy"]},
        weighted_metrics={"score": ["mae"]},
    )
    return started(model)


def decayed():
    """All that a server must be told of an optimizer: a schedule, clipping, and what is not decayed."""
    rate = keras.optimizers.schedules.CosineDecay(0.05, 8)
    optimizer = keras.optimizers.AdamW(rate, weight_decay=0.3, global_clipnorm=0.2, epsilon=0.01)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return classifier(optimizer)


class Halving(keras.optimizers.schedules.LearningRateSchedule):
    """It has no `get_config`."""

    def __call__(self, step):
        return 0.1 * ops.power(0.8, ops.cast(step, "float32"))


class Subclassed(keras.Model):
    """With a weight that the loss does not depend on, and a frozen layer."""

    def __init__(self):
        super().__init__()
        self.first, self.last = dense(8, "tanh", trainable=False), dense(3, "softmax")
        self.unused = self.add_weight((2,), "ones")

    def call(self, x):
        return self.last(self.first(x))


class OwnStep(Subclassed):
    """Doubles the loss, and logs it under a name of its own."""

    def train_step(self, *arguments):
        return getattr(self, f"_step_on_{keras.config.backend()}")(*arguments)

    def own_loss(self, y, outputs):
        return 2 * ops.mean(keras.losses.sparse_categorical_crossentropy(y, outputs))

    def update(self, gradients):
        self.optimizer.apply(gradients, self.trainable_weights)

    def _step_on_torch(self, data):
        self.zero_grad()
        loss = self.own_loss(data[1], self(data[0]))
        loss.backward()
        self.update([variable.value.grad for variable in self.trainable_weights])
        return {"doubled": loss}

    def _step_on_tensorflow(self, data):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = self.own_loss(data[1], self(data[0]))
        self.update(tape.gradient(loss, self.trainable_weights))
        return {"doubled": loss}

    def _step_on_jax(self, state, data):
        import jax

        trained, others, slots, metrics = state
        loss, gradients = jax.value_and_grad(
            lambda values: self.own_loss(data[1], self.stateless_call(values, others, data[0])[0])
        )(trained)
        trained, slots = self.stateless_update(slots, gradients, trained)
        return {"doubled": loss}, (trained, others, slots, metrics)

    def stateless_update(self, slots, gradients, trained):
        return self.optimizer.stateless_apply(slots, gradients, trained)


def subclassed(kind=Subclassed, optimizer=None):
    model = kind()
    model(table()[0][:2])
    model.compile(optimizer or keras.optimizers.SGD(0.1, weight_decay=0.5), "sparse_categorical_crossentropy")
    return started(model)


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return -(-len(self.x) // BATCH)

    def __getitem__(self, index):
        rows = slice(index * BATCH, (index + 1) * BATCH)
        return self.x[rows], self.y[rows]


def assert_close(ours, plain, tolerance=1e-4):
    keras.tree.assert_same_structure(ours, plain)
    for a, b in zip(keras.tree.flatten(ours), keras.tree.flatten(plain), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance)
