"""The README's form, with no `with` and no `close()`. Arguments: a directory, and how the data is read."""

import atexit
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.data import DataLoader, Dataset

import paceline
from paceline.hooks import Evaluate


class Ones(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.ones(4), torch.ones(1)


class UsesAPool(paceline.Hook):
    def end(self, session):
        with ThreadPoolExecutor() as pool:
            print("pool", pool.submit(abs, -1).result())


directory, how = sys.argv[1:]
model = torch.nn.Linear(4, 1)
hooks = [Evaluate(Ones(), 8), *[UsesAPool()] * (how != "atexit")]
optimizer = torch.optim.SGD(model.parameters(), 0.01)
session = paceline.Session(model, optimizer, torch.nn.functional.mse_loss, directory=directory, hooks=hooks)
if how == "atexit":
    atexit.register(lambda: print(list(session.evaluate(Ones(), 8))))
if how == "next":
    batches = session.batches(Ones(), 4)
    session.step(*next(batches))
    sys.exit()
for x, y in session.batches(Ones(), 4) if not how.startswith("SIG") else DataLoader(Ones(), 1, num_workers=1):
    session.step(x, y)
    if how.startswith("SIG") and session.global_step == 7:
        os.killpg(0, signal.Signals[how])
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)  # Until the loader's process has died of it.
