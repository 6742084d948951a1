"""A Gaussian's own copies of its arguments, checked, and factored once for each precision in use."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from .._dispatch import Arguments, Layouts
from .._dispatch.arrays.axes import as_flag, broadcasts_to, common_shape, padded
from .._dispatch.arrays.dtypes import check_real, epsilon, floating, precision_for, promote
from .._dispatch.cuda import converted
from .._dispatch.devices import Device, copy_by_kernel
from .._dispatch.plans.task import Shape
from .._ir.typing import Array
from .factors import cholesky, crossovers
from .factors.batches import mirrored
from .factors.dense import COVARIANCE, PRECISION, TRIL, Dense
from .factors.diagonal import Diagonal
from .factors.factor import Factor
from .factors.low_rank import DIAGONAL, FACTOR, LowRank
from .singular import detection
from .singular.factor import Degenerate, find_support
from .singular.stored import AS_STORED

# The last axes of each parameter and property, and of the algebra's arguments.
CORES = {"loc": "d", COVARIANCE: "dd", PRECISION: "dd", TRIL: "dd", FACTOR: "dr", DIAGONAL: "d"}
CORES |= {"variance": "d", "stddev": "d", "rank": "", "matrix": "md", "value": "m"}
ORIGIN_CORES = {"root": "dd", "basis": "dd", "leeway": "d"}  # of `Degenerate.origins`


@functools.cache
def allowed_asymmetry(stored: np.dtype) -> float:
    """An inverse, or a matrix that was once float32, has more than its own rounding."""
    return max(math.sqrt(epsilon(stored)), 1e-5)


def with_core(name: str, shape: Shape) -> Shape:
    """A 0-d mean, matrix or variance stands for `d = 1`, and a 1-D `matrix` for one row."""
    return shape if shape and name != "matrix" else padded(shape, max(len(shape), len(CORES[name])))


def one_matrix(covariance: Any, precision: Any, tril: Any) -> dict[str, Any]:
    """Of a covariance, a precision and a Cholesky factor, the one that is not None."""
    names = {COVARIANCE: covariance, PRECISION: precision, TRIL: tril}
    given = {name: matrix for name, matrix in names.items() if matrix is not None}
    if len(given) != 1:
        raise ValueError(f"give exactly one of {', '.join(names)}, not {' and '.join(given) or 'none'}")
    return given


def singular_allowed(allow_singular: Any, given: dict[str, Any]) -> bool:
    """The checked option, beside `one_matrix`."""
    if allow_singular is False or not as_flag("allow_singular", allow_singular):
        return False
    if COVARIANCE not in given:
        raise ValueError(f"allow_singular needs a {COVARIANCE}, not a {next(iter(given))}")
    return True


def common_batch(batches: dict[str, Shape]) -> Shape:
    common = common_shape(*batches.values())
    if not all(broadcasts_to(batch, common) for batch in batches.values()):
        found = " and ".join(f"{batch} of {name}" for name, batch in batches.items())
        raise ValueError(f"the batch shapes {found} do not broadcast together")
    return common


def common_dtype(layouts: Layouts) -> np.dtype:
    for name, layout in layouts.items():
        check_real(name, layout.dtype)
    return promote(list(layouts.values()))


def examine_parameters(layouts: Layouts) -> tuple[np.dtype, Shape]:
    dtype, batches, loc_shape = common_dtype(layouts), {}, with_core("loc", layouts["loc"].shape)
    for name, layout in layouts.items():
        needs_axis = name == DIAGONAL and FACTOR in layouts
        core, shape = CORES[name], layout.shape if needs_axis else with_core(name, layout.shape)
        if len(shape) < len(core) or any(
            axis == "d" and extent != loc_shape[-1]
            for axis, extent in zip(core, shape[-len(core) :], strict=True)
        ):
            wanted = ", ".join("rank" if axis == "r" else axis for axis in core)
            known = "" if name == "loc" else f" with d = {loc_shape[-1]} as in loc"
            raise ValueError(f"{name} must have shape (..., {wanted}){known}, not {layout.shape}")
        batches[name] = shape[: -len(core)]
    return dtype, common_batch(batches)


def _copy(device: Device, array: Array) -> Array:
    if not (crossovers.kernel_copies(device, array) and array.dtype.char in "fd"):
        return device.snapshot(array)
    copy = np.empty(array.shape, array.dtype.type)
    copy_by_kernel(device, array, copy)
    return copy


class Factored(NamedTuple):
    """The parameters on the device of a call, and in its precision."""

    loc: Array
    factor: Factor


class Parameters:
    """Shared by a distribution and all that are expanded from it."""

    def __init__(self, given: dict[str, Any], allow_singular: bool = False) -> None:
        arguments, self.allow_singular = Arguments(given, tuple(given)), allow_singular
        self.dtype, self.batch = arguments.examine(examine_parameters)
        with arguments.device.computing():
            copies = {name: _copy(arguments.device, array) for name, array in arguments.arrays.items()}
            # A Python number is stored in the others' dtype, so that a pickle of it promotes in the same way.
            for name in arguments.weak:
                copies[name] = copies[name].astype(self.dtype)
            self._hold(arguments, copies)

    @classmethod
    def of_result(
        cls, like: Arguments, arrays: dict[str, Array], dtype: np.dtype, factor: Factor | None = None
    ) -> Parameters:
        """For arrays that nobody will change, on the device of `like`. A covariance may be singular.

        Their `factor`, if it is known, is kept unless they have to be rounded to `dtype`.
        """
        self = cls.__new__(cls)
        self.allow_singular, self.dtype = COVARIANCE in arrays, dtype
        with like.device.computing():
            stored = {name: converted(array, dtype) for name, array in arrays.items()}
            fits = factor and (isinstance(factor, Degenerate) or factor.root.dtype == dtype)
            self._hold(like.replaced({}), stored, factor if fits else None)
        return self

    def _hold(self, arguments: Arguments, arrays: dict[str, Array], factor: Factor | None = None) -> None:
        """Keep `arguments`, which nobody else may hold. Call it while their device is `computing`."""
        self.arguments, arguments.arrays, arguments.weak = arguments, arrays, ()
        self.d: int = with_core("loc", arrays["loc"].shape)[-1]
        self._factored: dict[tuple[Device, np.dtype], Factored] = {}
        key = arguments.device, precision_for(self.dtype)
        self.own = self._factored[key] = (
            self._factor(*key) if factor is None else Factored(converted(arrays["loc"], key[1]), factor)
        )

    def factored(self, device: Device, dtype: np.dtype) -> Factored:
        """For a result of `dtype`. A wider one needs its own factor, and lists go to any device."""
        key = device, precision_for(dtype)
        if key not in self._factored:
            with device.computing():
                self._factored[key] = self._factor(*key)
        return self._factored[key]

    def _factor(self, device: Device, precision: np.dtype) -> Factored:
        given = self.arguments.arrays
        if device != self.arguments.device:
            given = {name: device.upload(array) for name, array in given.items()}
        arrays = {}
        for name, array in given.items():
            x = array if array.dtype is precision else converted(array, precision)
            arrays[name] = x if x.ndim else x.reshape(with_core(name, ()))
        loc = arrays.pop("loc")
        if FACTOR in arrays:
            return Factored(loc, LowRank(device, arrays[FACTOR], arrays[DIAGONAL]))
        if DIAGONAL in arrays:
            return Factored(loc, Diagonal(device, arrays[DIAGONAL]))
        ((name, matrices),) = arrays.items()
        return Factored(loc, self._full(device, name, matrices, floating(given[name].dtype)))

    def _full(self, device: Device, name: str, matrices: Array, stored: np.dtype) -> Factor:
        tolerance, passed = allowed_asymmetry(stored), bool(self._factored)
        if passed and isinstance(self.own.factor, Degenerate):
            return Degenerate(device, matrices, self.own.factor.on_host, stored, self.own.factor.origins)
        least = 0.0 if passed else detection.least_eigenvalue(stored, matrices.dtype)
        try:
            return Dense(device, name, matrices, tolerance, least)
        except ValueError:
            if passed:  # It was accepted in its own precision, so only that one's rounding fails it here.
                tril = self.own.factor.tril
                tril = tril if device == self.arguments.device else device.upload(tril)
                return Dense(device, TRIL, converted(tril, matrices.dtype))
            if self.allow_singular:
                found = find_support(device, matrices, tolerance, stored)
                if (found.rank == self.d).all():  # it was refused only for its asymmetry
                    return Dense(device, name, matrices, math.inf)
                return Degenerate(device, matrices, found, stored)
            if (
                AS_STORED.get()
                and name != TRIL
                and device.download(cholesky.is_symmetric(matrices, tolerance).all())
            ):
                return Dense(device, name, mirrored(matrices))
            raise
