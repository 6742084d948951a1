"""Formulas for one matrix, which either device runs over a batch, and what they are written in.

A formula reads like scalar code, but it is traced: each entry is a `Vector` with an item of the batch in each
lane, and each index is a `Word`. So it has `each` and `span` for `range`, `when` for `if`, and a `Variable`
for a number that a loop or a `when` changes.
"""

from numkern._ir.matrices import matrix_kernel
from numkern._lanes.statements import Variable, span, when
from numkern._lanes.values import Word, each

from .sums import dividing_by, dot, multiply, row_dots, row_products, sum_of_logs
from .views import Storage, View

__all__ = [
    "Storage",
    "Variable",
    "View",
    "Word",
    "dividing_by",
    "dot",
    "each",
    "matrix_kernel",
    "multiply",
    "row_dots",
    "row_products",
    "span",
    "sum_of_logs",
    "when",
]
