"""The lazy form of each array op, by its kind."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from dask.base import compute

from .._op_types.batched.op import BatchedOp
from .._op_types.batched.sampling import SamplingOp
from .._op_types.lazy.softmax_matmul import SoftmaxMatmulOp
from .._op_types.op import Op
from .._op_types.slices.op import SliceOp
from .._op_types.tables.op import TableOp
from .arguments import refuse_out
from .batched_ops import batched_results, sampled_results
from .slice_ops import slice_results
from .softmax_matmul import softmax_matmul_result
from .table_ops import table_result

_BY_KIND: dict[type[Op], Callable[..., Any]] = {
    SliceOp: slice_results,
    TableOp: table_result,
    SoftmaxMatmulOp: softmax_matmul_result,
    BatchedOp: batched_results,
    SamplingOp: sampled_results,
}


def lazy(op: Op) -> Callable[..., Any]:
    results = next(each for kind, each in _BY_KIND.items() if isinstance(op, kind))

    @functools.wraps(op.function)
    def function(*args: Any, **keywords: Any) -> Any:
        if keywords.get("groups") is not None:  # they shape the graph
            (keywords["groups"],) = compute(keywords["groups"])
        call = op.bind(*args, **keywords)
        refuse_out(call.out)
        return results(op, call)

    function.__module__, function.__doc__ = "numkern.dask", f"`numkern.{op.name}` as a lazy Dask array."
    return function
