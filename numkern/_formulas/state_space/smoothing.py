"""The smoother, which goes back through the filter's own rotations and so inverts no covariance.

A state is the filter's `mean + z @ root`. Given all the steps, `z` is `z_mean + z_root @ w` for another
standard normal `w`, and at the last step it is standard normal itself. Undoing a measurement brings in a
gathered coordinate that is known to be the surprise. Undoing a move brings in the rows that it used up, which
no later step has seen, so they are still standard normal.
"""

from __future__ import annotations

from numkern._lanes import any_lane
from numkern._lanes.statements import rolled

from ..matrices import View, when
from .model import Model, Verdict
from .rotations import add_rows, replay
from .rows import (
    Space,
    add_combination,
    backwards,
    clear,
    copy,
    copy_entries,
    mirror,
    multiply,
    set_identity,
)
from .tape import Tape


def write_state(mean: View, root: View, spare: View, mean_out: View, cov_out: View) -> None:
    copy_entries(mean, mean_out)
    multiply(spare, root.T, root)
    mirror(spare, cov_out)


def smooth(model: Model, space: Space, tape: Tape, means: View, covs: View) -> Verdict:
    kalman, record = tape.fill(model, space), tape.record
    tape.cut_off(kalman.measurements)
    z_mean, earlier_mean, gathered = space.take("d"), space.take("d"), space.take("d")
    z_root, triangle, root, spare = (space.take("d,d") for _ in range(4))
    seen_later, unseen, rows = space.take("d,d"), space.take("d,d"), space.take("d,d", 2)
    set_identity(triangle)  # `z_root.T`
    for t in backwards(model.steps):
        add_combination(tape.means[t], z_mean, tape.roots[t])
        multiply(root, triangle, tape.roots[t], is_triangle=True)
        write_state(tape.means[t], root, spare, means[t], covs[t])
        with when(t > 0):
            copy_entries(triangle.T, z_root)
            for k in backwards(kalman.measurements.count):
                with when(any_lane(kalman.measurements.is_seen(t, k))):
                    clear(gathered)
                    turns = record.updates.at(t).at(k)
                    replay(turns, tape.surprises[t, k], z_mean, [(gathered, z_root)], undo=True)
            clear(earlier_mean)
            clear(seen_later)
            set_identity(unseen)
            for j in rolled(z_mean.length):
                clear(gathered)
                blocks = (z_root[j], seen_later), (gathered, unseen)
                replay(record.moves.at(t - 1).at(j), z_mean[j], earlier_mean, blocks, undo=True)
            copy(earlier_mean, z_mean)
            copy_entries(seen_later.T, rows)
            copy_entries(unseen.T, rows.rows_from(z_mean.length))
            clear(triangle)
            add_rows(triangle, rows)
    return kalman.verdict
