"""What kernels on rows build on: which entries pick a row, and which entries each segment has."""

from __future__ import annotations

from ..._ir.rows import PADDING, Numbers, RowKernel
from ..._lanes import Mask, select
from ..._lanes.statements import Variable, repeat_while, steps, when
from ..._lanes.values import Word, branch


class OverEntries(RowKernel):
    """With `fault`, indices and offsets are the user's own, which another thread may change at any time.

    Each is then tested after every read, before it goes into an address.
    """

    fault: Numbers | None = None

    def picks(self, row: Word) -> Mask:
        """Whether an entry with this index has a row to read. A bad index has none, and is reported."""
        if not self.fault:
            return ~row.equals(PADDING)
        # Unsigned, so that a negative index is huge.
        self.report(bad := Mask(row.builder, row.builder.icmp_unsigned(">=", row.llvm, self.n.rows.llvm)))
        return ~(bad | row.equals(self.n.padding))

    def report(self, bad: Mask) -> None:
        if self.fault:
            with when(bad, likely=False):
                self.fault.set_integer(self.n.items.like(0), self.n.items.like(1))


class OverSegments(OverEntries):
    starts: Numbers | None = None  # without them, each segment has `n.length` entries
    found: Numbers | None = None  # how many segments there are, if only a kernel knows
    order: Numbers | None = None  # where each entry stood before the sort

    def segment_count(self) -> Word:
        return self.found.integer(self.n.items.like(0)) if self.found else self.n.segments

    def position(self, entry: Word) -> Word:
        return self.order.integer(entry) if self.order else entry

    def span(self, segment: Word) -> tuple[Word, Word]:
        """A segment's first entry, and the one after its last."""
        n, starts = self.n, self.starts
        if not starts:
            return segment * n.length, (segment + 1) * n.length
        first, is_inner = starts.integer(segment), segment + 1 < self.segment_count()
        end = branch(is_inner, lambda: starts.integer(segment + 1), lambda: n.entries)
        if not self.fault:
            return first, end
        self.report(bad := (first < 0) | (end < first) | (end > n.entries) | segment.equals(0) & (first > 0))
        return select(bad, n.entries, first), select(bad, n.entries, end)

    def holding(self, entry: Word) -> Word:
        """The last segment to start at or before `entry`, or -1."""
        if not self.starts:
            return divmod(entry, entry.like(self.n.length))[0]
        low, high = Variable(entry.like(-1)), Variable(self.segment_count())
        for _ in repeat_while(entry.builder, lambda: high.value - low.value > 1):
            middle = (low.value + high.value) >> 1
            is_later = self.starts.integer(middle) > entry
            low.value, high.value = select(is_later, low.value, middle), select(is_later, middle, high.value)
        return low.value

    def count(self, ids: Numbers | None, first: Word, end: Word) -> Word:
        """How many of these entries are not padding."""
        count, padding = Variable(end - first), self.n.padding if self.fault else PADDING
        if ids:
            for entry in steps(first, end):
                count.value -= select(ids.integer(entry).equals(padding), 1, entry.like(0))
        return count.value
