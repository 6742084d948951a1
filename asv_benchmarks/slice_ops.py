"""Every declared example of an op on slices."""

from __future__ import annotations

from numkern._commands.cases import CASES

from .common import _Derivative, _Memory, _Value

_CASES = [name for name, case in CASES.items() if not case.shapes]


class Value(_Value):
    cases = _CASES


class Derivative(_Derivative):
    cases = _CASES


class Memory(_Memory):
    cases = _CASES


def timeraw_import_and_first_result() -> str:
    """In a new process, with the compiled code on disk from the second run on."""
    return "import numkern; numkern.logsumexp([0.0, 1.0])"
