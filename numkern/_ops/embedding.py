"""embedding."""

from __future__ import annotations

from .._ir.typing import ArrayLike, UserArray
from .._op_types.examples import Example, logits, row_indices
from .._op_types.options import as_flag, as_integer_or_none
from .._op_types.tables.op import TableOp


def embedding(
    indices: ArrayLike,
    weight: ArrayLike,
    padding_idx: int | None = None,
    *,
    zero_padding: bool = True,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    out: UserArray | None = None,
) -> UserArray:
    """``weight[indices]``, with every index checked. A bad one leaves `out` as it was.

    Parameters
    ----------
    indices
        Integers of any shape, each in ``[0, rows)``.
    weight
        The table, of shape ``(rows, columns)``. It is read in place, whatever its dtype and layout.
    padding_idx
        A row whose positions come back as zeros, and whose derivatives are 0. It may count from the end.
    zero_padding
        False returns the stored row at those positions, as PyTorch does. The derivatives stay 0.
    scale_grad_by_freq
        Divide each row's gradient, and its tangent in `jvp`, by how often `indices` holds the row.
    sparse
        Have `vjp` and `hvp` return `SparseRows`, at a cost that does not depend on the table's length.
    out
        An array of the result's shape and dtype to store it in. It may overlap the input.

    Examples
    --------
    >>> import numkern as nk
    >>> nk.embedding([2, 0], [[1.0, 1.0], [2.0, 2.0], [3.0, 3.0]], padding_idx=0)
    array([[3., 3.],
           [0., 0.]])
    """
    return _EMBEDDING.call(indices, weight, padding_idx, zero_padding, scale_grad_by_freq, sparse, out)


# An example's shape is the table's. The first has a run of hits on one row that is long enough to share.
_EMBEDDING = TableOp(
    embedding,
    arrays=("weight", "indices"),
    options={
        "padding_idx": as_integer_or_none,
        "zero_padding": as_flag,
        "scale_grad_by_freq": as_flag,
        "sparse": as_flag,
    },
    examples=[
        Example(
            {"weight": logits},
            {"padding_idx": 0, "scale_grad_by_freq": True},
            "",
            {"indices": row_indices},
            ((2400, 12), (40, 301)),
        ),
        Example(
            {"weight": logits}, {}, "plain", {"indices": row_indices}, ((70, 12), (40, 301)), warm_only=True
        ),
    ],
)
