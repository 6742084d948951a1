"""The declaration of an op that draws samples."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..._dispatch.devices import refuse_impossible
from ..._dispatch.plans.shortcuts import Values
from ..._dispatch.plans.task import Shape
from ..examples import Example
from ..op import Call, Op
from ..options import as_generator, as_shape
from .op import BatchedOp
from .rule import BatchedRule
from .signature import Batching


class Drawing(NamedTuple):
    """The options of a call."""

    others: tuple[Any, ...]
    sample_shape: Shape
    rng: Any


class SamplingOp(Op):
    """An op that draws samples.

    It draws numbers from [0, 1), and hands them to the op `drawn` as its array `uniform`.

    `function` has the other parameters of that op, and also `sample_shape` and `rng`.
    """

    differentiable, order = (), 0

    def __init__(self, function: Callable[..., Any], drawn: BatchedOp, examples: Iterable[Example]) -> None:
        super().__init__(
            function, (name for name in drawn.arrays if name != "uniform"), drawn.options, examples
        )
        self.drawn = drawn

    def sort(self, values: Values) -> Call:
        given = dict(zip(self.places, values, strict=True))
        sample_shape, rng = as_shape("sample_shape", given.pop("sample_shape")), given.pop("rng")
        call = self.drawn.bind(**given)
        return call._replace(options=Drawing(call.options, sample_shape, rng))

    def rule(self, call: Call) -> BatchedRule:
        """It checks the arrays, and has no derivatives."""
        return self.drawn.rule(self.given(call, None))

    def uniform_shape(self, batching: Batching, sample_shape: Shape) -> Shape:
        return sample_shape + batching.batch + batching.shapes["uniform"]

    def given(self, call: Call, uniform: Any) -> Call:
        """The call of `drawn`."""
        return call._replace(arrays=call.arrays | {"uniform": uniform}, options=call.options[0])

    def evaluate(self, call: Call) -> Any:
        (_, sample_shape, rng), rule = call.options, self.rule(call)
        device, shape = rule.arguments.device, self.uniform_shape(rule.batching, sample_shape)
        refuse_impossible(device, shape, np.dtype(np.int64))
        # Drawn in float64, so that a seed gives the same paths in either precision.
        uniform = device.upload(as_generator(rng).random(shape).astype(rule.batching.precision, copy=False))
        return self.drawn.evaluate(self.given(call, uniform))
