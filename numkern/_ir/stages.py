"""A kernel as a list of stages, joined by the names of their parameters and results.

Each back end writes its own formulas and loops; which stages run, and on what, is settled here.
"""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from .slices import Work


class Kind(enum.Enum):
    ENTRYWISE = enum.auto()  # a formula for each entry
    SUMMED = enum.auto()  # a formula for each entry, added up over the slice
    SLICEWISE = enum.auto()  # a formula for each slice
    FOLD = enum.auto()  # hand-written loops over part of a slice, whose results merge
    SCAN = enum.auto()  # a fold that goes on from its results so far, and writes entries on the way


@dataclass(frozen=True)
class Stage:
    kind: Kind
    function: Any
    takes: tuple[str | None, ...]  # None, once resolved, for an optional operand that is absent
    required: int  # how many of `takes` have no default
    makes: tuple[str, ...]
    # For folds and scans:
    merge: Any = None  # from the results of an earlier and a later part, to those of both
    empty: tuple[float, ...] = ()  # the results on no entries, where the back end needs them
    writes: tuple[str, ...] = ()  # entries stored on the way

    @classmethod
    def of(cls, kind: Kind, function: Callable[..., Any], makes: tuple[str, ...], skip: int = 0) -> Stage:
        """`skip` counts the leading parameters that the back end supplies itself."""
        parameters = list(inspect.signature(function).parameters.values())[skip:]
        required = sum(parameter.default is parameter.empty for parameter in parameters)
        return cls(kind, function, tuple(parameter.name for parameter in parameters), required, makes)

    def renamed(self, **names: str) -> Stage:
        """The same stage, reading and making other names."""
        return replace(
            self,
            takes=tuple(name and names.get(name, name) for name in self.takes),
            makes=tuple(names.get(name, name) for name in self.makes),
        )


def resolve(stages: Iterable[Stage], work: Work) -> list[Stage]:
    """The stages that can run on the work's operands and that some result depends on.

    An entrywise result that is asked for per slice is summed: that is how a broadcast input gets its
    gradient.
    """
    operands = work.operands
    known = {operand.name for operand in operands if not operand.written} | dict(work.constants).keys()
    wanted = {operand.name for operand in operands if operand.written}
    wanted_per_slice = {operand.name for operand in operands if operand.written and operand.per_slice}
    possible = []
    for stage in stages:
        if stage.kind is Kind.SCAN:
            known.update(stage.makes)
        if known.issuperset(stage.takes[: stage.required]):
            summed = stage.kind is Kind.ENTRYWISE and wanted_per_slice.issuperset(stage.makes)
            takes = tuple(name if name in known else None for name in stage.takes)
            possible.append(replace(stage, takes=takes, kind=Kind.SUMMED if summed else stage.kind))
            known.update(stage.makes, stage.writes)
    assert wanted <= known, f"no stage makes {wanted - known}"
    needed: list[Stage] = []
    for stage in reversed(possible):
        if wanted.intersection(stage.makes + stage.writes):
            needed.insert(0, stage)
            wanted.update(filter(None, stage.takes))
    return needed
