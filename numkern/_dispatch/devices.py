"""What the dispatcher needs from the place where arrays live, and the CPU's answer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from .._row_work import RowWork
from .._work import Launcher, Work
from .task import Layout


class Device(Protocol):
    """Its arrays have `shape`, `strides` in bytes and a NumPy `dtype`. Its `str` is for messages."""

    def __hash__(self) -> int: ...

    def plan(self, work: Work | RowWork) -> Launcher: ...

    def allocator(self, layout: Layout) -> Callable[[], Any]: ...

    def zeros(self, layout: Layout) -> Callable[[], Any]: ...

    def upload(self, array: np.ndarray) -> Any: ...

    def download(self, array: Any) -> np.ndarray: ...

    def address(self, array: Any) -> int: ...

    def may_overlap(self, first: Any, second: Any) -> bool: ...

    def copy(self, source: Any, target: Any) -> None: ...


class _Cpu:
    def __str__(self) -> str:
        return "the CPU"

    def plan(self, work: Work | RowWork) -> Launcher:
        return work.plan("numkern._cpu")

    def allocator(self, layout: Layout) -> Callable[[], np.ndarray]:
        if list(layout.strides) == sorted(layout.strides, reverse=True):  # C order, the quicker call
            return functools.partial(np.empty, layout.shape, layout.dtype)
        construct: Callable[..., np.ndarray] = np.ndarray
        return functools.partial(construct, layout.shape, layout.dtype, None, 0, layout.strides)

    def zeros(self, layout: Layout) -> Callable[[], np.ndarray]:
        """In C order. A large array's pages cost nothing until they are touched."""
        return functools.partial(np.zeros, layout.shape, layout.dtype)

    def upload(self, array: np.ndarray) -> np.ndarray:
        return array

    def download(self, array: np.ndarray) -> np.ndarray:
        return array

    def address(self, array: np.ndarray) -> int:
        return int(array.__array_interface__["data"][0])

    def may_overlap(self, first: np.ndarray, second: np.ndarray) -> bool:
        return np.may_share_memory(first, second)

    def copy(self, source: np.ndarray, target: np.ndarray) -> None:
        np.copyto(target, source)


CPU: Device = _Cpu()
