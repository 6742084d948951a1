"""Write measured figures into a page of the manual."""

from __future__ import annotations

from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def grid(cells: list[list[str]]) -> str:
    """A table whose first row is its heading."""
    rule = ["=" * max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [rule, cells[0], rule, *cells[1:], rule]
    return "".join(" ".join(map(str.ljust, line, map(len, rule))).rstrip() + "\n" for line in lines)


def fill(page: str, name: str, *blocks: str) -> None:
    """Replace what lies between the comments `.. name` and `.. end of name`."""
    path, start, end = DOCS / page, f".. {name}\n", f".. end of {name}\n"
    before, rest = path.read_text().split(start)
    path.write_text("\n".join([before + start, *blocks, end + rest.split(end)[1]]))
