"""Starts tasks as a scheduler would, each with its own environment, and checks what they trained."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from paceline import addresses
from starting import train

SCRIPT = [sys.executable, train.__file__]
SECRET = {"PACELINE_SECRET": "a secret for the tests"}
DEADLINE = 180


class Task:
    def __init__(self, command, environ, log):
        self._output, self._log = log.with_suffix(".out"), log
        with self._output.open("w") as output, log.open("w") as errors:
            self.process = subprocess.Popen(
                command, env=environ, stdin=subprocess.PIPE, stdout=output, stderr=errors, cwd=log.parent
            )

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, text):
        deadline = time.monotonic() + DEADLINE
        while True:
            has_ended = self.process.poll() is not None
            if text in self.log:
                return self
            assert not has_ended and time.monotonic() < deadline, f"{text!r} never came:\n{self.log}"
            time.sleep(0.05)

    def finish(self, status=0):
        """What it printed."""
        self.process.stdin.close()
        try:
            self.process.wait(DEADLINE)
        except subprocess.TimeoutExpired:
            pytest.fail(f"{self.process.args} did not end:\n{self.log}")
        assert self.process.returncode == status, self.log
        return self._output.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()


class Tasks(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self._count = Path(folder), 0

    def start(self, command, environ=()):
        """A value of None unsets a variable."""
        self._count += 1
        merged = os.environ | {"TMPDIR": self.folder} | dict(environ)
        environ = {name: str(value) for name, value in merged.items() if value is not None}
        task = Task([str(word) for word in command], environ, self.folder / f"task-{self._count}.log")
        self.callback(task.kill)
        return task


def tf_config(jobs, kind, index=0):
    return {"TF_CONFIG": json.dumps({"cluster": jobs, "task": {"type": kind, "index": index}})}


def free_addresses(count, host="127.0.0.1"):
    with ExitStack() as stack:
        listeners = [stack.enter_context(addresses.listen(addresses.join(host, 0))) for _ in range(count)]
        return [addresses.join(host, listener.getsockname()[1]) for listener in listeners]


def assert_match_one_process(tasks, strategy, workers=2):
    """Every task ends well, servers in silence. Returns the workers' reports, by index."""
    lines = [line for task in tasks for line in task.finish().splitlines()]
    reports = sorted((json.loads(line[line.index("{") :]) for line in lines), key=lambda report: report["index"])
    assert [(report["index"], report["strategy"]) for report in reports] == [(i, strategy) for i in range(workers)]
    for report in reports:
        assert report["weights"] == pytest.approx(train.plain_weights(), abs=1e-5)
    return reports
