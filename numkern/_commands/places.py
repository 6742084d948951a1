"""The devices that are present: how to put arrays on one, time it, and reach the peers there."""

from __future__ import annotations

import contextlib
import functools
import importlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._dispatch.cuda import adapter


class Place(NamedTuple):
    name: str
    put: Callable[[np.ndarray], Any]
    get: Callable[[Any], np.ndarray]
    seconds: Callable[[Callable[[], object]], float]
    special: str  # the module that has scipy.special's functions here


def _wall_seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


CPU = Place("CPU", np.asarray, np.asarray, _wall_seconds, "scipy.special")


def gpus() -> list[Place]:
    try:
        cuda = adapter()
    except ImportError:
        return []
    return [
        Place(
            f"GPU {number} ({name})",
            functools.partial(cuda.upload, number),
            cuda.download,
            functools.partial(cuda.seconds, number),
            "cupyx.scipy.special",
        )
        for number, name in cuda.gpus().items()
    ]


def optional_module(name: str) -> Any:
    with contextlib.suppress(ImportError):
        return importlib.import_module(name)
    return None
