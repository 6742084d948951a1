"""Run a formula for one matrix over a batch, with a different item in each lane.

A formula reads like scalar code, but each entry is a `Vector`. An operand that all the lanes share is read
where it lies, one number for all. Any other is first transposed into a buffer, entry by entry. So many
points under one matrix and many small matrices are the same code.
"""

from .kernel import matrix_kernel
from .sums import ROWS, add_outer_products, dot, row_dots, sum_of_logs
from .views import View, diagonal, flipped, is_widened, rows_from, transposed, zero_like

__all__ = [
    "ROWS",
    "View",
    "add_outer_products",
    "diagonal",
    "dot",
    "flipped",
    "is_widened",
    "matrix_kernel",
    "row_dots",
    "rows_from",
    "sum_of_logs",
    "transposed",
    "zero_like",
]
