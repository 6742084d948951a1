"""The command line: `python -m numkern check`."""

from __future__ import annotations

import argparse
import sys

from ._check.run import check


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m numkern")
    commands = parser.add_subparsers(dest="command", required=True)
    checking = commands.add_parser(
        "check",
        help="test and time every kernel on each device",
        description="Compare every op and derivative on each device with the CPU's float64 result, and print "
        "its speed as a share of the device's copy bandwidth. Exits with 1 if a result is wrong.",
    )
    checking.add_argument("ops", nargs="*", help="keep only the ops whose names start like this")
    checking.add_argument("--no-timing", action="store_true", help="only compare the results")
    options = parser.parse_args(arguments)
    try:
        return 0 if check(tuple(options.ops), timing=not options.no_timing) else 1
    except LookupError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
