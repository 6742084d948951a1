"""The devices that are present: how to put arrays on one, time it, and reach the peers there."""

from __future__ import annotations

import contextlib
import functools
import importlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._cuda.runtime import driver
from .._dispatch.cuda import MissingExtraError, adapter, planner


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


class Survey(NamedTuple):
    gpus: list[Place]
    why_none: str = ""
    broken: bool = False  # whether the GPU's packages are installed and do not work


def _gpu(cuda: Any, number: int, name: str) -> Place:
    return Place(
        f"GPU {number} ({name})",
        functools.partial(cuda.upload, number),
        cuda.download,
        functools.partial(cuda.seconds, number),
        "cupyx.scipy.special",
    )


def survey() -> Survey:
    """The GPUs that numkern can use, or the reason why there are none."""
    try:
        cuda, _ = adapter(), planner()
        names = cuda.gpus()
    except MissingExtraError as error:
        return Survey([], f"the driver sees a GPU, but {error}" if driver.gpu_count() else str(error))
    except ImportError as error:
        return Survey([], str(error), broken=True)
    except RuntimeError as error:
        if driver.gpu_count():
            advice = "an older driver needs the cuda12 extra"
            return Survey([], f"the driver sees a GPU that CuPy cannot use ({advice}): {error}", broken=True)
        return Survey([], f"this machine has no NVIDIA driver, or no visible GPU: {error}")
    return Survey([_gpu(cuda, *each) for each in names.items()], "" if names else "CuPy sees none")


def gpus() -> list[Place]:
    return survey().gpus


def optional_module(name: str) -> Any:
    with contextlib.suppress(ImportError):
        return importlib.import_module(name)
    return None
