"""`softmax(x) @ values` in blocks of rows, so that neither `x` nor its softmax need be stored."""

from __future__ import annotations

from math import inf
from typing import Any, NamedTuple

import numpy as np

from ..._dispatch import Arguments, Layouts, Slicing, slicing_of
from ..._dispatch.arrays.axes import broadcasts_to, common_shape, padded
from ..._dispatch.arrays.dtypes import check_real, precision_for, promote
from ..._dispatch.devices import transposed
from ..._dispatch.plans.slicing import tangent
from ..._dispatch.plans.task import Shape
from ..._formulas.lazy.contractions import AVERAGED_ROWS, PRODUCTS, WEIGHTED_ROWS
from ..._formulas.slices.logsumexp import LOG_SOFTMAX, SOFTMAX
from ..._ir.typing import Array
from ..batched.op import BatchedOp
from ..batched.rule import BatchedRule
from ..op import Call
from .blocks import Block, Pass, Placing, Side
from .matrix import LazyMatrix
from .rule import LazyRule, gather
from .stages import BlockStages
from .tiles import add_weighted

_OPERANDS = {"x": "x", "bias": "bias", "where": "where"}


class Weighting(NamedTuple):
    slicing: Slicing  # of the softmax, with at least one row and with the batch of the result
    value_shape: Shape
    lacks: Shape  # those of its last two axes that the result lacks, because an argument is 1-D


def examine(layouts: Layouts) -> Weighting:
    values, slicing = layouts["values"], slicing_of(SOFTMAX, _OPERANDS, layouts, None)
    check_real("values", values.dtype)
    shape, own = slicing.shape, values.shape
    if not (shape and own) or shape[-1] != own[max(len(own) - 2, 0)]:
        raise ValueError(
            f"x of shape {shape} and values of shape {own} do not fit: "
            "they must be (..., n, m), and (..., m, k) or (m,)"
        )
    batch = common_shape(shape[:-2], own[:-2])
    if not (broadcasts_to(shape[:-2], batch) and broadcasts_to(own[:-2], batch)):
        raise ValueError(f"the batches of x of shape {shape} and values of shape {own} do not broadcast")
    dtype = promote([layout for name, layout in layouts.items() if name != "where"])
    whole = *batch, *padded(shape[-2:], 2)
    slicing = slicing._replace(
        shape=whole, axes=(len(whole) - 1,), dtype=dtype, precision=precision_for(dtype)
    )
    lacks = (-2,) * (len(shape) == 1) + (-1,) * (len(own) == 1)
    return Weighting(slicing, (*batch, *shape[-2:-1], *own[1:][-1:]), lacks)


def _products(block: Block, g: Array, values: Array) -> Array:
    """The cotangent of the weights."""
    tile = block.new_tile((*common_shape(g.shape[:1], values.shape[:1]), *block.shape[1:]))
    block.contract(PRODUCTS, tile, left=g, right=values)
    return tile


def _spread_nan(stages: BlockStages, name: str) -> None:
    """The products drop any term of weight 0. But NaN must come through a weight that only underflowed."""
    block = stages.block
    if (gaps := block.get("gaps")) is not None:
        logs = stages.fill("value", block.new_tile(stages.shape), LOG_SOFTMAX)
        add_weighted(block, name, WEIGHTED_ROWS, (logs != -inf).astype(gaps.dtype), gaps)


class SoftmaxMatmulRule(LazyRule):
    """Softmax's own stages give the weights and their derivatives. The product rule does the rest."""

    def __init__(self, arrays: dict[str, Any], required: tuple[str, ...]) -> None:
        arguments, outline = gather(arrays, required, SoftmaxMatmulOp.lazy)
        weighting: Weighting = outline.examine(examine)
        super().__init__(arrays, arguments, weighting.slicing, ("x", "values", "bias"))
        shape = arguments.arrays["values"].shape
        self.value_shape, self._value_placing = (
            weighting.value_shape,
            Placing(Side.ROWS, min(weighting.lacks, default=None)),
        )
        self._placings["values"] = Placing(Side.COLUMNS, -1 if len(shape) == 1 else None)
        self._width = max(self._width, *shape[1:][-1:], 0)

    def _read(self, whole: Pass, arguments: Arguments) -> None:
        super()._read(whole, arguments)
        for name, stacked in (("values", False), (tangent("values"), bool(self._stack))):
            if name in arguments.arrays:
                placing = self._placings["values"]._replace(stacked=stacked)
                whole.read(name, arguments.arrays[name], placing, whole.precision)
        values = whole.device.convert(arguments.arrays["values"], whole.precision)
        if "g" not in arguments.arrays and whole.device.download((missing := np.isnan(values)).any()):
            whole.read("gaps", np.where(missing, values, 0), self._placings["values"])

    def _read_cotangent(self, whole: Pass, g: Array, stacked: bool) -> None:
        stack, own = g.shape[:stacked], padded(g.shape[stacked:], len(self.value_shape))
        g = whole.device.convert(g, whole.precision).reshape(stack + own)
        super()._read_cotangent(whole, np.broadcast_to(g, stack + self.value_shape), stacked)

    def _weights(self, stages: BlockStages) -> Array:
        return stages.fill("value", stages.block.new_tile(stages.shape), **stages.state)

    def _changes(self, stages: BlockStages) -> Array:
        """Of the weights."""
        return stages.fill(
            "jvp", stages.block.new_tile(stages.block.shape), **stages.state, **stages.tangents
        )

    def _value_step(self, stages: BlockStages) -> None:
        _spread_nan(stages, "value")
        weights = stages.summarise_into("value", stages.spare_tile(stages.shape))
        add_weighted(stages.block, "value", AVERAGED_ROWS, weights, stages.block["values"])

    def _jvp_step(self, stages: BlockStages) -> None:
        block = stages.block
        _spread_nan(stages, "jvp")
        if stages.tangents:
            add_weighted(block, "jvp", WEIGHTED_ROWS, self._changes(stages), block["values"])
        if (v_values := block.get(tangent("values"))) is not None:
            add_weighted(block, "jvp", WEIGHTED_ROWS, self._weights(stages), v_values)

    def _vjp_step(self, stages: BlockStages) -> None:
        block = stages.block
        if block.makes("values"):
            add_weighted(block, "values", WEIGHTED_ROWS, transposed(self._weights(stages)), block["g"])
        if stages.wanted():
            stages.backward(_products(block, block["g"], block["values"]))

    def _hvp_step(self, stages: BlockStages) -> None:
        block = stages.block
        if not stages.tangents:
            return  # the result is linear in `values`
        stages.second(_products(block, block["g"], block["values"]))
        if block.makes("values"):
            add_weighted(block, "values", WEIGHTED_ROWS, transposed(self._changes(stages)), block["g"])
            stages.backward(_products(block, block["g"], block[tangent("values")]))


class SoftmaxMatmulOp(BatchedOp):
    """The declaration of `softmax_matmul`.

    Its kernels for one item serve compiled code and small arrays. Any other call goes through blocks.
    """

    lazy = ("x",)

    def _fits_the_kernels(self, layouts: Layouts) -> bool:
        """Unlike the blocks, they cannot broadcast `x` against `bias`."""
        examine(layouts)
        core, is_empty = layouts["x"].shape[-2:], any(0 in each.shape for each in layouts.values())
        widens = "bias" in layouts and not broadcasts_to(layouts["bias"].shape[-2:], core)
        return not (is_empty or widens) and self.is_small(self.examine(layouts))

    def can_repeat(self, call: Call) -> bool:
        if isinstance(call.arrays["x"], LazyMatrix):
            return False
        return Arguments(call.arrays, self.required).examine(self._fits_the_kernels)

    def rule(self, call: Call) -> BatchedRule | SoftmaxMatmulRule:  # type: ignore[override]
        return super().rule(call) if self.can_repeat(call) else SoftmaxMatmulRule(call.arrays, self.required)
