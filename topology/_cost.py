"""The cost model: how long phases take at one message size, and how finely to slice them.

A step takes its start-up time plus the time of its busiest link, port or NIC. A fold overlaps the next
step's transfer when that step does not need the result. Slicing buys that overlap, and fills pipelines
sooner, at the price of more steps.
"""

from collections.abc import Sequence
from math import ceil, sqrt
from typing import NamedTuple

from ._estimates import MAX_FOLD_BYTES, NETWORK_PIECE_BYTES, NETWORK_START_UP_SHARE
from ._parts import UNITS
from ._profile import Profile
from ._schedule import Pace

_WIDEST_ELEMENT = 16
_SMALLEST_PIECE = 4096  # bytes; stops the slicing where steps are free


class Price(NamedTuple):
    """One phase's predicted time."""

    seconds: float
    start_up: float  # how much of it is latency and host time
    pace: Pace


def price(
    profiles: Sequence[Profile], size: int, nbytes: int, segment_bytes: int | None
) -> tuple[list[Price], int]:
    """Each phase at its best pace, and the number of segments that those paces need."""
    unit = nbytes / (size * UNITS)
    floors = [_fewest_slices(profile, unit, segment_bytes) for profile in profiles]
    prices = [_best(p, unit, floor, segment_bytes is None) for p, floor in zip(profiles, floors, strict=True)]
    segments = _segments(profiles, prices)
    # Chunks hold whole elements, so a slice just under the limit may round to just over it.
    rounded = _WIDEST_ELEMENT * ceil(nbytes / (_WIDEST_ELEMENT * size * segments)) * segments / UNITS
    for index, profile in enumerate(profiles):
        slices = prices[index].pace.slices
        if (profile.steady or profile.load).folded_units * min(rounded, 2 * unit) > slices * MAX_FOLD_BYTES:
            prices[index] = _best(profile, unit, 2 * slices, False)
            segments = _segments(profiles, prices)
    return prices, segments


def _fewest_slices(profile: Profile, unit: float, segment_bytes: int | None) -> int:
    """What the limits on scratch space and on message size demand."""
    load, largest, wanted = profile.steady or profile.load, profile.largest * unit, 0.0
    if segment_bytes:
        wanted = largest / segment_bytes
    elif profile.remote:
        wanted = largest / NETWORK_PIECE_BYTES
        if load.start:
            wanted = min(wanted, NETWORK_START_UP_SHARE * load.wire * unit / load.start)
    return _power_of_two(max(wanted, load.folded_units * unit / MAX_FOLD_BYTES))


def _segments(profiles: Sequence[Profile], prices: Sequence[Price]) -> int:
    finest = (price.pace.slices // profile.grain for profile, price in zip(profiles, prices, strict=True))
    return UNITS * max([1, *finest])


def _power_of_two(at_least: float) -> int:
    return 1 << (ceil(at_least) - 1).bit_length() if at_least > 1 else 1


def _best(profile: Profile, unit: float, floor: int, search: bool) -> Price:
    """Time is about a * slices + b + c / slices, so the powers of two around sqrt(c / a) are tried."""
    load, steady = profile.load, profile.steady
    options = {floor}
    if search and profile.largest * unit >= 2 * _SMALLEST_PIECE:
        if steady:
            a, c = steady.start, load.wire + load.fold - steady.wire - steady.fold
        else:
            a, c = load.start, min(load.wire, load.fold) / profile.levels
        most = profile.largest * unit / _SMALLEST_PIECE
        above = _power_of_two(min(sqrt(max(c, 0) * unit / a), most) if a else most)
        options.update(slices for slices in (2, above // 2, above) if slices > floor)
    if steady is None:
        return min(_level_by_level(profile, unit, slices) for slices in options)
    lags = (1, 2) if load.fold else (1,)
    return min(_pipeline(profile, unit, Pace(slices, lag)) for slices in options for lag in lags)


def _level_by_level(profile: Profile, unit: float, slices: int) -> Price:
    """All of a level's slices go before the next level's first, so a fold has other slices to hide behind."""
    start, extra, wire, fold, _ = profile.load
    exposed = min(wire, fold) / (slices * profile.levels if slices > 1 else 1)
    start_up = slices * start + extra
    return Price(start_up + (max(wire, fold) + exposed) * unit, start_up, Pace(slices, slices))


def _pipeline(profile: Profile, unit: float, pace: Pace) -> Price:
    """The first slice passes all levels, and the rest follow one step apart.

    With a lag of 2, a slice rests for a step at each rank. Its fold is hidden, but filling takes longer.
    """
    load, steady = profile.load, profile.steady or profile.load
    following = pace.slices - 1 + (pace.lag - 1) * (profile.levels - 1)
    each = steady.wire + steady.fold if pace.lag == 1 else max(steady.wire, steady.fold)
    start_up = load.start + load.extra + following * steady.start
    return Price(start_up + (load.wire + load.fold + following * each) * unit / pace.slices, start_up, pace)
