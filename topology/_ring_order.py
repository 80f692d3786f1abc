"""The order of a ring whose slowest link is as fast as possible."""

from __future__ import annotations

from math import fsum
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from ._links import Bools, Floats

EXACT_UP_TO = 13
_MOST_FLOORS = 256  # bandwidths that the heuristic bisects over
_MOST_ROTATIONS = 400  # per attempt


def ring_order(bandwidth: Floats) -> list[int] | None:
    """A cycle through all members, or None if none was found. The diagonal must be 0."""
    count = len(bandwidth)
    plain = list(range(count))
    if count < 3 or _slowest(bandwidth, plain) == bandwidth.max():
        return plain
    return _exact(bandwidth) if count <= EXACT_UP_TO else _heuristic(bandwidth)


def _slowest(bandwidth: Floats, order: list[int]) -> float:
    return float(bandwidth[order, np.roll(order, -1)].min())


def _exact(bandwidth: Floats) -> list[int] | None:
    """Find the best slowest link, then among rings that reach it the one with least total transfer time."""
    with np.errstate(divide="ignore"):
        slowness = 1 / bandwidth
    worst, _ = _held_karp(slowness, np.maximum)
    if worst == np.inf:
        return None
    return _held_karp(np.where(slowness <= worst, slowness, np.inf), np.add)[1]


def _held_karp(cost: Floats, combine: np.ufunc) -> tuple[float, list[int]]:
    """The cheapest cycle. `best[s, m]` prices paths from member 0 through the set s that end at m + 1."""
    others = len(cost) - 1
    sets = np.arange(1 << others)
    sizes = np.bitwise_count(sets)
    best = np.full((len(sets), others), np.inf)
    previous = np.zeros(best.shape, np.intp)
    best[1 << np.arange(others), np.arange(others)] = cost[0, 1:]
    for size in range(2, others + 1):
        layer = sets[sizes == size]
        for end in range(others):
            ending = layer[layer >> end & 1 == 1]
            options = combine(best[ending ^ 1 << end], cost[1:, end + 1])
            best[ending, end], previous[ending, end] = options.min(axis=1), options.argmin(axis=1)
    closed = combine(best[-1], cost[1:, 0])
    left, end, backwards = len(sets) - 1, int(closed.argmin()), []
    for _ in range(others):
        backwards.append(end + 1)
        left, end = left ^ 1 << end, int(previous[left, end])
    return float(closed.min()), [0, *reversed(backwards)]


def _heuristic(bandwidth: Floats) -> list[int] | None:
    """Bisect on a floor for bandwidth, looking each time for any cycle over the links that reach it."""
    plain = list(range(len(bandwidth)))
    reached = _slowest(bandwidth, plain)
    best = plain if reached else None
    ceiling = min(bandwidth.max(axis=0).min(), bandwidth.max(axis=1).min())
    floors = np.unique(bandwidth[(bandwidth > reached) & (bandwidth <= ceiling)])
    if len(floors) > _MOST_FLOORS:
        floors = floors[np.arange(_MOST_FLOORS) * (len(floors) - 1) // (_MOST_FLOORS - 1)]
    low, high = 0, len(floors)
    while low < high:
        middle = (low + high) // 2
        order = _any_cycle(bandwidth >= floors[middle], bandwidth)
        if order is None:
            high = middle
        else:
            best, low = order, int(np.searchsorted(floors, _slowest(bandwidth, order), "right"))
    if best is plain:  # its slowest link cannot be avoided, but another order may need fewer such links
        other = _any_cycle(bandwidth >= reached, bandwidth) or plain
        return min(plain, other, key=lambda order: fsum((1 / bandwidth[order, np.roll(order, -1)]).tolist()))
    return best


def _any_cycle(linked: Bools, bandwidth: Floats) -> list[int] | None:
    """Extend a path to the member with fewest ways on; when stuck, turn its tail round (Pósa's rotation)."""
    count = len(linked)
    if ((linked | linked.T).sum(axis=1) < 2).any():
        return None
    into = np.ascontiguousarray(linked.T)
    ways, free = linked.sum(axis=1), np.ones(count, bool)
    path, used, rotations, noise = np.zeros(count, np.intp), 0, 0, 1
    options = np.array([ways.argmin()])
    while used < count or not linked[path[-1], path[0]]:
        if len(options):
            options = options[ways[options] == ways[options].min()]
            member = options[bandwidth[path[used - 1], options].argmax()]
            path[used], free[member], used = member, False, used + 1
            ways -= into[member]
        else:
            one_way = np.flatnonzero(~linked[path[1:used], path[: used - 1]])
            start = int(one_way[-1]) if len(one_way) else 0  # only two-way links may be turned round
            pivots = start + np.flatnonzero(into[path[used - 1], path[start : max(used - 2, 0)]])
            rotations += 1
            if not len(pivots) or rotations > _MOST_ROTATIONS:
                return None
            ends = path[pivots + 1]
            useful = ways[ends] > 0 if used < count else into[path[0], ends]
            pivots = pivots[useful] if useful.any() else pivots
            noise = noise * 48271 % 0x7FFFFFFF  # the same choices on every rank and NumPy version
            tail = path[pivots[noise % len(pivots)] + 1 : used]
            tail[:] = tail[::-1].copy()
        options = np.flatnonzero(linked[path[used - 1]] & free)
    return [int(member) for member in np.roll(path, -int(path.argmin()))]
