"""`paceline run`: a supervised cluster on this machine."""

import os
import signal
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from paceline.errors import UsageError


def run(
    script: Annotated[str, Argument(metavar="SCRIPT", help="The Python file that each worker runs.")],
    arguments: Annotated[list[str] | None, Argument(metavar="ARGS", help="Passed to it.")] = None,
    workers: Annotated[
        int | None, Option(metavar="N", help="Worker processes. Default: one per visible GPU, else 1.")
    ] = None,
    servers: Annotated[int, Option(metavar="N", help="Parameter servers.")] = 0,
    evaluator: Annotated[
        bool, Option("--evaluator", help="One more task that runs the script, to evaluate checkpoints.")
    ] = False,
    strategy: Annotated[
        str | None, Option(metavar="NAME[:KEY=VALUE,...]", help="Used where the script passes none.")
    ] = None,
    max_restarts: Annotated[
        int, Option(metavar="N", help="Restarts for each task. With 0, the first death ends the job.")
    ] = 3,
    transport: Annotated[
        str | None, Option(metavar="auto|tcp", help="tcp turns shared memory off. Default: auto.")
    ] = None,
    copies: Annotated[int | None, Option(metavar="N", help="How many servers hold each shard. Default: 1.")] = None,
    lease: Annotated[
        str | None, Option(metavar="SECONDS", help="How long a task may be unreachable. Default: 10.")
    ] = None,
    chaos: Annotated[
        str | None, Option(metavar="SPEC", help="Faults to inject, such as kill,freeze,every=15,seed=3.")
    ] = None,
    imports: Annotated[
        list[str] | None,
        Option("--import", metavar="MODULE", help="For servers to import, to find an optimizer. Repeatable."),
    ] = None,
) -> None:
    """Run a script on a supervised local cluster.

    Options go before the script; everything after it is the script's own.
    """
    from paceline.launcher.output import Console, terminal_columns
    from paceline.launcher.plan import make_plan, visible_gpus
    from paceline.launcher.processes import Site
    from paceline.launcher.supervisor import Supervisor

    if not Path(script).is_file():
        problem = "is not a file" if Path(script).exists() else "does not exist"
        raise UsageError(f"The script {script!r} {problem}. Give the path of a Python file, after the options.")
    settings = {
        "strategy": strategy,
        "transport": transport,
        "copies": copies,
        "lease": lease,
        "imports": ",".join(imports) if imports else None,
    }
    if workers is None:
        workers = max(1, visible_gpus())
    import_paths = {"ps": [str(Path(script).resolve().parent), os.getcwd()]}
    plan = make_plan(workers, servers, max_restarts, chaos, settings, import_paths, flags=True, evaluator=evaluator)
    console = Console(
        partial(_write, sys.stdout.fileno()),
        partial(_write, sys.stderr.fileno()),
        terminal_columns(sys.stderr),
    )
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` starts us with it ignored
    try:
        with Site(console) as site:
            supervisor = Supervisor(plan, [sys.executable, "--", script, *(arguments or ())], site)
            signal.signal(signal.SIGTERM, lambda *_: supervisor.request_stop())
            outcome = supervisor.run()
    except KeyboardInterrupt:
        console.say("Interrupted; all tasks have been ended.")
        raise typer.Exit(128 + signal.SIGINT) from None
    if outcome.report:
        console.say(outcome.report)
    raise typer.Exit(outcome.exit_status)


def _write(descriptor: int, data: bytes) -> None:
    # Python's own streams would keep what a closed pipe refused, and fail again at exit.
    while data:
        data = data[os.write(descriptor, data) :]
