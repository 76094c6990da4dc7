"""`--join`: finds a running job, and reserves indices in it for this machine's workers or servers."""

import os
from dataclasses import replace

import msgspec

from paceline import addresses
from paceline.coordinator import remote
from paceline.coordinator.core import RunRecord
from paceline.coordinator.rpcs import Reserve
from paceline.errors import ClusterError, UsageError
from paceline.launcher.options import LaunchOptions
from paceline.launcher.plan import JobPlan, check_hangs
from paceline.protocol.options import parse_strategy
from paceline.settings import require_secret
from paceline.storage.archive import RECORD, Archive

_ANSWER_SECONDS = 15.0
_OF_THE_LAUNCHER = ("listen", "imports")
_OF_SERVERS = ("join", "servers", "max_restarts", "on")


def join(options: LaunchOptions, plan: JobPlan) -> tuple[JobPlan, str]:
    """The plan for `plan.workers` more workers, with the job's settings, and its coordinator's address."""
    for key in _OF_THE_LAUNCHER:
        if key in options.values:
            raise UsageError(f"{options.name(key)} belongs to the command that started the job. Leave it out to join.")
    if plan.ray:
        raise UsageError("--join adds workers on this machine, so it cannot go with --on ray. Leave one out.")
    if plan.chaos and plan.chaos.roles != ("worker",):
        raise UsageError("--join runs only workers, so --chaos can strike no other role. Take roles= out.")
    joined, address = _reserve(options, plan, Reserve(plan.workers))
    mine, theirs = _job_options(plan), _job_options(joined)
    for key in mine:
        if key in options.values and mine[key] != theirs[key]:
            raise UsageError(
                f"{options.name(key)} belongs to the job, and the one at {address} has {key}={_shown(joined, key)}. "
                "Leave it out to join."
            )
    check_hangs(joined, options)
    return joined, address


def add_servers(options: LaunchOptions, plan: JobPlan) -> tuple[JobPlan, str]:
    """As `join`, for `plan.servers` more servers."""
    if other := next((key for key in options.values if key not in _OF_SERVERS), None):
        raise UsageError(f"{options.name(other)} does not apply to servers that join. Leave it out, or give a script.")
    if plan.ray:
        raise UsageError("--join adds servers on this machine, so it cannot go with --on ray. Leave one out.")
    joined, address = _reserve(options, replace(plan, adds_servers=True), Reserve(plan.servers, "ps"))
    if not joined.servers:
        raise UsageError(f"The job at {address} has no servers, so none can be added. Start it again with --servers.")
    return joined, address


def _reserve(options: LaunchOptions, plan: JobPlan, wanted: Reserve) -> tuple[JobPlan, str]:
    address = _locate(str(options.values["join"]).strip())
    require_secret(address)
    job = remote.reserve(address, wanted, min(_ANSWER_SECONDS, plan.settings.patience))
    settings = msgspec.structs.replace(
        plan.settings, strategy=job.strategy, copies=job.copies, lease=job.lease, stall_limit=job.stall_limit,
        imports=job.imports,
    )  # fmt: skip
    joined = replace(
        plan,
        workers=job.workers,
        servers=job.servers,
        evaluator=job.evaluator,
        settings=settings,
        job=job.job,
        joining=tuple(job.indices),
    )
    return joined, address


def _job_options(plan: JobPlan) -> dict[str, object]:
    strategy = plan.settings.strategy or ("sync" if plan.servers else "allreduce")
    return {
        "servers": plan.servers,
        "evaluator": plan.evaluator,
        "copies": plan.settings.copies,
        "lease": plan.settings.lease,
        "stall_limit": plan.settings.stall_limit,
        "strategy": parse_strategy(strategy),
    }


def _shown(plan: JobPlan, key: str) -> object:
    return (plan.settings.strategy or "its default") if key == "strategy" else _job_options(plan)[key]


def _locate(target: str) -> str:
    """The coordinator's address, from that or from the run's directory."""
    if "://" not in target and not os.path.isdir(target):
        if not target.rpartition(":")[2].strip().isdecimal() or ":" not in target:
            raise UsageError(
                f"--join is {target!r}, which is no address and no directory. "
                "Give the HOST:PORT that the job printed as it started, or the `directory` of its Session."
            )
        return addresses.join(*addresses.split(target))
    if target.lower().startswith("tcp://"):
        return _locate(target[len("tcp://") :])
    try:
        record = msgspec.json.decode(Archive(target).read_record() or b"", type=RunRecord)
    except ValueError:
        raise ClusterError(
            f"{target} has no readable {RECORD}, so no job runs in it yet. Wait until it trains, or give its HOST:PORT."
        ) from None
    if not record.address:
        raise ClusterError(f"The job in {target} is a lone process, which nobody can join. Start it with paceline run.")
    if record.status.state in ("finished", "failed") and remote.status(record.address, 2) is None:
        raise ClusterError(f"The job in {target} has {record.status.state}. Start it again without --join.")
    return record.address
