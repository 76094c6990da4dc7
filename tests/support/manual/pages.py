"""Reads the Markdown pages: their blocks of code, their spans of code, their links and their anchors."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[3]
_LANGUAGES = {"python": "python", "py": "python", "sh": "sh", "bash": "sh", "shell": "sh", "console": "sh"}


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def commands(self):
        """Of a shell block. In a transcript they are the lines after `$`."""
        lines = [line for line in re.split(r"(?<!\\)\n", self.text) if line.strip()]
        return [line[2:] for line in lines if line.startswith("$ ")] or lines


class Page:
    def __init__(self, path):
        self.path, self.name = path, path.relative_to(ROOT).as_posix().removeprefix("docs/")
        self._tokens = MarkdownIt("commonmark").enable("table").parse(path.read_text())
        self._inline = [child for token in self._tokens for child in token.children or ()]

    def __str__(self):
        return self.name

    @cached_property
    def blocks(self):
        """Those in Python or for a shell. The others are diagrams and output."""
        fences = [token for token in self._tokens if token.type == "fence"]
        languages = ["sh" if f.content.startswith("$ ") else _LANGUAGES.get(f.info.strip().lower()) for f in fences]
        return [
            Block(self.name, fence.map[0] + 2, language, fence.content)
            for fence, language in zip(fences, languages, strict=True)
            if language
        ]

    @property
    def spans(self):
        return [token.content for token in self._inline if token.type == "code_inline"]

    @property
    def links(self):
        return [t.attrs.get("href") or t.attrs["src"] for t in self._inline if t.type in ("link_open", "image")]

    @property
    def anchors(self):
        """As GitHub makes them."""
        seen, anchors = Counter(), set()
        for opening, heading in zip(self._tokens, self._tokens[1:], strict=False):
            if opening.type == "heading_open":
                text = "".join(child.content for child in heading.children)
                slug = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
                anchors.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
                seen[slug] += 1
        return anchors


PAGES = [
    Page(path)
    for path in (
        ROOT / "README.md",
        ROOT / "CONTRIBUTING.md",
        ROOT / "examples/README.md",
        *sorted(ROOT.glob("docs/*.md")),
    )
]


def find(page, fragment):
    """The one block of that page with this text in it."""
    found = [block for each in PAGES if each.name == page for block in each.blocks if fragment in block.text]
    assert len(found) == 1, f"{len(found)} blocks of {page} have {fragment!r}. Mend its entry in tests/support/manual/."
    return found[0]
