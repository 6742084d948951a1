"""A model's arrays as a kernel sees them, and what may be wrong with them."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from math import inf, nan
from typing import NamedTuple

from numkern._lanes import Mask, Vector, any_lane, select
from numkern._lanes.statements import rolled

from ..matrices import Variable, View, Word, when
from .rows import entries


class Parameter(NamedTuple):
    """An argument, its tangent or its gradient. If it `varies`, its first axis is time."""

    name: str
    view: View
    varies: bool

    def at(self, t: Word) -> View:
        return self.view[t] if self.varies else self.view

    def each_step(self) -> Iterator[tuple[Word, View]]:
        """For a `for` statement over each step and its array. One that does not vary has only step 0."""
        for t in rolled(self.view.length) if self.varies else [self.view.length.like(0)]:
            yield t, self.at(t)

    def loader(self, load: Callable[[View, Word | int], None]) -> Callable[[Word], None]:
        """Has `load(view, step)` called now, or, if this varies, by the result at each step."""
        if self.varies:
            return lambda t: load(self.view[t], t)
        load(self.view, 0)
        return lambda t: None


class Model(NamedTuple):
    y: Parameter
    transition: Parameter
    transition_cov: Parameter
    observation: Parameter
    observation_cov: Parameter
    initial_mean: Parameter
    initial_cov: Parameter
    transition_offset: Parameter
    observation_offset: Parameter

    @classmethod
    def of(cls, views: Sequence[View], varying: tuple[str, ...]) -> Model:
        pairs = zip(cls._fields, views, strict=True)
        return cls(*(Parameter(name, view, name in ("y", *varying)) for name, view in pairs))

    @property
    def steps(self) -> Word:
        return self.y.view.length


class Problem(enum.Enum):
    NOT_FINITE = "is not finite"
    NEGATIVE = "has a negative variance"
    ASYMMETRIC = "is not symmetric"
    INDEFINITE = "is not positive semidefinite"
    SINGULAR = "has a singular predicted covariance"


COVARIANCES = "transition_cov", "observation_cov", "initial_cov"

# Each argument with what may be wrong with it, in the order of the codes.
FAULTS = (
    *((name, Problem.NOT_FINITE) for name in Model._fields[1:]),
    *(
        (name, problem)
        for name in COVARIANCES
        for problem in (Problem.NEGATIVE, Problem.ASYMMETRIC, Problem.INDEFINITE)
    ),
    ("y", Problem.SINGULAR),
)


class Verdict:
    """The code of the first fault that was found in a series, or 0."""

    def __init__(self, model: Model) -> None:
        self._code = Variable(model.y.view.zero)
        for parameter in model[1:]:
            for t, view in parameter.each_step():
                finite = Variable(view.zero == 0)
                for index in entries(view):
                    finite.value &= abs(view[index]) < inf
                self.report(~finite.value, parameter, Problem.NOT_FINITE, t)

    def report(self, found: Mask, parameter: Parameter, problem: Problem, step: Word | int) -> None:
        code = self._code.value
        new = code.like(step * len(FAULTS) + (1 + FAULTS.index((parameter.name, problem))))
        self._code.value = select(found & (code == 0), new, code)

    def deliver(self, results: Sequence[View]) -> Vector:
        """Give the code, and make the results of a series with a fault NaN."""
        code = self._code.value
        with when(any_lane(code != 0), likely=False):
            for result in results:
                for index in entries(result):
                    result[index] = select(code != 0, nan, result[index])
        return code
