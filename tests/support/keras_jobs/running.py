"""Runs a module in a new process, on one of Keras's backends."""

import os
import subprocess
import sys
from pathlib import Path

SUPPORT = Path(__file__).parents[1]


def run_module(backend, compiled, *arguments, timeout=800):
    environ = os.environ | {
        "KERAS_BACKEND": backend,
        "PYTHONPATH": os.pathsep.join([str(SUPPORT), os.environ["PYTHONPATH"]]),
        "TF_CPP_MIN_LOG_LEVEL": "2",
        # Compiling is most of JAX's time here.
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAX_COMPILATION_CACHE_DIR": str(compiled),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(
        command, env=environ, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=timeout
    )
    print(done.stdout)
    assert done.returncode == 0, done.stdout[-6000:]
