"""A stock script for Trainer, Accelerate or Lightning. Only its launcher decides what distributes it."""

import os
import sys
from itertools import count
from pathlib import Path

from torch import nn
from torch.utils.data import DataLoader, StackDataset

from benchmarks.scripts.torch_parts import build, loss_of, tensors
from benchmarks.timeline import Recorder
from benchmarks.workloads import WORKERS, WORKLOADS

framework, workload, folder = sys.argv[1], WORKLOADS[sys.argv[2]], Path(sys.argv[3])
recorder, steps = Recorder(folder, int(os.environ.get("RANK") or os.environ["PACELINE_INDEX"])), count(1)
network, optimizer = build(workload)
inputs, targets = tensors(workload)
data = StackDataset(inputs=inputs, targets=targets)


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = network

    def forward(self, inputs, targets):
        return {"loss": loss_of(workload)(self.network(inputs), targets)}


def note_step():
    recorder.step(next(steps) * workload.batch * WORKERS)


def with_trainer():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Noting(TrainerCallback):
        def on_step_end(self, *_, **__):
            note_step()

    args = TrainingArguments(
        folder / "out", per_device_train_batch_size=workload.batch, max_steps=10**9, use_cpu=True, disable_tqdm=True,
        max_grad_norm=workload.clip_norm or 0, ddp_find_unused_parameters=False, save_strategy="no",
    )  # fmt: skip
    Trainer(WithLoss(), args, train_dataset=data, optimizers=(optimizer, None), callbacks=[Noting()]).train()


def with_accelerate():
    from accelerate import Accelerator, DistributedDataParallelKwargs

    accelerator = Accelerator(cpu=True, kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True)])
    model, stepper, loader = accelerator.prepare(WithLoss(), optimizer, DataLoader(data, workload.batch, shuffle=True))
    while True:
        for batch in loader:
            accelerator.backward(model(**batch)["loss"])
            if workload.clip_norm:
                accelerator.clip_grad_norm_(model.parameters(), workload.clip_norm)
            stepper.step()
            stepper.zero_grad()
            note_step()


def with_lightning():
    import lightning
    from lightning.pytorch.strategies import DDPStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = WithLoss()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def on_train_batch_end(self, *_):
            note_step()

        def configure_optimizers(self):
            return optimizer

    lightning.Trainer(
        accelerator="cpu", devices=WORKERS, strategy=DDPStrategy(gradient_as_bucket_view=True), max_epochs=-1,
        gradient_clip_val=workload.clip_norm, default_root_dir=folder, logger=False, enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Module(), DataLoader(data, workload.batch, shuffle=True))  # fmt: skip


{"trainer": with_trainer, "accelerate": with_accelerate, "lightning": with_lightning}[framework]()
