"""What the lazy matrices share: their parts, the checks on those, and how an op gathers them."""

from __future__ import annotations

import copy
import functools
import sys
from typing import Any, ClassVar, NoReturn, TypeVar

import numpy as np

from ..._dispatch import Arguments, Layout, Layouts, as_flag
from ..._dispatch.arrays.arguments import PLANS_KEPT
from ..._dispatch.arrays.axes import broadcasts_to, common_shape, padded
from ..._dispatch.arrays.dtypes import check_real, precision_for, promote
from ..._dispatch.arrays.kinds import identify
from ..._dispatch.arrays.peers import is_a
from ..._ir.typing import Array, ArrayLike
from .blocks import Pass, Placing
from .tiles import PARTS, LazyTiles, Pairing

M = TypeVar("M", bound="LazyMatrix")


def _unboxed(part: Any) -> Any:
    """Without what autograd wraps around an array or a number, in a list too."""
    while is_a(part, "autograd.tracer", "Box"):
        part = part._value
    if type(part) in (list, tuple) and "autograd" in sys.modules:
        return [item if type(item) is float else _unboxed(item) for item in part]
    return part


def _layout_of_part(name: str, part: Any) -> Layout:
    """A part may be an array without values yet, for one of the integrations."""
    if type(part) is np.ndarray and not part.dtype.hasobject:
        return Layout(part.shape, (), part.dtype)
    part = _unboxed(part)
    if is_a(part, "dask.array", "Array") and np.isnan(part.shape).any():
        raise ValueError(f"{name} has chunks of unknown size; call its compute_chunk_sizes first")
    if is_a(part, "dask.array", "Array") or is_a(part, "jax.core", "Tracer"):
        return Layout(part.shape, (), part.dtype, getattr(part, "weak_type", False))
    array = identify(name, part).array
    return Layout(array.shape, (), array.dtype, type(part) in (float, int, bool))


def matrix_layout(layouts: Layouts, prefix: str = "") -> Layout:
    """Check the parts, whose names start with `prefix`, and give the matrix's shape and dtype."""
    parts = {prefix + name: layouts[prefix + name] for name in PARTS if prefix + name in layouts}
    for name, layout in parts.items():
        check_real(name, layout.dtype)
    (x_name, x), (y_name, y), *others = ((name, layout.shape) for name, layout in parts.items())
    for name, shape in ((x_name, x), (y_name, y)):
        if len(shape) < 2:
            raise ValueError(
                f"{name} has shape {shape}, but needs a row for each point; "
                f"use {name}[:, None] for points on a line, or {name}[None] for one point"
            )
    if x[-1] != y[-1]:
        raise ValueError(f"the rows of {x_name} of shape {x} and {y_name} of shape {y} differ in length")
    for name, shape in others:
        if not broadcasts_to(shape[-2:], (1, y[-2])):
            raise ValueError(
                f"{name} has shape {shape}, but must be a number or have one entry for each of the {y[-2]} "
                f"rows of {y_name}, as (m,) or (..., 1, m); an op's own bias= may vary along any axis"
            )
    batches = [layout.shape[:-2] for layout in parts.values()]
    batch = common_shape(*batches)
    if not all(broadcasts_to(each, batch) for each in batches):
        found = " and ".join(f"{name} of shape {own.shape}" for name, own in parts.items() if own.shape[:-2])
        raise ValueError(f"the batches of {found} do not broadcast together")
    shape = (*batch, x[-2], y[-2])
    return Layout(shape, padded((), len(shape)), promote(list(parts.values())))


@functools.lru_cache(PLANS_KEPT)
def _checked(*parts: tuple[str, Layout]) -> Layout:
    return matrix_layout(dict(parts))


class LazyMatrix:
    """An integration finds the arrays with `_parts`, and puts others in their place with `_with_parts`."""

    _pairing: ClassVar[Pairing]
    # Which diagonal to skip, as in `numpy.diagonal`. For a piece of a matrix it is not the main one.
    _diagonal = 0

    def __init__(
        self,
        x: ArrayLike,
        y: ArrayLike,
        *,
        scale: ArrayLike = 1.0,
        bias: ArrayLike | None = None,
        skip_diagonal: bool = False,
    ) -> None:
        self.x, self.y, self.scale, self.bias = x, y, scale, bias
        self.skip_diagonal = as_flag("skip_diagonal", skip_diagonal)
        self._layout()

    def _parts(self, prefix: str = "") -> dict[str, Any]:
        """`x`, `y`, `scale` and any `bias`. With the argument's name and a dot before them, as in `wrt`."""
        return {prefix + k: getattr(self, k) for k in PARTS if k != "bias" or self.bias is not None}

    def _with_parts(self: M, parts: dict[str, Any], prefix: str = "") -> M:
        """The same matrix, with those of its parts that `parts` names replaced. Nothing is checked."""
        twin = copy.copy(self)
        vars(twin).update({name: parts[prefix + name] for name in PARTS if prefix + name in parts})
        return twin

    def _layout(self) -> Layout:
        return _checked(*[(name, _layout_of_part(name, part)) for name, part in self._parts().items()])

    def _tiles(self, prefix: str) -> LazyTiles:
        return LazyTiles(prefix, self._pairing, self._diagonal if self.skip_diagonal else None)

    @property
    def shape(self) -> tuple[int, ...]:
        """``(..., n, m)``."""
        return self._layout().shape

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """What the parts promote to."""
        return self._layout().dtype

    def toarray(self) -> Array:
        """The whole matrix, as an array of the same kind as the parts."""
        parts = self._parts()
        arguments = Arguments(parts, tuple(parts))
        shape, _, dtype, _ = arguments.examine(matrix_layout)
        tiles = self._tiles("")
        with arguments.device.computing():
            whole = Pass(arguments.device, precision_for(dtype), (1, *shape), -1, tiles.width(arguments))
            tiles.read(whole, arguments)
            whole.make("value", shape, Placing())
            for block in whole:
                tiles.tile(block, block.open("value")[0])
            return arguments.give(whole.result("value", shape, dtype))

    def __array__(self, *args: Any, **keywords: Any) -> NoReturn:
        raise TypeError(
            f"a lazy {type(self).__name__} is not taken here; its toarray() builds the whole matrix"
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype})"


def parts_of(arrays: dict[str, Any], lazy: tuple[str, ...]) -> dict[str, Any]:
    """An op's arrays, with each lazy matrix replaced by its parts under the names that `wrt` has for them.

    One that is not among the op's `lazy` arguments stays, to be refused as an array.
    """
    flat: dict[str, Any] = {}
    for name, array in arrays.items():
        is_lazy = name in lazy and isinstance(array, LazyMatrix)
        flat |= array._parts(f"{name}.") if is_lazy else {name: array}
    return flat


def from_parts(arrays: dict[str, Any], parts: dict[str, Any]) -> dict[str, Any]:
    """The way back from `parts_of`: the same arrays, with those that `parts` names replaced."""
    return {
        name: array._with_parts(parts, f"{name}.")
        if isinstance(array, LazyMatrix)
        else parts.get(name, array)
        for name, array in arrays.items()
    }
