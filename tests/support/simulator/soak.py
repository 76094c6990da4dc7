"""Runs many schedules, and keeps the failures and a count of the faults."""

from collections import Counter
from dataclasses import dataclass, field

from simulator import scenario
from simulator.world import World


@dataclass
class Outcome:
    failures: dict[int, Exception] = field(default_factory=dict)
    faults: Counter = field(default_factory=Counter)
    lost_models: int = 0
    """Schedules that ended in the named error for a model without a copy or a checkpoint."""
    planned_steps: int = 0
    restored: int = 0


def soak(seeds, until_failure=False, draw=scenario.draw):
    outcome = Outcome()
    for seed in seeds:
        world = World(seed, draw=draw)
        try:
            world.run()
        except Exception as error:
            outcome.failures[seed] = error.with_traceback(None)
            if until_failure:
                break
        outcome.faults += world.faults.struck
        outcome.lost_models += world.record.lost_model
        outcome.planned_steps += world.record.planned_steps
        outcome.restored += world.record.restored
    return outcome
