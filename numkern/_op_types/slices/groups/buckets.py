"""Groups laid out as dense slices: those of about one length form a bucket, padded to the longest of them.

The dense ops then serve groups as they are, on any device. A bucket's lengths are within a factor of the
square root of 2, so the padding and the time are linear, whatever the sizes are.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from numkern._dispatch.devices import Device
from numkern._ir.rows import PADDING

from ...._ir.typing import Array


class Bucket(NamedTuple):
    slices: int  # one for each group
    length: int
    groups: slice  # its stretch of the groups, in packed order
    entries: slice  # and of the packed entries


class Picks(NamedTuple):
    """For each place along an axis, the place to take it from."""

    packed_entries: Array  # `PADDING` past a group's end
    entries: Any
    packed_groups: Any
    groups: Any
    padding: Array  # the packed places that no entry fills


def _inverse(picks: np.ndarray, size: int) -> np.ndarray:
    inverse = np.empty(size + 1, picks.dtype)  # padding lands in the last
    inverse[picks] = np.arange(len(picks))
    return inverse[:size]


class Buckets:
    def __init__(self, lengths: np.ndarray, order: np.ndarray | None, short: int = 1) -> None:
        """`order` lists the positions by group, and is None for consecutive runs.

        All groups of 1 to `short` entries share a bucket.
        """
        size, starts = int(lengths.sum()), np.cumsum(lengths) - lengths
        index = np.int32 if 2 * size + len(lengths) < 2**31 else np.int64
        classes = np.ceil(2 * np.log2(np.where(lengths, np.maximum(lengths, short), 0.5)) + 2).astype(
            np.uint8
        )
        by_class: np.ndarray = np.argsort(classes, kind="stable").astype(index)
        counts = np.bincount(classes)
        self.each: list[Bucket] = []
        pieces, first_group, first_entry = [np.empty(0, index)], 0, 0
        for count in counts[counts > 0].tolist():
            groups = slice(first_group, first_group := first_group + count)
            own = by_class[groups, None]
            steps = np.arange(length := int(lengths[own].max()))
            places = np.minimum(starts[own] + steps, size - 1)
            places = np.where(steps < lengths[own], places if order is None else order[places], PADDING)
            pieces.append(places.astype(index).ravel())
            self.each.append(
                Bucket(count, length, groups, slice(first_entry, first_entry := first_entry + places.size))
            )
        packed = np.concatenate(pieces)
        padding = np.flatnonzero(packed == PADDING).astype(index)
        self.picks = Picks(
            packed, _inverse(packed, size), by_class, _inverse(by_class, len(lengths)), padding
        )
        # Consecutive runs of one length already lie as a bucket does.
        self.are_in_place = order is None and len(self.each) == 1 and not padding.size
        self._uploaded: dict[Device, Picks] = {}

    def picks_on(self, device: Device) -> Picks:
        if device not in self._uploaded:
            self._uploaded[device] = Picks(*map(device.upload, self.picks))
        return self._uploaded[device]
