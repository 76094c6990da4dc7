"""The benchmarks are fair, and their workloads are what the manual says. No test here looks at a speed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import gpu, recovery
from benchmarks.entries import paceline_run
from benchmarks.job import Job
from benchmarks.launch import Launch
from benchmarks.scripts.gpt import LanguageModel
from benchmarks.workloads import GPU_WORKLOADS, WORKLOADS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The benchmarks need Linux.")

ROOT = Path(__file__).parents[2]
# Notes what the process runs with. The launcher sets a task's policy just after starting it, so wait for that.
PROBE = """
import json, os, pathlib, sys, time
deadline = time.monotonic() + 5
while len(os.sched_getaffinity(0)) == 1 and os.sched_getscheduler(0) == os.SCHED_OTHER and time.monotonic() < deadline:
    time.sleep(0.01)
variables = {name: value for name, value in os.environ.items() if not name.startswith(("PACELINE_", "BENCHMARKS_"))}
draft = pathlib.Path(sys.argv[1] + ".draft")
draft.write_text(json.dumps({"policy": os.sched_getscheduler(0), "variables": variables}))
draft.replace(sys.argv[1])
"""


@pytest.fixture
def probe(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith("MALLOC_") or name.endswith("_NUM_THREADS"):
            monkeypatch.delenv(name)
    (path := tmp_path / "probe.py").write_text(PROBE)
    return path


def settings_of_a_peer(probe, environ=None):
    def peer(workload, folder):
        return Launch([[sys.executable, str(probe), str(folder / "noted")]], workers=1, cores=1)

    with Job(peer, "mlp", environ) as job:
        job.wait_for("the peer had noted its settings", (job.folder / "noted").exists)
        return json.loads((job.folder / "noted").read_text())


def test_a_peer_runs_with_the_policy_allocator_settings_and_threads_of_a_paceline_task(probe, tmp_path):
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    subprocess.run([*one_core, *paceline_run(1), probe, tmp_path / "noted"], env=os.environ, timeout=60)
    task = json.loads((tmp_path / "noted").read_text())
    added = dict(task["variables"].items() - os.environ.items())
    assert {"MALLOC_TRIM_THRESHOLD_", "OMP_NUM_THREADS"} <= set(added)

    peer = settings_of_a_peer(probe)

    assert peer["policy"] == task["policy"] == os.SCHED_BATCH
    assert {name: peer["variables"].get(name) for name in added} == added


def test_a_suite_can_choose_its_own_settings_and_the_harness_keeps_its_own(probe):
    before = os.sched_getscheduler(0), os.sched_getaffinity(0)
    peer = settings_of_a_peer(probe, {"MALLOC_MMAP_THRESHOLD_": "131072"})
    assert peer["variables"]["MALLOC_MMAP_THRESHOLD_"] == "131072"
    assert (os.sched_getscheduler(0), os.sched_getaffinity(0)) == before


@pytest.mark.parametrize(("size", "millions"), [(WORKLOADS["gpt"], 10), (GPU_WORKLOADS["gpt-2"], 124)])
def test_gpt_has_the_stated_number_of_parameters(size, millions):
    with torch.device("meta"):
        parameters = list(LanguageModel(size).parameters())
    assert round(sum(each.numel() for each in parameters) / 1e6) == millions
    assert sum(each.nbytes for each in parameters) == size.weight_bytes


@pytest.mark.slow
def test_the_gpu_suite_gives_a_figure_for_every_entry_on_the_cpu():
    command = [sys.executable, "-m", "benchmarks", "gpu", "--rounds", "1", "--seconds", "0.1"]
    environ = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output(command, cwd=ROOT, env=environ, text=True, timeout=220)
    rows = [line.split("|") for line in printed.splitlines() if line.startswith("| `")]
    rates = {row[1].strip(" `"): float(row[2].replace(",", "")) for row in rows}
    assert list(rates) == gpu.NAMES
    assert all(rate > 0 for rate in rates.values())


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_recovery_suite_gives_figures_for_every_entry_and_paceline_loses_no_finished_step():
    if subprocess.run(["sh", "-c", "unshare --map-root-user --net --pid --fork --mount-proc ip link"]).returncode:
        pytest.skip("The suite needs namespaces and `ip`.")
    command = [sys.executable, "-m", "benchmarks", "recovery", "--rounds", "1", "--width", "64"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True, timeout=380)
    assert all(f"| `{name}` " in printed for name in recovery.NAMES)
    deaths = printed.split("### A death")[1].split("###")[0]
    rows = [line.split("|") for line in deaths.splitlines() if line.startswith("| `")]
    lost = {row[1].strip(" `"): int(row[-2]) for row in rows}
    assert list(lost) == ["replicas", "replicas-fsdp", "copies", "saves-fsdp"]
    assert lost["replicas"] == lost["copies"] == 0
