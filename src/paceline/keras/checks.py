"""Refuses, before the first step, the models and options that a job could not train as Keras would."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

import keras
from paceline.cluster import Cluster
from paceline.errors import UsageError
from paceline.keras.backends.base import KerasBackend
from paceline.keras.capture import ONE_UPDATE
from paceline.keras.embedding import tables_in
from paceline.keras.optimizer_spec import is_built_in
from paceline.keras.steps import overrides
from paceline.session.session import Session

_KERAS_WAYS = {
    "optimizer": "Pass it to model.compile",
    "loss": "Pass it to model.compile",
    "metrics": "Pass Keras metrics to model.compile",
    "scheduler": "Give the optimizer a LearningRateSchedule, or pass a LearningRateScheduler callback to fit",
    "precision": 'Call keras.mixed_precision.set_global_policy("mixed_bfloat16") before building the model',
    "micro_batches": "Give the optimizer gradient_accumulation_steps",
    "accumulate": "Give the optimizer gradient_accumulation_steps",
    "device": "The model stays where Keras has put it; choose with CUDA_VISIBLE_DEVICES or KERAS_TORCH_DEVICE",
}


def check_options(options: Mapping[str, Any]) -> None:
    """Refuses the options that a Session lacks, and those that Keras has its own way to set."""
    known = [name for name in inspect.signature(Session).parameters if name not in ("model", "strategy", *_KERAS_WAYS)]
    for name in options:
        if name in _KERAS_WAYS:
            raise UsageError(f"distribute takes no `{name}`. {_KERAS_WAYS[name]}.")
        if name not in known:
            raise UsageError(f"distribute has no option `{name}`. It has strategy, local_data, {', '.join(known)}.")


def check_model(model: Any, cluster: Cluster, backend: KerasBackend) -> None:
    """Refuses a model that is unbuilt, uncompiled, stateful, distributed already, or on an unusable device."""
    if not isinstance(model, keras.Model):
        raise UsageError(f"model is a {type(model).__name__}. Pass a Keras 3 model; for PyTorch, use paceline.Session.")
    layers = model._flatten_layers(include_self=False)  # noqa: SLF001
    if not model.weights or not (model.built or all(layer.built for layer in layers)):
        raise UsageError(
            "The model is not built, so it has no weights to share. Begin it with keras.Input(shape), "
            "or call it on one batch, before `distribute`."
        )
    if not model.compiled:
        raise UsageError("The model is not compiled. Call model.compile(optimizer, loss) before `distribute`.")
    if keras.distribution.distribution() is not None or getattr(model, "_distribute_strategy", None):
        raise UsageError(
            "The model is under keras.distribution or a tf.distribute strategy, which would share the work a "
            "second time. Build it outside them."
        )
    if cluster.num_workers > 1 and (stateful := [layer.name for layer in layers if getattr(layer, "stateful", False)]):
        raise UsageError(
            f"{stateful[0]} is stateful, so it needs the same rows of every batch, and workers take slices. "
            "Use stateful=False, and pass the state as initial_state."
        )
    synchronized = [layer.name for layer in layers if getattr(layer, "synchronized", False) and layer.trainable]
    if cluster.num_workers > 1 and synchronized:
        raise UsageError(
            f"{synchronized[0]} has synchronized=True, which shares statistics only under tf.distribute. Here each "
            "slice of a batch has its own. Use synchronized=False, or a GroupNormalization or LayerNormalization."
        )
    if isinstance(weight := model.weights[0].value, torch.Tensor) and not (weight.is_cpu or weight.is_cuda):
        raise UsageError(
            f"Keras has put the model on {weight.device.type}, and Paceline runs only on CPUs and CUDA. "
            "Set KERAS_TORCH_DEVICE=cpu before Keras is imported."
        )
    if cluster.coordinator and backend.gpus() > 1:
        raise UsageError(
            f"Keras sees {backend.gpus()} GPUs, so every worker would use the first. Put `import paceline.keras` "
            "before `import keras`, or give each worker its own CUDA_VISIBLE_DEVICES."
        )
    if backend.gpus() and not torch.cuda.is_available():
        raise UsageError(
            "Keras is on a GPU that PyTorch, which carries the gradients, cannot use. Install a CUDA build of "
            'PyTorch, or hide the GPU with CUDA_VISIBLE_DEVICES="". On a Mac, uninstall tensorflow-metal.'
        )


def check_optimizer(model: Any, options: Mapping[str, Any]) -> None:
    """Refuses a missing or a second optimizer, and settings that a job could not honour."""
    optimizer = model.optimizer
    for name, value in vars(model).items():
        is_optimizer = isinstance(value, keras.optimizers.Optimizer | torch.optim.Optimizer)
        if is_optimizer and value is not optimizer and value is not getattr(optimizer, "inner_optimizer", None):
            raise UsageError(f"The model's train_step has a second optimizer, `{name}`. {ONE_UPDATE}")
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise UsageError("The model has no Keras optimizer. Pass one to model.compile.")
    if not model.trainable_weights:
        raise UsageError("The model has no trainable weights. Unfreeze a layer, and compile it again.")
    if overrides(model, "train_step") and (tables := tables_in(model)):
        raise UsageError(
            f"The model has a train_step of its own, in which the gradient of the table {tables[0].name} would not "
            "be among the others. Override compute_loss in its place."
        )
    if getattr(optimizer, "dynamic_growth_steps", 2000) != 2000:
        raise UsageError("The job has one loss scale, which doubles every 2000 steps. Leave dynamic_growth_steps out.")
    if options.get("warm_start") and is_built_in(optimizer) and "ScheduleFree" in type(optimizer).__name__:
        raise UsageError(
            f"{type(optimizer).__name__} copies the weights when it is built, before warm_start could set them. "
            "Load the weights into the model before `distribute`."
        )
