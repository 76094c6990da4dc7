"""Every stateful or unusual layer of Keras, and every optimizer, each in a small model with its data."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

import keras
from keras import layers, ops, optimizers

EXAMPLES = 24
WORDS = np.array(["ash", "birch", "cedar", "elm", "fir", "oak"])


def numbers(*shape):
    return np.random.default_rng(1).normal(size=(EXAMPLES, *shape)).astype("float32")


def ids(*shape):
    return np.random.default_rng(2).integers(0, 6, (EXAMPLES, *shape)).astype("int32")


ROWS, SERIES = numbers(4), numbers(4, 3)
IMAGES = np.random.default_rng(3).uniform(size=(EXAMPLES, 8, 8, 3)).astype("float32")
PADDED = np.where(np.arange(4) > np.arange(EXAMPLES)[:, None] % 8 // 2, 0, ids(4) + 1).astype("int32")
TEXTS = np.array([" ".join(row) for row in WORDS[ids(3)]], object)
UNIT = {"value_range": (0, 1)}


@dataclass
class Exhibit:
    """`body` takes the model's input and whether this worker's script is the odd one. A dense layer follows it."""

    body: Callable
    x: np.ndarray = field(default_factory=lambda: ROWS)
    optimizer: Callable = lambda: optimizers.SGD(0.05)
    by_slice: bool = False
    """It draws random numbers or looks across the batch, so the result to expect is that of the slices in turn."""
    tolerance: float = 1e-4

    def build(self, seed):
        """Weights and adapted statistics depend on `seed`."""
        keras.utils.set_random_seed(seed)
        dtype = "string" if self.x.dtype == object else self.x.dtype.name
        inputs = keras.Input(self.x.shape[1:], dtype=dtype)
        hidden = layers.Flatten()(ops.cast(self.body(inputs, seed), "float32"))
        model = keras.Model(inputs, layers.Dense(2, kernel_initializer=keras.initializers.RandomNormal())(hidden))
        model.compile(self.optimizer(), "mse")
        return model


def chain(make, x=ROWS, **options):
    """The layers that `make` gives, one after the other."""

    def body(hidden, seed):
        for layer in keras.tree.flatten(make()):
            hidden = layer(hidden)
        return hidden

    return Exhibit(body, x, **options)


def drawing(make, x=ROWS):
    return chain(make, x, by_slice=True)


def adapted(layer, data):
    layer.adapt(data)
    return layer


def attending(make):
    def body(x, seed):
        hidden = layers.Dense(4)(x)
        layer = make()
        return layer([hidden, hidden]) if isinstance(layer, layers.Attention) else layer(hidden, hidden)

    return Exhibit(body, SERIES, by_slice=True)


def twice(layer):
    return [layer, layer]


def with_lora(layer, shape):
    layer.build(shape)
    layer.enable_lora(2)
    return layer


def quantized(layer, mode):
    layer.build((None, 4))
    layer.quantize(mode)
    return layer


def frozen(layer):
    layer.trainable = False
    return layer


def wrapped(*modules):
    return layers.TorchModuleWrapper(torch.nn.Sequential(*modules), output_shape=(None, 4))


def reversible(x, seed):
    layer = layers.ReversibleEmbedding(6, 3)
    return layer(layer(x), reverse=True)


class Counting(layers.Layer):
    """Its output depends on how many training passes there have been."""

    def build(self, shape):
        self.passes = self.add_weight((), "zeros", "int32", trainable=False)

    def call(self, x, training=False):
        if training:
            self.passes.assign_add(1)
        return x / ops.cast(1 + self.passes, x.dtype)


class Centering(layers.Layer):
    """It sets its trainable shift from the data, in the first training pass alone."""

    def build(self, shape):
        self.shift = self.add_weight(shape[-1:], "zeros")
        self.is_set = self.add_weight((), "zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.shift.assign(ops.stop_gradient(ops.where(self.is_set > 0, self.shift.value, -ops.mean(x, 0))))
            self.is_set.assign(1.0)
        return x + self.shift


def optimizing(make, **options):
    return chain(lambda: [layers.Dense(4, "tanh", name="a"), layers.Dense(3, name="b")], optimizer=make, **options)


def multiple():
    first, rest = optimizers.Adam(0.02), optimizers.SGD(0.05, momentum=0.5)
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(rest, {"a/.*": first}))


LAYERS = {
    "BatchNormalization": drawing(lambda: [layers.Dense(4), layers.BatchNormalization(momentum=0.5)]),
    "BatchNormalization renorm": drawing(lambda: layers.BatchNormalization(momentum=0.5, renorm=True)),
    "BatchNormalization frozen": chain(lambda: frozen(layers.BatchNormalization())),
    "BatchNormalization shared": drawing(lambda: twice(layers.BatchNormalization(momentum=0.5))),
    "other normalizations": chain(
        lambda: [
            layers.GroupNormalization(2),
            layers.LayerNormalization(),
            layers.RMSNormalization(),
            layers.UnitNormalization(),
            layers.PReLU(),
            layers.Rescaling(2.0),
        ]
    ),
    "SpectralNormalization": chain(lambda: layers.SpectralNormalization(layers.Dense(4, "tanh"))),
    "SpectralNormalization frozen": chain(lambda: frozen(layers.SpectralNormalization(layers.Dense(4, "tanh")))),
    "SpectralNormalization of an Embedding": chain(
        lambda: layers.SpectralNormalization(layers.Embedding(6, 3)), ids(2)
    ),
    "SpectralNormalization of a large kernel": chain(
        lambda: [layers.Dense(150), layers.SpectralNormalization(layers.Dense(150, "tanh"))]
    ),
    "a layer that sets its weight once": drawing(Centering),
    "a layer that counts": chain(Counting),
    "Normalization": Exhibit(lambda x, seed: adapted(layers.Normalization(), ROWS * (2 + seed) + 1)(x)),
    "Discretization": chain(lambda: [adapted(layers.Discretization(num_bins=4), ROWS), layers.Embedding(4, 2)]),
    "Discretization of each worker's own": Exhibit(lambda x, seed: layers.Discretization([0.0, 1.0 + seed])(x)),
    "CategoryEncoding": chain(lambda: layers.CategoryEncoding(6, "count"), ids(3)),
    "Embedding": chain(lambda: [layers.Embedding(7, 3, mask_zero=True), layers.GlobalAveragePooling1D()], PADDED),
    "ReversibleEmbedding": Exhibit(reversible, ids(2)),
    "LoRA": chain(lambda: [with_lora(layers.Embedding(6, 4), (None, 2)), with_lora(layers.Dense(3), (2, 4))], ids(2)),
    "int8": chain(lambda: [layers.Dense(4), quantized(layers.Dense(4), "int8")]),
    "float8": drawing(lambda: quantized(layers.Dense(4), "float8")),
    "TernaryDense": chain(lambda: layers.TernaryDense(4)),
    "EinsumDense": chain(
        lambda: [layers.EinsumDense("abc,cd->abd", (4, 2), bias_axes="d"), layers.Lambda(ops.tanh)], SERIES
    ),
    "ActivityRegularization": chain(lambda: [layers.Dense(4), layers.ActivityRegularization(0.1, 0.1)]),
    "regularizers": chain(
        lambda: layers.Dense(4, kernel_regularizer="l2", activity_regularizer=keras.regularizers.L2(0.1))
    ),
    "constraints": chain(lambda: layers.Dense(4, kernel_constraint=keras.constraints.MaxNorm(0.5))),
    "mixed_bfloat16": chain(lambda: layers.Dense(4, dtype="mixed_bfloat16"), tolerance=2e-2),
    "convolutions 1D": chain(
        lambda: [
            layers.Conv1D(3, 2),
            layers.DepthwiseConv1D(2),
            layers.Conv1DTranspose(2, 2),
            layers.SeparableConv1D(2, 2),
        ],
        SERIES,
    ),
    "convolutions 2D": chain(
        lambda: [
            layers.Conv2D(3, 3),
            layers.DepthwiseConv2D(2),
            layers.Conv2DTranspose(2, 2),
            layers.SeparableConv2D(2, 3),
        ],
        IMAGES,
    ),
    "convolutions 3D": chain(lambda: [layers.Conv3D(2, 2), layers.Conv3DTranspose(1, 2)], numbers(3, 3, 3, 1)),
    "Attention": attending(lambda: layers.Attention(use_scale=True, dropout=0.3)),
    "AdditiveAttention": attending(lambda: layers.AdditiveAttention(dropout=0.3)),
    "MultiHeadAttention": attending(lambda: layers.MultiHeadAttention(2, 2, dropout=0.3)),
    "GroupedQueryAttention": attending(lambda: layers.GroupQueryAttention(2, 2, 1, dropout=0.3)),
    "dropouts": drawing(
        lambda: [layers.Dropout(0.3), layers.AlphaDropout(0.2), layers.GaussianDropout(0.2), layers.GaussianNoise(0.3)]
    ),
    "spatial dropouts": drawing(
        lambda: [
            layers.SpatialDropout1D(0.3),
            layers.Reshape((2, 2, 3)),
            layers.SpatialDropout2D(0.3),
            layers.Reshape((1, 2, 2, 3)),
            layers.SpatialDropout3D(0.3),
        ],
        SERIES,
    ),
    "LSTM": drawing(lambda: layers.LSTM(3, dropout=0.3, recurrent_dropout=0.3), SERIES),
    "GRU": drawing(lambda: layers.Bidirectional(layers.GRU(2, dropout=0.3)), SERIES),
    "SimpleRNN": chain(lambda: [layers.Masking(), layers.SimpleRNN(3)], SERIES * (PADDED > 0)[..., None]),
    "StackedRNNCells": drawing(lambda: layers.RNN([layers.LSTMCell(2, dropout=0.3), layers.GRUCell(2)]), SERIES),
    "ConvLSTM1D": drawing(lambda: layers.ConvLSTM1D(2, 2, dropout=0.3), numbers(2, 3, 2)),
    "ConvLSTM2D": chain(lambda: layers.ConvLSTM2D(1, 2), numbers(2, 3, 3, 1)),
    "ConvLSTM3D": chain(lambda: layers.ConvLSTM3D(1, 2), numbers(2, 2, 2, 2, 1)),
    "stateful LSTM": Exhibit(lambda x, seed: layers.LSTM(2, stateful=True)(ops.reshape(x, (8, 4, 3))), SERIES),
    "TimeDistributed": drawing(lambda: layers.TimeDistributed(layers.BatchNormalization(momentum=0.5)), SERIES),
    "STFTSpectrogram": chain(lambda: layers.STFTSpectrogram("real", 4, 2, 4), numbers(8, 1) / 2),
    "MelSpectrogram": chain(lambda: layers.MelSpectrogram(8, 8, num_mel_bins=2, power_to_db=False), numbers(16) / 4),
    "Pipeline": drawing(lambda: layers.Pipeline([layers.RandomFlip(), layers.RandomInvert(0.5, **UNIT)]), IMAGES),
}
AUGMENTATIONS = {
    "AugMix": UNIT | {"num_chains": 1, "chain_depth": 1}, "AutoContrast": UNIT, "CenterCrop": {"height": 4, "width": 4},
    "ContrastLimitedAdaptiveHistogramEqualization": UNIT | {"tile_grid_size": (2, 2)}, "CutMix": {},
    "Equalization": UNIT, "MixUp": {}, "Mosaic": {}, "RandAugment": UNIT, "RandomBrightness": UNIT | {"factor": 0.3},
    "RandomColorDegeneration": UNIT | {"factor": 0.3}, "RandomColorJitter": UNIT | {"hue_factor": 0.3},
    "RandomContrast": UNIT | {"factor": 0.3}, "RandomCrop": {"height": 4, "width": 4}, "RandomElasticTransform": UNIT,
    "RandomErasing": UNIT, "RandomGaussianBlur": UNIT, "RandomGrayscale": {}, "RandomHue": UNIT | {"factor": 0.3},
    "RandomPerspective": {}, "RandomPosterization": UNIT | {"factor": 3}, "RandomRotation": {"factor": 0.3},
    "RandomSaturation": UNIT | {"factor": 0.3}, "RandomSharpness": UNIT | {"factor": 0.3},
    "RandomShear": {"x_factor": 0.3}, "RandomTranslation": {"height_factor": 0.3, "width_factor": 0.3},
    "RandomZoom": {"height_factor": 0.3}, "Resizing": {"height": 4, "width": 4},
    "Solarization": UNIT | {"threshold_factor": 0.5},
}  # fmt: skip
LAYERS |= {
    name: drawing(lambda name=name: [getattr(layers, name)(**AUGMENTATIONS[name]), layers.Resizing(3, 3)], IMAGES)
    for name in AUGMENTATIONS
}
ON_TORCH = {
    "TorchModuleWrapper": drawing(lambda: wrapped(torch.nn.Linear(4, 4), torch.nn.Dropout())),
    "TorchModuleWrapper with buffers": drawing(lambda: wrapped(torch.nn.BatchNorm1d(4))),
}
ON_JAX = {
    "JaxLayer": chain(
        lambda: layers.JaxLayer(lambda params, inputs: inputs * params[0], params=[np.ones(4, "float32")])
    ),
}
ON_TENSORFLOW = {
    "BatchNormalization synchronized": chain(lambda: layers.BatchNormalization(momentum=0.5, synchronized=True)),
    "IntegerLookup": chain(lambda: [adapted(layers.IntegerLookup(), ids(2)), layers.Embedding(7, 2)], ids(2)),
    "StringLookup": chain(
        lambda: layers.StringLookup(vocabulary=WORDS, output_mode="one_hot"), WORDS[ids()].astype(object)
    ),
    "StringLookup of each worker's own": Exhibit(
        lambda x, seed: layers.StringLookup(vocabulary=np.roll(WORDS, seed))(x), WORDS[ids(2)].astype(object)
    ),
    "TextVectorization": chain(lambda: adapted(layers.TextVectorization(output_mode="tf_idf"), TEXTS), TEXTS),
    "TextVectorization of each worker's own": Exhibit(
        lambda x, seed: adapted(
            layers.TextVectorization(7, output_mode="count", pad_to_max_tokens=True), TEXTS[seed::2]
        )(x),
        TEXTS,
    ),
    "Hashing": Exhibit(
        lambda x, seed: layers.Hashing(3, output_mode="one_hot")(layers.HashedCrossing(5)((x, x))), ids(1)
    ),
}
USUAL = "Adadelta Adafactor Adagrad Adam Adamax AdamW Ftrl Lamb Lion Muon Nadam RMSprop ScheduleFreeAdamW SGD"
OPTIMIZERS = {name: optimizing(lambda name=name: getattr(optimizers, name)(0.02)) for name in USUAL.split()}
OPTIMIZERS |= {
    "Adam with amsgrad and clipnorm": optimizing(lambda: optimizers.Adam(0.02, amsgrad=True, clipnorm=0.1)),
    "RMSprop centered": optimizing(lambda: optimizers.RMSprop(0.02, momentum=0.5, centered=True, global_clipnorm=0.1)),
    "a moving average": optimizing(lambda: optimizers.SGD(0.1, 0.5, True, use_ema=True, ema_overwrite_frequency=5)),
    "accumulation": optimizing(lambda: optimizers.Adam(0.02, gradient_accumulation_steps=3)),
    "a schedule": optimizing(lambda: optimizers.SGD(optimizers.schedules.CosineDecayRestarts(0.1, 3))),
    "loss_scale_factor": optimizing(lambda: optimizers.SGD(0.1, loss_scale_factor=64.0, global_clipnorm=0.1)),
    "LossScaleOptimizer": optimizing(lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.02), 64.0)),
    "MultiOptimizer": optimizing(multiple),
}
EXHIBITS = LAYERS | OPTIMIZERS | {"torch": ON_TORCH, "jax": ON_JAX, "tensorflow": ON_TENSORFLOW}[keras.config.backend()]

STATELESS = ("activations", "merging", "pooling", "reshaping")
"""Keras's packages of layers that only compute on each example. PReLU is in the zoo all the same."""
ELSEWHERE = {
    "Identity", "InputLayer", "Layer", "Wrapper", "Optimizer", "SimpleRNNCell", "MaxNumBoundingBoxes",
    "FlaxLayer", "TFSMLayer",
}  # fmt: skip
"""Bases and parts of exhibits; one that changes only labels; and two that wrap what is not installed or not trained."""


def left_out():
    """The layers and optimizers of the installed Keras that this file does not name."""
    words = set(re.findall(r"\w+", Path(__file__).read_text()))
    kinds = [kind for module in (layers, optimizers) for kind in vars(module).values() if isinstance(kind, type)]
    kinds = [kind for kind in kinds if issubclass(kind, keras.Layer | optimizers.Optimizer)]
    return {kind.__name__ for kind in kinds if not set(kind.__module__.split(".")) & set(STATELESS)} - words - ELSEWHERE
