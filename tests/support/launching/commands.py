"""Runs commands in the background, and reads what they say."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts" / "launcher"
PACELINE = [sys.executable, "-m", "paceline"]


class Command:
    def __init__(self, arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
        self.popen = subprocess.Popen(list(map(str, arguments)), **pipes, **options)
        self.output = ""

    def hear(self, pattern):
        for line in self.popen.stdout:
            self.output += line
            if match := re.search(pattern, line):
                return match
        pytest.fail(f"It ended without saying {pattern!r}:\n{self.output}")

    def finish(self):
        self.output += self.popen.stdout.read()
        return self.popen.wait()

    def close(self):
        self.popen.kill()
        self.popen.wait()
        self.popen.stdout.close()
        print(self.output)


def checked_results(*commands):
    """What each worker of comeback.py reported, once its weights have proved to be one process's."""
    results = [json.loads(text) for command in commands for text in re.findall(r"result (\{.*\})", command.output)]
    (steps,) = {result["steps"] for result in results}
    expected = runpy.run_path(str(SCRIPTS / "slope.py"))["plain_weights"](steps)
    for result in results:
        assert result["weights"] == pytest.approx(expected, abs=1e-10, rel=0)
    return results


def lives(folder):
    return [path.stat().st_size for path in sorted(folder.glob("lives-*"))]
