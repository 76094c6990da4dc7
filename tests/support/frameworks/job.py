"""A job of one of the stock scripts, and the same script in one plain process."""

from functools import partial
from importlib import import_module
from pathlib import Path

from torch.testing import assert_close

import paceline
from faults.job import Job
from frameworks import common


def assert_near(actual, expected):
    assert_close(actual, expected, rtol=0, atol=1e-6)


def script_of(framework):
    return import_module(f"frameworks.with_{framework}")


def alone(framework, folder, batch=common.GLOBAL_BATCH, **options):
    """Its weights, what it reports, and its files."""
    script = script_of(framework)
    return *script.train(common.nothing, folder, batch, **options), script.files(folder)


def one_line(framework, **options):
    """What a user changes."""
    if framework == "lightning":
        return {"strategy": paceline.lightning.PacelineStrategy(paceline=options)}
    kind = paceline.transformers.Trainer if framework == "trainer" else paceline.accelerate.Accelerator
    return {"kind": partial(kind, paceline=options)}


class AdoptedJob(Job):
    script = str(Path(__file__).with_name("train.py"))

    def __init__(self, folder, framework):
        super().__init__(folder)
        self.framework = framework
        folder.mkdir(exist_ok=True)

    def train(self, plan=(), workers=2, flags=(), batch=common.GLOBAL_BATCH // 2, **options):
        flags = ["--adopt", "--workers", str(workers), *flags]
        return self.run(flags, plan, framework=self.framework, batch=batch, **options)

    @property
    def files(self):
        return script_of(self.framework).files(self.folder / "out")

    def assert_as(self, expected, workers=2, files=True):
        weights, about, written = expected
        assert len(self.results) == workers
        for own, own_about in self.results.values():
            assert_near(own, weights)
            assert_near(own_about, about)
        assert_near(self.files[0], written[0])
        if files:
            assert_near(self.files[1], written[1])
