"""The command line: `python -m numkern check`, `info`, `report` and `warm`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ._commands.cases import UnknownOpError
from ._commands.info import info
from ._commands.places import survey
from ._commands.report import report
from ._commands.run import check
from ._commands.warm import warm


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m numkern")
    commands = parser.add_subparsers(dest="command", required=True)
    checking = commands.add_parser(
        "check",
        help="test and time every kernel on each device",
        description="Compare every op and derivative on each device with the CPU's float64 result, and print "
        "its speed as a share of the device's copy bandwidth. Exits with 1 if a result is wrong "
        "or the GPU install is broken.",
    )
    checking.add_argument("--no-timing", action="store_true", help="only compare the results")
    commands.add_parser("info", help="print versions, vector width, threads, cache folder and devices")
    reporting = commands.add_parser(
        "report",
        help="check and race the GPU's kernels within a time limit, and write a report",
        description="Do `check` on the first GPU, compiling on all cores, with CuPy and PyTorch beside it "
        "where they are installed. Exits with 1 unless every op ran in time and was right.",
    )
    reporting.add_argument("--output", type=Path, default="gpu-report.txt", help="default: %(default)s")
    reporting.add_argument("--minutes", type=float, default=9, help="the time limit; default: %(default)s")
    warming = commands.add_parser(
        "warm",
        help="compile the CPU kernels ahead of time",
        description="Compile what ordinary calls and their derivatives need on this kind of processor, in "
        "float32 and float64. Exits with 1 if no cache folder can be written.",
    )
    for command in (checking, reporting, warming):
        command.add_argument("ops", nargs="*", help="keep only the ops whose names start like this")
    return parser


def _succeeds(options: argparse.Namespace) -> bool:
    if options.command == "info":
        found = survey()
        print(info(found))
        return not found.broken
    ops = tuple(options.ops)
    if options.command == "report":
        return report(ops, options.output, options.minutes)
    return warm(ops) if options.command == "warm" else check(ops, timing=not options.no_timing)


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    try:
        return 0 if _succeeds(parser.parse_args(arguments)) else 1
    except UnknownOpError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
