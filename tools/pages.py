"""Write measured figures into the README or a page of the manual."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"


def grid(cells: list[list[str]]) -> str:
    """A table whose first row is its heading."""
    rule = ["=" * max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [rule, cells[0], rule, *cells[1:], rule]
    return "".join(" ".join(map(str.ljust, line, map(len, rule))).rstrip() + "\n" for line in lines)


def paragraph(text: str) -> str:
    return textwrap.fill(text, 110, break_on_hyphens=False) + "\n"


def figure(number: float) -> str:
    """Three digits, and never an exponent."""
    return f"{number:,.0f}" if number >= 100 else f"{number:#.3g}".rstrip(".")


def ratio(speed_up: float) -> str:
    """A loss is in bold."""
    return f"{speed_up:.1f}" if speed_up >= 1 else f"**{speed_up:.2f}**"


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.+)$", info.read_text() if info.exists() else "", re.MULTILINE))
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    flags = fields.get("flags", "").split()
    vectors = "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else "no AVX2"
    return f"{fields['model name']}, family {fields.get('cpu family')}, with {vectors}"


def versions(*packages: str) -> str:
    return ", ".join(f"{name} {importlib.metadata.version(name).partition('+')[0]}" for name in packages)


def measured_on(*packages: str) -> str:
    """The machine, and the versions of Numba, NumPy and `packages`."""
    return paragraph(
        f"Measured on {os.cpu_count()} cores ({_processor()}), using {versions('numba', 'numpy', *packages)}."
    )


def fill(page: str | Path, name: str, *blocks: str) -> None:
    """Replace what lies between the comments `.. name` and `.. end of name`."""
    path, start, end = DOCS / page, f".. {name}\n", f".. end of {name}\n"
    before, rest = path.read_text().split(start)
    path.write_text("\n".join([before + start, *blocks, end + rest.split(end)[1]]))
