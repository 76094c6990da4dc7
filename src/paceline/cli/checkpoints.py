"""`paceline checkpoints`: what a run has saved, and whether it is still sound."""

import sys
from typing import Annotated

from typer import Argument, Exit, Option


def checkpoints(
    directory: Annotated[str, Argument(metavar="DIRECTORY", help="A run's directory, or one checkpoint.")],
    verify: Annotated[bool, Option("--verify", help="Check every file's checksum. Exit with 1 on damage.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """List a run's checkpoints, newest first, and then its best ones with their scores."""
    import msgspec
    from rich.console import Console

    from paceline.checkpoint.catalog import catalog
    from paceline.cli.checkpoints_view import render

    found = catalog(directory, verify=verify)
    if as_json:
        print(msgspec.json.encode(found).decode())
    else:
        # In a pipe, a row stays on one line.
        Console(width=None if sys.stdout.isatty() else 10_000).print(render(found))
    if verify and any(entry.damage for entry in found.checkpoints):
        raise Exit(1)
