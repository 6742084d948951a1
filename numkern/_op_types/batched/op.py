"""The declaration of an op on batches of matrices."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ..._dispatch import Layouts
from ..examples import Example
from ..op import Call, Op
from ..options import Check
from .point import Kernels, Point, Site
from .rule import BatchedRule
from .signature import Batching, Signature, batching_of, parse

_SMALL_NUMBERS = 1024


class BatchedOp(Op):
    """An op on batches of matrices.

    Its `cores` are a signature as `signature.py` describes it, for its `arrays` in their order.

    `cores` and `kernels` may be functions of the options. An array that is not given stands for its number in
    `fills`. Small calls run the `kernels` and nothing else, and so does compiled code. For other calls,
    `point` may have a quicker way. `groups` cuts the axis named `runs` into consecutive runs, which only
    `point` can take. The results along a `separable` axis depend only on the same place along it in the
    arguments, so Dask keeps its chunks. `hints` has advice for an array whose shape does not fit. A kernel
    allows a `judged` array the rounding of its own dtype, so that one stays float32 in a call in float64.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arrays: Iterable[str],
        cores: str | Callable[..., str],
        kernels: Kernels | Callable[..., Kernels],
        examples: Iterable[Example],
        *,
        options: dict[str, Check] | None = None,
        fills: dict[str, float] | None = None,
        order: int = 2,
        point: Callable[[Site], Point] = Point,
        is_small: Callable[[Batching], bool] = lambda batching: batching.numbers <= _SMALL_NUMBERS,
        runs: str | None = None,
        separable: tuple[str, ...] = (),
        hints: dict[str, str] | None = None,
        judged: tuple[str, ...] = (),
    ) -> None:
        super().__init__(function, arrays, options or {}, examples)
        self._cores, self._kernels, self.hints = cores, kernels, hints or {}
        self.fills, self.order, self.runs, self.separable = fills or {}, order, runs, separable
        self.point, self.is_small, self.judged = point, is_small, judged
        usual = (check(name, self.signature.parameters[name].default) for name, check in self.options.items())
        inputs = self.cores(*usual).inputs
        self.differentiable = tuple(name for name, core in inputs.items() if order and not core.integers)

    def cores(self, *options: Any) -> Signature:
        return parse(self.arrays, self._cores if isinstance(self._cores, str) else self._cores(*options))

    def kernels(self, *options: Any) -> Kernels:
        return self._kernels if isinstance(self._kernels, Kernels) else self._kernels(*options)

    def examine(self, layouts: Layouts, *options: Any) -> Batching:
        return batching_of(self.cores(*options), layouts, self.hints)

    def point_at(self, site: Site) -> Point:
        return Point(site) if site.groups is None and self.is_small(site.batching) else self.point(site)

    def rule(self, call: Call) -> BatchedRule:
        return BatchedRule(self, call)

    def evaluate(self, call: Call) -> Any:
        return self.rule(call).results(call.out)

    def can_repeat(self, call: Call) -> bool:
        return call.groups is None and self.is_small(self.rule(call).batching)

    def shares_work(self, call: Call) -> bool:
        """Whether the value leaves behind something that is costly for a derivative to find again."""
        return not self.can_repeat(call)
