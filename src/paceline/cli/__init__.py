"""The `paceline` command. Each command imports what it needs when it runs, so that help is instant."""

import sys

import typer

from paceline.cli import check, checkpoints, export, report, run, serve, status
from paceline.errors import PacelineError, UsageError

app = typer.Typer(
    help="Train one model on many processes, and keep going when some of them die.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# Whatever follows the script's name belongs to the script.
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command(context_settings={"allow_interspersed_args": False})(check.check)
app.command()(serve.serve)
app.command()(status.status)
app.command()(report.report)
app.command()(checkpoints.checkpoints)
app.command()(export.export)


def main() -> None:
    """The entry point. Paceline's own errors are printed without a traceback; a UsageError exits with 2."""
    try:
        app(prog_name="paceline")
    except PacelineError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
