"""Removes a worker from its session, or a task from the job, whether it has left, died or been evicted."""

from paceline.protocol import messages as m
from paceline.protocol.coordinator import commits, comparisons, leases, plans, recovery, replica_groups, rounds, work
from paceline.protocol.coordinator.job import Job
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.tasks import Departure

REMEMBERED = 200


def remove_member(job: Job, name: str) -> None:
    """Takes a worker out of its session, and takes back its batches and its pieces of shared work."""
    run = job.run_of(name)
    task = job.tasks[name]
    for waiting in job.opening.values():
        waiting.pop(name, None)
    task.session = None
    if run is None:
        return
    assert job.servers is not None
    is_broken = replica_groups.on_loss(run, name)
    if run.failure or not run.recovery.history:
        job.expected[task.hello.index] = None
    underway = (run.commit.round is not None, leases.SHARED in run.data.leases)
    if not plans.on_loss(run, name):
        rounds.on_loss(run, job.servers, name)
    if run.live:
        recovery.on_done(run, name, m.Next(m.END, "close"))
    work.release(run, name)
    comparisons.drop(run, name)
    run.guards.forget(name)
    run.stop_waiting(name)
    workers = run.workers
    for table in (workers.members, workers.admitted, workers.behind, workers.running, workers.ready):
        table.pop(name, None)
    workers.reducing_stats.pop(name, None)
    workers.collective_requests.pop(name, None)
    # The others' gradients are affected only through those two, so many deaths at once cost one screening.
    if run.live and (is_broken or underway != (run.commit.round is not None, leases.SHARED in run.data.leases)):
        commits.screen_all(run, job.servers)


def remove_task(job: Job, name: str, why: str) -> None:
    """Takes a worker or a server out of the job. `why` is for `status`."""
    assert job.servers is not None and job.first is not None
    remove_member(job, name)
    task = job.tasks.pop(name)
    del job.names[task.hello.role, task.hello.index]
    if task.reply is None:
        job.replies.append((name, m.Reply(task.number, m.Evicted())))
    task.reply = None
    job.departed[name] = Departure(task, why, job.latest.progress.step if job.latest else 0)
    if len(job.departed) > REMEMBERED + job.first.workers + job.first.servers:
        del job.departed[next(iter(job.departed))]
    if task.hello.role == "worker":
        stop_expecting(job, task.hello.index)
        job.servers.append(m.Drop(name, None))
        return
    job.servers.lose(task.hello.index)
    run = job.run
    if run and run.spec.mode.servers and task.hello.index in job.servers.members:
        rounds.abort(run, job.servers)
        if not (job.servers.has_every_shard and run.recovery.initialized):
            recovery.forget_state(run, job.servers)
            commits.screen_all(run, job.servers)


def stop_expecting(job: Job, index: int) -> None:
    """No session waits any longer for the listed worker `index`."""
    job.expected.pop(index, None)
    if job.run:
        job.run.workers.expected.pop(index, None)


def evict(job: Job, run: Run) -> bool:
    """Removes the workers that have been wrong too often. The answers that they were about to get are dropped."""
    evicted = run.guards.evicted.copy()
    for name, why in evicted.items():
        remove_member(job, name)
        job.reply(name, m.Refused("FaultyWorkerError", why))
    return bool(evicted)


def release_draining(job: Job, saved_step: int) -> None:
    """A server that was told to stop goes once its shards are safe, or cannot be made so."""
    assert job.servers is not None
    run = job.run
    needed = run and run.spec.directory and run.recovery.initialized and run.donor
    step = run.progress.step if run else 0
    for index, server in enumerate(job.servers.slots):
        if not (server and server.draining):
            continue
        server.drained_at = step if server.drained_at is None else min(server.drained_at, step)
        # A session that has been stopped is about to close, for which it needs its servers.
        is_saved = saved_step >= server.drained_at and not (run and (run.stopped or run.recovery.must_resize))
        if not needed or is_saved or job.servers.is_spare(index):
            job.reply(server.name, m.Exit())
            remove_task(job, server.name, "left")
