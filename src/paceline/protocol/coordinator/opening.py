"""Lets workers into a session, and begins one for the first who asks."""

from msgspec import structs

from paceline.protocol import messages as m
from paceline.protocol.coordinator import plans, programs, recovery, replica_groups
from paceline.protocol.coordinator.job import Job
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.state import EpochLoop, Member, Workers

_LEFT_BEHIND = (
    "The job has lost touch with this worker, and with its part of the model. Start every worker again, "
    "as `paceline run` does; the job resumes."
)


def advance(job: Job) -> None:
    """Lets in those who no longer have to wait for an earlier session."""
    for session, waiting in list(job.opening.items()):
        # They all wait for the same thing, so ask only for the newest.
        if not (waiting and _must_wait(job, waiting[next(reversed(waiting))][0])):
            for name, (request, report) in job.opening.pop(session).items():
                on_open(job, name, request, report)


def _must_wait(job: Job, request: m.Open) -> bool:
    """Whether the session has yet to begin, and cannot before some workers have left the one they are in."""
    run = job.runs.get(request.session)
    if run is None and request.session < max(job.runs, default=0):
        return False
    if run is not None and not run.must_restart:
        return False
    if request.journal_copy and job.run and not job.run.recovery.history:
        text = "The other workers are in a later Session, and the coordinator has lost its record of this one."
        job.run.fail("JobError", f"{text} They go on without this worker.")
        job.flush(job.runs[max(job.runs)])
    previous = run or job.run
    return previous is not None and bool(previous.workers.members)


def on_open(job: Job, name: str, request: m.Open, report: m.PlanReport | None) -> None:
    """Makes a worker a member of the session that it asks for, or refuses it."""
    task = job.tasks[name]
    index = task.hello.index
    run = job.runs.get(request.session)
    if run is None and request.session < max(job.runs, default=0):
        text = "The coordinator has lost its record of this session. Start the whole job again."
        job.reply(name, m.Refused("JobError", text))
        return
    if request.rejoins_cut_model and not (run and run.recovery.history):
        job.reply(name, m.Refused("RestartRequired", _LEFT_BEHIND))
        return
    earlier = run
    if run is None or (run.must_restart and not request.rejoins_cut_model):
        if job.run:
            job.run.fail("JobError", "The other workers gave this session up. See their errors.")
        if (last := job.latest) and last.failure:  # Some may not have heard of that yet.
            job.expected |= dict.fromkeys(member.index for member in last.workers.members.values())
        run = job.runs[request.session] = _new_run(job, request.spec, run)
        job.expected = {}
    run.workers.expected.pop(index, None)
    refusal = run.failure or recovery.refusal_of_spec(run, index, request.spec)
    if refusal := refusal or _compare_program(job, task.hello, request, earlier or run, earlier is not run):
        if not run.recovery.history:
            run.fail(refusal.error, refusal.text)
        if run.failure:
            job.expected[index] = None
        job.reply(name, refusal)
    else:
        if request.spec.slices and not run.recovery.history:  # A joined worker lacks the launcher's flag.
            run.spec = structs.replace(run.spec, slices=request.spec.slices)
        task.session = request.session
        task.device = request.device
        task.steps = task.examples = task.sent = task.unpacked = 0
        journal_copy = None if run.recovery.history else request.journal_copy
        run.workers.members[name] = Member(
            index,
            request.gpu,
            task.hello.host,
            keeps_journal=request.keeps_journal,
            journal_copy=journal_copy,
            may_share=request.may_share,
            opened=run.number(),
        )
        replica_groups.on_open(run, name)
        if journal_copy and journal_copy.stop_at is not None:
            run.stop_at = journal_copy.stop_at
        if run.directory is None or (index == 0 and not run.recovery.history):
            run.directory = request.directory
        is_replaying = run.live and run.donor is not None and run.data.spec is not None
        is_void = plans.on_open(run, report) or recovery.is_outdated(run, request.journal_copy)
        run.answer(name, m.Opened(is_replaying, is_void))
    job.flush(run)


def _compare_program(job: Job, hello: m.Hello, request: m.Open, run: Run, is_over: bool) -> m.Refused | None:
    """Raises an alert for a script or a model unlike those of `run`, and gives the refusal if one is due."""
    who, program, latest = f"worker {hello.index} on {hello.host}", request.spec.program, job.latest
    assert latest is not None
    others = "the workers before the restart" * is_over
    is_back = request.journal_copy is not None  # The same process has been let in before.
    model = None if is_back else programs.compare_models(who, program, run.spec.program, others)
    live = None if is_back else job.run
    script = None if model and model.refuses else programs.compare_scripts(who, program, job.scripts, live)
    for finding in filter(None, (model, script)):
        latest.alerts.append(m.Alert("script", hello.index, latest.progress.step, finding.text))
        if finding.refuses:
            return m.Refused("MismatchError", finding.text)
    return None


def _new_run(job: Job, spec: m.SessionSpec, failed: Run | None) -> Run:
    """A session, perhaps in place of one that has `failed`, whose scripts' decisions stand."""
    assert job.first is not None
    run = Run(spec, Workers({} if failed else job.expected))
    run.progress.updates = [0] * spec.optimizers
    run.data.slices = failed.data.slices if failed else max(job.first.workers, 1)
    replica_groups.on_absent(run, job.absent)
    if failed:
        run.recovery.oldest_history = max(failed.recovery.history + 1, failed.recovery.oldest_history)
        run.poison = failed.poison
        run.epoch_loops = {number: EpochLoop(0, loop.exit) for number, loop in failed.epoch_loops.items()}
        run.guards.went_back_for = failed.guards.went_back_for
    return run
