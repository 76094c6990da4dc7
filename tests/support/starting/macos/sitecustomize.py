"""On PYTHONPATH, this makes every Python process look like one on a Mac with Apple's GPU."""

import fcntl
import os
import sys
import sysconfig

# These choose their compiled parts by the platform, so they load first.
import psutil  # noqa: F401
import torch
import zmq  # noqa: F401

sysconfig.get_config_vars()
sys.platform = "darwin"
torch.backends.mps.is_available = lambda: True
LINUX_ONLY = ("posix_fa", "memfd_", "MFD_", "sched_set", "sched_getaffinity", "SCHED_BATCH", "pipe2", "F_SEAL", "F_ADD")
for module in (os, fcntl):
    for name in dir(module):
        if name.startswith(LINUX_ONLY):
            delattr(module, name)
