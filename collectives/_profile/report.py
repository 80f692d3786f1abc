"""The ranks' records side by side, and the units that they are shown in."""

from collections.abc import Sequence
from functools import cached_property

from collectives.topology import _units

from .clocks import Clock
from .records import Record


class Report:
    """`records` has all `size` ranks in order, or this rank alone if the block did not end well."""

    def __init__(self, size: int, records: Sequence[Record], clocks: Sequence[Clock]) -> None:
        self.size, self.records, self.clocks = size, records, clocks

    @property
    def complete(self) -> bool:
        return len(self.records) == self.size

    @cached_property
    def start(self) -> float:
        return min(clock.aligned(each.start) for each, clock in zip(self.records, self.clocks, strict=True))

    @cached_property
    def seconds(self) -> float:
        """From the first rank's entering the block to the last one's leaving it."""
        ends = (clock.aligned(each.end) for each, clock in zip(self.records, self.clocks, strict=True))
        return max(ends) - self.start


def format_seconds(seconds: float) -> str:
    """A difference of two readings may come out a little below zero."""
    return _units.time(round(max(seconds, 0), 8))


def format_rate(nbytes: float, seconds: float) -> str:
    """In GB/s."""
    return _units.figure(nbytes / seconds / 1e9)
