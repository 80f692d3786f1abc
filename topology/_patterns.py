"""Patterns: who passes which part to whom, level by level, among members numbered from 0.

Nearly every pattern here *spreads* data: each member gets each part once. Run backwards, with receivers
adding instead of overwriting, it reduces each part to the member that it came from. So all-gather gives
reduce-scatter, and broadcast gives reduce.

A pattern answers two questions without listing every message: what one member does (for a schedule), and
what all the links carry (for the cost model).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from ._parts import Part, join, length

if TYPE_CHECKING:
    from ._links import Ints


class Move(NamedTuple):
    level: int
    source: int
    target: int
    part: Part


class Traffic(NamedTuple):
    """A pattern's moves, as columns."""

    level: Ints
    source: Ints
    target: Ints
    units: Ints
    runs: Ints


class Pattern(Protocol):
    levels: int
    repeats: int  # how many levels each level of `traffic()` stands for
    pipelined: bool  # whether a piece moves on to the next level while later pieces follow it

    def moves(self, member: int) -> Iterator[Move]:
        """The moves to and from one member, in an order that all members share."""

    def traffic(self) -> Traffic: ...


class Stage(NamedTuple):
    """A pattern and the way it is run."""

    pattern: Pattern
    backward: bool = False
    reduce: bool = False


def reducing(pattern: Pattern) -> Stage:
    """The reduction that mirrors a spreading pattern."""
    return Stage(pattern, backward=True, reduce=True)


def _measure(parts: Sequence[Part]) -> tuple[Ints, Ints]:
    return np.array([*map(length, parts)], np.intp), np.array([*map(len, parts)], np.intp)


class Listed:
    """A pattern with few enough moves to list: trees, for the most part."""

    repeats = 1

    def __init__(self, moves: Sequence[Move], pipelined: bool = False) -> None:
        self._moves = [move for move in moves if move.part]
        self.levels = 1 + max((move.level for move in self._moves), default=-1)
        self.pipelined = pipelined

    def moves(self, member: int) -> Iterator[Move]:
        return (move for move in self._moves if member in (move.source, move.target))

    def traffic(self) -> Traffic:
        return self._traffic

    @cached_property
    def _traffic(self) -> Traffic:
        level, source, target = np.array([move[:3] for move in self._moves], np.intp).reshape(-1, 3).T
        return Traffic(level, source, target, *_measure([move.part for move in self._moves]))


class Ring:
    """Each share travels once around `order`; at each level, all shares move one place."""

    pipelined = False

    def __init__(self, order: Sequence[int], shares: Sequence[Part]) -> None:
        self._order, self._shares = order, [shares[member] for member in order]
        self.levels = self.repeats = len(order) - 1

    def moves(self, member: int) -> Iterator[Move]:
        at = self._order.index(member)
        before, after = self._order[at - 1], self._order[(at + 1) % len(self._order)]
        for level in range(self.levels):
            yield Move(level, member, after, self._shares[at - level])
            yield Move(level, before, member, self._shares[at - level - 1])

    def traffic(self) -> Traffic:
        # Every level waits for the largest share, wherever it is.
        source = np.array(self._order, np.intp)
        units, runs = (np.full_like(source, column.max()) for column in _measure(self._shares))
        return Traffic(np.zeros_like(source), source, np.roll(source, -1), units, runs)


class Direct:
    """Each member sends its share straight to all the others, except one that already has everything."""

    levels = repeats = 1
    pipelined = False

    def __init__(self, shares: Sequence[Part], informed: int = -1) -> None:
        self._shares, self._informed = shares, informed

    def moves(self, member: int) -> Iterator[Move]:
        count = len(self._shares)
        for shift in range(1, count):  # each member starts on a different peer
            after, before = (member + shift) % count, (member - shift) % count
            if after != self._informed:
                yield Move(0, member, after, self._shares[member])
            if member != self._informed:
                yield Move(0, before, member, self._shares[before])

    def traffic(self) -> Traffic:
        units, runs = _measure(self._shares)
        members = np.arange(len(units))
        source, target = np.nonzero((members[:, None] != members) & (members != self._informed))
        return Traffic(np.zeros_like(source), source, target, units[source], runs[source])


class Doubling:
    """A binomial tree from every member at once (Bruck's all-gather): what each holds doubles per level."""

    repeats = 1
    pipelined = False

    def __init__(self, shares: Sequence[Part]) -> None:
        self._shares = [*shares, *shares]  # twice over, so that a window may wrap
        self._count = len(shares)
        self.levels = (self._count - 1).bit_length()

    def _width(self, level: int) -> int:
        return min(1 << level, self._count - (1 << level))

    def moves(self, member: int) -> Iterator[Move]:
        for level in range(self.levels):
            for source in (member, (member + (1 << level)) % self._count):
                part = join(self._shares[source : source + self._width(level)])
                yield Move(level, source, (source - (1 << level)) % self._count, part)

    def traffic(self) -> Traffic:
        shares = self._shares
        units, runs = (np.concatenate([[0], column.cumsum()]) for column in _measure(shares))
        touches = [bool(a and b and a[-1][1] == b[0][0]) for a, b in pairwise(shares)]
        joints = np.cumsum([0, *touches])
        level, source = np.divmod(np.arange(self.levels * self._count), self._count)
        end = source + np.array([*map(self._width, range(self.levels))], np.intp)[level]
        messages = runs[end] - runs[source] - (joints[end - 1] - joints[source])
        return Traffic(
            level, source, (source - (1 << level)) % self._count, units[end] - units[source], messages
        )
