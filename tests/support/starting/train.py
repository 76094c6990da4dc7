"""The user's script, the same under every launcher. Each worker prints one line of JSON."""

import argparse
import json
import os
import select
import signal
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import paceline

EPOCHS, BATCH = 2, 8
INPUTS = torch.linspace(-1, 1, 90).view(45, 2).sin()
TARGETS = INPUTS.prod(1, keepdim=True)


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def plain_weights():
    model, optimizer = build()
    for _ in range(EPOCHS):
        for inputs, targets in zip(INPUTS.split(BATCH), TARGETS.split(BATCH), strict=True):
            optimizer.zero_grad()
            F.mse_loss(model(inputs), targets).backward()
            optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


def die_once(session, signals):
    """DIE is `index:step:file`. The file tells the restarted worker to live."""
    index, step, file = os.environ["DIE"].split(":")
    if (session.cluster.index, session.global_step) == (int(index), int(step)) and not Path(file).exists():
        Path(file).touch()
        os._exit(137)  # A container's first process cannot send itself SIGKILL.
    if session.global_step == int(step) and os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0":
        select.select([signals], [], [])  # Or a survivor would finish before torchrun's SIGTERM came.


def await_the_end(record):
    """LATE is a rank and a count of restarts. That process comes once the others have finished and left."""
    while json.loads(record.read_text())["status"]["state"] != "finished":
        time.sleep(0.05)
    time.sleep(2)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--directory")
    arguments, flags = parser.parse_known_args()
    print("ready", file=sys.stderr, flush=True)
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    model, optimizer = build()
    if os.environ.get("LATE") == f"{os.environ.get('RANK')} {os.environ.get('TORCHELASTIC_RESTART_COUNT')}":
        await_the_end(Path(arguments.directory, "run.json"))
    with paceline.Session(model, optimizer, F.mse_loss, directory=arguments.directory) as session:
        for _ in session.epochs(EPOCHS):
            for inputs, targets in session.batches((INPUTS, TARGETS), BATCH, shuffle=False):
                session.step(inputs, targets)
                if "DIE" in os.environ:
                    die_once(session, signals)
    result = {
        "index": session.cluster.index,
        "strategy": session.strategy.name,
        "steps": session.local_step,
        "threads": torch.get_num_threads(),
        "flags": flags,
        "weights": nn.utils.parameters_to_vector(model.parameters()).tolist(),
    }
    os.write(1, f"{json.dumps(result)}\n".encode())


if __name__ == "__main__":
    main()
