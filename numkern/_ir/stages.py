"""A kernel as a list of stages, joined by the names of their parameters and results.

A stage's formula is written with `_lanes`, once for every device. A parameter that defaults to None is
optional, and a stage that lacks any other is skipped. A parameter whose type is a dataclass stands for
that class's fields.
"""

from __future__ import annotations

import enum
import functools
import inspect
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from .._lanes import Mask, Vector

Formula = Callable[..., Any]
State = tuple[Vector, ...]
Entries = Any  # one operand's entries in a `Part`, which only the part's methods can read

KEPT = "kept"  # each entry's exp, where one stage or launch has stored it for a later one
LOWEST = -sys.float_info.max  # in an identity, the lowest finite number of the kernel's precision


class Part(Protocol):
    """Some of a slice's entries: a stretch of a tile on the CPU, and what one thread holds on a GPU.

    Each method applies a `formula` to every entry of the operands. It may give one result or a tuple.
    """

    def max(self, formula: Formula, *operands: Any) -> Any:
        """NaN is ignored. The maximum of nothing, or of `-inf`, is the lowest finite number."""

    def sum(self, formula: Formula, *operands: Any, needed: Mask | None = None) -> Any:
        """For a slice that has no `needed`, the result is arbitrary and may cost nothing."""

    def sum_but_largest(self, formula: Formula, *operands: Any, largest: Vector | None = None) -> State:
        """Of terms that are not negative: the largest, unless it is known, and the sum without it."""

    def put(self, target: Entries, x: Vector) -> None:
        """From inside a formula, store a number for the current entry."""

    def if_any(self, condition: Mask, general: Callable[[], Any], quick: Callable[[], Any]) -> Any:
        """As `_lanes.if_any`, for a condition on slices."""


class RunningLogSum(Protocol):
    """Each device runs this and the next in its own way, in `kernels/scans.py`."""

    def add(self, x: Vector) -> State:
        """A `level` and a `rest` such that the logsumexp so far is `level + log1p(rest)`."""


class RunningSums(Protocol):
    def add(self, level: Vector, *terms: Vector) -> State:
        """The sums so far of `term * exp(its level - level)`. Levels must not fall."""


class Kind(enum.Enum):
    ELEMENTWISE = enum.auto()  # a formula for each entry
    SLICEWISE = enum.auto()  # a formula for each slice
    REDUCTION = enum.auto()  # a formula for a `Part`, whose results combine
    SCAN = enum.auto()  # a formula for each entry that goes on from the entries before it


def several(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def add(earlier: State, later: State) -> State:
    return tuple(first + second for first, second in zip(earlier, later, strict=True))


def label_of(formula: Formula) -> str:
    """For messages and profilers. Different formulas may share one."""
    return f"{formula.__module__}.{formula.__qualname__}"


@dataclass(frozen=True)
class Stage:
    kind: Kind
    label: str
    # Takes a value for each of `takes`, after the part or the running sum if it has one.
    formula: Formula
    takes: tuple[str | None, ...]  # None, once resolved, for an optional operand that is absent
    optional: frozenset[str]
    makes: tuple[str, ...]
    combine: Formula = add  # from an earlier and a later part's results, to those of both
    identity: tuple[float, ...] = ()  # the results on no entries; zeros by default
    writes: tuple[str, ...] = ()  # entries that a reduction stores through its last parameters
    sums: int = 0  # that a scan's `RunningSums` keeps; 0 for a `RunningLogSum`

    def renamed(self, **names: str) -> Stage:
        """The same stage, reading and making other names."""
        return replace(
            self,
            takes=tuple(name and names.get(name, name) for name in self.takes),
            optional=frozenset(names.get(name, name) for name in self.optional),
            makes=tuple(names.get(name, name) for name in self.makes),
        )

    def added_up(self) -> Stage:
        """An elementwise stage's results, summed over the slice."""
        term = self.formula  # and not the whole stage, so that its renamed forms share their compiled code
        return replace(self, kind=Kind.REDUCTION, formula=lambda part, *x: part.sum(term, *x))


def _stage(kind: Kind, makes: tuple[str, ...], **details: Any) -> Callable[[Formula], Stage]:
    supplied = int(kind in (Kind.REDUCTION, Kind.SCAN))

    def declare(function: Formula) -> Stage:
        parameters = list(inspect.signature(function).parameters.values())
        classes: list[Any] = [function.__globals__.get(parameter.annotation) for parameter in parameters]
        fields = [
            list(inspect.signature(each).parameters.values()) if hasattr(each, "__dataclass_fields__") else []
            for each in classes
        ]

        def formula(*values: Any) -> Any:
            left = iter(values)

            def argument(make: Any, own: list[inspect.Parameter]) -> Any:
                return make(**{field.name: next(left) for field in own}) if own else next(left)

            return function(*map(argument, classes, fields))

        flat = [each for one, own in zip(parameters, fields, strict=True) for each in own or [one]][supplied:]
        optional = frozenset(each.name for each in flat if each.default is None)
        return Stage(
            kind, label_of(function), formula, tuple(each.name for each in flat), optional, makes, **details
        )

    return declare


def elementwise(*makes: str) -> Callable[[Formula], Stage]:
    """A formula for each entry. Where its result is asked for per slice, it is summed."""
    return _stage(Kind.ELEMENTWISE, makes)


def slicewise(*makes: str) -> Callable[[Formula], Stage]:
    """A formula for each slice."""
    return _stage(Kind.SLICEWISE, makes)


def reduction(*makes: str, combine: Formula, identity: tuple[float, ...]) -> Callable[[Formula], Stage]:
    """A formula that takes a `Part` first. The back end combines the parts' results as a balanced tree."""
    return _stage(Kind.REDUCTION, makes, combine=combine, identity=identity)


def summed(*makes: str, only_if: str | None = None) -> Callable[[Formula], Stage]:
    """A formula for each entry, added up over the slice. A slice may be skipped if `only_if` is 0."""

    def declare(function: Formula) -> Stage:
        terms = elementwise(*makes)(function)
        if only_if is None:
            return terms.added_up()
        return replace(
            terms,
            kind=Kind.REDUCTION,
            takes=(only_if, *terms.takes),
            formula=lambda part, flag, *x: part.sum(terms.formula, *x, needed=flag != 0),
        )

    return declare


def scan(*makes: str, sums: int = 0) -> Callable[[Formula], Stage]:
    """A formula for each entry that takes a `RunningLogSum` first or, with `sums`, a `RunningSums`."""
    return _stage(Kind.SCAN, makes, sums=sums)


class Summary(NamedTuple):
    """Results for part of a slice, and how to combine two parts'. `combine` may go on to take constants."""

    names: tuple[str, ...]
    combine: Formula


@functools.cache
def combining(summary: Summary) -> Stage:
    """The stage from `earlier_<name>` and `later_<name>` to each name."""
    (names, combine), count = summary, len(summary.names)
    constants = tuple(inspect.signature(combine).parameters)[2:]
    takes = (*(f"{side}_{name}" for side in ("earlier", "later") for name in names), *constants)

    def formula(*values: Vector) -> Any:
        return combine(values[:count], values[count : 2 * count], *values[2 * count :])

    return Stage(Kind.SLICEWISE, label_of(combine), formula, takes, frozenset(), names)


class Way(enum.Enum):
    """Which of a kernel's lists of stages a launch may use."""

    GENERAL = enum.auto()
    WHOLE = enum.auto()  # each slice is one part, which the cache holds
    APART = enum.auto()  # the same, and the result overlaps no direction, so it may be written first
    IN_PASSES = enum.auto()  # slices have many parts, but a pass may store entries in the result for the next


class Kernel:
    """All the stages of an op. A launch runs those that its results need and its operands allow.

    An op's results are named `value`, `jvp`, `vjp_<input>` and `hvp_<input>`. Beside the `inputs`, stages
    may read the cotangent `g` and each tangent `v_<input>`. `per_slice` are inputs such as labels.

    `state` is what the derivatives keep of the value's work. With a `summary`, chunks need only one pass.

    The CPU has quicker lists of stages for some results, which store what the others compute twice. Those in
    `whole`, `apart` and `in_passes` are for those `Way`s and start from the arguments. `whole_from_state`
    starts from the state. A launch takes the first list that makes all it wants, and writes nothing else.

    Once there is `KEPT`, a stage that can take it gets it in place of `x` too.
    """

    def __init__(
        self,
        name: str,
        *stages: Stage,
        inputs: tuple[str, ...],
        per_slice: tuple[str, ...] = (),
        state: tuple[str, ...] = (),
        whole: tuple[tuple[Stage, ...], ...] = (),
        apart: tuple[tuple[Stage, ...], ...] = (),
        whole_from_state: tuple[Stage, ...] = (),
        in_passes: tuple[tuple[Stage, ...], ...] = (),
        summary: Summary | None = None,
    ) -> None:
        self.name, self.state, self.summary, self._stages = name, state, summary, stages
        self._quicker = {Way.WHOLE: whole, Way.APART: whole + apart, Way.IN_PASSES: in_passes}
        self._whole_from_state = whole_from_state
        self.names = {"g", KEPT, *inputs, *(f"v_{each}" for each in inputs)}
        for stage in stages:
            if unknown := {name for name in stage.takes if name} - self.names:
                raise NameError(f"{stage.label} reads {', '.join(unknown)}, which nothing in {name} makes")
            self.names.update(stage.makes)
        self.gradients = {f"{derivative}_{each}" for derivative in ("vjp", "hvp") for each in inputs}
        slicing = (Kind.SLICEWISE, Kind.REDUCTION)
        self.per_slice = {name for stage in stages if stage.kind in slicing for name in stage.makes}
        self.per_slice.update(per_slice)
        self.has_slices = any(stage.kind in (Kind.REDUCTION, Kind.SCAN) for stage in stages)

    def __repr__(self) -> str:
        return f"Kernel({self.name})"

    def stores(self, name: str, way: Way = Way.WHOLE) -> bool:
        """Whether, in this way, the reduction that takes the exps can store them in this result."""
        return any(name in stage.writes for stages in self._quicker.get(way, ()) for stage in stages)

    @functools.cached_property
    def _resolved(self) -> dict[tuple[Any, ...], list[Stage]]:
        return {}

    def resolve(
        self,
        given: Collection[str],
        wanted: Collection[str],
        entries: Collection[str] = (),
        way: Way = Way.GENERAL,
    ) -> list[Stage]:
        """The stages that make `wanted` from `given`. `entries` are those of both that are not per slice."""
        if (key := (tuple(given), tuple(wanted), tuple(entries), way)) not in self._resolved:
            self._resolved[key] = self._resolve(*key)
        return self._resolved[key].copy()

    def _quickest(self, given: Collection[str], wanted: Collection[str], way: Way) -> tuple[Stage, ...]:
        if set(self.state).isdisjoint(given):
            lists = self._quicker.get(way, ())
        else:
            lists = (self._whole_from_state,) if way is Way.WHOLE and KEPT not in given else ()
        for stages in lists:
            written = {name for stage in stages for name in stage.writes}
            if written <= set(wanted) <= written.union(*(stage.makes for stage in stages)):
                return stages
        return self._stages

    def _resolve(
        self, given: Collection[str], wanted: Collection[str], entries: Collection[str], way: Way
    ) -> list[Stage]:
        if unknown := {*given, *wanted} - self.names:
            raise NameError(f"{self.name} has no operand {', '.join(unknown)}")
        known, possible = set(given), []
        for stage in self._quickest(given, wanted, way):
            if KEPT in known and KEPT in stage.optional:
                stage = stage.renamed(x=KEPT)
            if all(name in known or name in stage.optional for name in stage.takes):
                takes = tuple(name if name in known else None for name in stage.takes)
                possible.append(replace(stage, takes=takes))
                known.update(stage.makes, stage.writes)
        if missing := set(wanted) - known:
            raise NameError(f"{self.name} cannot make {', '.join(missing)} from {', '.join(given)}")
        needed: list[Stage] = []
        read = set(wanted)
        for stage in reversed(possible):
            # What is given need not be made, but a stage may still refine it.
            if any(
                name in read and (name not in given or name in stage.takes)
                for name in stage.makes + stage.writes
            ):
                needed.insert(0, stage)
                read.update(filter(None, stage.takes))
        return _with_kinds(needed, set(entries).intersection(given), set(wanted).difference(entries))


def _with_kinds(stages: list[Stage], entries: set[str], wanted_per_slice: set[str]) -> list[Stage]:
    """Summing an elementwise result is how a broadcast input gets its gradient.

    That sum runs over other axes than the slices', so what each slice has one of then comes as entries.
    """
    settled = []
    for stage in stages:
        if stage.kind is Kind.SLICEWISE and not entries.isdisjoint(stage.takes):
            stage = replace(stage, kind=Kind.ELEMENTWISE)
        if stage.kind is Kind.ELEMENTWISE and wanted_per_slice.issuperset(stage.makes):
            stage = stage.added_up()
        if stage.kind in (Kind.ELEMENTWISE, Kind.SCAN):
            entries = entries.union(stage.makes)
        settled.append(stage)
    return settled
