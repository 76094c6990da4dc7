"""Runs examples/digits.py with pauses, in float64 and without dropout, so that weights can be compared closely."""

import runpy
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch

import paceline
from hosts.pausing import Session

torch.set_default_dtype(torch.float64)
paceline.Session = Session
torch.nn.Dropout.forward = lambda self, inputs: inputs
runpy.run_path(str(Path(__file__).parents[3] / "examples" / "digits.py"), run_name="__main__")
