"""The state machine keeps its promises under seeded faults, and the simulator notices when it does not."""

import pytest
from msgspec import structs

from paceline.protocol import commits, leases
from paceline.protocol.machine import Machine
from simulator.process import Violation
from simulator.soak import soak
from simulator.world import World


@pytest.mark.parametrize("first", range(0, 600, 200))
def test_every_example_is_used_once_and_nothing_hangs(first):
    outcome = soak(range(first, first + 200))
    assert not outcome.failures, "Trace one with: PYTHONPATH=tests python -m simulator --seed SEED"
    assert {role for _, role, _ in outcome.faults} == {"worker", "chief", "ps", "coordinator"}
    assert outcome.lost_models < 15  # Those schedules end early, and check little.


def test_a_seed_gives_the_same_schedule_again():
    traces = [], []
    for trace in traces:
        World(7, trace=lambda what, trace=trace: trace.append(str(what))).run()
    assert len(traces[0]) > 20
    assert traces[0] == traces[1]


def without_deduplication(monkeypatch):
    real = Machine._on_request

    def on_request(machine, name, number, body):
        if (task := machine.tasks.get(name)) and task.number == number and task.hello.role == "worker":
            task.number -= type(body).__name__ == "Ready"
        return real(machine, name, number, body)

    monkeypatch.setattr(Machine, "_on_request", on_request)


def losing_a_dead_workers_lease(monkeypatch):
    real = Machine._unseat

    def unseat(machine, name):
        if run := machine.seat_of(name):
            run.leases.pop(name, None)
            run.leases.pop(leases.SHARED, None)
        real(machine, name)

    monkeypatch.setattr(Machine, "_unseat", unseat)


def without_checking_the_era(monkeypatch):
    real = commits._screen

    def screen(run, servers, worker):
        run.ready[worker] = structs.replace(run.ready[worker], era=servers.era, roster=servers.roster.version)
        real(run, servers, worker)

    monkeypatch.setattr(commits, "_screen", screen)


def forgetting_a_failed_round(monkeypatch):
    monkeypatch.setattr(commits, "abort_round", lambda run: None)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (without_deduplication, "lacks|twice|hang"),
        (losing_a_dead_workers_lease, "never used"),
        (without_checking_the_era, "lacks"),
        (forgetting_a_failed_round, "hang|failed on one rank"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, symptom):
    plant(monkeypatch)
    with pytest.raises(Violation, match=symptom):
        for seed in range(3000):
            World(seed).run()
