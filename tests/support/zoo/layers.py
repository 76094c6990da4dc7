"""The layers and utilities of `torch.nn` that keep state, draw random numbers, or hold their weights unusually."""

from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.ao import quantization
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.nn.utils import parametrizations, parametrize, prune, rnn
from torch.utils.checkpoint import checkpoint

from zoo.case import Case, descent, ids, numbers


class Calls(nn.Module):
    """Calls `layer` as `how(layer, inputs)` says."""

    def __init__(self, layer, how):
        super().__init__()
        self.layer, self.how = layer, how

    def forward(self, inputs):
        return self.how(self.layer, inputs)


def after_linear(layer, *shape, how=None, **options):
    """A case whose inputs have this shape. A linear layer comes first, so that gradients pass through `layer`."""
    shape = shape or (6,)

    def model():
        return nn.Sequential(nn.Linear(shape[-1], shape[-1]), Calls(layer(), how) if how else layer())

    return Case(model, numbers(*shape), **options)


def wrapped(utility, **options):
    return after_linear(lambda: utility(nn.Linear(6, 6)), **options)


def table(layer, **options):
    return Case(lambda: nn.Sequential(layer(), nn.Linear(6, 2)), ids(40, 3), **options)


def materialized(layer, *shape):
    def model():
        built = nn.Sequential(nn.Linear(shape[-1], shape[-1]), layer())
        built(torch.randn(4, *shape))
        return built

    return Case(model, numbers(*shape))


def pruned(layer, method=prune.l1_unstructured, **options):
    method(layer, "weight", amount=0.3, **options)
    return layer


def pruned_globally():
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    prune.global_unstructured([(layer, "weight") for layer in model], prune.L1Unstructured, amount=0.3)
    return model


def symmetric(layer):
    return parametrize.register_parametrization(layer, "weight", Calls(None, lambda _, weight: weight + weight.T))


def packed(layer, inputs):
    lengths = 1 + (inputs[:, 0, 0] > 0).long() + (inputs[:, 0, 1] > 0).long()
    return layer(rnn.pack_padded_sequence(inputs, lengths, batch_first=True, enforce_sorted=False))[1][0][-1]


def normalized():
    return nn.Sequential(nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6), nn.Dropout(0.2))


def quantization_aware(backend, **changes):
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 3))
    model.qconfig = quantization.get_default_qat_qconfig(backend)._replace(**changes)
    return quantization.prepare_qat(model)


def with_itself(layer, inputs):
    return layer(inputs, inputs)


def adaptive_softmax(layer, inputs):
    return layer.log_prob(inputs)


def quantized(backend, **changes):
    return Case(partial(quantization_aware, backend, **changes), lambda: numbers(6)().float(), tolerance=1e-5)


SHAPES = {1: (4, 5), 2: (4, 3, 3), 3: (4, 2, 2, 2)}
ATTENTION = {"nhead": 2, "dim_feedforward": 8, "batch_first": True}
LAYERS = {
    "BatchNorm_cumulative": after_linear(partial(nn.BatchNorm1d, 6, momentum=None)),
    "BatchNorm_untracked": after_linear(partial(nn.BatchNorm1d, 6, track_running_stats=False)),
    "SyncBatchNorm": after_linear(
        partial(nn.SyncBatchNorm, 6), plain_model=after_linear(partial(nn.BatchNorm1d, 6)).model, is_joined=True
    ),
    "GroupNorm": after_linear(partial(nn.GroupNorm, 2, 4), 4, 5),
    "LayerNorm": after_linear(partial(nn.LayerNorm, 6)),
    "RMSNorm": after_linear(partial(nn.RMSNorm, 6)),
    "LocalResponseNorm": after_linear(partial(nn.LocalResponseNorm, 2), 4, 5),
    "Dropout": after_linear(nn.Dropout),
    "AlphaDropout": after_linear(nn.AlphaDropout),
    "FeatureAlphaDropout": after_linear(nn.FeatureAlphaDropout, 4, 5),
    "RReLU": after_linear(nn.RReLU),
    "PReLU": after_linear(nn.PReLU),
    "FractionalMaxPool2d": after_linear(partial(nn.FractionalMaxPool2d, 2, 2), 2, 5, 5),
    "FractionalMaxPool3d": after_linear(partial(nn.FractionalMaxPool3d, 2, 2), 1, 5, 5, 5),
    "gumbel_softmax": after_linear(nn.Identity, how=lambda _, x: nn.functional.gumbel_softmax(x, hard=True)),
    "Bilinear": after_linear(partial(nn.Bilinear, 6, 6, 2), how=with_itself),
    "AdaptiveLogSoftmaxWithLoss": after_linear(
        partial(nn.AdaptiveLogSoftmaxWithLoss, 6, 9, [3, 6], 1.5), how=adaptive_softmax
    ),
    "Embedding_padding": table(partial(nn.Embedding, 40, 6, padding_idx=1)),
    "Embedding_max_norm": table(partial(nn.Embedding, 40, 6, max_norm=1.0)),
    "Embedding_sparse_max_norm": table(
        partial(nn.Embedding, 40, 6, max_norm=1.0, sparse=True), optimizer=descent
    ),
    "Embedding_frozen_max_norm": table(lambda: nn.Embedding.from_pretrained(torch.randn(40, 6), max_norm=1.0)),
    "Embedding_by_frequency": table(partial(nn.Embedding, 40, 6, scale_grad_by_freq=True)),
    "EmbeddingBag_max": table(partial(nn.EmbeddingBag, 40, 6, mode="max")),
    "EmbeddingBag_max_norm": table(partial(nn.EmbeddingBag, 40, 6, max_norm=0.5)),
    "RNN": after_linear(partial(nn.RNN, 6, 3, 2, dropout=0.3, batch_first=True), 3, 6),
    "GRU": after_linear(partial(nn.GRU, 6, 3, 2, dropout=0.3, batch_first=True, bidirectional=True), 3, 6),
    "LSTM": after_linear(partial(nn.LSTM, 6, 4, 2, dropout=0.3, batch_first=True, proj_size=2), 3, 6),
    "LSTM_packed": after_linear(partial(nn.LSTM, 6, 4, batch_first=True), 3, 6, how=packed),
    "RNNCell": after_linear(partial(nn.RNNCell, 6, 3)),
    "GRUCell": after_linear(partial(nn.GRUCell, 6, 3)),
    "LSTMCell": after_linear(partial(nn.LSTMCell, 6, 3)),
    "MultiheadAttention": after_linear(
        partial(nn.MultiheadAttention, 6, 2, 0.2, add_bias_kv=True, batch_first=True), 3, 6,
        how=lambda layer, x: layer(x, x, x),
    ),
    "TransformerEncoderLayer": after_linear(partial(nn.TransformerEncoderLayer, 6, **ATTENTION), 3, 6),
    "Transformer": after_linear(
        partial(nn.Transformer, 6, num_encoder_layers=1, num_decoder_layers=1, **ATTENTION), 3, 6, how=with_itself
    ),
    "ParameterList": after_linear(lambda: nn.ParameterList([*torch.randn(2, 6)]), how=lambda p, x: x * p[0] + p[1]),
    "ParameterDict": after_linear(lambda: nn.ParameterDict({"a": torch.randn(6)}), how=lambda p, x: x * p["a"]),
    "shared_module": Case(lambda: nn.Sequential(*[normalized()] * 2)),
    "LazyLinear": materialized(partial(nn.LazyLinear, 3), 6),
    "LazyBatchNorm1d": materialized(nn.LazyBatchNorm1d, 4, 5),
    "LazyConv1d": materialized(partial(nn.LazyConv1d, 2, 2), 4, 5),
    "LazyLinear_not_run": after_linear(partial(nn.LazyLinear, 3), refused="1.weight has no values yet"),
    "weight_norm": wrapped(parametrizations.weight_norm),
    "weight_norm_by_hook": wrapped(nn.utils.weight_norm),
    "spectral_norm": wrapped(parametrizations.spectral_norm),
    "spectral_norm_by_hook": wrapped(nn.utils.spectral_norm),
    "orthogonal": wrapped(parametrizations.orthogonal),
    "parametrization": wrapped(symmetric),
    "prune": wrapped(pruned),
    "prune_at_random": wrapped(partial(pruned, method=prune.random_unstructured)),
    "prune_rows": wrapped(partial(pruned, method=prune.ln_structured, n=2, dim=0)),
    "prune_globally": Case(pruned_globally),
    "skip_init": after_linear(lambda: nn.utils.skip_init(nn.Linear, 6, 6).apply(nn.Linear.reset_parameters)),
    "checkpoint": after_linear(normalized, how=partial(checkpoint, use_reentrant=False)),
    "checkpoint_reentrant": after_linear(normalized, how=partial(checkpoint, use_reentrant=True)),
    "checkpoint_wrapper": after_linear(lambda: checkpoint_wrapper(normalized())),
    "checkpoint_wrapper_reentrant": after_linear(lambda: checkpoint_wrapper(normalized(), CheckpointImpl.REENTRANT)),
    "functional_call": after_linear(
        partial(nn.Linear, 6, 6), how=lambda f, x: torch.func.functional_call(f, {"weight": f.weight.tanh()}, x)
    ),
    "traced_symbolically": Case(lambda: torch.fx.symbolic_trace(normalized())),
    "scripted": Case(lambda: torch.jit.script(normalized())),
    "quantized_weights": quantized("x86", activation=nn.Identity),
    "quantized_per_tensor": replace(quantized("qnnpack"), warning="zero_point"),
}  # fmt: skip
for axes, shape in SHAPES.items():
    LAYERS |= {
        f"BatchNorm{axes}d": after_linear(partial(getattr(nn, f"BatchNorm{axes}d"), 4), *shape),
        f"InstanceNorm{axes}d": after_linear(
            partial(getattr(nn, f"InstanceNorm{axes}d"), 4, affine=True, track_running_stats=True), *shape
        ),
        f"Dropout{axes}d": after_linear(getattr(nn, f"Dropout{axes}d"), *shape),
        f"Conv{axes}d": after_linear(partial(getattr(nn, f"Conv{axes}d"), 4, 2, 2, groups=2), *shape),
        f"ConvTranspose{axes}d": after_linear(partial(getattr(nn, f"ConvTranspose{axes}d"), 4, 2, 2), *shape),
    }
