"""Split PTX text into declarations and functions, giving no meaning to any instruction."""

import re
from typing import NamedTuple

import numpy as np


class UnsupportedPTX(ValueError):
    """The text holds something that the emulator cannot run faithfully."""


class Variable(NamedTuple):
    name: str
    space: str
    type: str
    alignment: int
    nbytes: int
    initial: bytes


class Function(NamedTuple):
    name: str
    is_entry: bool
    parameters: list[Variable]
    results: list[Variable]
    max_threads: int
    body: list[str]  # statements, "label:", and the braces of nested scopes


# Comments, and the directives that cannot change what a kernel computes.
_INERT = re.compile(
    r"//[^\n]*|/\*.*?\*/|\.pragma[^;]*;|\.(?:version|target|file|loc)\s[^\n]*|\.address_size 64"
    r"|\.section\s+\.debug\w+\s*\{[^}]*\}|\.(?:minnctapersm|maxnreg)\s+\d+|\.(?:visible|weak|common)\s",
    re.DOTALL,
)
_HEADER = re.compile(
    r"\s*\.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>[\w$]+)\s*"
    r"(?:\((?P<parameters>[^)]*)\))?\s*(?:\.maxntid\s+(?P<extents>[\d,\s]+))?(?P<end>[{;])"
)
_STATEMENT = re.compile(r"\s*(?:([{}]|[\w$]+:)|([^;]+);)")
_VARIABLE = re.compile(
    r"\.(?P<space>global|const|shared|local|param)\s+(?:\.align\s+(?P<alignment>\d+)\s+)?"
    r"\.(?P<type>[bsuf](?:8|16|32|64))\s+(?:\.ptr\s*(?:\.global\s*)?(?:\.align\s+\d+\s+)?)?"
    r"(?P<name>[\w$]+)(?:\[(?P<length>\d+)\])?(?:\s*=\s*\{?(?P<values>[^}]*)\}?)?"
)


def parse(ptx):
    """Return the module's variables, and its functions by name."""
    text = _INERT.sub(" ", ptx).rstrip()
    variables, functions, position = [], {}, 0
    while position < len(text):
        header = _HEADER.match(text, position)
        if header is None:
            statement, position = _next_statement(text, position)
            variables.append(parse_variable(statement))
        elif header["end"] == ";":  # a prototype
            position = header.end()
        else:
            body, position = _read_body(text, header.end())
            functions[header["name"]] = Function(
                name=header["name"],
                is_entry=header["kind"] == "entry",
                parameters=[parse_variable(item) for item in split_list(header["parameters"])],
                results=[parse_variable(item) for item in split_list(header["results"])],
                max_threads=int(np.prod([int(n) for n in split_list(header["extents"] or "1024")])),
                body=body,
            )
    return variables, functions


def parse_variable(text):
    match = _VARIABLE.fullmatch(text)
    if match is None:
        raise UnsupportedPTX(f"unknown declaration: {text[:200]}")
    itemsize = int(match["type"][1:]) // 8
    values = np.array([parse_literal(item) for item in split_list(match["values"])], np.uint64)
    return Variable(
        name=match["name"],
        space=match["space"],
        type=match["type"],
        alignment=int(match["alignment"] or itemsize),
        nbytes=itemsize * int(match["length"] or 1),
        initial=values.astype(f"u{itemsize}").tobytes(),
    )


def parse_literal(text):
    """Return the bits of an integer, or of a float in PTX's hexadecimal notation."""
    try:
        value = int(text[2:], 16) if text[:2] in ("0f", "0F", "0d", "0D") else int(text.rstrip("U"), 0)
    except ValueError:
        raise UnsupportedPTX(f"unknown name or literal {text}") from None
    return value % 2**64


def split_list(text):
    return [item.strip() for item in (text or "").split(",") if item.strip()]


def _next_statement(text, position):
    match = _STATEMENT.match(text, position)
    if match is None:
        raise UnsupportedPTX(f"unfinished text: {text[position : position + 200]!r}")
    return " ".join((match[1] or match[2]).split()), match.end()


def _read_body(text, position):
    body, depth = [], 1
    while depth:
        statement, position = _next_statement(text, position)
        depth += (statement == "{") - (statement == "}")
        body.append(statement)
    return body[:-1], position
