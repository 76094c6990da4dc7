"""Builds the page as a tree of elements. No text is ever parsed as markup, so a name cannot become any."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

Child = Element | str | None


def tag(name: str, *children: Child, **attributes: object) -> Element:
    """An element. `name` may carry classes, as in "p.note". An underscore in an attribute's name is a hyphen."""
    name, *classes = name.split(".")
    element = Element(name, {key.replace("_", "-"): visible(str(value)) for key, value in attributes.items()})
    if classes:
        element.set("class", " ".join(classes))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + visible(child)
        elif child:
            element.text = (element.text or "") + visible(child)
    return element


def section(title: str, note: str, *children: Child) -> Element:
    """A part of the page under a heading, with `note` as its first paragraph unless that is empty."""
    return tag("section", tag("h2", title), tag("p.note", note) if note else None, *children)


def table(heads: Sequence[str], rows: Iterable[Sequence[Child]], numbers: Sequence[int] = ()) -> Element:
    """A table that scrolls sideways. The columns in `numbers` are aligned to the right."""

    def row(kind: str, cells: Sequence[Child]) -> Element:
        return tag("tr", *(tag(kind + ".number" * (at in numbers), cell) for at, cell in enumerate(cells)))

    body = tag("tbody", *(row("td", cells) for cells in rows))
    return tag("div.scrolls", tag("table", tag("thead", row("th", heads)), body))


def folded(summary: str, content: Element, is_short: bool) -> Element:
    """`content` collapsed behind `summary`, or as it is if it `is_short`."""
    return content if is_short else tag("details", tag("summary", summary), content)


def legend(entries: Iterable[tuple[str, str]]) -> Element:
    """A legend from pairs of a colour's class and its meaning."""
    return tag("p.legend", *(tag("span", tag(f"i.{colour}"), name) for colour, name in entries))


def visible(text: str) -> str:
    """Spells out what would hide or reorder other text, or has no encoding."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)
