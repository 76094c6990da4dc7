"""`paceline run`: a supervised job, or more workers or servers for one."""

import os
import re
import shlex
import signal
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from paceline.cli import job_options as shared
from paceline.errors import UsageError

_FRAMEWORKS = {
    "the Trainer of transformers": (r"(import|from) (transformers|trl)\b", r"Trainer\("),
    "Lightning": (r"(import|from) (pytorch_)?lightning\b", r"Trainer\(|LightningCLI\("),
    "Accelerate": (r"(import|from) accelerate\b", r"Accelerator\("),
}


def run(
    script: Annotated[str | None, Argument(metavar="SCRIPT", help="The Python file that each worker runs.")] = None,
    arguments: shared.Arguments = None,
    workers: Annotated[
        int | None, Option(metavar="N", help="Worker processes. Default: one per visible GPU, else 1.")
    ] = None,
    servers: shared.Servers = None,
    evaluator: Annotated[
        bool, Option("--evaluator", help="One more task that runs the script, to evaluate checkpoints.")
    ] = False,
    strategy: shared.StrategyText = None,
    max_restarts: Annotated[
        int, Option(metavar="N", help="Restarts for each task. With 0, the first death ends the job.")
    ] = 3,
    min_workers: Annotated[
        int | None, Option(metavar="N", help="Go on without workers that fail for good, while N are left.")
    ] = None,
    adopt: Annotated[
        bool, Option("--adopt", help="Train an unedited script for Trainer, Accelerate or Lightning through Paceline.")
    ] = False,
    transport: shared.Transport = None,
    copies: shared.Copies = None,
    lease: shared.Lease = None,
    stall_limit: shared.StallLimit = None,
    slices: shared.Slices = None,
    max_slice: shared.MaxSlice = None,
    chaos: Annotated[
        str | None, Option(metavar="SPEC", help="Faults to inject, such as kill,freeze,every=15,seed=3.")
    ] = None,
    imports: shared.Imports = None,
    listen: Annotated[
        str | None, Option(metavar="HOST[:PORT]", help="Where other machines can join. Default: loopback.")
    ] = None,
    join: Annotated[
        str | None,
        Option(
            metavar="ADDRESS",
            help="Add workers, or with no script --servers, to the job at this HOST:PORT or directory.",
        ),
    ] = None,
    on: Annotated[str, Option(metavar="local|ray", help="ray places the tasks on a running Ray cluster.")] = "local",
    cpus_per_worker: Annotated[str | None, Option(metavar="N", help="On Ray. Default: 1.")] = None,
    gpus_per_worker: Annotated[
        str | None, Option(metavar="N", help="On Ray. Default: 1 if the cluster has any, else 0.")
    ] = None,
    cpus_per_server: Annotated[str | None, Option(metavar="N", help="On Ray. Default: 1.")] = None,
    autoscale: Annotated[bool, Option("--autoscale", help="On Ray, wait for nodes that are yet to be added.")] = False,
    send: Annotated[
        list[str] | None, Option(metavar="PATH", help="On Ray, a file or folder to copy to the nodes. Repeatable.")
    ] = None,
) -> None:
    """Run a script as a supervised job, on this machine or on Ray, or add workers or servers to one.

    Options go before the script; everything after it is the script's own.
    """
    from paceline.launcher.environment import visible_gpus
    from paceline.launcher.options import LaunchOptions
    from paceline.launcher.output import Console, terminal_columns
    from paceline.launcher.plan import make_plan
    from paceline.launcher.site import Site
    from paceline.launcher.sites import open_site
    from paceline.launcher.supervisor import Supervisor

    if script is not None:
        shared.check_script(script)
    elif join is None or not servers:
        raise UsageError(
            "There is no script to run. Give one after the options. To add servers: --join DIR --servers N."
        )
    options = LaunchOptions.of(
        as_flags=True, workers=workers, servers=servers, evaluator=evaluator or None, strategy=strategy,
        max_restarts=max_restarts, transport=transport, copies=copies, lease=lease, chaos=chaos,
        imports=imports or None, listen=listen, join=join, on=on, cpus_per_worker=cpus_per_worker,
        gpus_per_worker=gpus_per_worker, cpus_per_server=cpus_per_server, autoscale=autoscale or None,
        send=send or None, slices=slices, max_slice=max_slice, min_workers=min_workers, stall_limit=stall_limit,
    )  # fmt: skip
    import_paths = {"ps": [*([str(Path(script).resolve().parent)] if script else []), os.getcwd()]}
    gpus = visible_gpus() if workers is None and on.strip().lower() == "local" else 0
    plan = make_plan(options, import_paths, default_workers=max(1, gpus))
    console = Console(
        partial(_write, sys.stdout.fileno()),
        partial(_write, sys.stderr.fileno()),
        terminal_columns(sys.stderr),
    )
    command = [script, *(arguments or ())] if script else []
    if script and not adopt and (framework := _framework_of(script)):
        console.say(f"{script} uses {framework}. To train it through Paceline, add --adopt; else each worker is alone.")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` starts us with it ignored
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # so that the supervisor takes it, however we were started
    try:
        with Site(console) if join is not None else open_site(options, plan, console, command[:1]) as site:
            if join is None:
                words = [site.address, *["--adopt"] * adopt, *command]
                proviso = ", with the same PACELINE_SECRET" if os.environ.get("PACELINE_SECRET") else ""
                console.say(f"to add workers{proviso}: paceline run --join {shlex.join(words)}")
            else:
                from paceline.launcher import joining

                plan, site.address = (joining.join if script else joining.add_servers)(options, plan)
                indices = ", ".join(map(str, plan.joining))
                console.say(f"joining the job at {site.address} as {'worker' if script else 'ps'} {indices}")
            outcome = Supervisor(
                plan, site, ["-m", "paceline.adapters.adopt", *command] if adopt else ["--", *command]
            ).run()
    except KeyboardInterrupt:
        console.say("Interrupted; all tasks have been ended.")
        raise typer.Exit(128 + signal.SIGINT) from None
    if outcome.report:
        console.say(outcome.report)
    raise typer.Exit(outcome.exit_status)


def _framework_of(script: str) -> str:
    """The one whose loop the script's text names, unless that names Paceline too."""
    text = Path(script).read_text(errors="replace") if Path(script).is_file() else ""
    found = (name for name, patterns in _FRAMEWORKS.items() if all(re.search(each, text) for each in patterns))
    return "" if re.search(r"(import|from) paceline\b", text) else next(found, "")


def _write(descriptor: int, data: bytes) -> None:
    # Python's own streams would keep what a closed pipe refused, and fail again at exit.
    while data:
        data = data[os.write(descriptor, data) :]
