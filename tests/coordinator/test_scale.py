"""The coordinator's cost grows no faster than the number of workers; and jobs with many tasks or a huge tensor."""

import sys
from collections import Counter, deque
from contextlib import contextmanager
from dataclasses import replace
from random import Random

import msgspec
import pytest

from benchmarks import light_tasks, scale
from benchmarks.crowd import Crowd
from benchmarks.light_tasks import Plan
from paceline.coordinator.event_log import EventLog
from paceline.coordinator.record import read_status
from paceline.coordinator.service import Service
from paceline.protocol import messages as m
from paceline.protocol.coordinator.machine import Machine
from paceline.settings import Settings

encode = msgspec.msgpack.encode
LOCKSTEP, ASYNC = m.Mode(servers=False), m.Mode(servers=True, quorum=1)
WHOLE_JOB = Plan(0, 0, LOCKSTEP, steps_each=2, calls=2, evaluates=True)
PLANS = {
    "allreduce": replace(WHOLE_JOB, calls=1, sessions=2),
    "sync": replace(WHOLE_JOB, servers=2, mode=m.Mode(servers=True)),
    "async": replace(WHOLE_JOB, servers=2, mode=ASYNC),
    "average": replace(WHOLE_JOB, mode=m.Mode(servers=False, period=4)),
    "elastic": replace(WHOLE_JOB, servers=2, mode=m.Mode(servers=True, quorum=1, period=4)),
    "allreduce of files": replace(WHOLE_JOB, by_files=True),
    "async of files": replace(WHOLE_JOB, servers=2, mode=ASYNC, by_files=True),
}


class Job:
    """Light tasks and the real service, without sockets. It takes a Listener's place."""

    address = "127.0.0.1:1"

    def __init__(self, plan, scratch):
        scratch.mkdir()
        self.plan, self.cost = replace(plan, directory=str(scratch / "run"), contributors=set()), Counter()
        self.service = Service(self, scratch, Settings())
        self._scripts, self._numbers, self._replies = {}, Counter(), deque()
        for index in range(plan.workers):
            self.start(f"worker-{index:04}", light_tasks.worker(self.plan, index))
        for index in range(plan.servers):
            self.start(f"ps-{index}", light_tasks.server(self.plan, index))

    def send(self, peer, header, frames=()):
        data = b"".join([header, *frames])
        self.cost["bytes"] += len(data)
        self._replies.append((peer.decode(), data))

    def start(self, name, script):
        self._scripts[name] = script
        self._replies.append((name, None))

    def kill(self, name):
        del self._scripts[name]
        with self._counting():
            self.service.feed(m.Lost(name, "killed"))

    def run_until(self, condition=lambda: False):
        while self._replies and not condition():
            name, data = self._replies.popleft()
            if name not in self._scripts:
                continue
            try:
                body = self._scripts[name].send(data and msgspec.msgpack.decode(data, type=m.Reply))
            except StopIteration:
                del self._scripts[name]
                continue
            self._numbers[name] += 1
            request = encode(m.Request(name, self._numbers[name], body))
            with self._counting():
                self.service.on_message(name.encode(), request, [])

    def close(self):
        self.service.use_directory(None)
        self.service.close()

    @contextmanager
    def _counting(self):
        """Lines and not calls, since a loop over all workers need call nothing."""
        lines, before = 0, sys.gettrace()

        def count(frame, event, argument):
            nonlocal lines
            lines += 1
            return count

        sys.settrace(lambda frame, *_: count if frame.f_globals["__name__"].startswith("paceline.") else None)
        yield
        sys.settrace(before)
        self.cost["lines"] += lines


def cost_of_a_whole_job(plan, workers, folder):
    """Its start, steps, ends of data, evaluations and closing. A tenth of its workers die, and as many join."""
    job = Job(replace(plan, workers=workers), folder / str(workers))
    job.run_until(lambda: len(job.plan.contributors) == workers)
    for index in range(workers - workers // 10, workers):
        job.kill(f"worker-{index:04}")
    for index in range(workers, workers + workers // 10):
        job.start(f"worker-{index:04}", light_tasks.worker(job.plan, index))
    job.run_until()
    job.close()
    status = job.service.status()
    assert status.state == "finished" and status.global_step >= plan.calls * plan.steps_each
    states = Counter(task.state for task in status.tasks if task.role == "worker")
    assert states == {"finished": workers, "lost": workers // 10}
    return job.cost


@pytest.mark.parametrize("name", PLANS)
def test_one_more_worker_costs_a_large_job_no_more_than_a_small_one(name, tmp_path):
    small, double, large = (cost_of_a_whole_job(PLANS[name], workers, tmp_path) for workers in (10, 20, 80))
    for what in ("lines", "bytes"):
        early, late = (double[what] - small[what]) / 10, (large[what] - double[what]) / 60
        assert 0 < late <= 1.1 * early, what  # One line for each worker in each reply would give about 1.3.


def predictor(index, slots, taken):
    """`slots` stands for the blob store, and `taken` gets what the receiver finds there."""
    yield m.Hello("worker", index, 12, 0)
    yield m.Open(0, m.SessionSpec(LOCKSTEP, {}))
    made = cursor = result = None
    while True:
        answer = yield m.Predict("0 predict", 0, False, "weights", 150, result=result, made=made, cursor=cursor)
        made = None
        match answer:
            case m.WorkItem():
                slots[str(index), answer.slot], made = answer.number, answer.slot
            case m.ReceiveOutputs():
                cursor = 0
            case m.NextOutput(where=None):
                result = b""
            case m.NextOutput():
                taken.append(slots.pop(answer.where))
                cursor += 1
            case m.Result():
                return


@pytest.mark.parametrize("seed", range(10))
def test_no_worker_of_a_prediction_is_forgotten_in_its_queue(seed):
    rng, machine, slots, taken = Random(seed), Machine(), {}, []
    scripts = {str(index): predictor(index, slots, taken) for index in range(12)}
    due = [(name, m.Reply(0, None)) for name in scripts]
    while due:
        name, reply = due.pop(rng.randrange(len(due)))
        try:
            due += machine.handle(m.Request(name, reply.number + 1, scripts[name].send(reply.body)))
        except StopIteration:
            del scripts[name]
        for prediction in machine.run.work.predictions.values() if machine.run else ():
            assigned = {*taken, *prediction.made, *prediction.taken.values(), *range(prediction.cursor or 0)}
            full = Counter(maker for maker, _ in prediction.made.values())
            idle = [worker for worker in machine.run.work.working if full[worker] < 3]
            assert prediction.cursor is None or len(assigned) == 150 or not idle
    assert taken == list(range(150)) and not scripts


def test_the_log_does_not_repeat_what_grows_with_the_model_and_gives_the_same_machine(tmp_path):
    job = Job(Plan(10, 0, LOCKSTEP), tmp_path / "job")
    log, sizes = tmp_path / "job" / "events", []
    for step in (2, 12):
        job.run_until(lambda step=step: job.plan.step == step)
        sizes.append(log.stat().st_size)
    assert 0 < (sizes[1] - sizes[0]) / (10 * 10) < light_tasks.TENSORS
    job.run_until(lambda: len(job.service.machine.run.workers.ready) == 5)
    job.close()
    events = EventLog(log)
    assert encode(events.recover()) == encode(job.service.machine)
    events.close()


def test_a_real_coordinator_takes_more_workers_than_its_soft_limit_on_files(tmp_path):
    plan = Plan(100, 0, LOCKSTEP, str(tmp_path / "run"), steps_each=3)
    with Crowd(tmp_path, lease=60, files="40:") as crowd:
        for index in range(plan.workers):
            crowd.start(light_tasks.worker(plan, index))
        crowd.run_until("the job ended", lambda: not crowd.alive)
    assert (plan.step, len(plan.contributors)) == (3, 100)
    assert read_status(plan.directory).state == "finished"


def test_a_job_too_large_for_the_hard_limit_on_files_is_refused_by_name(tmp_path):
    with Crowd(tmp_path, lease=60, files="200:200") as crowd:
        crowd.start(light_tasks.worker(Plan(100, 0, LOCKSTEP), 0))
        with pytest.raises(RuntimeError, match=r"100 tasks needs 364 open files .* may have 200.*ulimit -Hn"):
            crowd.run_until("the refusal", lambda: not crowd.alive)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [LOCKSTEP, ASYNC], ids=["lockstep", "async"])
def test_a_thousand_workers_lose_a_tenth_and_finish(mode, tmp_path):
    scale.drive(mode, 1000, tmp_path, seconds=0, lease=10)
    status = read_status(tmp_path / "run")
    assert status.state == "finished"
    assert sum(task.role == "worker" and task.steps > 0 for task in status.tasks) == 1100
    assert sum(task.state == "lost" for task in status.tasks) == 100
