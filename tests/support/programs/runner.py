"""Runs many cases in one job, since starting one costs seconds, and keeps what each did."""

import traceback
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch

import paceline
from paceline.data.order import order


@dataclass
class Outcome:
    returned: Any = None
    failure: str = ""
    warnings: list[str] = field(default_factory=list)

    @property
    def value(self):
        assert not self.failure, self.failure
        return self.returned


def run_cases(cases):
    """So that a case that raises fails its own tests, and not those of the others."""
    outcomes = {}
    for name, case in cases.items():
        outcome = outcomes[name] = Outcome()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                outcome.returned = case()
            except Exception:
                outcome.failure = traceback.format_exc()
        outcome.warnings = [str(w.message) for w in caught if w.category is paceline.PacelineWarning]
    return outcomes


def launch_cases(cases, **options):
    """Each case's outcomes, by worker."""
    workers = paceline.launch(run_cases, cases, max_restarts=0, **options)
    return {name: [outcomes[name] for outcomes in workers] for name in cases}


def weights_of(model):
    return {name: tensor.detach().cpu().clone() for name, tensor in model.state_dict().items()}


def shuffled(length, batch_size, epoch=0):
    """The rows of each batch, in the documented order for the default seed."""
    return torch.tensor([int(row) for row in order(0, epoch, length)]).split(batch_size)
