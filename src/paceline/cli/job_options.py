"""The options that `paceline run` and `paceline check` share, and their check of the script's path."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from paceline.errors import UsageError

Script = Annotated[str, Argument(metavar="SCRIPT", help="The Python file that each worker runs.")]
Arguments = Annotated[list[str] | None, Argument(metavar="ARGS", help="Passed to it.")]
Servers = Annotated[int | None, Option(metavar="N", help="Parameter servers. Default: 0.")]
StrategyText = Annotated[str | None, Option(metavar="NAME[:KEY=VALUE,...]", help="Used where the script passes none.")]
Transport = Annotated[
    str | None, Option(metavar="auto|tcp", help="tcp turns shared memory and NCCL off. Default: auto.")
]
Copies = Annotated[
    int | None, Option(metavar="N", help="How many servers hold each shard, or Hybrid workers each piece. Default: 1.")
]
Lease = Annotated[str | None, Option(metavar="SECONDS", help="How long a task may be unreachable. Default: 10.")]
StallLimit = Annotated[
    str | None,
    Option(metavar="SECONDS", help="Evict and restart a worker that holds a step up so long. Default: never."),
]
Slices = Annotated[
    str | None, Option(metavar="N", help="How many slices a batch is cut into. Default: one for each worker.")
]
MaxSlice = Annotated[
    str | None, Option(metavar="TIMES", help="Let a fast worker's slice grow so far, even if that changes the result.")
]
Imports = Annotated[
    list[str] | None,
    Option("--import", metavar="MODULE", help="For servers to import, to find an optimizer. Repeatable."),
]


def check_script(script: str) -> None:
    """Refuses a path that is no file."""
    if not Path(script).is_file():
        problem = "is not a file" if Path(script).exists() else "does not exist"
        raise UsageError(f"The script {script!r} {problem}. Give the path of a Python file, after the options.")
