"""What a block runs in: a namespace with the small models and data that the pages assume, or a shell."""

import glob
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paceline
from manual import script
from manual.pages import ROOT
from starting.network import CONTAINER, connected_hosts, needs_namespaces

INPUTS = torch.randn(600, 4, generator=torch.Generator().manual_seed(0))
LABELS = INPUTS[:, :3].argmax(1)


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.encoder, self.head = nn.Linear(4, width), nn.Linear(width, 3)

    def forward(self, inputs):
        return self.head(self.encoder(inputs).relu())


def accuracy(model):
    return (model(INPUTS).argmax(1) == LABELS).float().mean().item()


class Python:
    """Call it to run the block. `names` has what the page takes for granted, and then what the block has made."""

    def __init__(self, block):
        torch.manual_seed(0)
        self.block, self.model, photos = block, Net(), TensorDataset(INPUTS, LABELS)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.5)
        self.has_run = False
        self.names = {
            "__name__": "__main__", "paceline": paceline, "torch": torch, "nn": nn, "F": F, "glob": glob,
            "DataLoader": DataLoader, "Net": Net, "model": self.model, "optimizer": self.optimizer,
            "loss": F.cross_entropy, "images": INPUTS, "labels": LABELS, "photos": photos,
            "loader": DataLoader(photos, 200), "train": photos, "valid": photos, "test": photos,
            **{name: getattr(paceline.hooks, name) for name in paceline.hooks.__all__},
        }  # fmt: skip

    def __call__(self, shorter=(), *, bare=False, **names):
        """`shorter` maps the page's numbers to smaller ones. A `bare` block is a whole script, and is given nothing."""
        text = self.block.text
        for long, short in dict(shorter).items():
            assert long in text
            text = text.replace(long, short)
        self.names = ({"__name__": "__main__"} if bare else self.names) | names
        self.has_run = True
        exec(compile("\n" * (self.block.line - 1) + text, self.block.page, "exec"), self.names)
        return self.names

    def __getitem__(self, name):
        return self.names[name]

    def assert_all_ran(self):
        assert self.has_run


class Shell:
    """Hands the block's commands out, each once, and runs them in bash beside `train.py` and `examples/`."""

    def __init__(self, block, tasks):
        self.block, self.folder, self._tasks, self._left = block, tasks.folder, tasks, block.commands
        self._hosts = []
        (self.folder / "train.py").write_text(script.text())
        (self.folder / "examples").symlink_to(ROOT / "examples")

    def use_hosts(self, *names):
        """Network namespaces, for fixed ports and for what listens widely. The first is 10.0.0.1, and the default."""
        if needs_namespaces.args[0]:
            pytest.skip(needs_namespaces.kwargs["reason"])
        self._hosts = connected_hosts(self._tasks, names)
        for host in self._hosts:
            for other in self._hosts:
                host.learn(other.name, other.ip)

    def take(self, fragment):
        """The first command that is left with this in it."""
        command = next((command for command in self._left if fragment in command), None)
        assert command, f"{self.block} has no further command with {fragment!r}"
        self._left.remove(command)
        return command

    def leave_out(self, fragment, reason):
        assert reason
        self.take(fragment)

    def rest(self):
        left, self._left = self._left, []
        return left

    def start(self, text, host=0, **environ):
        enter = [*self._hosts[host].enter, *CONTAINER] if self._hosts else []
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        return self._tasks.start([*enter, "bash", "-ec", text], {"PATH": path, "HOME": self.folder} | environ)

    def run(self, text, **environ):
        """What it printed."""
        task = self.start(text, **environ)
        printed = task.finish()
        assert "Traceback" not in task.log and "PacelineWarning" not in task.log, task.log
        return printed

    def run_afresh(self, text, **environ):
        """With no run to resume."""
        shutil.rmtree(self.folder / "runs", ignore_errors=True)
        return self.run(text, **environ)

    def release(self):
        """Lets the workers of `train.py` go on from HOLD."""
        (self.folder / "go").touch()

    def assert_all_ran(self):
        assert not self._left, f"These commands of {self.block} were neither run nor left out with a reason"
