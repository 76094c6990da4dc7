"""`paceline export`: a checkpoint's weights as one file for other tools."""

from typing import Annotated

from typer import Argument, Option


def export(
    directory: Annotated[str, Argument(metavar="DIRECTORY", help="A run's directory, or one checkpoint.")],
    path: Annotated[str, Argument(metavar="PATH", help="The safetensors file to write: a path or a URL.")],
    checkpoint: Annotated[
        str, Option(metavar="latest|best|STEP", help="Which one. best:NAME is the best of the evaluation NAME.")
    ] = "latest",
    tables: Annotated[bool, Option(help="Whether to write the embedding tables, with every row of each.")] = True,
    sparse: Annotated[bool, Option("--sparse", help="Write only each table's touched rows, with their ids.")] = False,
) -> None:
    """Write a checkpoint's weights as one safetensors file, which loads without Paceline."""
    from paceline.checkpoint.export import export as write
    from paceline.checkpoint.select import locate

    source = locate(directory, checkpoint)
    print(f"wrote {write(source, path, tables=tables, sparse=sparse)} from {source}")
