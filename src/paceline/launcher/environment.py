"""What a task inherits from its host: the environment, and a share of the cores and GPUs."""

import os
import subprocess
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path

from paceline.launcher.process import ProcessSpec

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS")
# glibc would hand each step's gradients and frames back to the kernel, and fault them in again page by page.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
_NOT_INHERITED = {
    # These describe the launcher's own place in an outer job, which libraries would take for the task's.
    *("TF_CONFIG", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT"),
    *("TORCHELASTIC_RUN_ID", "PACELINE_EVALUATOR", "PACELINE_TERMINAL", "PACELINE_CHAOS_KEY"),
    "FORCE_COLOR",  # Python would colour its tracebacks, which the launcher reads
}


def task_environ(spec: ProcessSpec, scratch: Path) -> dict[str, str]:
    """The environment of a new task: this process's, with the task's own variables and thread counts."""
    environ = {
        **_KEEP_FREED_MEMORY,
        **{name: value for name, value in os.environ.items() if name not in _NOT_INHERITED},
        **thread_shares(os.environ, spec.threads),
        **spec.variables,
        "PACELINE_SCRATCH": str(scratch),
        "PYTHONUNBUFFERED": "1",
    }
    if spec.import_paths:
        environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*spec.import_paths, environ.get("PYTHONPATH")]))
    return environ


def thread_shares(environ: Mapping[str, str], threads: int) -> dict[str, str]:
    """The thread counts to add to `environ`, where the user has not chosen them."""
    if environ.get("OMP_NUM_THREADS"):  # the others fall back on it, and would override it if set
        return {}
    return {name: str(threads) for name in _THREAD_VARIABLES if not environ.get(name)}


def visible_gpus() -> int:
    """How many GPUs the tasks would see, found without importing torch."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # CUDA ignores everything from the first entry that names no device, such as -1.
        entries = (entry.strip() for entry in listed.split(","))
        return len(list(takewhile(lambda e: e.isdecimal() or e.startswith(("GPU-", "MIG-")), entries)))
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith("GPU ") for line in listing.splitlines())
