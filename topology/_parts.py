"""Parts of the work vector, before the number of segments is known.

A part is a tuple of runs, each [start, stop) in units. A block is `UNITS` units, which is fine enough to
share a vector almost evenly among any number of hosts or trees.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise

UNITS = 4

Run = tuple[int, int]
Part = tuple[Run, ...]


def block(rank: int) -> Part:
    """A rank's own block."""
    return ((rank * UNITS, (rank + 1) * UNITS),)


def length(part: Part) -> int:
    """How many units a part holds."""
    return sum(stop - start for start, stop in part)


def join(parts: Iterable[Part]) -> Part:
    """The union of disjoint parts, in as few runs as possible."""
    runs: list[Run] = []
    for start, stop in sorted(run for part in parts for run in part):
        if runs and runs[-1][1] == start:
            start = runs.pop()[0]
        runs.append((start, stop))
    return tuple(runs)


def cut(part: Part, count: int, scale: int = 1) -> Sequence[Part]:
    """`count` consecutive, nearly equal shares of a part, with positions multiplied by `scale`."""
    total = length(part) * scale
    runs = ((start * scale, stop * scale) for start, stop in part)
    shares, start, stop = [], 0, 0
    for low, high in pairwise(total * index // count for index in range(count + 1)):
        share, wanted = [], high - low
        while wanted:
            if start == stop:
                start, stop = next(runs)
            taken = min(wanted, stop - start)
            share.append((start, start + taken))
            start, wanted = start + taken, wanted - taken
        shares.append(tuple(share))
    return shares
