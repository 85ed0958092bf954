"""Reads a text, Markdown, HTML or PDF file as sections of plain paragraphs."""

import logging
import re
from collections.abc import Callable, Iterator
from copy import copy
from itertools import count, product
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from regraft.errors import InputError, first_line
from regraft.system.encoding import MIB, ROW_CHARACTERS, find_encoding

if TYPE_CHECKING:
    from bs4 import Tag

_LARGEST_PDF = 512 * MIB
_WIDEST_SPAN = 100
_FULL_LINE = 0.6
"""As a share of a paragraph's longest line. The break after a shorter one is the author's."""
_LIST_ITEM = re.compile(r"[-*•]\s|\d{1,3}[.)]\s")
_FRONT_MATTER = re.compile(r"\A---[ \t]*\n\w+:.*?\n---[ \t]*\n", re.S)
_NOT_CONTENT = "head, title, script, style, template, noscript, svg, nav, body > footer, [hidden]"
_HEADINGS = [f"h{level}" for level in range(1, 7)]
_PARAGRAPH, _LINE, _HEADING = "\ufdd1", "\ufdd2", "\ufdd3"
"""Noncharacters, which mark the structure while white space is collapsed."""
_MARKS = {
    **dict.fromkeys(["p", "div", "section", "article", "blockquote", "pre", "table", "ul", "ol", "dl"], _PARAGRAPH),
    **dict.fromkeys(["br", "li", "tr", "dt", "dd", "caption", "figcaption", "summary", "header", "footer"], _LINE),
    **dict.fromkeys(_HEADINGS, _HEADING),
}


class Section(NamedTuple):
    headings: list[str]
    """Its own comes last, after those that it stands under."""
    text: str
    """With an empty line between paragraphs."""


class Document(NamedTuple):
    title: str
    sections: list[Section]
    pages_without_text: list[int] = []


class Source(NamedTuple):
    path: Path
    label: str
    encoding: str | None

    def text(self) -> str:
        return self.path.read_text(find_encoding(self.path.read_bytes(), self.label, self.encoding, "data.encoding"))


def read_document(source: Source, suffix: str) -> Document:
    if source.path.stat().st_size > (largest := _LARGEST_PDF if suffix == ".pdf" else ROW_CHARACTERS):
        raise InputError(f"{source.label} is larger than {largest // MIB} MiB. Split it into several files.")
    try:
        return READERS[suffix](source)
    except UnicodeError as error:
        raise InputError(
            f"{source.label} is not text in one encoding: {first_line(error)}. Save it as UTF-8, or set data.encoding."
        ) from None


def _read_text(source: Source) -> Document:
    return Document("", [Section([], _unwrapped(source.text()))])


def _unwrapped(text: str) -> str:
    paragraphs = ([" ".join(line.split()) for line in own.strip().splitlines()] for own in re.split(r"\n\s*\n", text))
    return "\n\n".join("".join(_joined(lines)) for lines in paragraphs if lines)


def _joined(lines: list[str]) -> Iterator[str]:
    full = _FULL_LINE * max(map(len, lines))
    for line, following in zip(lines, [*lines[1:], ""], strict=True):
        goes_on = (len(line) >= full or following[:1].islower()) and not _LIST_ITEM.match(following)
        yield line + ("" if not following or (goes_on and re.search(r"\w-$", line)) else " " if goes_on else "\n")


def _read_markdown(source: Source) -> Document:
    from markdown_it import MarkdownIt

    return _of_html(MarkdownIt().enable("table").render(_FRONT_MATTER.sub("", source.text())))


def _of_html(markup: str | bytes, encoding: str | None = None) -> Document:
    from bs4 import BeautifulSoup

    page = BeautifulSoup(markup, "lxml", from_encoding=encoding)
    named = page.find("h1") or page.find("title")
    title = " ".join(named.get_text().split()).strip("¶# ") if named else ""
    for tag in page.select(_NOT_CONTENT):
        tag.extract()
    for table in page.find_all("table"):
        _name_cells(table)
    for tag in page.find_all(list(_MARKS)):
        tag.insert(0, _MARKS[tag.name] + tag.name[1:] * (tag.name in _HEADINGS))
        tag.append(_MARKS[tag.name])
    return Document(title, list(_sections((page.find("main") or page).get_text())))


def _sections(marked: str) -> Iterator[Section]:
    """A heading begins with its level."""
    parts, headings = ["1", *marked.split(_HEADING)], dict[str, str]()
    for heading, text in zip(parts[::2], parts[1::2], strict=True):
        level, name = heading[:1], _plain(heading[1:]).strip("¶# ")
        headings = {above: own for above, own in headings.items() if above < level} | {level: name}
        yield Section(list(headings.values()), _plain(text))


def _name_cells(table: "Tag") -> None:
    """A row is read by itself, so each cell gets its column's name."""
    first, *rows = _grid(table) or [[]]
    names = [cell.get_text().strip() for cell in first] if rows and all(cell.name == "th" for cell in first) else []
    for cells in rows if names else [first, *rows]:
        for number, cell in enumerate(cells):
            name = "".join(f"{one}: " for one in names[number : number + 1] if one)
            cell.string = name + cell.get_text(" ").strip() + ";" * (number + 1 < len(cells)) + " "
    for cell in first if names else ():
        cell.clear()


def _grid(table: "Tag") -> list[list["Tag"]]:
    """A cell that spans several is copied into each."""
    rows = table.find_all("tr")
    grid: list[dict[int, Tag]] = [{} for _ in rows]
    for number, row in enumerate(rows):
        for cell in row.find_all(["th", "td"], recursive=False):
            first = next(column for column in count() if column not in grid[number])
            for own, column in product(grid[number:][: _span(cell, "rowspan")], range(_span(cell, "colspan"))):
                own[first + column] = copy(cell)
            cell.extract()
        row.extend([grid[number][column] for column in sorted(grid[number])])
    return [[own[column] for column in sorted(own)] for own in grid]


def _span(cell: "Tag", attribute: str) -> int:
    stated = str(cell.get(attribute, "")).strip()
    return min(max(int(stated[:4]), 1), _WIDEST_SPAN) if stated.isdecimal() else 1


def _plain(marked: str) -> str:
    paragraphs = ((" ".join(line.split()) for line in own.split(_LINE)) for own in marked.split(_PARAGRAPH))
    return "\n\n".join(filter(None, ("\n".join(filter(None, lines)) for lines in paragraphs)))


def _read_pdf(source: Source) -> Document:
    from pypdf import PdfReader

    logging.getLogger("pypdf").setLevel(logging.ERROR)  # It remarks on every small fault that it repairs.
    try:
        pages = [page.extract_text() for page in PdfReader(source.path).pages]
    except Exception as error:  # A damaged file can raise anything.
        raise InputError(
            f"{source.label} cannot be read as a PDF: {first_line(error)}. Save it again, with no password."
        ) from None
    blank = [number for number, text in enumerate(pages, 1) if not text.strip()]
    text = "\n".join(filter(None, map(str.strip, pages))).encode(errors="replace").decode()
    return Document("", [Section([], _unwrapped(text))], blank)


READERS: dict[str, Callable[[Source], Document]] = {
    ".txt": _read_text,
    **dict.fromkeys([".md", ".markdown"], _read_markdown),
    **dict.fromkeys([".html", ".htm"], lambda source: _of_html(source.path.read_bytes(), source.encoding)),
    ".pdf": _read_pdf,
}
