"""What a pass back through the filter needs of each step."""

from __future__ import annotations

from typing import NamedTuple

from numkern._lanes import Mask, any_lane, select
from numkern._lanes.statements import repeat_while, rolled

from ..matrices import Variable, View, Word, when
from .filtering import Filter, Record
from .measurements import Measurements
from .model import Model
from .rotations import Turns
from .rows import Space, copy, stretches


def _latest_only(steps: View, unless: Mask) -> View:
    """A view in which each step overwrites the one before, so that it touches little memory."""
    stride = select(unless, steps.strides[0], 0)
    return View(steps.storage, steps.address, steps.shape, [stride, *steps.strides[1:]])


class Tape(NamedTuple):
    """Each measurement's `Update` and gain, the state after each step, and the step's rotations."""

    surprises: View
    inverses: View
    gains: View
    means: View
    roots: View
    move_cosines: View
    move_sines: View
    update_cosines: View
    update_sines: View

    @property
    def record(self) -> Record:
        return Record(
            Turns(self.move_cosines, self.move_sines), Turns(self.update_cosines, self.update_sines)
        )

    def with_states_only_if(self, needed: Mask) -> Tape:
        return Tape(*self[:3], *(_latest_only(each, unless=needed) for each in self[3:]))

    def fill(self, model: Model, space: Space) -> Filter:
        kalman = Filter(model, space, self.record)
        for t in kalman.steps():
            for update in kalman.updates(t):
                self.surprises[t, update.number], self.inverses[t, update.number] = (
                    update.surprise,
                    update.inverse,
                )
                copy(kalman.gain, self.gains[t, update.number])
            copy(kalman.mean, self.means[t])
            copy(kalman.root, self.roots[t])
        return kalman

    def cut_off(self, measurements: Measurements, g: View | None = None) -> None:
        """Unlink the steps after the last that has a measurement, and a cotangent if there is a `g`.

        They add nothing to the steps before them, but may hold an infinity, which 0 does not cancel.
        """
        t, idle = Variable(self.means.length - 1), Variable(self.means.zero == 0)

        def some_are_idle() -> Mask:
            with when(t.value > -1):
                for k in rolled(measurements.count):
                    seen = measurements.is_seen(t.value, k)
                    idle.value &= ~(seen if g is None else seen & (g[t.value] != 0))
            return (t.value > -1) & any_lane(idle.value)

        def overwrite(steps: View, step: Word, number: float) -> None:
            for index in stretches(view := steps[step]):
                view[index] = select(idle.value, number, view[index])

        for _ in repeat_while(t.value.builder, some_are_idle):
            with when(t.value > 0):
                overwrite(self.move_cosines, t.value - 1, 1)
                overwrite(self.move_sines, t.value - 1, 0)
            if g is not None:  # the smoother still needs their states
                for steps in (*self[:5], *self.record.updates):
                    overwrite(steps, t.value, 0)
            t.value -= 1


TAPE_CORES = "(t,m),(t,m),(t,m,d),(t,d),(t,d,d),(t,d,d),(t,d,d),(t,m,d),(t,m,d)"
