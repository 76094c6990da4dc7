"""Local updates, compression, tables, prediction and Keras on a GPU, against plain training.

Without a GPU the same programs run on the CPU, in fewer layouts.
"""

import os
import re
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import paceline
from maths import local, tables
from maths.jobs import Job, Layout
from programs.on_gpu import GPU

LAYOUTS = pytest.mark.parametrize("layout", [Layout(2, 2), *[Layout(2)] * (GPU == "cuda")], ids=str)
COMPRESSIONS = {"zstd": 1e-3, "fp16": 2e-3, "int8": 5e-3, "int4": 2e-2, "topk=0.1": 0.25}
close = partial(assert_close, check_device=False, rtol=1e-4, atol=1e-4)


def predict(worker):
    with paceline.Session(nn.Sequential(nn.Linear(6, 6), nn.ReLU())) as session:
        return list(session.predict(local.DATA[0], 4)), session.model(local.DATA[0].to(session.device)).detach()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    @cache
    def run(layout):
        base = "sync" if layout.servers else "allreduce"
        cases = {name: partial(local.compressed, f"{base}:compression={name}") for name in COMPRESSIONS}
        cases |= {"average": partial(local.train, paceline.ModelAverage(local.PERIOD)), "predict": predict}
        if layout.servers:
            cases |= {
                name: partial(local.count_examples, f"{name}:communication_period=3") for name in ("agn", "elastic")
            }
            cases |= {"table": partial(tables.train, "adagrad")}
        return Job(layout, cases, tmp_path_factory.mktemp("cuda"))

    return run


@LAYOUTS
def test_averaging_follows_its_algorithm(job, layout):
    for result in job(layout).results("average"):
        assert all(tensor.device.type == GPU for tensor in result["weights"].values())
        close(result["weights"], local.plain_diloco(2, 1.0, 0.0)[0])


@pytest.mark.parametrize("name", ["agn", "elastic"])
def test_every_local_step_reaches_the_center(job, name):
    assert (job(Layout(2, 2)).results(name)[0][1] < 0).all()


@LAYOUTS
@pytest.mark.parametrize("name", COMPRESSIONS)
def test_compression_stays_near_plain_training(job, layout, name):
    start, end = local.plain_compressed()
    for weights, *_ in job(layout).results(name):
        assert (weights.cpu() - end).norm() <= COMPRESSIONS[name] * (end - start).norm()


@LAYOUTS
def test_predictions_come_to_the_cpu_in_order(job, layout):
    rows, expected = job(layout).results("predict")[0]
    assert_close(torch.stack(rows), expected.cpu())


def test_tables_on_servers_feed_a_model_on_the_gpu(job):
    for result in job(Layout(2, 2)).results("table"):
        close(result["closed"], tables.plain("adagrad", tables.initial())[0])


@pytest.mark.parametrize("backend", ["torch", "jax", "tensorflow"] if GPU == "cuda" else ["torch"])
@pytest.mark.parametrize("servers", ["0", "1"] if GPU == "cuda" else ["0"])
def test_keras_fits_on_the_gpu_as_it_does_alone(backend, servers):
    pytest.importorskip(backend)
    script = Path(__file__).parents[1] / "support" / "keras_jobs" / "on_gpu.py"
    command = [sys.executable, "-m", "paceline", "run", "--workers", "2", "--servers", servers, "--max-restarts", "0"]
    environ = os.environ | {
        "KERAS_BACKEND": backend,
        "NVIDIA_TF32_OVERRIDE": "0",
        "JAX_DEFAULT_MATMUL_PRECISION": "highest",
    }
    done = subprocess.run([*command, script], env=environ, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    found = re.findall(r"error (\S+) on (\S+) (\S+)", done.stdout)
    assert len(found) == 2
    for error, *devices in found:
        assert float(error) < 1e-4
        assert all(re.search(f"{GPU}|gpu", device, re.IGNORECASE) for device in devices)
