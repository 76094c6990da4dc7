"""`paceline status`: what a job is doing, or how it ended."""

import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

if TYPE_CHECKING:
    from paceline.protocol.coordinator.status import Status


def status(
    directory: Annotated[str, Argument(metavar="DIRECTORY", help="The directory of the job's Session.")],
    as_json: Annotated[bool, Option("--json", help="Print one line of JSON for each reading.")] = False,
    watch: Annotated[bool, Option("--watch", help="Read again every second, until the job ends.")] = False,
    prometheus: Annotated[bool, Option("--prometheus", help="Print the figures in Prometheus's text format.")] = False,
) -> None:
    """Show a job's tasks, speed, waits, past faults and alerts."""
    if prometheus:
        _print_for_prometheus(directory, as_json or watch)
        return
    import msgspec
    from rich.console import Console
    from rich.live import Live

    from paceline.cli.status_view import render

    console = Console()
    readings = _readings(directory, watch)
    if as_json:
        for reading in readings:
            print(msgspec.json.encode(reading).decode(), flush=True)
    elif watch and console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            for reading in readings:
                live.update(render(reading), refresh=True)
    else:
        for reading in readings:
            console.print(render(reading))


def _print_for_prometheus(directory: str, has_other_flags: bool) -> None:
    from paceline.cli.status_prometheus import exposition
    from paceline.coordinator.record import read_status
    from paceline.storage.folder import Folder

    if has_other_flags:
        raise BadParameter("--prometheus prints one reading in a format of its own. Leave out --json and --watch.")
    sys.stdout.buffer.write(exposition(read_status(directory), Folder.at(directory).url))


def _readings(directory: str, watch: bool) -> Iterator["Status"]:
    from paceline.coordinator.record import read_status

    while True:
        yield (reading := read_status(directory))
        if not watch or reading.state not in ("starting", "training"):
            return
        time.sleep(1)
