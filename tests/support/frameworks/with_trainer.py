"""A stock script for the Trainer. It names Paceline nowhere."""

import json

from transformers import Trainer, TrainerCallback, TrainingArguments

from frameworks import common


class Reporter(TrainerCallback):
    """Writes a log as the library's integrations do."""

    def __init__(self, reach, path):
        self.reach, self.path = reach, path

    def on_step_begin(self, *_, **__):
        self.reach("body")

    def on_step_end(self, *_, **__):
        self.reach("stepped")

    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero:
            with self.path.open("a") as file:
                print(json.dumps(steady(logs | {"step": state.global_step})), file=file)


def steady(log):
    return {key: value for key, value in log.items() if not key.endswith(("runtime", "per_second", "flos"))}


def train(reach, folder, batch, dropout=0.0, kind=Trainer, resume=None, callbacks=(), data=None, **options):
    model = common.model(dropout)
    settings = {
        "per_device_train_batch_size": batch, "num_train_epochs": common.EPOCHS, "learning_rate": 0.01,
        "adam_epsilon": 1e-2, "max_grad_norm": 0.5, "warmup_steps": 2, "logging_steps": 2, "save_steps": 4,
        "eval_strategy": "epoch", "report_to": "none", "use_cpu": True, "disable_tqdm": True,
    }  # fmt: skip
    args = TrainingArguments(folder, **settings | options)
    folder.mkdir(exist_ok=True)
    trainer = kind(
        model, args, common.collate, data or common.texts(), common.texts(10, 2),
        callbacks=[Reporter(reach, folder / "log.jsonl"), *callbacks],
    )  # fmt: skip
    trainer.train(resume)
    trainer.save_model()
    return model.state_dict(), {"logs": list(map(steady, trainer.state.log_history))}


def files(folder):
    """What the run has written: by checkpoint, its weights and its optimizer's state; and the log."""
    import torch
    from safetensors.torch import load_file

    saved = {
        path.name: (load_file(path / "model.safetensors"), torch.load(path / "optimizer.pt")["state"])
        for path in folder.glob("checkpoint-*")
    }
    log = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    return saved | {"final": load_file(folder / "model.safetensors")}, log
