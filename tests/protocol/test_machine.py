"""Orders of events that a real job meets only now and then, given to the coordinator's state machine."""

from itertools import count

from paceline.coordinator.core import CoordinatorCore
from paceline.coordinator.rpcs import AskWaitStatus
from paceline.protocol import messages as m
from paceline.protocol.coordinator import calls, speculation
from paceline.protocol.coordinator.machine import Machine
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.state import Member, Workers
from paceline.protocol.journal import Progress


def test_the_session_after_a_failed_one_waits_for_a_worker_that_has_not_heard_of_the_failure():
    machine, numbers, spec = Machine(), count(1), m.SessionSpec(m.Mode(servers=False), {})

    def send(worker, body):
        return [(name, type(reply.body)) for name, reply in machine.handle(m.Request(worker, next(numbers), body))]

    for index, worker in enumerate("ab"):
        send(worker, m.Hello("worker", index, 2, 0))
        send(worker, m.Open(0, spec))
    for body in (m.Fail("JobError", "planned"), m.Leave(), m.Open(1, spec)):
        send("b", body)
    assert send("b", m.Next(m.START, "look")) == []
    for body in (m.Leave(), m.Open(1, spec)):
        send("a", body)
    assert send("a", m.Next(m.START, "look")) == [("a", m.Initialize)]


def test_the_chiefs_work_waits_for_a_chief_that_is_late_for_the_work_before():
    machine, numbers, spec = Machine(), count(1), m.SessionSpec(m.Mode(servers=False), {})

    def send(worker, body):
        return {name: reply.body for name, reply in machine.handle(m.Request(worker, next(numbers), body))}

    for index, worker in enumerate("ab"):
        send(worker, m.Hello("worker", index, 2, 0))
        send(worker, m.Open(0, spec))
    send("b", m.Next(m.START, "look"))
    send("a", m.Initialized(send("a", m.Next(m.START, "look"))["a"].command_id, Progress(updates=[0])))
    send("b", m.Work("0 scores", 0, True, "", 0, False))
    send("b", m.Work("0 scores", 0, True, "", 0, False, result=b"done"))
    assert send("b", m.Work("0 once", 0, True, "", 0, True)) == {}
    assert list(send("a", m.Work("0 scores", 0, True))) == ["a"]
    assert send("a", m.Work("0 once", 0, True, "", 0, True)) == {"a": m.Merge([])}


def test_an_early_sum_does_not_wait_for_a_worker_whose_shared_work_waits_for_the_chief():
    run = Run(m.SessionSpec(m.Mode(servers=False), {}), Workers({}, admitted=dict.fromkeys("ab")))
    run.commit.group, run.commit.speculation.is_on = m.Group(7, "a", 2), True
    assert speculation.wanted_group(run) == 7
    run.work.working["b"] = m.Work("0 once", 0, True, "", 0, True)
    assert speculation.wanted_group(run) is None


def test_an_early_sum_waits_for_a_slow_worker_without_end_but_not_if_all_are_in_it():
    core, numbers = CoordinatorCore(Machine()), count(1)
    for index, worker in enumerate("ab"):
        for body in (m.Hello("worker", index, 2, 0), m.Open(0, m.SessionSpec(m.Mode(servers=False), {}))):
            core.handle(m.Request(worker, next(numbers), body))
    run = core.machine.run
    run.workers.admitted, run.workers.running = dict.fromkeys("ab"), dict.fromkeys("ab")
    run.commit.group, run.commit.speculation.is_on = m.Group(7, "a", 2), True

    def asks(worker, waited):
        return core.wait_status(AskWaitStatus(worker, waited), patience=30).early_group

    assert asks("a", 5000) == 7
    assert core.status().waiting.startswith("worker 1 (")
    assert asks("b", 29) == 7
    assert asks("b", 31) is None


def test_a_sources_advice_is_given_though_the_workers_first_batches_were_alike():
    run = Run(m.SessionSpec(m.Mode(servers=False), {}), Workers({}, members={"a": Member(0), "b": Member(1)}))
    run.data.spec = m.DataSpec("ready batches", "alike", None, 1, 1, advice="Use Shards.")
    for digest, worker in enumerate("ab"):
        ready = m.Ready(1, m.ProgramPoint(1, False), 1, (0,), 0, 1.0, 0.5, samples=(m.BatchSample(0, 7, digest),))
        calls.compare_batches(run, worker, ready)
    assert run.failure.text.startswith("Ready batch 7") and run.failure.text.endswith(" Use Shards.")
