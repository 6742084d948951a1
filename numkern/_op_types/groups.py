"""The public description of groups of any sizes."""

from __future__ import annotations

import functools
import operator
from typing import Any, NoReturn

import numpy as np

from .._dispatch import Arguments
from .._dispatch.plans.runs import runs_of
from .._dispatch.plans.shortcuts import Immutable
from .._ir.runs import RunTables
from .._ir.typing import ArrayLike
from .slices.groups.buckets import Buckets

_SMALL = 2**11  # with no more entries and groups than this, a call is mostly Python
_BYTES_PER_GROUP = 64  # about how much memory a call needs for each group


def _integers(name: str, given: Any) -> np.ndarray:
    """A 1-D array in the host's memory."""
    arguments = Arguments({name: given}, (name,))
    array, device = arguments.arrays[name], arguments.device
    if array.dtype.kind not in "iu" and not (0 in array.shape and array.dtype == np.float64):  # `[]`
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    if len(array.shape) != 1:
        raise ValueError(f"{name} must be 1-D, but it has shape {array.shape}")
    with device.computing():
        return device.download(device.convert(array, array.dtype))


def _refuse_first(error: type[Exception], name: str, found: np.ndarray, bad: np.ndarray, rule: str) -> None:
    if bad.any():
        first = int(bad.argmax())
        raise error(f"{name}[{first}] is {found[first]}, but {rule}")


def _checked_count(count: Any) -> int:
    if isinstance(count, bool | np.bool_) or not hasattr(count, "__index__"):
        raise TypeError(f"count must be an integer or None, not {count!r}")
    if (number := operator.index(count)) < 0:
        raise ValueError(f"count must not be negative, but is {number}")
    try:
        np.empty(number * _BYTES_PER_GROUP, np.uint8)  # its pages are never touched
    except (MemoryError, ValueError):
        raise ValueError(f"count is {number}, and there is no memory for so many groups") from None
    return number


def _stable_order(labels: np.ndarray, count: int) -> np.ndarray:
    """NumPy sorts 16-bit integers in linear time, so this goes by 16 bits from the lowest."""
    order = np.argsort(labels.astype(np.uint16), kind="stable")
    for shift in range(16, (count - 1).bit_length(), 16):
        order = order[np.argsort((labels[order] >> shift).astype(np.uint16), kind="stable")]
    return order


class Groups(Immutable):
    """Splits an axis into groups of any sizes, for the ops' ``groups=``.

    It is checked and sorted once, and then serves any number of calls on any device. It is immutable, and can
    be pickled.

    Parameters
    ----------
    labels
        For each entry along the axis, the number of its group: 1-D integers in ``[0, count)``, in any order.
    count
        How many groups there are, empty ones included. The default is the largest label plus 1.

    Examples
    --------
    >>> import numkern as nk
    >>> groups = nk.Groups([2, 0, 2])
    >>> groups.lengths
    array([1, 0, 2])
    >>> nk.softmax([5.0, 1.0, 5.0], groups=groups)
    array([0.5, 1. , 0.5])
    """

    __module__ = "numkern"
    _lengths: np.ndarray
    _order: np.ndarray | None  # the positions, sorted by group; None where they already are
    _size: int

    def __init__(self, labels: ArrayLike, count: int | None = None) -> None:
        self._label("labels", labels, count)

    def _label(self, name: str, given: Any, count: int | None) -> None:
        labels = _integers(name, given)
        _refuse_first(IndexError, name, labels, labels < 0, "labels must not be negative")
        count = _checked_count((int(labels.max()) + 1 if labels.size else 0) if count is None else count)
        _refuse_first(IndexError, name, labels, labels >= count, f"labels must be under the count, {count}")
        labels = labels.astype(np.int64)
        ordered = bool((labels[1:] >= labels[:-1]).all())
        self._hold(np.bincount(labels, minlength=count), None if ordered else _stable_order(labels, count))

    def _hold(self, lengths: np.ndarray, order: np.ndarray | None) -> Groups:
        lengths.flags.writeable = False
        vars(self).update(_lengths=lengths, _order=order, _size=int(lengths.sum()))
        vars(self)["_is_small"] = self._size + len(lengths) <= _SMALL
        return self

    @classmethod
    def from_lengths(cls, lengths: ArrayLike) -> Groups:
        """Consecutive runs of these lengths."""
        found = _integers("lengths", lengths)
        _refuse_first(ValueError, "lengths", found, found < 0, "a length must not be negative")
        too_long = found.cumsum(dtype=float) >= 2.0**62
        _refuse_first(ValueError, "lengths", found, too_long, "no axis is as long as their sum")
        return object.__new__(cls)._hold(found.astype(np.int64), None)

    @classmethod
    def from_indptr(cls, indptr: ArrayLike) -> Groups:
        """Consecutive runs between ``count + 1`` boundaries from 0 on, as a CSR matrix has them."""
        found = _integers("indptr", indptr)
        if not found.size:
            raise ValueError("indptr must start at 0, but it is empty")
        _refuse_first(ValueError, "indptr", found, found[:1] != 0, "it must start at 0")
        _refuse_first(
            ValueError, "indptr", found, np.append(False, found[1:] < found[:-1]), "it must never fall"
        )
        return cls.from_lengths(np.diff(found))

    @property
    def count(self) -> int:
        """How many groups there are."""
        return len(self._lengths)

    @property
    def size(self) -> int:
        """The length of the axis."""
        return self._size

    @property
    def lengths(self) -> np.ndarray:
        """How many entries each group has, as a read-only NumPy array."""
        return self._lengths.view()

    @functools.cached_property
    def _buckets(self) -> Buckets:
        return Buckets(self._lengths, self._order)

    @functools.cached_property
    def _runs(self) -> RunTables | None:
        return runs_of(self._lengths) if self._order is None else None

    def _labels(self) -> np.ndarray:
        labels = np.repeat(np.arange(self.count), self._lengths)
        if self._order is not None:
            labels[self._order] = labels.copy()
        return labels

    def __repr__(self) -> str:
        return f"Groups(count={self.count}, size={self.size})"

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"cannot change {name}: a Groups is immutable")

    __delattr__ = __setattr__

    def __reduce__(self) -> tuple[Any, ...]:
        """A stored format, which every later release must open."""
        if self._order is None:
            return Groups.from_lengths, (self._lengths,)
        return Groups, (self._labels(), self.count)


def as_groups(groups: Groups | ArrayLike) -> Groups:
    """From the argument `groups`, which may be labels."""
    if isinstance(groups, Groups):
        return groups
    made = object.__new__(Groups)
    made._label("groups", groups, None)
    return made


def run_starts(name: str, groups: Groups, size: int) -> np.ndarray:
    """Where each group starts, for an argument that must describe consecutive runs of `size` entries."""
    if groups._order is not None:
        raise ValueError(f"{name} must be consecutive runs, but its labels are not in order")
    if groups.size != size:
        raise ValueError(f"{name} is for {groups.size} entries, but there are {size}")
    return np.asarray(np.cumsum(groups._lengths) - groups._lengths)
