"""DotProducts and SquaredDistances."""

from __future__ import annotations

from .._op_types.lazy.matrix import LazyMatrix
from .._op_types.lazy.tiles import DOT_PRODUCT, SQUARED_DISTANCE


class DotProducts(LazyMatrix):
    """The matrix ``scale * (x @ y.mT) + bias``, which is never stored.

    It may be the first argument of `logsumexp`, `logmeanexp`, `softmax`, `log_softmax`, `entropy_logits`,
    `cross_entropy` and `softmax_matmul`, and either or both of `kl_div_logits`'s, with `axis` one of its last
    two. `linearize` names its parts after the argument, as in ``wrt="input.y"``.

    Parameters
    ----------
    x, y
        Tables of shape ``(..., n, d)`` and ``(..., m, d)``, whose batches broadcast. They are held by
        reference.
    scale, bias
        A number, or one for each row of `y`, of shape ``(m,)`` or ``(..., 1, m)``. A `bias` of ``-inf``
        drops its column.
    skip_diagonal
        Leave out the entries with ``i == j``, as ``where=False`` would.

    Examples
    --------
    >>> import numkern as nk
    >>> logits = nk.DotProducts([[1.0, 2.0]], [[0.0, 0.0], [1.0, -1.0]], bias=[0.0, 1.0])
    >>> nk.softmax(logits, axis=1)
    array([[0.5, 0.5]])
    >>> nk.linearize(nk.cross_entropy, logits, [0], wrt="input.y").vjp()
    array([[-0.5, -1. ],
           [ 0.5,  1. ]])
    """

    __module__ = "numkern"  # which pickles name
    _pairing = DOT_PRODUCT


class SquaredDistances(LazyMatrix):
    """The matrix ``scale * |x[i] - y[j]|**2 + bias``, which is never stored.

    Its parameters and uses are those of `DotProducts`. Entries and gradients stay accurate however far the
    points lie from the origin or from their own mean.

    Examples
    --------
    >>> import numpy as np, numkern as nk
    >>> x, y = np.float32([[512695]]), np.float32([[512698], [0]])
    >>> nk.logsumexp(nk.SquaredDistances(x, y, scale=-1.0), axis=1)
    array([-9.], dtype=float32)
    """

    __module__ = "numkern"
    _pairing = SQUARED_DISTANCE
