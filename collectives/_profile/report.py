"""The ranks' records side by side, and the units that they are shown in."""

from collections.abc import Sequence
from functools import cached_property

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


def spell_bytes(nbytes: float) -> str:
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 4)
    return f"{_three_digits(nbytes / 1024**power)} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def spell_seconds(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{_three_digits(round(max(seconds, 0) * scale, 2))} {unit}"


def spell_rate(nbytes: float, seconds: float) -> str:
    """In GB/s."""
    return _three_digits(nbytes / seconds / 1e9)


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
