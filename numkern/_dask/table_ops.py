"""An op on the rows of a table, with the indices or the table in chunks. A bad index raises in its task."""

from __future__ import annotations

from typing import Any

from .._op_types.op import Call
from .._op_types.tables.lookups import TableOptions
from .._op_types.tables.op import TableOp
from .arguments import read, require_sizes, shape_of, stand_ins
from .bags import pooled_bags
from .lookups import looked_up
from .table import ChunkedTable


def table_result(op: TableOp, call: Call) -> Any:
    arrays, options = read(call.arrays, op.required), TableOptions(*call.options)
    for name in arrays if "offsets" in arrays else ["weight"]:
        require_sizes(name, shape_of(arrays[name]))
    dtype = op.rule(call._replace(arrays=stand_ins(arrays))).lookups.dtype
    table = ChunkedTable(arrays.pop("weight"), options.padding_idx if options.zero_padding else None)
    if options.mode is None:
        return looked_up(table, arrays["indices"], dtype)
    return pooled_bags(table, arrays, options.mode, dtype)
