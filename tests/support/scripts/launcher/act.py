"""A worker without torch. Argument i lists what worker i does in each life, such as `raise,exit0`."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from paceline import errors

index = int(os.environ["PACELINE_INDEX"])
with open(f"lives-{index}", "a") as lives:
    life = lives.tell()
    lives.write("x")
acts = sys.argv[1 + index].split(",")
act = acts[min(life, len(acts) - 1)]


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.01)


def save_and_leave(*_):
    Path(f"saved-{index}").touch()
    sys.exit(143)


if act.startswith("exit"):
    sys.exit(int(act.removeprefix("exit")))
elif act.startswith("SIG"):
    os.kill(os.getpid(), signal.Signals[act])
elif act.endswith(("Error", "Required")):
    raise getattr(errors, act)(f"said by worker {index}")
elif act == "raise":
    raise ZeroDivisionError(f"life {life} of worker {index}")
elif act == "raise-after-echo":
    wait_for("go")
    raise KeyError("the real cause")
elif act == "describe":
    print(json.dumps({"argv": sys.argv[1:], "environ": dict(os.environ)}))
    os.write(1, b"caf\xe9 \x1b[1m\nno newline")
    print("to stderr", file=sys.stderr)
elif act == "progress":
    os.write(2, f"width {os.environ['PACELINE_TERMINAL']}\rsecond\rdone\n".encode())
elif act == "wait":
    signal.signal(signal.SIGTERM, save_and_leave)
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
    print(f"ready {os.getpid()}")
    wait_for("go")
else:
    raise NotImplementedError(act)
