"""Runs the recipe under `paceline run` with a plan of faults, and checks what it promises."""

import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from faults.plan import At
from faults.recipe import EXAMPLES, STEPS, plain

PACELINE = [sys.executable, "-m", "paceline"]
TRAIN = str(Path(__file__).with_name("train.py"))
LAYOUTS = {
    "allreduce": ["--workers", "2"],
    "sync": ["--workers", "2", "--servers", "1"],
    "async": ["--workers", "2", "--servers", "1", "--strategy", "async"],
}


def strategies(*quick):
    return pytest.mark.parametrize(
        "strategy", [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in LAYOUTS]
    )


def back(step, task):
    """Holds the job at `step` until `task` has returned."""
    return At(step, "await", f"{task} {'serving' if task.startswith('ps') else 'joining|training|waiting'}")


def gone(step, task):
    return At(step, "await", f"{task} lost|left")


class Job:
    script = TRAIN

    def __init__(self, folder):
        self.folder = folder

    def prepare(self, plan=(), epochs=3, **options):
        self.plan, self.epochs = plan, epochs
        for old in [*self.folder.glob("fault-*"), *self.folder.glob("result-*")]:
            old.unlink()
        job = {"plan": [asdict(fault) for fault in plan], "epochs": epochs, **options}
        (self.folder / "job.json").write_text(json.dumps(job))
        return [self.script, str(self.folder)]

    def run(self, flags, plan=(), *, prefix=(), status=0, timeout=200, **options):
        command = [*prefix, *PACELINE, "run", *flags, *self.prepare(plan, **options)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as launcher:
            try:
                self.output = launcher.communicate(timeout=timeout)[0]
            except subprocess.TimeoutExpired:
                launcher.kill()
                raise AssertionError(f"The job hung:\n{launcher.communicate()[0]}") from None
        print(self.output)
        assert launcher.returncode == status
        missed = [fault for number, fault in enumerate(plan) if not (self.folder / f"fault-{number}").exists()]
        assert not missed
        return self

    @property
    def results(self):
        return {int(path.name[7:]): torch.load(path, "cpu") for path in sorted(self.folder.glob("result-*"))}

    def about(self, index):
        return self.results[index][1]

    @property
    def status(self):
        return json.loads(subprocess.check_output([*PACELINE, "status", self.folder / "run", "--json"], timeout=30))

    def assert_unharmed(self, workers=(0, 1), exact=True):
        """Every example once an epoch; and if `exact`, all state as in a plain run without faults."""
        results, expected = self.results, plain(self.epochs)
        assert tuple(results) == workers
        assert sum(about["is_chief"] for _, about in results.values()) == 1
        for outcome, about in results.values():
            assert about["global_step"] == self.epochs * STEPS
            torch.testing.assert_close(outcome["weights"]["uses"], torch.full([EXAMPLES], -self.epochs).double())
            torch.testing.assert_close(outcome, expected if exact else results[workers[0]][0], rtol=0, atol=1e-6)
            assert about["counted"] == self.epochs * STEPS or not exact
