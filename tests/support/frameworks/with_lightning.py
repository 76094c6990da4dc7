"""A stock script for Lightning. It names Paceline nowhere."""

import copy
import csv
import os

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from frameworks import common


class Writer(lightning.LightningModule):
    def __init__(self, reach, dropout):
        super().__init__()
        self.reach, self.model = reach, common.model(dropout)

    def on_train_start(self):
        reach, self.reach = self.reach, None
        if "hybrid" not in os.environ.get("PACELINE_STRATEGY", ""):  # A sharded model refuses to be copied.
            copy.deepcopy(self)  # As for an average of the weights.
        self.reach = reach

    def on_train_batch_start(self, *_):
        self.reach("body")

    def training_step(self, batch, batch_idx):
        outputs = self.model(**batch)
        self.log("loss", outputs.loss, batch_size=int((batch["labels"][:, 1:] != -100).sum()))
        return outputs.loss

    def on_train_batch_end(self, *_):
        self.reach("stepped")

    def validation_step(self, batch, batch_idx):
        self.log("score", self.model(**batch).logits[:, 1, 0].mean(), batch_size=len(batch["labels"]))

    def configure_optimizers(self):
        optimizer = common.adam(self.parameters())
        total = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def train(reach, folder, batch, dropout=0.0, resume=None, callbacks=(), data=None, **options):
    module = Writer(reach, dropout)
    settings = {
        "max_epochs": common.EPOCHS, "gradient_clip_val": 0.5, "log_every_n_steps": 2, "accelerator": "cpu",
        "precision": "64-true", "enable_model_summary": False, "enable_progress_bar": False,
    }  # fmt: skip
    saving = ModelCheckpoint(every_n_train_steps=4, save_top_k=-1)
    trainer = lightning.Trainer(
        default_root_dir=folder, logger=CSVLogger(folder), callbacks=[saving, *callbacks], **settings | options
    )
    sets = (data or common.texts(), common.texts(10, 2))
    trainer.fit(module, *(DataLoader(texts, batch, collate_fn=common.collate) for texts in sets), ckpt_path=resume)
    return module.state_dict(), {"step": trainer.global_step, "epoch": trainer.current_epoch}


def files(folder):
    """What the run has written: by checkpoint, its weights, optimizer state and counts; and the log."""
    (version,) = (folder / "lightning_logs").iterdir()
    saved = {path.name: torch.load(path, weights_only=False) for path in (version / "checkpoints").iterdir()}
    parts = {
        name: (c["state_dict"], c["optimizer_states"][0]["state"], c["loops"]["fit_loop"]["epoch_loop.batch_progress"])
        for name, c in saved.items()
    }
    with (version / "metrics.csv").open() as file:
        return parts, [{key: float(value) for key, value in row.items() if value} for row in csv.DictReader(file)]
