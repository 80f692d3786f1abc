"""Schedules: what each rank sends, receives and reduces, step by step.

The work vector is cut into `size` blocks, and each block into `segments` pieces. Chunk c is piece
c % segments of block c // segments. A rank posts all of a step's messages, then waits for them all.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ._links import integer
from ._parts import UNITS, cut
from ._patterns import Pattern, Traffic


class Send(NamedTuple):
    """Send chunks [start, stop) as they were before the step."""

    peer: int
    start: int
    stop: int


class Recv(NamedTuple):
    """Overwrite chunks [start, stop), or with `reduce` fold them with this rank's own, in rank order."""

    peer: int
    start: int
    stop: int
    reduce: bool


class Step(NamedTuple):
    """Messages that are in flight together. Those between one pair match in list order."""

    sends: tuple[Send, ...]
    recvs: tuple[Recv, ...]


class Phase(NamedTuple):
    """Patterns that run side by side, each on its own ranks."""

    groups: Sequence[tuple[Sequence[int], Pattern]]
    backward: bool
    reduce: bool

    @property
    def levels(self) -> int:
        return max(pattern.levels for _, pattern in self.groups)

    @property
    def pipelined(self) -> bool:
        return any(pattern.pipelined for _, pattern in self.groups)

    def traffic(self) -> Traffic:
        """Every move that carries data, between ranks and in the direction it runs."""
        tables = []
        for ranks, pattern in self.groups:
            level, source, target, units, runs = pattern.traffic()
            if self.backward:
                source, target = target, source
            names = np.array(ranks, np.intp)
            tables.append((level, names[source], names[target], units, runs))
        table = Traffic(*(np.concatenate(c) if len(c) > 1 else c[0] for c in zip(*tables, strict=True)))
        return table if table.units.all() else Traffic(*(column[table.units > 0] for column in table))


class Pace(NamedTuple):
    """How a phase is cut in time: each move into `slices` steps, and a level `lag` steps after the last."""

    slices: int
    lag: int


class Schedule:
    """The steps of one collective. It stores only patterns, and builds a rank's steps when asked."""

    def __init__(self, size: int, segments: int, phases: Sequence[tuple[Phase, Pace]]) -> None:
        self.size = size
        self.segments = segments
        self._phases = phases

    def steps(self, rank: int) -> list[Step]:
        """One rank's steps, without those in which it is idle."""
        return list(self.numbered_steps(rank).values())

    def numbered_steps(self, rank: int) -> dict[int, Step]:
        """The same steps by their global number, which a send shares with its receive."""
        rank = integer(rank, "rank", 0, self.size - 1)
        found: dict[int, tuple[list[Send], list[Recv]]] = {}
        first = 0
        for phase, (slices, lag) in self._phases:
            last_level = phase.levels - 1
            for ranks, pattern in phase.groups:
                if rank not in ranks:
                    continue
                for level, source, target, part in pattern.moves(ranks.index(rank)):
                    if phase.backward:
                        level, source, target = last_level - level, target, source
                    pieces = cut(part, slices, self.segments // UNITS) if part else ()
                    for number, runs in enumerate(pieces, first + level * lag):
                        sends, recvs = found.setdefault(number, ([], []))
                        if ranks[source] == rank:
                            sends.extend(Send(ranks[target], *run) for run in runs)
                        else:
                            recvs.extend(Recv(ranks[source], *run, phase.reduce) for run in runs)
            first += last_level * lag + slices
        return {number: Step(tuple(sends), tuple(recvs)) for number, (sends, recvs) in sorted(found.items())}

    def links(self) -> frozenset[tuple[int, int]]:
        """The (source, destination) pairs that carry data."""
        pairs: set[tuple[int, int]] = set()
        for phase, _ in self._phases:
            traffic = phase.traffic()
            pairs.update(zip(traffic.source.tolist(), traffic.target.tolist(), strict=True))
        return frozenset(pairs)

    def __repr__(self) -> str:
        return f"<Schedule: {self.size} blocks of {self.segments} segments>"
