"""Where an op's operand gets its tile for each block, and where the tile's cotangent goes.

A lazy matrix's entry is `scale * pair(x[i], y[j]) + bias`. Both pairings are quadratic, so the slope of one
by `x[i]` is linear in the two rows, and the same sum that gives a gradient also gives its change.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Iterator
from math import inf
from typing import Any, NamedTuple

import numpy as np

from ..._dispatch import Arguments
from ..._dispatch.arrays.axes import common_shape
from ..._dispatch.devices import transposed
from ..._dispatch.plans.slicing import tangent
from ..._dispatch.plans.task import Shape
from ..._formulas.lazy import contractions
from ..._formulas.lazy.contractions import Contraction
from ..._ir.typing import Array
from .blocks import Block, Pass, Placing, Side
from .contracting import contract, sum_into

PARTS = {"x": Side.ROWS, "y": Side.COLUMNS, "scale": Side.ENTRIES, "bias": Side.ENTRIES}


class Pairing(NamedTuple):
    """How two rows make a number. The derivatives are `slope` times what their contractions give."""

    entries: Contraction
    gradient: Contraction
    change: Contraction | None  # None where `entries` is linear in each row, and so is its own change
    slope: int


DOT_PRODUCT = Pairing(contractions.PRODUCTS, contractions.WEIGHTED_ROWS, None, 1)
SQUARED_DISTANCE = Pairing(
    contractions.SQUARED_DIFFERENCES, contractions.WEIGHTED_DIFFERENCES, contractions.CHANGING_DIFFERENCES, 2
)


class Tiles(abc.ABC):
    """The tiles of one argument of an op. `placings` has the arrays that they are made from."""

    placings: dict[str, Placing]

    def width(self, arguments: Arguments) -> int:
        """The length of the rows that a tile is multiplied with."""
        return 0

    @abc.abstractmethod
    def read(self, whole: Pass, arguments: Arguments, stacked: bool = False) -> None:
        """Give the pass those arrays, and any tangents that they have."""

    @abc.abstractmethod
    def tile(self, block: Block) -> Array: ...

    @abc.abstractmethod
    def tangent(self, block: Block) -> Array | None: ...

    @abc.abstractmethod
    def take(self, block: Block, cotangent: Array) -> None:
        """Add to the gradients that the pass makes. The cotangent may be overwritten."""

    def curves(self, block: Block) -> bool:
        """Whether the gradients change along the tangents even if the cotangent does not."""
        return False

    def take_curvature(self, block: Block, cotangent: Array) -> None:
        """Add that change."""
        raise NotImplementedError

    def is_wanted(self, block: Block) -> bool:
        return any(map(block.makes, self.placings))

    def _read(self, whole: Pass, arguments: Arguments, stacked: bool, dtype: np.dtype | None) -> None:
        arrays = arguments.arrays
        for name, placing in self.placings.items():
            if name in arrays:
                whole.read(name, arrays[name], placing, dtype)
            if (key := tangent(name)) in arrays:
                whole.read(key, arrays[key], placing._replace(stacked=stacked), dtype)


class StoredTiles(Tiles):
    """The tiles of an ordinary array."""

    def __init__(self, name: str, placing: Placing) -> None:
        self._name, self.placings = name, {name: placing}

    def read(self, whole: Pass, arguments: Arguments, stacked: bool = False) -> None:
        self._read(whole, arguments, stacked, None)

    def tile(self, block: Block) -> Array:
        return block[self._name]

    def tangent(self, block: Block) -> Array | None:
        return block.get(tangent(self._name))

    def take(self, block: Block, cotangent: Array) -> None:
        block.add(self._name, cotangent)


def _folded(x: Array, axes: list[int], batch: Shape) -> Array:
    """With these axes of a batch, which `x` is broadcast along, joined to its last."""
    x = np.broadcast_to(x, [batch[k] if k in axes else extent for k, extent in enumerate(x.shape)])
    kept = [k for k in range(x.ndim - 1) if k not in axes]
    shape = [1 if k in axes else extent for k, extent in enumerate(x.shape[:-1])]
    terms = math.prod(batch[k] for k in axes) * x.shape[-1]
    return x.transpose(*kept, *axes, x.ndim - 1).reshape((*shape, terms))


def _may_come_last(block: Block, scale: Array, summed: Shape) -> bool:
    """Whether it can multiply the sums instead of their terms. NaN would spoil a sum of dropped terms."""
    return all(scale.shape[k] == 1 for k in summed) and bool(block.device.download(np.isfinite(scale).all()))


def add_weighted(
    block: Block,
    name: str,
    contraction: Contraction,
    weights: Array,
    rows: Array | None,
    own: Array | None = None,
    scale: Array | None = None,
) -> None:
    """Add `(weights * scale) @ rows` to a result, or the same with each `own` row less the `rows`."""
    target, earlier = block.open(name)
    batch = common_shape(*(x.shape[:-2] for x in (weights, rows) if x is not None))
    summed = [k for k, extent in enumerate(batch) if extent != target.shape[k] == 1]
    if scale is not None and not _may_come_last(block, scale, (*summed, -1)):
        plain, weights = weights, block.new_tile(common_shape(weights.shape, scale.shape))
        sum_into(block.device, weights, plain, b=scale)
        scale = None
    right = None if rows is None else transposed(rows)
    if summed:
        weights, right = (
            _folded(weights, summed, batch),
            None if right is None else _folded(right, summed, batch),
        )
    contract(
        block.device,
        contraction,
        block.slices_in(name),
        target,
        left=weights,
        right=right,
        own=own,
        scale=scale,
        earlier=earlier,
    )


class LazyTiles(Tiles):
    """The tiles of a lazy matrix.

    `diagonal` is the one to leave out, if any, counted as by `numpy.diagonal`.
    """

    def __init__(self, prefix: str, pairing: Pairing, diagonal: int | None) -> None:
        self._prefix, self._pairing, self.diagonal = prefix, pairing, diagonal
        self.placings = {prefix + name: Placing(side) for name, side in PARTS.items()}

    def width(self, arguments: Arguments) -> int:
        return int(arguments.arrays[self._prefix + "x"].shape[-1])

    def read(self, whole: Pass, arguments: Arguments, stacked: bool = False) -> None:
        self._read(whole, arguments, stacked, whole.precision)
        whole.prepare_for_tiles(self._prefix + ("y" if whole.axis == -1 else "x"))

    def _parts(self, block: Block) -> list[Any]:
        """`x`, `y`, `scale` and `bias`, which may be None. So may any of their tangents."""
        return [block.get(name) for name in self.placings]

    def _tangents(self, block: Block) -> list[Any]:
        return [block.get(tangent(name)) for name in self.placings]

    def _shape(self, block: Block, *others: Array | None) -> Shape:
        """Of a tile, which may broadcast to the block's."""
        x, y, *rest = self._parts(block)
        batch = common_shape(*(each.shape[:-2] for each in (x, y, *rest, *others) if each is not None))
        return *batch, x.shape[-2], y.shape[-2]

    def _set_diagonal(self, block: Block, tile: Array, number: float) -> None:
        if self.diagonal is None:
            return
        whole_extents = (block.whole.arrays[self._prefix + name][0].shape[-2] for name in "xy")
        top, first = (
            0 if n == 1 else start for n, (start, _) in zip(whole_extents, block.bounds[-2:], strict=True)
        )
        offset = self.diagonal + top - first
        corner = tile[..., max(-offset, 0) :, max(offset, 0) :]
        if count := min(corner.shape[-2:]):
            places = block.device.upload(np.arange(count))
            corner[..., places, places] = number

    def kept(self, block: Block) -> Array:
        """A mask that leaves out the diagonal."""
        shape = self._shape(block)
        mask = block.new_tile((1,) * (len(shape) - 2) + shape[-2:], np.dtype(bool))
        mask[...] = True
        self._set_diagonal(block, mask, False)
        return mask

    def tile(self, block: Block, target: Array | None = None) -> Array:
        x, y, scale, bias = self._parts(block)
        tile = block.new_tile(self._shape(block)) if target is None else target
        block.contract(self._pairing.entries, tile, left=x, right=y, scale=scale, bias=bias)
        self._set_diagonal(block, tile, -inf)
        return tile

    def _sloped(self, scale: Array) -> Array:
        return scale if self._pairing.slope == 1 else scale * self._pairing.slope

    def _changes(self, block: Block) -> Iterator[tuple[Contraction, dict[str, Array]]]:
        """The contractions that add up to the change in the pairing, apart from its `slope`."""
        (x, y, _, _), (v_x, v_y, _, _) = self._parts(block), self._tangents(block)
        if self._pairing.change is None:
            pairs = (v_x, y), (x, v_y)
            for left, right in (pair for pair in pairs if all(each is not None for each in pair)):
                yield self._pairing.entries, {"left": left, "right": right}
        elif v_x is not None or v_y is not None:
            yield self._pairing.change, {"left": x, "right": y, "v_left": v_x, "v_right": v_y}

    def tangent(self, block: Block) -> Array | None:
        (x, y, scale, _), tangents = self._parts(block), self._tangents(block)
        if all(each is None for each in tangents):
            return None
        *_, v_scale, so_far = tangents
        terms = [(each, rows | {"scale": self._sloped(scale)}) for each, rows in self._changes(block)]
        if v_scale is not None:
            terms.append((self._pairing.entries, {"left": x, "right": y, "scale": v_scale}))
        tile = block.new_tile(self._shape(block, *tangents))
        if not terms:
            sum_into(block.device, tile, so_far)
        for contraction, operands in terms:
            block.contract(contraction, tile, **operands, earlier=so_far)
            so_far = tile
        self._set_diagonal(block, tile, 0)
        return tile

    def _own_cotangent(self, block: Block, cotangent: Array) -> Array:
        """Summed over any axes that the op broadcast the tile along."""
        if (shape := cotangent.shape[:1] + self._shape(block)[1:]) != cotangent.shape:
            wide, cotangent = cotangent, block.new_tile(shape)
            sum_into(block.device, cotangent, wide)
        self._set_diagonal(block, cotangent, 0)
        return cotangent

    def _to_rows(
        self, block: Block, cotangent: Array, x: Array | None, y: Array | None, scale: Array
    ) -> None:
        """The gradients for `x` and `y`, which are linear in these. None stands for 0."""
        is_bilinear, scale = self._pairing.change is None, self._sloped(scale)
        sides = ("x", cotangent, y, x, scale), ("y", transposed(cotangent), x, y, transposed(scale))
        for name, weights, others, own, factor in sides:
            own = None if is_bilinear else own
            if block.makes(self._prefix + name) and (others is not None or own is not None):
                add_weighted(block, self._prefix + name, self._pairing.gradient, weights, others, own, factor)

    def take(self, block: Block, cotangent: Array) -> None:
        (x, y, scale, _), cotangent = self._parts(block), self._own_cotangent(block, cotangent)
        self._to_rows(block, cotangent, x, y, scale)
        if block.makes(name := self._prefix + "scale"):
            pairs = block.new_tile(self._shape(block))
            block.contract(self._pairing.entries, pairs, left=x, right=y)
            block.add(name, cotangent, pairs)
        if block.makes(name := self._prefix + "bias"):
            block.add(name, cotangent)

    def curves(self, block: Block) -> bool:
        x, y, scale, _ = (each is not None for each in self._tangents(block))
        return x + y + scale > 1 or ((x or y) and self._pairing.change is not None)

    def take_curvature(self, block: Block, cotangent: Array) -> None:
        (x, y, scale, _), (v_x, v_y, v_scale, _) = self._parts(block), self._tangents(block)
        cotangent = self._own_cotangent(block, cotangent)
        self._to_rows(block, cotangent, v_x, v_y, scale)
        if v_scale is not None:
            self._to_rows(block, cotangent, x, y, v_scale)
            for contraction, rows in self._changes(block):
                change = block.new_tile(self._shape(block, v_x, v_y))
                block.contract(contraction, change, **rows)
                block.add(self._prefix + "scale", cotangent, self._sloped(change))
