"""The `train.py` of the pages: the README's loop, with a small model and data around it.

It needs only PyTorch and Paceline. With HOLD=n, its workers wait at step n until there is a file named go.
"""

import json
import re

import pytest
import torch
import torch.nn.functional as F

from manual.pages import find

_SETTING = """
import json, os, sys, time

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import paceline

torch.manual_seed(0)
model = torch.nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
loader = DataLoader(TensorDataset(inputs := torch.randn(72, 4), inputs[:, :3].argmax(1)), 12)
"""
_HOLD = """
def hold(*_):
    while session.global_step == int(os.environ.get("HOLD", -1)) and not os.path.exists("go"):
        time.sleep(0.05)


model.register_forward_pre_hook(hold)
print("imported", file=sys.stderr)
"""
_REPORT = """
session.close()
if session.is_chief:
    weights = torch.cat([weight.flatten() for weight in model.parameters()]).tolist()
    print("result", json.dumps({"strategy": session.strategy.name, "step": session.global_step, "weights": weights}))
"""


def text():
    return _SETTING + _HOLD + find("README.md", "session.update(loss)").text + _REPORT


def plain_weights():
    exec(_SETTING, names := {})
    model, optimizer = names["model"], names["optimizer"]
    for _ in range(10):
        for inputs, labels in names["loader"]:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    return torch.cat([weight.flatten() for weight in model.parameters()]).tolist()


def assert_trained(printed, strategy=None):
    """To the weights of plain PyTorch; near them, if the order of the updates was free."""
    (result,) = map(json.loads, re.findall(r"result (\{.*\})", printed))
    assert result["step"] == 60 and strategy in (None, result["strategy"])
    assert result["weights"] == pytest.approx(plain_weights(), abs=0.3 if result["strategy"] == "async" else 1e-5)
