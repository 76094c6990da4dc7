"""Text and tables for the terminal, in which nothing that a user named is read as markup or steers the cursor."""

from collections.abc import Container, Iterable, Sequence

from rich.table import Table
from rich.text import Text


def plain(text: str, style: str = "", *, keep: str = "") -> Text:
    """`text` with its control characters spelt out, apart from those in `keep`."""
    return Text("".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text), style.strip())


def table(headings: Sequence[str], rows: Iterable[Iterable[Text]], numbers: Container[str]) -> Table:
    """A table without borders. The columns named in `numbers` are aligned to the right."""
    made = Table(box=None, pad_edge=False)
    for heading in headings:
        made.add_column(heading, justify="right" if heading in numbers else "left", overflow="fold")
    for row in rows:
        made.add_row(*row)
    return made
