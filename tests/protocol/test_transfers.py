"""Who sends state to whom, and what a death in the middle of a transfer leads to, in the simulator."""

from collections import Counter
from dataclasses import replace
from random import Random

from paceline.protocol import messages as m
from paceline.protocol.coordinator import recovery
from paceline.protocol.coordinator.machine import Machine
from paceline.protocol.journal import Progress
from simulator import scenario
from simulator.process import Violation
from simulator.soak import soak

POINTS = ("StateOffered", "send piece", "load piece", "Relay")


def faults_in_transfers(rng):
    """Four workers. One dies and joins again, and further faults wait for a point within a transfer."""
    while (drawn := scenario.draw(rng)).workers < 4 or drawn.sessions[0].spec.mode.is_sharded:
        pass
    own = Random(rng.random())
    first = [scenario.Fault("kill", own.randrange(900), None)] if own.random() < 0.7 else []
    kinds = ("kill", "kill", "freeze", "terminate", "interrupt", "coordinator")
    further = [scenario.Fault(own.choice(kinds), 0, own.choice(POINTS)) for _ in range(3)]
    return replace(drawn, sessions=drawn.sessions[:1], faults=(*first, *further))


def test_a_sender_or_a_receiver_may_die_or_freeze_at_any_point_of_a_transfer():
    outcome = soak(range(100), draw=faults_in_transfers)
    assert not outcome.failures
    struck = {(kind, point) for kind, _, point in outcome.faults}
    assert {(kind, point) for kind in ("kill", "freeze") for point in POINTS} <= struck


def test_a_half_loaded_worker_that_counts_as_current_is_caught(monkeypatch):
    real = recovery.on_done

    def on_done(run, worker, request):
        request.done = request.done or run.workers.members[worker].command
        real(run, worker, request)

    monkeypatch.setattr(recovery, "on_done", on_done)
    (failure,) = soak(range(100), until_failure=True, draw=faults_in_transfers).failures.values()
    assert isinstance(failure, Violation)


def test_workers_that_have_the_first_state_pass_it_on():
    """All requests of a turn are made at once, and their answers make the next turn."""
    machine, numbers, count = Machine(), Counter(), 243
    spec = m.SessionSpec(m.Mode(False, None, None, False, None, 0), {}, "", 1, None)
    due = [(f"w{index}", m.Hello("worker", index, count, 0, 1)) for index in range(count)]
    last, readers, started, turns = {}, Counter(), set(), 0
    while due:
        replies, turns = [], turns + 1
        for name, body in due:
            numbers[name], last[name] = numbers[name] + 1, body
            replies += machine.handle(m.Request(name, numbers[name], body))
        due, at_once = [], Counter()
        for name, reply in replies:
            match reply.body, last[name]:
                case m.Ok(), m.Hello():
                    due.append((name, m.Open(0, spec)))
                case m.Initialize(command_id=number), _:
                    due.append((name, m.Initialized(number, Progress(updates=[0]))))
                case m.SendState(command_id=number), _:
                    due.append((name, m.StateOffered(number, name)))
                case m.LoadState() as load, _:
                    at_once[load.sources[0]] += 1
                    readers[name] = load.command_id
                    done = m.Next(m.START, "look", done=load.command_id)
                    due.append((name, m.StateOffered(load.transfer, name) if load.relays else done))
                case m.Ok(), m.Next():
                    assert reply.view.current
                    started.add(name)
                case _:
                    due.append((name, m.Next(m.START, "look", done=readers[name])))
        assert max(at_once.values(), default=0) <= 2
    assert len(started) == count
    assert turns <= 13  # Five in which the senders triple, and those of any start.
