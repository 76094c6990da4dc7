"""Runs the script in one way, under `paceline run`, and reads what it has recorded."""

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from paceline.check.way import VARIABLE, ScriptFacts, StepRecord, Way


@dataclass(frozen=True)
class Recording:
    """Of one run."""

    status: int
    output: str
    steps: list[StepRecord]
    processes: list[ScriptFacts]

    @property
    def facts(self) -> ScriptFacts:
        """All processes' together."""
        whole = msgspec.structs.replace(self.processes[0], slices={}, draws=set()) if self.processes else ScriptFacts()
        for facts in self.processes:
            whole.draws |= facts.draws
            whole.has_padding |= facts.has_padding
            whole.has_files |= facts.has_files
            for step, digests in facts.slices.items():
                whole.slices.setdefault(step, set()).update(digests)
        return whole

    @property
    def last_step(self) -> int:
        """0 if the script has not trained."""
        return self.steps[-1].step if self.steps else 0


def record(way: Way, options: Sequence[str], command: Sequence[str], environ: dict[str, str]) -> Recording:
    """A second run in the same folder resumes the first, and adds to its records."""
    Path(way.folder).mkdir(exist_ok=True)
    environ = {**environ, **os.environ, VARIABLE: msgspec.json.encode(way).decode()}
    arguments = [sys.executable, "-m", "paceline", "run", *options, "--", *command]
    with subprocess.Popen(
        arguments, env=environ, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
        errors="replace",
    ) as launcher:  # fmt: skip
        try:
            output = launcher.communicate()[0]
        except BaseException:
            launcher.terminate()  # So that it ends its tasks before the folder is deleted.
            launcher.communicate()
            raise
    return Recording(launcher.returncode, output, way.read("step-*", StepRecord), way.read("facts-*", ScriptFacts))
