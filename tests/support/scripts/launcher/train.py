"""Trains a line slowly enough for faults to land, and prints the final step."""

import time

import torch

import paceline

torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
data = torch.randn(240, 2), torch.randn(240, 1)
with paceline.Session(model, optimizer, torch.nn.functional.mse_loss, directory="run") as session:
    for inputs, targets in session.batches(data, 4):
        session.step(inputs, targets)
        time.sleep(0.02)
    print(f"final step {session.global_step}")
