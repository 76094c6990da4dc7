"""Namespaces for a whole run: only loopback exists in them, and no process outlives them.

TensorFlow's servers, torchrun's store and torchft listen on every interface, and ask for no secret.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MARK = "BENCHMARKS_SANDBOX"
_ENVIRON = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TF_ENABLE_ONEDNN_OPTS": "1",  # Off by default on some processors, where it is still much faster.
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "TORCHFT_USE_OTEL": "false",
    "OTEL_SDK_DISABLED": "true",
}


@contextmanager
def plain_environment() -> Iterator[None]:
    """Gives this process the variables that every entry inherits, and a folder for their temporary files."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The caller's Paceline settings, cluster and proxies would change what is measured.
    for name in list(os.environ):
        if name.startswith(("PACELINE_", "SLURM_", "TF_CONFIG")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    paths = [str(Path(__file__).parent.parent), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        os.environ.update(_ENVIRON, PYTHONPATH=os.pathsep.join(dict.fromkeys(paths)), TMPDIR=scratch)
        yield


def enter() -> None:
    """Run this command again in new namespaces. Only that second process returns from here."""
    if _MARK in os.environ and os.getpid() == 1:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True, timeout=30)
        # Peers advertise the host's name, which may stand for an address that is not here.
        socket.sethostname("localhost")
        return
    unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    if os.geteuid() != 0:
        unshare.append("--map-root-user")
    environ = {**os.environ, _MARK: "1", "CUDA_VISIBLE_DEVICES": ""}
    sys.exit(subprocess.call([*unshare, sys.executable, *sys.orig_argv[1:]], env=environ))
