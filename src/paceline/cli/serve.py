"""`paceline serve`: one parameter server in the foreground."""

import os
import sys
from typing import Annotated

from typer import Option

from paceline.errors import UsageError


def serve(
    coordinator: Annotated[
        str | None, Option(metavar="HOST:PORT", help="The job's coordinator. Default: from the environment.")
    ] = None,
    index: Annotated[int | None, Option(metavar="I", min=0, help="Which of the job's servers this is, from 0.")] = None,
    imports: Annotated[
        list[str] | None,
        Option("--import", metavar="MODULE", help="A module that defines an optimizer. Repeatable."),
    ] = None,
) -> None:
    """Run one parameter server in the foreground."""
    if index is not None and not (coordinator or os.environ.get("PACELINE_COORDINATOR")):
        raise UsageError("--index goes with --coordinator. Leave it out where TF_CONFIG says which server this is.")
    if coordinator is not None:
        os.environ["PACELINE_COORDINATOR"] = coordinator
    if index is not None:
        os.environ["PACELINE_INDEX"] = str(index)
    if imports:
        os.environ["PACELINE_IMPORTS"] = ",".join(imports)
    if os.environ.get("PACELINE_COORDINATOR"):
        os.environ["PACELINE_ROLE"] = "ps"
    sys.path.append(os.getcwd())

    from paceline.cluster import Cluster
    from paceline.settings import Settings

    cluster, settings = Cluster.detect(), Settings.read()  # their errors need not wait for torch
    if cluster.role != "ps":
        found = f"makes this task {cluster.role} {cluster.index}" if cluster.coordinator else "describes no job"
        raise UsageError(
            f"The environment {found}, so there is nothing to serve. "
            'Set TF_CONFIG with a task of type "ps", or pass --coordinator HOST:PORT.'
        )

    from paceline.server import service

    service.serve(cluster, settings)
