"""A stock script for Accelerate. It names Paceline nowhere."""

import json

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from frameworks import common


def train(reach, folder, batch, dropout=0.0, kind=Accelerator, accumulate=1, last_step=None, resume=None):
    accelerator = kind(cpu=True, project_dir=folder, gradient_accumulation_steps=accumulate)
    model = common.model(dropout)
    optimizer = common.adam(model.parameters())
    total = common.STEPS * accelerator.num_processes
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)
    loaders = [DataLoader(texts, batch, collate_fn=common.collate) for texts in (common.texts(), common.texts(10, 2))]
    model, optimizer, loader, valid, scheduler = accelerator.prepare(model, optimizer, *loaders, scheduler)
    first_epoch = skipped = steps = 0
    if resume:
        accelerator.load_state(folder / f"step_{resume}")
        steps, (first_epoch, skipped) = resume, divmod(resume, common.STEPS // common.EPOCHS)
    for epoch in range(first_epoch, common.EPOCHS):
        model.train()
        for inputs in accelerator.skip_first_batches(loader, skipped) if epoch == first_epoch and resume else loader:
            reach("body")
            with accelerator.accumulate(model):
                loss = model(**inputs).loss
                accelerator.gather(loss.repeat(batch))
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                reach("stepped")
                steps = getattr(accelerator, "global_step", steps + 1) if last_step is None else steps + 1
                if steps % 4 == 0:
                    accelerator.save_state(folder / f"step_{steps}")
            if steps == last_step:
                break
        assert loss.item() > 0
        model.eval()
        with torch.no_grad():
            guesses = [accelerator.gather_for_metrics(model(**inputs).logits[:, 1, 0]) for inputs in valid]
        if accelerator.is_main_process:
            with (folder / "log.jsonl").open("a") as file:
                print(json.dumps({"epoch": epoch, "score": torch.cat(guesses).sum().item()}), file=file)
        if steps == last_step:
            break
    accelerator.end_training()
    return model.state_dict(), {}


def files(folder):
    """What the run has written: by checkpoint, its weights and its optimizer's state; and the log."""
    from safetensors.torch import load_file

    saved = {
        path.name: (load_file(path / "model.safetensors"), torch.load(path / "optimizer.bin")["state"])
        for path in folder.glob("step_*")
    }
    return saved, [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
