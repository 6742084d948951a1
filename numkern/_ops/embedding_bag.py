"""embedding_bag."""

from __future__ import annotations

import numpy as np

from .._dispatch.plans.task import Shape
from .._ir.typing import ArrayLike, UserArray
from .._op_types.examples import Build, Example, logits, row_indices
from .._op_types.groups import Groups
from .._op_types.options import Choice, as_flag, as_integer_or_none
from .._op_types.tables.op import TableOp


def embedding_bag(
    indices: ArrayLike,
    weight: ArrayLike,
    offsets: Groups | ArrayLike | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: ArrayLike | None = None,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    out: UserArray | None = None,
) -> UserArray:
    """Pool bags of a table's rows, without building the lookup.

    Parameters
    ----------
    indices
        Integers in ``[0, rows)``: a bag to a row if 2-D, or bags end to end if 1-D.
    weight
        The table, of shape ``(rows, columns)``.
    offsets
        For 1-D `indices`, where each bag starts. They start at 0 and never fall. Or a `Groups` of
        consecutive runs.
    mode
        "sum", "mean" or "max". A tie in "max" goes to the first entry, and NaN beats every number.
    per_sample_weights
        A factor for each index, of the same shape, in "sum" or "mean".
    padding_idx
        A row that is left out of the pool, and out of the mean's count.
    scale_grad_by_freq, sparse, out
        As in `embedding`.

    Returns
    -------
    An array of shape ``(bags, columns)``. An empty bag gives zeros.

    Examples
    --------
    >>> import numkern as nk
    >>> nk.embedding_bag([[1, 2], [2, 0]], [[9.0], [1.0], [2.0]], padding_idx=0)
    array([[1.5],
           [2. ]])
    """
    return _EMBEDDING_BAG.call(
        indices, weight, offsets, mode, per_sample_weights, padding_idx, scale_grad_by_freq, sparse, out
    )


def _offsets(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """The last bag has half the entries, so in a large table threads share it."""
    return np.append(0, np.sort(rng.integers(shape[0] // 2, size=shape[0] // 8)))


def _sample_weights(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.uniform(0.5, 2, shape[0])


def _long_bags(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.integers(shape[0], size=(4, shape[0] // 4))


_TABLE: dict[str, Build] = {"weight": logits}
_RUNS: dict[str, Build] = {"indices": row_indices, "offsets": _offsets}
_ROWS: dict[str, Build] = {"indices": _long_bags}
_SHAPES = (70, 12), (40, 301)  # of the table

_EMBEDDING_BAG = TableOp(
    embedding_bag,
    arrays=("weight", "indices", "offsets", "per_sample_weights"),
    options={
        "mode": Choice(("sum", "mean", "max")),
        "padding_idx": as_integer_or_none,
        "scale_grad_by_freq": as_flag,
        "sparse": as_flag,
    },
    examples=[
        Example(
            _TABLE | {"per_sample_weights": _sample_weights},
            {"mode": "sum", "padding_idx": 0},
            "sum",
            _RUNS,
            _SHAPES,
        ),
        Example(_TABLE, {"mode": "max", "padding_idx": 0}, "max", _RUNS, _SHAPES),
        *(
            Example(_TABLE, {"mode": mode}, f"{mode} {label}", bags, _SHAPES, warm_only=True)
            for mode in ("sum", "mean", "max")
            for label, bags in {"1-D": _RUNS, "2-D": _ROWS}.items()
        ),
    ],
)
