"""Each folder that a release wrote resumes to the result that the release reached, and the commands read it."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from paceline.coordinator.history import History
from released import scripts

HERE = Path(__file__).parent
# A table's rows are always float32, and Keras keeps its rate and metrics so. Other CPUs round those differently.
TOLERANCES = {"tables": 1e-5, "run-v1": 1e-5, "keras": 1e-5}

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(params=scripts.SCRIPTS)
def folder(request, tmp_path):
    return shutil.copytree(HERE / "folders" / request.param, tmp_path / request.param)


def recorded(folder):
    return load_file(HERE / "results" / f"{folder.name}.safetensors")


def command(*arguments):
    done = subprocess.run([sys.executable, "-m", "paceline", *arguments], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_released_folder_resumes_to_the_result_of_its_release(folder):
    result, expected = scripts.start(folder.name, folder, is_first=False), recorded(folder)
    assert result["steps"].tolist() == expected["steps"].tolist(), "the first and last steps differ"
    assert_close(result, expected, rtol=0, atol=TOLERANCES.get(folder.name, 1e-9))


def test_a_recorded_checkpoint_in_pieces_resumes_to_the_weights_of_plain_pytorch(tmp_path):
    net = scripts.small_net(is_first=True)
    optimizer = torch.optim.Adam(net.parameters(), 0.05)
    for x, y in zip(*(column.split(8) for column in scripts.DATA), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(net(x), y).backward()
        optimizer.step()
    result = scripts.in_pieces(shutil.copytree(HERE / "pieces", tmp_path / "run"), is_first=False)
    assert_close(result, {"steps": [3, 5], "weights": net.state_dict()}, rtol=0, atol=1e-9)


def test_report_and_status_read_a_released_folder(folder, tmp_path):
    step, page = int(recorded(folder)["steps"][0]), tmp_path / "page.html"
    said = command("report", folder, "--output", page)
    assert ("history.json" in said) == (folder.name == "run-v1"), said
    text = " ".join(re.sub(r"<[^>]*>", " ", page.read_text()).split())
    assert re.search(rf"Step Size Written {step} [\d.]+ kB", text), "the page does not list the checkpoint"
    status = json.loads(command("status", folder, "--json"))
    assert (status["state"], status["global_step"]) == ("finished", step)


def test_a_released_history_is_written_back_with_all_that_it_had():
    stored = (HERE / "folders" / "diloco" / "history.json").read_bytes()
    written = json.loads(msgspec.json.encode(msgspec.json.decode(stored, type=History)))
    assert written == json.loads(stored) | {"alerts": [], "alert_totals": []}
