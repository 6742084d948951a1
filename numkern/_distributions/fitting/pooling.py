"""The mean and spread of weighted points, in a form that lets those of separate sets be put together."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._dispatch.devices import transposed
from ..._ir.typing import Array
from ..factors.batches import diagonal, row_sums, wide

# Rescaled points are about 2 to this power. Their squares can be summed, and the least weight times the
# square of one ulp does not underflow.
_SCALED_EXPONENT = 400
_NO_EXPONENT = -4000  # that of 0


class Moments(NamedTuple):
    """Of some weighted points, in float64. All are 0 if the total weight is."""

    total: Array
    centre: Array
    offset: Array  # from there to the mean. Kept apart, it has the digits that the centre's size would cost.
    spread: Array  # the variances, or a covariance of which only the lower triangle counts
    powers: Array | None = None  # if there are any, each coordinate is in units of 2 to its power

    @property
    def is_full(self) -> bool:
        return bool(self.spread.ndim > self.centre.ndim)

    @property
    def variances(self) -> Array:
        return diagonal(self.spread) if self.is_full else self.spread

    def exponents(self, lengths: Array) -> Array:
        """Of lengths in our units, once they are in the user's."""
        return exponents(lengths) if self.powers is None else exponents(lengths) + self.powers

    def in_units(self, powers: Array) -> Moments:
        shift = -powers if self.powers is None else self.powers - powers
        spread = np.ldexp(self.spread, shift[..., None] + shift[..., None, :] if self.is_full else 2 * shift)
        return Moments(self.total, np.ldexp(self.centre, shift), np.ldexp(self.offset, shift), spread, powers)


def exponents(x: Array) -> Array:
    return np.where(x == 0, _NO_EXPONENT, np.frexp(x)[1])


def _shares(weights: Array) -> tuple[Array, Array]:
    total = np.where(weights < 0, np.nan, weights).sum(-1)
    return np.where(weights == 0, 0, weights / total[..., None]), total


def _mean(shares: Array, rows: Array) -> Array:
    return (shares[..., None, :] @ rows)[..., 0, :]


def _square(vectors: Array, full: bool) -> Array:
    return vectors[..., None] * vectors[..., None, :] if full else vectors * vectors


def of_rows(x: Array, weights: Array, full: bool, offsets: Array | None = None) -> Moments:
    """Of the points `x + offsets`, by the device's library and in the precision of `x`."""
    shares, total = _shares(wide(weights))
    shares, roots = shares.astype(x.dtype, copy=False), np.sqrt(shares).astype(x.dtype, copy=False)
    rough = _mean(shares, x)
    gaps = x - rough[..., None, :]
    centre = rough + _mean(shares, gaps)  # now that of a constant coordinate is exact
    gaps -= (centre - rough)[..., None, :]
    if offsets is not None:
        gaps += offsets
    offset = wide(_mean(shares, gaps))
    gaps *= roots[..., None]
    squares = transposed(gaps) @ gaps if full else row_sums(transposed(gaps), transposed(gaps))
    spread = wide(squares) - _square(offset, full)
    return Moments(np.broadcast_to(total, centre.shape[:-1]), wide(centre), offset, spread)


def of_sums(centre: Array, first: Array, second: Array, total: Array) -> Moments:
    """From the weighted sums of the gaps from `centre`, and of their squares or outer products."""
    full, divisor = second.ndim > first.ndim, np.where(total == 0, 1, total)[..., None]
    offset, squares = first / divisor, second / (divisor[..., None] if full else divisor)
    return Moments(total, centre, offset, squares - _square(offset, full))


def of_any_rows(x: Array, weights: Array, full: bool) -> Moments:
    """The slow way, in which a weight of 0 drops NaN and no square leaves the range."""
    x = np.where(wide(weights)[..., None] == 0, 0, wide(x))
    powers = exponents(abs(x).max(-2) if x.shape[-2] else x.sum(-2)) - _SCALED_EXPONENT
    return of_rows(np.ldexp(x, -powers[..., None, :]), weights, full)._replace(powers=powers)


def pooled(parts: Moments) -> Moments:
    """Along the last axis of their batch. The spread is that within the parts plus that between them."""
    if parts.total.shape[-1] == 1:
        batch = parts.total.shape[:-1]
        return Moments(*(wide(each).reshape(batch + each.shape[len(batch) + 1 :]) for each in parts[:4]))
    between = of_rows(wide(parts.centre), parts.total, parts.is_full, wide(parts.offset))
    subscripts = "...n,...nij->...ij" if parts.is_full else "...n,...nj->...j"
    within = np.einsum(subscripts, _shares(wide(parts.total))[0], wide(parts.spread))
    return between._replace(spread=between.spread + within)


def merged(first: Moments, second: Moments) -> Moments:
    """`pooled` for two parts in the same units, without a copy of their spreads side by side."""
    total, full = first.total + second.total, first.is_full
    shares = [np.where(total == 0, 0, part.total / total)[..., None] for part in (first, second)]
    heavier = np.where(shares[0] >= shares[1], first.centre, second.centre)
    gaps = [(part.centre - heavier) + part.offset for part in (first, second)]
    offset = shares[0] * gaps[0] + shares[1] * gaps[1]
    spread = _square(np.sqrt(shares[0] * shares[1]) * (gaps[1] - gaps[0]), full)
    for share, part in zip(shares, (first, second), strict=True):
        spread += (share[..., None] if full else share) * part.spread
    centre = heavier + offset
    return Moments(total, centre, (heavier - centre) + offset, spread, first.powers)


def merged_in_range(first: Moments, second: Moments) -> Moments:
    """For parts in any units, however far apart they are."""
    sizes = (
        part.exponents(np.maximum(abs(part.centre), np.sqrt(abs(part.variances)))) for part in (first, second)
    )
    powers = np.maximum(*sizes) - _SCALED_EXPONENT
    return merged(first.in_units(powers), second.in_units(powers))
