"""The cases that differ from the ordinary loop only in their model, optimizer, data or options."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from maths import models
from maths.recipes import Recipe, adam, whole_batches

OPTIMIZERS = {
    name: kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and name not in ("Optimizer", "LBFGS")
}


def using(kind, *arguments, **options):
    return lambda model: [kind(model.parameters(), *arguments, **options)]


def masked_sentences():
    """In order, the first batch has a slice without a label on 2 or 3 workers, and the second has no label."""
    words, labels = models.sentences()
    labels[:5] = labels[10:20] = -100
    return words, labels


def padded_sentences():
    """In order, the first slice looks up only padding, and so does all of the second batch."""
    words, labels = models.sentences()
    words[:5] = words[10:20] = 0
    return words, labels


def masked_labels():
    """Masked as `masked_sentences` are."""
    inputs, labels = models.labelled()
    labels[:5] = labels[10:20] = -100
    return inputs, labels


def masked_loss(outputs, labels):
    """Without a label it is 0 / 0, and its gradient is NaN."""
    count = (labels != -100).sum()
    return (F.cross_entropy(outputs, labels, reduction="none") * (labels != -100)).sum() / count, count


def normalized_twice(kind):
    return models.normalized(kind).append(kind(3, affine=False, track_running_stats=False))


def with_a_nan():
    inputs, targets = models.points()
    inputs[8, 0] = torch.nan
    return inputs, targets


def root_loss(outputs, targets):
    """Finite everywhere, but its gradient is not where a target is 0."""
    return F.mse_loss(outputs, targets) + (outputs * targets).abs().sqrt().mean()


def with_a_zero():
    inputs, targets = models.points()
    targets[8, 0] = 0
    return inputs, targets


def steep_inputs():
    inputs, targets = models.points(dtype=torch.float32)
    return 50_000 + 1000 * inputs, targets


def half_frozen():
    model = models.mlp()
    model[0].requires_grad_(False)
    return model


def unfreeze(model, optimizers, step):
    if step >= 2:
        model[0].requires_grad_(True)


def add_group(model, optimizers, step):
    """Its first update is on the short batch, which most workers sit out."""
    unfreeze(model, optimizers, step)
    if step >= 2 and len(optimizers[0].param_groups) == 1:
        optimizers[0].add_param_group({"params": model[0].parameters(), "lr": 0.02})


def set_rate(model, optimizers, step):
    optimizers[0].param_groups[0]["lr"] = 0.1 / (1 + step)


def sparse_and_dense(model):
    return [optim.SparseAdam(model[0].parameters(), 0.05), optim.AdamW(model[2].parameters(), 0.02)]


def decays(optimizers):
    return [lr_scheduler.ExponentialLR(each, 0.8 - 0.2 * number) for number, each in enumerate(optimizers)]


def loader(data, **options):
    return (DataLoader(TensorDataset(*data), 10, shuffle=True, **options),)


def generator_function(data):
    def generate():
        yield from whole_batches(data, 10, shuffle=False)

    return (generate,)


def tiny_loss(outputs, targets):
    """Without a loss scale, its gradients vanish in float16."""
    return F.mse_loss(outputs, targets) * 1e-7


tokens = Recipe(models.language, data=models.sentences, loss=models.token_loss)
masked = replace(tokens, data=masked_sentences, shuffle=False, scheduler=decays)
sparse = replace(tokens, model=partial(models.language, sparse=True), optimizers=using(optim.SGD, 0.5))
images = Recipe(models.convolution, data=partial(models.points, shape=(3, 3, 3)))
steep = Recipe(models.Steep, using(optim.SGD, 1e-4), steep_inputs, lambda outputs, _: outputs.mean(), tolerance=4e-3)
synchronized = Recipe(
    partial(models.normalized, nn.SyncBatchNorm), plain_model=partial(models.normalized, nn.BatchNorm1d)
)
bf16 = Recipe(
    lambda: models.mlp().float(),
    data=partial(models.points, dtype=torch.float32),
    options={"precision": "bf16"},
    tolerance=1e-2,
)
fp16 = replace(bf16, optimizers=using(optim.SGD, 1e6), loss=tiny_loss, options={"precision": "fp16"}, tolerance=2e-3)

RECIPES = {
    "step": Recipe(),
    "update": Recipe(by_update=True),
    "token_weights": tokens,
    "token_weights_by_update": replace(tokens, by_update=True),
    "slice_of_weight_zero": masked,
    "micro_batches": Recipe(options={"micro_batches": 2}, scheduler=decays),
    "micro_batches_of_tokens": replace(masked, options={"micro_batches": 3}),
    "accumulate": Recipe(options={"accumulate": 2, "clip_norm": 0.5}, scheduler=decays, by_update=True),
    "accumulate_tokens": replace(masked, options={"accumulate": 2}, by_update=True),
    "accumulate_micro_batches": replace(tokens, options={"accumulate": 2, "micro_batches": 2}),
    "scheduler": Recipe(scheduler=decays),
    "scheduler_of_momentum": Recipe(
        optimizers=adam, scheduler=lambda optimizers: [lr_scheduler.OneCycleLR(optimizers[0], 0.1, 7)]
    ),
    "rate_set_by_hand": Recipe(before_step=set_rate),
    "clipping": Recipe(options={"clip_norm": 0.8}),
    "nonfinite_slice": Recipe(data=with_a_nan, scheduler=decays),
    "nonfinite_gradient": Recipe(data=with_a_zero, loss=root_loss, options={"clip_norm": 0.8}),
    "frozen": Recipe(half_frozen, using(optim.AdamW, 0.05)),
    "unfreezing": Recipe(half_frozen, adam, before_step=unfreeze),
    "added_group": Recipe(half_frozen, lambda model: adam(model[2]), before_step=add_group),
    "unused_parameter": Recipe(
        models.Branches, using(optim.AdamW, 0.05, weight_decay=0.5), models.rarely_large, shuffle=False
    ),
    "fp16_sum_would_overflow": steep,
    "fp16_micro_batches_would_overflow": replace(steep, options={"micro_batches": 2}),
    "tied": replace(tokens, model=partial(models.language, tied=True)),
    "sparse": sparse,
    "sparse_with_momentum": replace(sparse, optimizers=using(optim.SGD, 0.5, momentum=0.9)),
    "sparse_adagrad": replace(sparse, optimizers=using(optim.Adagrad, 0.1)),
    "sparse_micro_batches": replace(sparse, options={"micro_batches": 2}),
    "sparse_on_some_workers": Recipe(models.SparseOrDense, using(optim.SGD, 0.5), models.rarely_large, shuffle=False),
    "empty_sparse": replace(
        sparse,
        model=partial(models.language, sparse=True, padding_idx=0),
        optimizers=sparse_and_dense,
        data=padded_sentences,
        shuffle=False,
    ),
    "list_of_optimizers": replace(sparse, optimizers=sparse_and_dense, scheduler=decays),
    "odd_shapes": Recipe(models.OddShapes, adam, options={"clip_norm": 1.0}),
    "mixed_dtypes": Recipe(models.MixedTypes, tolerance=1e-5),
    "channels_last_fused": replace(images, optimizers=using(optim.AdamW, 0.05, fused=True)),
    "integer_buffers": Recipe(models.Counting, using(optim.SGD, 0.02)),
    "compiled": Recipe(lambda: torch.compile(models.mlp(), backend="eager", dynamic=True), plain_model=models.mlp),
    "sync_batch_norm": synchronized,
    "sync_batch_norm_by_update": replace(synchronized, by_update=True),
    "sync_batch_norm_cumulative": replace(
        images,
        model=partial(models.convolution, partial(nn.SyncBatchNorm, momentum=None)),
        plain_model=partial(models.convolution, partial(nn.BatchNorm2d, momentum=None)),
    ),
    "sync_batch_norm_slice_of_weight_zero": replace(
        synchronized, data=masked_labels, loss=masked_loss, shuffle=False, options={"clip_norm": 0.5}
    ),
    "sync_batch_norm_twice_with_weight_zero": Recipe(
        partial(normalized_twice, nn.SyncBatchNorm),
        data=masked_labels,
        loss=masked_loss,
        shuffle=False,
        by_update=True,
        plain_model=partial(normalized_twice, nn.BatchNorm1d),
    ),
    "sync_batch_norm_nonfinite": replace(synchronized, data=with_a_nan),
    "sync_batch_norm_fp16": replace(
        fp16,
        model=lambda: models.normalized(nn.SyncBatchNorm).float(),
        plain_model=lambda: models.normalized(nn.BatchNorm1d).float(),
    ),
    "data_loader": Recipe(source=loader),
    "data_loader_with_a_process": Recipe(source=partial(loader, num_workers=1)),
    "dataset": Recipe(source=lambda data: (list(zip(*data, strict=True)), 10)),
    "generator_function": Recipe(source=generator_function, shuffle=False),
    "bf16": bf16,
    "bf16_by_update": replace(bf16, by_update=True),
    "fp16": fp16,
    "fp16_by_update": replace(fp16, by_update=True),
    "optimizer_nesterov": Recipe(optimizers=using(optim.SGD, 0.1, 0.9, nesterov=True, foreach=True)),
    "optimizer_amsgrad": Recipe(optimizers=using(optim.Adam, torch.tensor(0.05), amsgrad=True)),
    "optimizer_centered": Recipe(optimizers=using(optim.RMSprop, centered=True, momentum=0.5, foreach=True)),
}
RECIPES |= {f"optimizer_{name}": Recipe(optimizers=using(kind, 0.05)) for name, kind in OPTIMIZERS.items()}
RECIPES["optimizer_SparseAdam"] = replace(
    sparse, optimizers=lambda model: [optim.SparseAdam(model[0].parameters(), 0.05)],
    model=lambda: nn.Sequential(nn.Embedding(models.WORDS, models.WORDS, sparse=True)).double(),
)  # fmt: skip
RECIPES["optimizer_Muon"] = Recipe(partial(models.mlp, bias=False), using(optim.Muon, 0.05))
