"""Trains a cut model through the faults in FOLDER/job.json, one after another, and stops soon after the last.

A fault is [worker, point, signal]. It strikes once the job has been whole for two steps, or at a point of a rejoin, at
once. SIGSTOP ends after two leases, and "hang" never. "with 3" kills worker 3 as well.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1]))

import paceline
from paceline import fault_points
from paceline.hooks import Checkpoint
from slicing.oracle import cut, hashed

EXAMPLES, BATCH, SLICES, LEASE, CLIP, LARGEST = 64, 16, 4, 2, 0.5, 0.35


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.BatchNorm1d(8), nn.Linear(8, 14), nn.Linear(14, 8)

    def forward(self, x):
        return x + self.down(F.dropout(self.up(self.norm(x)).tanh(), 0.2, self.training))


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks, self.head = nn.Linear(6, 8), nn.Sequential(Block(), Block()), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def prepared(name):
    """The model, its optimizer and schedule, the loss and the data."""
    torch.manual_seed(0)
    if name == "llama":
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=31, attention_dropout=0.2, use_cache=False, **sizes)).double()
        tokens = torch.randint(31, (EXAMPLES, 7))
        data, loss = (tokens[:, :-1], tokens[:, 1:]), lambda out, y: F.cross_entropy(out.logits.transpose(1, 2), y)
    else:
        model, loss = Tower().double(), F.cross_entropy
        data = torch.randn(EXAMPLES, 6).double(), torch.randint(3, (EXAMPLES,))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98), loss, data


def clamp(model):
    """An edit between steps, which copies have to follow."""
    for parameter in model.parameters():
        if parameter.dim() == 2:
            parameter.data.clamp_(-LARGEST, LARGEST)


def plain(name, steps):
    """One process that runs the slices in turn."""
    model, optimizer, scheduler, loss, (inputs, targets) = prepared(name)
    for epoch, start in (divmod(step * BATCH, EXAMPLES) for step in range(steps)):
        before, after = [buffer.clone() for buffer in model.buffers()], []
        optimizer.zero_grad()
        for number, rows in enumerate(cut(torch.arange(start, start + BATCH), SLICES)):
            torch.manual_seed(hashed("step", 0, 0, epoch, start, number))
            for buffer, value in zip(model.buffers(), before, strict=True):
                buffer.copy_(value)
            (loss(model(inputs[rows]), targets[rows]) / SLICES).backward()
            after.append([buffer.clone() for buffer in model.buffers()])
        for buffer, *values in zip(model.buffers(), *after, strict=True):
            buffer.copy_(sum(values) / SLICES if buffer.is_floating_point() else values[0])
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        scheduler.step()
        clamp(model)
    return state_of(model, optimizer)


def state_of(model, optimizer):
    return {"weights": dict(model.state_dict()), "optimizer": optimizer.state_dict()["state"]}


class Faults:
    """A file marks each that has struck, with its step."""

    def __init__(self, folder, faults):
        self._folder, self._faults, self._index = folder, faults, paceline.Cluster.detect().index
        self.step = self._whole_steps = 0

    def note_step(self, step, was_whole):
        self.step, self._whole_steps = step, self._whole_steps + 1 if was_whole else 0

    @property
    def are_over(self):
        return self._next() is None and self._is_calm(len(self._faults))

    def reach(self, point):
        if (number := self._next()) is None or self._faults[number][:2] != [self._index, point]:
            return
        if point.endswith(" piece") or self._is_calm(number):
            (self._folder / f"fault-{number}").write_text(str(self.step))
            name = self._faults[number][2]
            if name.startswith("with "):
                os.kill(int((self._folder / f"pids-{name[5:]}").read_text().split()[-1]), signal.SIGKILL)
                name = "SIGKILL"
            if name == "SIGSTOP":
                subprocess.Popen(["sh", "-c", f"sleep {2 * LEASE + 1}; kill -CONT {os.getpid()}"])
            os.kill(os.getpid(), signal.Signals["SIGSTOP" if name == "hang" else name])

    def _next(self):
        return next((n for n in range(len(self._faults)) if not (self._folder / f"fault-{n}").exists()), None)

    def _is_calm(self, number):
        last = max((int((self._folder / f"fault-{n}").read_text() or 10**9) for n in range(number)), default=0)
        return self._whole_steps >= 2 and self.step >= last + 3


def watch(model, optimizer, faults):
    """The first module runs on every stage, if only to give what an earlier one has sent."""
    first = model.model.embed_tokens if hasattr(model, "lm_head") else model.stem
    first.register_forward_hook(lambda *_: faults.reach("forward" if model.training else "evaluation"))
    optimizer.register_step_post_hook(lambda *_: faults.reach("optimizer"))
    backward = torch.autograd.backward

    def watched(*arguments, **options):
        faults.reach("backward")
        backward(*arguments, **options)

    torch.autograd.backward = watched
    fault_points.listeners.append(faults.reach)


def main(folder):
    job, index = json.loads((folder / "job.json").read_text()), paceline.Cluster.detect().index
    with (folder / f"pids-{index}").open("a") as pids:
        print(os.getpid(), file=pids)
    model, optimizer, scheduler, loss, data = prepared(job["model"])
    faults, carried = Faults(folder, job["faults"]), 0
    watch(model, optimizer, faults)

    def weighted(outputs, targets):
        """As if by tokens, so that the workers cannot take the number of examples for the weight."""
        return loss(outputs, targets), 7.0 * len(targets)

    options = {"directory": folder / "run", "hooks": [Checkpoint(every_steps=3)], "slices": SLICES, "clip_norm": CLIP}
    with paceline.Session(model, optimizer, weighted, scheduler=scheduler, **options) as session:
        for _ in session.epochs(10**6):
            for inputs, targets in session.batches(data, BATCH, shuffle=False):
                carried += 1
                if job["loop"] == "step":
                    session.step(inputs, targets)
                elif job["loop"] == "update":
                    session.update(*weighted(model(inputs), targets))
                else:
                    session.backward(*weighted(model(inputs), targets))
                    optimizer.step()
                if session.last_step.reason != "accumulating":
                    if session.last_step.applied:
                        if job["loop"] != "step":  # After a death, the survivors wait here, before their edit.
                            with torch.no_grad():
                                model.eval()(inputs)
                            model.train()
                        clamp(model)
                        with (folder / f"carried-{index}").open("a") as log:
                            print(session.global_step, carried, file=log)
                    faults.note_step(session.global_step, session.last_step.applied and carried == job["usual"])
                    time.sleep(0.05 * (carried > job["usual"]))  # Leaves the cores to the replacement.
                    carried = 0
                if faults.are_over and (folder / "go").exists():
                    session.request_stop()
            session.evaluate(data, batch_size=BATCH)
    torch.save(state_of(model, optimizer) | {"step": session.global_step}, folder / f"result-{index}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
