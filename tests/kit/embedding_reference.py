"""Embeddings as explicit linear maps, in long double."""

import numpy as np

from .reference import require_more_digits_than


def wide(x):
    return np.asarray(x).astype(np.float64).astype(np.longdouble)


class Bags:
    """`value[b, c] = sum(shares[b, k, c] * factors[k] * weight[rows[k], c])` over the entries `k`."""

    def __init__(
        self,
        indices,
        weight,
        offsets=None,
        mode="mean",
        per_sample_weights=None,
        padding_idx=None,
        scale_grad_by_freq=False,
    ):
        require_more_digits_than(weight)
        self.rows, self.weight, self.shape = np.ravel(indices).astype(int), wide(weight), np.shape(indices)
        entries = np.arange(self.rows.size)
        starts = entries[:: self.shape[1]] if offsets is None else np.asarray(offsets)
        member = (starts[:, None] <= entries) & (entries < np.append(starts[1:], entries.size)[:, None])
        if padding_idx is not None:
            member &= self.rows != padding_idx % len(weight)
        self.shares = wide(member)[:, :, None] * np.ones(weight.shape[1])
        if mode == "mean":
            self.shares /= np.maximum(member.sum(1), 1)[:, None, None]
        if mode == "max":
            first = np.where(member[:, :, None], self.weight[self.rows], -np.inf).argmax(1)
            self.shares *= entries[:, None] == first[:, None]
        self.factors = wide(
            np.ones(entries.size) if per_sample_weights is None else np.ravel(per_sample_weights)
        )
        self.hits = np.bincount(self.rows)[self.rows] if scale_grad_by_freq else 1

    def forward(self, table, factors):
        return (self.shares * (factors[:, None] * table[self.rows])).sum(1)

    def value(self):
        return self.forward(self.weight, self.factors)

    def jvp(self, v, v_factors=None):
        along_table = self.forward(wide(v), self.factors / self.hits)
        return (
            along_table
            if v_factors is None
            else along_table + self.forward(self.weight, wide(v_factors).ravel())
        )

    def gradients(self, g, table=None, factors=None):
        """By the table and by the factors. With their tangents in their places, this is `hvp`."""
        table = self.weight if table is None else wide(table)
        factors = self.factors if factors is None else wide(factors).ravel()
        per_entry, by_table = (self.shares * wide(g)[:, None]).sum(0), np.zeros_like(self.weight)
        np.add.at(by_table, self.rows, per_entry * (factors / self.hits)[:, None])
        return by_table, (per_entry * table[self.rows]).sum(1).reshape(self.shape)


def lookup(indices, weight, **options):
    """A lookup is a sum over bags of one."""
    return Bags(np.reshape(indices, (-1, 1)), weight, mode="sum", **options)
