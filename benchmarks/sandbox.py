"""Namespaces for a whole run: only loopback exists in them, and no process outlives them.

TensorFlow's servers, torchrun's store and torchft listen on every interface, and ask for no secret.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

_MARK = "BENCHMARKS_SANDBOX"
_ENVIRON = {
    "PYTHONPATH": str(Path(__file__).parent.parent),
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "TORCHFT_USE_OTEL": "false",
    "OTEL_SDK_DISABLED": "true",
}


def enter() -> None:
    """Run this command again in new namespaces. Only that second process returns from here."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if _MARK in os.environ and os.getpid() == 1:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True, timeout=30)
        # Peers advertise the host's name, which may stand for an address that is not here.
        socket.sethostname("localhost")
        return
    unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    if os.geteuid() != 0:
        unshare.append("--map-root-user")
    # The caller's Paceline settings, cluster and proxies would change what is measured.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PACELINE_", "SLURM_", "TF_CONFIG")) and not name.lower().endswith("_proxy")
    }
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        environ = inherited | _ENVIRON | {_MARK: "1", "TMPDIR": scratch}
        sys.exit(subprocess.call([*unshare, sys.executable, *sys.orig_argv[1:]], env=environ))
