"""What a pass back through the filter needs of each step."""

from __future__ import annotations

from typing import NamedTuple

from numkern._lanes import Mask, select

from ..matrices import View
from .filtering import Filter, Record
from .model import Model
from .rotations import Turns
from .rows import Space, copy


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


TAPE_CORES = "(t,m),(t,m),(t,m,d),(t,d),(t,d,d),(t,d,d),(t,d,d),(t,m,d),(t,m,d)"
