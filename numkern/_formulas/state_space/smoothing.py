"""The smoother, which goes back through the filter's own rotations and so inverts no covariance.

On the way forward, the `z` of each step is the filter's companion during the next. It comes out as
`shift + next_z @ link`, plus a part that no later measurement sees, whose root is `unseen`. So the mean and
the root of `z` given all the steps follow from those of `next_z`, and at the last step they are 0 and the
identity.
"""

from __future__ import annotations

from typing import NamedTuple

from numkern._lanes.statements import rolled

from ..matrices import View, when
from .filtering import Companion, Filter, triangularise
from .model import Model, Verdict
from .rows import (
    Space,
    add_combination,
    backwards,
    clear,
    copy,
    copy_entries,
    mirror,
    multiply_by_sparse,
    square,
)


class SmootherTape(NamedTuple):
    """What is kept of each step."""

    means: View
    roots: View
    shifts: View
    links: View
    unseen: View


def _set_identity(rows: View) -> None:
    clear(rows)
    for i in rolled(rows.shape[1]):
        rows[i, i] = 1


def _forward(model: Model, space: Space, tape: SmootherTape) -> Verdict:
    earlier = Companion(space.take("d"), space.take("d,d"), space.take("d,d", 2), space.take("d"))
    kalman = Filter(model, space, earlier)
    for t in kalman.steps():
        for _ in kalman.updates(t):
            pass
        clear(tape.unseen[t])
        triangularise(earlier.rows.rows_before(kalman.row_count.value), tape.unseen[t])
        copy(kalman.mean, tape.means[t])
        copy(kalman.root, tape.roots[t])
        copy(earlier.mean, tape.shifts[t])
        copy(earlier.root, tape.links[t])
        clear(earlier.mean)
        _set_identity(earlier.rows)
    return kalman.verdict


def write_state(mean: View, root: View, spare: View, mean_out: View, cov_out: View) -> None:
    copy_entries(mean, mean_out)
    square(root, spare)
    mirror(spare, cov_out)


def smooth(model: Model, space: Space, tape: SmootherTape, means: View, covs: View) -> Verdict:
    verdict = _forward(model, space, tape)
    z_mean, z_root, rows = space.take("d"), space.take("d,d"), space.take("d,d", 2)
    root, spare, states = space.take("d,d"), space.take("d,d"), z_mean.length
    _set_identity(z_root)
    for t in backwards(model.steps):
        add_combination(tape.means[t], z_mean, tape.roots[t])
        multiply_by_sparse(root, z_root, tape.roots[t], is_triangle=True)
        write_state(tape.means[t], root, spare, means[t], covs[t])
        with when(t > 0):
            add_combination(tape.shifts[t], z_mean, tape.links[t])
            copy(tape.shifts[t], z_mean)
            multiply_by_sparse(rows.rows_before(states), z_root, tape.links[t], is_triangle=True)
            copy(tape.unseen[t], rows.rows_from(states))
            triangularise(rows, z_root)
    return verdict
