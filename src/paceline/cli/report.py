"""`paceline report`: one HTML page about a run."""

import re
from typing import Annotated

from typer import Argument, Option


def report(
    directory: Annotated[str, Argument(metavar="DIRECTORY", help="The directory of the job's Session.")],
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="PATH", help="A file, folder or URL. By default ./NAME-report.html."),
    ] = None,
) -> None:
    """Write one HTML page on a run's loss, speed and faults, and what limits it."""
    from paceline.report.facts import gather
    from paceline.report.markup import visible
    from paceline.report.page import name_of, render
    from paceline.report.verdict import find_bottleneck
    from paceline.storage.folder import Folder, attempt

    facts = gather(directory)
    verdict = find_bottleneck(facts.history)
    page = render(facts, verdict).encode()
    target = Folder.at("." if output is None else output)
    with attempt(f"write {target.url}", "Check the path and its permissions, or give another with --output."):
        if output is None or output.endswith("/") or target.fs.isdir(target.root):
            folder, name = target, re.sub(r"[^\w.-]+", "-", name_of(facts))[:100].strip("-.") + "-report.html"
        else:
            parent, _, name = target.url.rpartition("/")
            folder = Folder.at(parent or "/")
        folder.create()
        folder.replace(name, page)
    for line in (*facts.notices, verdict.sentence, *verdict.alerts, f"wrote {(folder / name).url}"):
        print(visible(line))
