"""The command line: `python -m numkern check`, `info` and `warm`."""

from __future__ import annotations

import argparse
import sys

from ._commands.cases import UnknownOpError
from ._commands.info import info
from ._commands.run import check
from ._commands.warm import warm


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m numkern")
    commands = parser.add_subparsers(dest="command", required=True)
    checking = commands.add_parser(
        "check",
        help="test and time every kernel on each device",
        description="Compare every op and derivative on each device with the CPU's float64 result, and print "
        "its speed as a share of the device's copy bandwidth. Exits with 1 if a result is wrong.",
    )
    checking.add_argument("--no-timing", action="store_true", help="only compare the results")
    commands.add_parser("info", help="print versions, vector width, threads, cache folder and devices")
    warming = commands.add_parser(
        "warm",
        help="compile the CPU kernels ahead of time",
        description="Compile what ordinary calls and their derivatives need on this kind of processor, in "
        "float32 and float64. Exits with 1 if no cache folder can be written.",
    )
    for command in (checking, warming):
        command.add_argument("ops", nargs="*", help="keep only the ops whose names start like this")
    return parser


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command == "info":
        print(info())
        return 0
    ops = tuple(options.ops)
    try:
        succeeded = warm(ops) if options.command == "warm" else check(ops, timing=not options.no_timing)
    except UnknownOpError as error:
        parser.error(str(error))
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
