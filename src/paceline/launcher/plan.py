"""A job's plan: checked as a whole before anything starts, and the source of each task's `ProcessSpec`."""

import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from paceline.cluster import usable_cores
from paceline.errors import UsageError
from paceline.launcher.chaos import ChaosSpec, parse_chaos
from paceline.launcher.options import LaunchOptions
from paceline.launcher.process import ProcessSpec
from paceline.protocol.options import needs_servers, parse_strategy
from paceline.settings import Settings

_OF_RAY = ("cpus_per_worker", "gpus_per_worker", "cpus_per_server", "autoscale", "send")


@dataclass(frozen=True)
class RayPlan:
    """The options that apply only on Ray: each task's resources, and the files to copy to the nodes."""

    cpus_per_worker: float
    gpus_per_worker: float | None
    """None for one if the cluster has any."""
    cpus_per_server: float
    autoscale: bool
    send: Sequence[str]


@dataclass(frozen=True)
class JobPlan:
    """The checked options of a job, from which the site and the supervisor work."""

    workers: int
    servers: int
    evaluator: bool
    max_restarts: int
    settings: Settings
    chaos: ChaosSpec | None
    import_paths: Mapping[str, Sequence[str]]
    """By role, the folders in which to look for the user's modules."""
    ray: RayPlan | None = None
    min_workers: int | None = None
    """The job goes on without a worker that has failed for good, while so many are left."""
    job: str = field(default_factory=lambda: secrets.token_hex(6))
    joining: Sequence[int] = ()
    """If the job is another launcher's: the workers, or the servers, that this one adds to it."""
    adds_servers: bool = False
    chaos_key: str = field(default_factory=lambda: secrets.token_hex(16), repr=False)
    """By which this launcher's workers know its orders to hang or flip a bit."""

    @property
    def tasks(self) -> list[tuple[str, int]]:
        """The roles and indices that this launcher runs."""
        if self.joining:
            return [("ps" if self.adds_servers else "worker", index) for index in self.joining]
        counts = {"coordinator": 1, "ps": self.servers, "worker": self.workers, "evaluator": self.evaluator}
        return [(role, index) for role, count in counts.items() for index in range(count)]

    def process_spec(
        self, role: str, index: int, arguments: Sequence[str], coordinator: str, columns: int
    ) -> ProcessSpec:
        """How to start one task. `columns` is the terminal's width, or 0 without one."""
        local_rank = self.joining.index(index) if self.joining else self.workers if role == "evaluator" else index
        variables = {
            **self.settings.environ(),
            "PACELINE_COORDINATOR": coordinator,
            "PACELINE_JOB": self.job,
            "PACELINE_ROLE": role,
            "PACELINE_INDEX": str(index),
            "PACELINE_LOCAL_RANK": str(local_rank),
            "PACELINE_WORKERS": str(self.workers),
            "PACELINE_SERVERS": str(self.servers),
        }
        if role == "worker" and self.chaos and self.chaos.strikes_from_within:
            variables["PACELINE_CHAOS_KEY"] = self.chaos_key
        if self.evaluator:
            variables["PACELINE_EVALUATOR"] = "1"
        if role == "worker" and columns:
            variables["PACELINE_TERMINAL"] = str(columns)
        cores = usable_cores()
        busy = len(self.joining) or self.workers + self.servers + self.evaluator
        paths = self.import_paths.get(role, ())
        return ProcessSpec(
            role, index, arguments, variables, paths, max(1, cores // busy), busy >= cores and not self.ray
        )


def make_plan(options: LaunchOptions, import_paths: Mapping[str, Sequence[str]], default_workers: int) -> JobPlan:
    """Checks the options, alone and against each other, and raises UsageError at the first mistake."""
    name = options.name
    settings = options.settings()
    chaos = options.values.get("chaos")
    plan = JobPlan(
        options.integer("workers", default_workers, 1),
        options.integer("servers", 0, 0),
        options.boolean("evaluator"),
        options.integer("max_restarts", 3, 0),
        settings,
        None if chaos is None else parse_chaos(str(chaos)),
        import_paths,
        _ray_plan(options),
        options.integer("min_workers", 1, 1) if "min_workers" in options.values else None,
    )
    if (plan.min_workers or 0) > plan.workers:
        raise UsageError(
            f"{name('min_workers')} is {plan.min_workers}, and there are only {plan.workers} workers. "
            f"Lower it, or raise {name('workers')}."
        )
    if "join" in options.values:  # the rest is the job's to say
        return plan
    if settings.strategy:
        parse_strategy(settings.strategy)
        if needs_servers(settings.strategy) and not plan.servers:
            raise UsageError(
                f"The strategy {settings.strategy!r} needs a server, and the job has none. "
                f"Set {name('servers')} to 1 or more, or use allreduce."
            )
    if settings.copies > plan.workers and not plan.servers:
        raise UsageError(
            f"{settings.copies} copies need as many servers, or under Hybrid as many workers. "
            f"Raise {name('servers')} or {name('workers')}, or lower {name('copies')}."
        )
    may_be_cut = not plan.servers and parse_strategy(settings.strategy or "hybrid")[0] == "hybrid"
    if settings.copies > max(1, plan.servers) and not may_be_cut:
        raise UsageError(
            f"{settings.copies} copies of each shard need {settings.copies} servers, and the job has "
            f"{plan.servers}. Raise {name('servers')} or lower {name('copies')}."
        )
    if plan.chaos and "ps" in plan.chaos.roles and not plan.servers:
        raise UsageError(
            f"The chaos spec aims at servers, and the job has none. Set {name('servers')}, or take ps out of its roles."
        )
    check_hangs(plan, options)
    return plan


def check_hangs(plan: JobPlan, options: LaunchOptions) -> None:
    """Refuses a `--chaos hang` that nothing would end."""
    if plan.chaos is None or "hang" not in plan.chaos.kinds:
        return
    if plan.settings.stall_limit is None:
        where = " where the job is started" if plan.joining else ""
        raise UsageError(
            "The chaos spec has hang, and without a stall limit the job would wait for that worker for ever. "
            f"Set {options.name('stall_limit')}{where}."
        )
    if plan.workers < 2 and not plan.joining:
        raise UsageError(
            f"The chaos spec has hang, and a job's only worker is never evicted. Raise {options.name('workers')}."
        )


def _ray_plan(options: LaunchOptions) -> RayPlan | None:
    on = str(options.values.get("on", "local")).strip().lower()
    if on not in ("local", "ray"):
        raise UsageError(f"{options.name('on')} is {options.values['on']!r}. Use ray, or local for this machine.")
    if on == "local":
        if key := next((key for key in _OF_RAY if key in options.values), None):
            ray = "--on ray" if options.as_flags else 'on="ray"'
            raise UsageError(f"{options.name(key)} applies only on Ray. Add {ray}, or leave it out.")
        return None
    for path in options.strings("send"):
        if not os.path.exists(path):
            raise UsageError(f"{options.name('send')} names {path!r}, which does not exist. Give a file or a folder.")
    return RayPlan(
        options.amount("cpus_per_worker") or 1.0,
        options.amount("gpus_per_worker", may_be_none=True),
        options.amount("cpus_per_server") or 1.0,
        options.boolean("autoscale"),
        options.strings("send"),
    )
