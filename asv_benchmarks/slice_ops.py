"""A typical call of each op on slices."""

from __future__ import annotations

import functools
import importlib
import inspect
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

import numkern as nk

from .common import FRAMEWORKS, OURS, PEERS, _Benchmark, _place, framework_call, ready
from .skipping import skips_what_is_missing

Shape = tuple[int, ...]
Build = Callable[[np.random.Generator, Shape], np.ndarray]

# The other libraries' forms are read from this tree, since the numkern being timed may be another commit's.
_FORMS = runpy.run_path(str(Path(__file__).parents[1] / "numkern/_commands/peers.py"))["PEERS"]

LAYOUTS = {
    "tiny": ((1, 8), 1),
    "long rows": ((256, 4096), 1),
    "short rows": ((131_072, 8), 1),
    "strided axis": ((1000, 1000), 0),
    "one vector": ((1, 4_000_000), 1),
}


def _logits(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return 3 * rng.standard_normal(shape)


def _weights(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.uniform(0.5, 2, shape[-1])


def _probabilities(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.dirichlet(np.ones(shape[-1]), shape[:-1])


def _logs(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.asarray(np.log(_probabilities(rng, shape)))


def _positive(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return 0.1 + rng.exponential(1, shape)


def _negative(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return -_positive(rng, shape)


def _labels(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.integers(shape[-1], size=shape[:-1])


def _class_weights(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return _weights(rng, shape).astype(np.float32)


def _group_labels(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.asarray(np.unique(rng.zipf(1.5, shape[-1]), return_inverse=True)[1])


class Case(NamedTuple):
    """`fixed` arrays have no derivative, and are built for the shape with its axis moved last."""

    arrays: dict[str, Build]
    options: dict[str, Any] = {}  # noqa: RUF012 (never changed)
    fixed: dict[str, Build] = {}  # noqa: RUF012

    def build(self, shape: Shape, dtype: Any) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(0)
        return {name: build(rng, shape).astype(dtype, copy=False) for name, build in self.arrays.items()}


# The first word of each name is the op.
CASES = {
    **{op: Case({"a": _logits}) for op in ("logsumexp", "logmeanexp")},
    **{op: Case({"x": _logits}) for op in ("softmax", "log_softmax", "logcumsumexp", "entropy_logits")},
    "logsumexp b": Case({"a": _logits, "b": _weights}),
    "logsumexp bias": Case({"a": _logits, "bias": _weights}),
    "logsumexp groups": Case({"a": _logits}, fixed={"groups": _group_labels}),
    "logdiffexp": Case({"a": _positive, "b": _negative}),
    "log1mexp": Case({"x": _negative}),
    "kl_div": Case({"input": _logs, "target": _probabilities}, {"reduction": "sum"}),
    "kl_div log_target": Case({"input": _logs, "target": _logs}, {"reduction": "sum", "log_target": True}),
    "kl_div_logits": Case({"input": _logits, "target": _logits}),
    "cross_entropy": Case({"input": _logits}, {"ignore_index": 0}, {"target": _labels}),
    "cross_entropy soft": Case(
        {"input": _logits, "target": _probabilities},
        {"label_smoothing": 0.1, "reduction": "none"},
        {"weight": _class_weights},
    ),
}


def _arrays(name: str, shape: Shape, axis: int, dtype: str, library: str) -> dict[str, Any]:
    case, rng, slices_last = CASES[name], np.random.default_rng(2), (*np.delete(shape, axis), shape[axis])
    arrays = case.build(shape, dtype) | {key: build(rng, slices_last) for key, build in case.fixed.items()}
    return {key: _place(library).put(array) for key, array in arrays.items()}


def _op_and_options(name: str, axis: int) -> tuple[Callable[..., Any], dict[str, Any]]:
    op = getattr(nk, name.split()[0])
    return op, CASES[name].options | ({"axis": axis} if "axis" in inspect.signature(op).parameters else {})


def _value_call(name: str, shape: Shape, axis: int, dtype: str, library: str) -> Callable[[], object]:
    if library in OURS:
        op, options = _op_and_options(name, axis)
        return functools.partial(op, **_arrays(name, shape, axis, dtype, library), **options)
    form = _FORMS.get(name, {}).get(library.partition(".")[0] if library in FRAMEWORKS else "special")
    if form is None:
        raise NotImplementedError  # asv's way to skip
    arrays = _arrays(name, shape, axis, dtype, library).values()
    if library in FRAMEWORKS:
        return framework_call(library, lambda module, *inputs: form(module, axis, *inputs), *arrays)
    return functools.partial(form, importlib.import_module(_place(library).special), axis, *arrays)


class Value(_Benchmark):
    cases: ClassVar = list(CASES)
    others: ClassVar = {"layout": list(LAYOUTS), "dtype": ["float32", "float64"], "library": OURS + PEERS}

    @skips_what_is_missing
    def setup(self, name: str, layout: str, dtype: str, library: str) -> None:
        self.call = ready(library, _value_call(name, *LAYOUTS[layout], dtype, library))

    def time_call(self, *parameters: str) -> None:
        self.call()


class Derivative(_Benchmark):
    cases: ClassVar = list(CASES)
    others: ClassVar = {"derivative": ["vjp", "jvp", "hvp"], "library": OURS}

    @skips_what_is_missing
    def setup(self, name: str, derivative: str, library: str) -> None:
        (shape, axis), wrt = LAYOUTS["long rows"], tuple(CASES[name].arrays)
        (op, options), arrays = _op_and_options(name, axis), _arrays(name, shape, axis, "float32", library)
        linear = nk.linearize(op, **arrays, **options, wrt=wrt)
        g, v = _place(library).put(np.ones(linear.value.shape, "float32")), tuple(map(arrays.get, wrt))
        directions = {"vjp": (g,), "jvp": (v,), "hvp": (g, v)}[derivative]
        self.call = ready(library, functools.partial(getattr(linear, derivative), *directions))

    def time_call(self, *parameters: str) -> None:
        self.call()


class StridedSoftmax(_Benchmark):
    """Along a long first axis, and along a short one in the middle as in choice models."""

    layouts: ClassVar = {"long": ((3001, 331), 0), "short": ((300, 8, 4, 100), 2), "flat": ((480, 2000), 1)}
    cases: ClassVar = list(layouts)
    others: ClassVar = {"dtype": ["float32", "float64"], "library": OURS + PEERS}

    @skips_what_is_missing
    def setup(self, layout: str, dtype: str, library: str) -> None:
        shape, axis = self.layouts[layout]
        self.call = ready(library, _value_call("softmax", shape, axis, dtype, library))

    def time_call(self, *parameters: str) -> None:
        self.call()


class ValueAndGradient(_Benchmark):
    """As a training step has them: the value first."""

    cases: ClassVar = ["logsumexp", "softmax", "log_softmax"]
    others: ClassVar = {
        "layout": ["long rows", "short rows", "strided axis"],
        "dtype": ["float32", "float64"],
    }

    @skips_what_is_missing
    def setup(self, name: str, layout: str, dtype: str) -> None:
        (shape, self.axis), self.op = LAYOUTS[layout], getattr(nk, name)
        (self.x,) = CASES[name].build(shape, dtype).values()
        self.g = np.ones_like(self.op(self.x, self.axis))
        self.time_call()

    def time_call(self, *parameters: str) -> None:
        linear = nk.linearize(self.op, self.x, self.axis)
        _ = linear.value, linear.vjp(self.g)


class Memory(_Benchmark):
    """The whole process's peak, of which each full input is 64 MiB."""

    cases: ClassVar = list(CASES)
    others: ClassVar = {"library": ["numkern", *(name for name in PEERS if name != "cupy")]}

    @skips_what_is_missing
    def setup(self, name: str, library: str) -> None:
        self.call = ready(library, _value_call(name, (4096, 2048), 1, "float64", library))

    def peakmem_call(self, *parameters: str) -> None:
        self.call()


def timeraw_import_and_first_result() -> str:
    """In a new process, with the compiled code on disk from the second run on."""
    return "import numkern; numkern.logsumexp([0.0, 1.0])"
