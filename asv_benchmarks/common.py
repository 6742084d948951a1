"""What the benchmarks share: the libraries that are here, and how to call each."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np


def _has_gpu() -> bool:
    return bool(importlib.util.find_spec("cupy") and importlib.import_module("cupy").is_available())


_GPU = _has_gpu()
OURS = ["numkern"] + ["numkern on GPU"] * _GPU
FRAMEWORKS = [
    name for name in ("torch", "torch.compile", "jax") if importlib.util.find_spec(name.partition(".")[0])
]
PEERS = ["scipy", *FRAMEWORKS] + ["cupy"] * _GPU


class _Place(NamedTuple):
    put: Callable[[np.ndarray], Any]
    special: str  # the module that has scipy.special's functions there


def _is_on_gpu(library: str) -> bool:
    return library in ("numkern on GPU", "cupy")


def _place(library: str) -> _Place:
    if _is_on_gpu(library):
        return _Place(importlib.import_module("cupy").asarray, "cupyx.scipy.special")
    return _Place(np.asarray, "scipy.special")


def covariances(rng: np.random.Generator, count: int, d: int) -> np.ndarray:
    roots = rng.standard_normal((count, d, d))
    return np.asarray(roots @ roots.mT / d + np.eye(d))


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


def ready(library: str, call: Callable[[], object]) -> Callable[[], object]:
    """`call`, compiled already and waiting for its GPU."""
    call()
    if not _is_on_gpu(library):
        return call
    wait = importlib.import_module("cupy").cuda.Device().synchronize
    wait()
    return lambda: (call(), wait())


class _Benchmark:
    """Its parameters are the `cases` and the `others`. asv skips a class whose name starts with "_"."""

    cases: ClassVar[list[str]]
    others: ClassVar[dict[str, list[str]]]
    call: Callable[[], object]

    def __init_subclass__(cls) -> None:
        cls.param_names = ["case", *cls.others]  # type: ignore[attr-defined]
        cls.params = [getattr(cls, "cases", []), *cls.others.values()]  # type: ignore[attr-defined]
