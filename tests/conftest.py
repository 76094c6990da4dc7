"""What every test shares: it fails if it leaves a process or an open session behind."""

import os
import secrets
import signal
from pathlib import Path

import psutil
import pytest

from leftovers import marked

_STARTUP = str(Path(__file__).parent / "support/startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _STARTUP]))
os.environ.setdefault("OMP_NUM_THREADS", "1")
# On a busy machine some worker is always slower, and tests that count on equal slices would see them move.
os.environ.setdefault("PACELINE_MAX_SLICE", "1")
# Under nohup, the processes that tests hang up on would inherit that it is ignored.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(autouse=True, scope="module")
def nothing_left_behind():
    token = os.environ["TEST_MARK"] = secrets.token_hex(8)
    yield
    # Helpers of Python and PyTorch serve the whole test run.
    helpers = ("multiprocessing.resource_tracker", "multiprocessing.forkserver", "torch_shm_manager", "compile_worker")
    _, alive = psutil.wait_procs([p for p in marked(token) if not any(h in str(p.cmdline()) for h in helpers)], 5)
    alive = [process for process in alive if process in marked(token)]
    left = [process.cmdline() for process in alive]
    for process in alive:
        process.kill()
    assert not left
