"""One call of a case from `python -m numkern check`, by numkern or by a peer."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

import numkern as nk
from numkern._commands.case import Case
from numkern._commands.cases import CASES
from numkern._commands.places import CPU, Place, gpus

_GPU = gpus()[:1]
OURS = ["numkern"] + ["numkern on GPU"] * len(_GPU)
FRAMEWORKS = [
    name for name in ("torch", "torch.compile", "jax") if importlib.util.find_spec(name.partition(".")[0])
]
PEERS = ["scipy", *FRAMEWORKS] + ["cupy"] * len(_GPU)

LAYOUTS = {
    "tiny": ((1, 8), 1),
    "long rows": ((256, 4096), 1),
    "short rows": ((131_072, 8), 1),
    "strided axis": ((1000, 1000), 0),
    "one vector": ((1, 4_000_000), 1),
}


def _place(library: str) -> Place:
    return _GPU[0] if library in ("numkern on GPU", "cupy") else CPU


def framework_call(library: str, form: Callable[..., Any], *arrays: np.ndarray) -> Callable[[], object]:
    """`form(module, *arrays)` on PyTorch's or JAX's own arrays, compiled unless `library` is "torch"."""
    module = importlib.import_module(library.partition(".")[0])
    if library == "jax":
        module.config.update("jax_enable_x64", True)
        jitted, inputs = module.jit(functools.partial(form, module)), list(map(module.numpy.asarray, arrays))
        return lambda: module.block_until_ready(jitted(*inputs))
    if library == "torch.compile":
        module.compiler.reset()  # after a few shapes of one function, it would fall back to eager code
        form = module.compile(form, dynamic=False)
    return functools.partial(form, module, *map(module.from_numpy, arrays))


def _peer_call(case: Case, library: str, axis: int, arrays: list[Any]) -> Callable[[], object]:
    form = case.peers.get(library.partition(".")[0] if library in FRAMEWORKS else "special")
    if form is None:
        raise NotImplementedError  # asv's way to skip
    if library in FRAMEWORKS:
        return framework_call(library, lambda module, *inputs: form(module, axis, *inputs), *arrays)
    return functools.partial(form, importlib.import_module(_place(library).special), axis, *arrays)


def ready(library: str, call: Callable[[], object]) -> Callable[[], object]:
    """`call`, compiled already and waiting for its GPU."""
    call()
    return call if _place(library) is CPU else functools.partial(_place(library).seconds, call)


def value_call(
    name: str, shape: tuple[int, ...], axis: int, dtype: str, library: str
) -> Callable[[], object]:
    case = CASES[name]
    arrays = {key: _place(library).put(array) for key, array in case.build(shape, dtype).items()}
    settings = case.settings(shape, axis, _place(library).put)
    if library in OURS:
        return ready(library, functools.partial(case.op, **arrays, **settings))
    given = [*arrays.values(), *(settings[key] for key in case.fixed)]
    return ready(library, _peer_call(case, library, axis, given))


def derivative_call(name: str, derivative: str, library: str) -> Callable[[], object]:
    case, (shape, axis), put = CASES[name], LAYOUTS["long rows"], _place(library).put
    arrays = {key: put(array) for key, array in case.build(shape, "float32").items()}
    linear = nk.linearize(case.op, **arrays, **case.settings(shape, axis, put), wrt=tuple(arrays))
    g, v = put(np.ones(linear.value.shape, "float32")), tuple(arrays.values())
    directions = {"vjp": (g,), "jvp": (v,), "hvp": (g, v)}[derivative]
    return ready(library, functools.partial(getattr(linear, derivative), *directions))


# asv skips a class whose name starts with "_". A family's module subclasses these and lists its cases.


class _Benchmark:
    cases: ClassVar[list[str]]
    others: ClassVar[dict[str, list[str]]]
    call: Callable[[], object]

    def __init_subclass__(cls) -> None:
        cls.param_names = ["case", *cls.others]  # type: ignore[attr-defined]
        cls.params = [getattr(cls, "cases", []), *cls.others.values()]  # type: ignore[attr-defined]


class _Value(_Benchmark):
    others: ClassVar = {"layout": list(LAYOUTS), "dtype": ["float32", "float64"], "library": OURS + PEERS}

    def setup(self, name: str, layout: str, dtype: str, library: str) -> None:
        self.call = value_call(name, *LAYOUTS[layout], dtype, library)

    def time_call(self, *parameters: str) -> None:
        self.call()


class _Derivative(_Benchmark):
    others: ClassVar = {"derivative": ["vjp", "jvp", "hvp"], "library": OURS}

    def setup(self, name: str, derivative: str, library: str) -> None:
        self.call = derivative_call(name, derivative, library)

    def time_call(self, *parameters: str) -> None:
        self.call()


class _Memory(_Benchmark):
    """The whole process's peak, of which each full input is 64 MiB."""

    others: ClassVar = {"library": ["numkern", *(name for name in PEERS if name != "cupy")]}

    def setup(self, name: str, library: str) -> None:
        self.call = value_call(name, (4096, 2048), 1, "float64", library)

    def peakmem_call(self, *parameters: str) -> None:
        self.call()
