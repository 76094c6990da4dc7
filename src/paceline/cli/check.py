"""`paceline check`: whether a script's result is the same alone, on workers, after a kill and after a resume."""

import os
import signal
import sys
import tempfile
from typing import Annotated

import typer
from typer import Option

from paceline.cli import job_options as shared
from paceline.errors import UsageError
from paceline.protocol.options import needs_servers, parse_strategy

_OfRun = Annotated[str | None, Option(hidden=True)]


def check(
    script: shared.Script,
    arguments: shared.Arguments = None,
    workers: Annotated[int, Option(metavar="N", help="Worker processes.")] = 2,
    steps: Annotated[int, Option(metavar="N", help="How many steps to compare.")] = 30,
    servers: shared.Servers = None,
    strategy: shared.StrategyText = None,
    slices: shared.Slices = None,
    max_slice: shared.MaxSlice = None,
    transport: shared.Transport = None,
    copies: shared.Copies = None,
    lease: shared.Lease = None,
    stall_limit: shared.StallLimit = None,
    imports: shared.Imports = None,
    max_restarts: _OfRun = None,
    min_workers: _OfRun = None,
    evaluator: Annotated[bool, Option("--evaluator", hidden=True)] = False,
    chaos: _OfRun = None,
    listen: _OfRun = None,
    join: _OfRun = None,
    on: _OfRun = None,
) -> None:
    """Check that a script gives one result: alone, on several workers, with a kill, and stopped and resumed.

    It runs in scratch directories, and exits with 1 if a way differs. Options go before the script.
    """
    from paceline.check.verdict import LEAST_STEPS, ScriptCheck, not_synchronous
    from paceline.cluster import usable_cores
    from paceline.launcher.environment import thread_shares
    from paceline.launcher.options import LaunchOptions
    from paceline.launcher.plan import make_plan

    shared.check_script(script)
    elsewhere = {"chaos": chaos, "listen": listen, "join": join, "on": on if on != "local" else None}
    if name := next((name for name, value in elsewhere.items() if value is not None), None):
        raise UsageError(f"check runs on this machine, with its own faults. Leave --{name} out.")
    given = {
        "workers": workers, "servers": servers, "strategy": strategy, "slices": slices, "max_slice": max_slice,
        "transport": transport, "copies": copies, "lease": lease, "imports": imports or None,
        "stall_limit": stall_limit,
    }  # fmt: skip
    options = LaunchOptions.of(as_flags=True, steps=steps, **given)
    plan = make_plan(options, {}, workers)
    count, chosen = plan.settings.slices or plan.workers, plan.settings.strategy
    if chosen and not _is_synchronous(chosen):
        raise not_synchronous(chosen)
    together = [f"{options.name(key)}={value}" for key in given for value in options.strings(key)]
    on_servers = chosen and needs_servers(chosen)
    alone = ["--workers=1", f"--slices={count}", "--copies=1", f"--strategy={'allreduce' if on_servers else chosen}"]
    threads = thread_shares(os.environ, max(1, usable_cores() // plan.workers))  # Their number changes the rounding.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    steps = options.integer("steps", steps, LEAST_STEPS)
    with tempfile.TemporaryDirectory(prefix="paceline-check-") as folder:
        script_check = ScriptCheck(
            os.path.realpath(folder), [script, *(arguments or ())], plan.workers, count, steps, alone, together,
            threads, lambda text: print(text, flush=True),
        )  # fmt: skip
        raise typer.Exit(0 if script_check.passes() else 1)


def _is_synchronous(strategy: str) -> bool:
    """As far as the text tells, without importing torch."""
    name, options = parse_strategy(strategy)
    return name in ("allreduce", "sync", "hybrid") and not options.get("replicas_to_aggregate")
