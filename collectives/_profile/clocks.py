"""Puts every rank's clock on rank 0's, by measurement.

No rank leaves a round before all have entered it. So each round bounds the offset between two ranks'
clocks from both sides, and the quickest of many rounds leave a narrow interval.
"""

from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import NamedTuple

_ROUNDS = 16

#: When a rank entered and left each round.
Readings = list[tuple[float, float]]
_Interval = tuple[float, float]


class Clock(NamedTuple):
    """A rank's clock is ahead of rank 0's by `offset` at `origin`, to within `error`."""

    origin: float = 0.0
    offset: float = 0.0
    drift: float = 0.0  # seconds per second
    error: float = 0.0

    def aligned(self, reading: float) -> float:
        return reading - self.offset - self.drift * (reading - self.origin)


def take_readings(all_gather: Callable[[bytes], object]) -> Readings:
    """Collective."""
    readings = []
    for _ in range(_ROUNDS):
        entered = perf_counter()
        all_gather(b"")
        readings.append((entered, perf_counter()))
    return readings


def align(hosts: Sequence[str], before: Sequence[Readings], after: Sequence[Readings]) -> list[Clock]:
    """Each rank's clock, from all ranks' readings at the two ends of a block."""
    clocks = []
    for rank, (first, last) in enumerate(zip(_offsets(hosts, before), _offsets(hosts, after), strict=True)):
        steady = _common([first, last])
        first, last = steady or first, steady or last
        origin, span = before[rank][-1][1], after[rank][0][0] - before[rank][-1][1]
        drift = 0.0 if steady else (sum(last) - sum(first)) / 2 / span
        clocks.append(Clock(origin, sum(first) / 2, drift, max(first[1] - first[0], last[1] - last[0]) / 2))
    return clocks


def _offsets(hosts: Sequence[str], readings: Sequence[Readings]) -> list[_Interval]:
    """A host's ranks read one clock and so pool their bounds, unless the bounds show otherwise."""
    own = [(0.0, 0.0)]
    for theirs in readings[1:]:
        rounds = list(zip(theirs, readings[0], strict=True))
        low = max(entered - left for (entered, _), (_, left) in rounds)
        high = min(left - entered for (_, left), (entered, _) in rounds)
        own.append((min(low, high), max(low, high)))  # drift during the rounds can cross them
    by_host: dict[str, list[_Interval]] = {}
    for host, interval in zip(hosts, own, strict=True):
        by_host.setdefault(host, []).append(interval)
    pooled = {host: _common(intervals) for host, intervals in by_host.items()}
    return [pooled[host] or interval for host, interval in zip(hosts, own, strict=True)]


def _common(intervals: Iterable[_Interval]) -> _Interval | None:
    lows, highs = zip(*intervals, strict=True)
    return (max(lows), min(highs)) if max(lows) <= min(highs) else None
