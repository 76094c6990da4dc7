"""`launch` in a real kernel, with a function, a model and an optimizer from its cells."""

import json
import os
import threading
import time

import nbformat
import psutil
import pytest
import torch
from jupyter_client import KernelManager
from nbclient import NotebookClient

CLASSES = """
import torch, paceline

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(3))

    def forward(self, inputs):
        return inputs @ self.weight

class Sign(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * parameter.grad.sign()

inputs = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
targets = inputs @ torch.tensor([1.0, -2.0, 0.25])
"""
TRAIN = """
def train(lr):
    model = Net()
    with paceline.Session(model, Sign(model.parameters(), lr), torch.nn.functional.mse_loss) as session:
        for batch in session.batches((inputs, targets), 4, shuffle=False):
            session.step(*batch)
    print("took", session.global_step, "steps")
    return model

models = paceline.launch(train, 0.125, workers=2, servers=1)
"""
SHOW = "assert all(type(model) is Net for model in models)\nprint([model.weight.tolist() for model in models])"
LINGER = """
def linger(folder):
    import os, pathlib, subprocess
    child = subprocess.Popen(["sleep", "300"])
    pathlib.Path(folder, f"ready-{os.getpid()}").touch()
    child.wait()

import os
paceline.launch(linger, os.getcwd())
"""


def plain_weights():
    scope = {}
    exec(CLASSES, scope)
    model = scope["Net"]()
    optimizer = scope["Sign"](model.parameters(), 0.125)
    for inputs, targets in zip(scope["inputs"].split(4), scope["targets"].split(4), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return model.weight.tolist()


def text_of(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_cells_define_what_is_launched_and_an_interrupt_leaves_nothing(tmp_path, tmp_path_factory):
    sources = [CLASSES, TRAIN, SHOW, LINGER]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    manager = KernelManager(kernel_name="python3", transport="ipc", ip=str(tmp_path_factory.mktemp("k") / "s"))
    client = NotebookClient(notebook, km=manager, timeout=180, allow_error_names=["KeyboardInterrupt"])
    environ = os.environ | {"TMPDIR": str(tmp_path), "IPYTHONDIR": str(tmp_path / "ipython")}
    running, over = [], threading.Event()

    def interrupt_when_ready():
        while len(list(tmp_path.glob("ready-*"))) < 2:
            if over.wait(0.05):
                return
        running.extend(psutil.Process(manager.provisioner.pid).children(recursive=True))
        manager.interrupt_kernel()

    with client.setup_kernel(cwd=tmp_path, env=environ, cleanup_kc=True):
        (thread := threading.Thread(target=interrupt_when_ready, name="interrupter")).start()
        try:
            for index, cell in enumerate(notebook.cells):
                client.execute_cell(cell, index)
        finally:
            over.set()
            thread.join()
        assert notebook.cells[3].outputs[-1].ename == "KeyboardInterrupt"
        assert len(running) == 6  # reaper, coordinator, two workers and their children
        deadline = time.monotonic() + 30
        while any(map(is_alive, running)) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not any(map(is_alive, running)) and manager.is_alive()
        assert list(tmp_path.glob("paceline-*")) == []
    assert all(f"[worker {index}] took 10 steps\n" in text_of(notebook.cells[1]) for index in range(2))
    assert json.loads(text_of(notebook.cells[2])) == [plain_weights()] * 2


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
