"""Grid and exchange_halos."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from collectives.comm._api.base import Communicator, UsageError, checked_int, named
from collectives.comm._api.group import WorkItem, WorkQueue

from .halos import Halos
from .peers import NO_RANK, Peer
from .rows import Shape, checked_axis, with_length
from .runner import collective

_MOST_AXES = 8


class Grid:
    """Collective: the ranks of `comm` in a grid, in row-major order.

    Each -1 in `shape` is chosen to make the grid as square as it can be. Along a `periodic` axis, the last
    rank is the first one's neighbour. That may be one flag, or one for each axis.
    """

    shape: tuple[int, ...]
    periodic: tuple[bool, ...]

    def __init__(
        self, comm: Communicator, shape: int | Sequence[int], periodic: bool | Sequence[bool] = False
    ) -> None:
        self.comm = comm
        self.shape, self.periodic = collective("Grid", False, _agree_on_grid, comm, shape, periodic)
        self.coords: tuple[int, ...] = tuple(map(int, np.unravel_index(comm.rank, self.shape)))
        self._halos = Halos(_split(comm, 0), len(self.shape), self._neighbour)
        self._lines = [
            _split(comm, self._rank_at(with_length(self.coords, axis, 0))) for axis in range(len(self.shape))
        ]

    def shift(self, axis: int, by: int = 1) -> tuple[Peer, Peer]:
        """The (source, dest) of data that moves `by` steps along `axis`. Past an open edge is `NO_RANK`."""
        axis = self._checked_axis("Grid.shift", axis)
        try:
            by = checked_int("by", by)
        except UsageError as error:
            raise named("Grid.shift", error) from None
        still = (0,) * len(self.shape)
        return self._neighbour(with_length(still, axis, -by)), self._neighbour(with_length(still, axis, by))

    def along(self, axis: int) -> Communicator:
        """The communicator of this rank's line along `axis`, in which its rank is `coords[axis]`."""
        return self._lines[self._checked_axis("Grid.along", axis)]

    def _neighbour(self, steps: Sequence[int]) -> Peer:
        coords = []
        for at, step, length, wraps in zip(self.coords, steps, self.shape, self.periodic, strict=True):
            if not (wraps or 0 <= at + step < length):
                return NO_RANK
            coords.append((at + step) % length)
        return self._rank_at(coords)

    def _rank_at(self, coords: Sequence[int]) -> int:
        return int(np.ravel_multi_index(tuple(coords), self.shape))

    def _checked_axis(self, call: str, axis: Any) -> int:
        try:
            return checked_axis("axis", axis, len(self.shape))
        except UsageError as error:
            raise named(call, error) from None

    def __repr__(self) -> str:
        return f"<Grid: rank {self.comm.rank} at {self.coords} of {self.shape}, periodic {self.periodic}>"


def exchange_halos(grid: Grid, x: Any, width: int = 1, *, async_op: bool = False) -> Any:
    """Fill the outer `width` cells of `x`'s first axes from the grid's neighbours, and return `x`.

    Corners are filled too. Cells beyond an open edge stay as they are. Until a handle has been waited for,
    leave the halos alone, and do not write to the `width` cells next to them.
    """
    if not isinstance(grid, Grid):
        raise UsageError(f"exchange_halos: the first argument must be a Grid, not {type(grid).__name__}")
    return grid._halos.exchange(x, width, async_op)


def _split(comm: Communicator, color: int) -> Communicator:
    part = comm.split(color, comm.rank)
    assert part is not None
    return part


def _agree_on_grid(comm: Communicator, queue: WorkQueue, shape: Any, periodic: Any) -> WorkItem:
    lengths = _checked_shape(shape, comm.size)
    flags = tuple(periodic) if np.iterable(periodic) else (periodic,) * len(lengths)
    if len(flags) != len(lengths) or not all(flag in (False, True) for flag in flags):
        raise UsageError(f"periodic must be True, False or one of them for each axis, not {periodic!r}")
    flags = tuple(map(bool, flags))
    return WorkItem({"the grid's shape": lengths, "the periodic axes": flags}, lambda _: (lengths, flags))


def _checked_shape(shape: Any, size: int) -> Shape:
    lengths = [checked_int("each length", n, -1) for n in (shape if np.iterable(shape) else [shape])]
    if not 1 <= len(lengths) <= _MOST_AXES:
        raise UsageError(f"a grid has 1 to {_MOST_AXES} axes, not {len(lengths)}")
    given = prod(length for length in lengths if length != -1)
    if not given or size % given or (given != size and -1 not in lengths):
        raise UsageError(f"{size} ranks cannot form a grid of the shape {tuple(lengths)}")
    chosen = iter(min(_factorings(size // given, lengths.count(-1), size)))
    return tuple(next(chosen) if length == -1 else length for length in lengths)


def _factorings(number: int, factors: int, largest: int) -> Iterator[Shape]:
    """The ways to write `number` as a product of that many factors, with the larger ones first."""
    if not factors and number == 1:
        yield ()
    for first in range(1, min(number, largest) + 1 if factors else 0):
        if number % first == 0:
            yield from ((first, *rest) for rest in _factorings(number // first, factors - 1, first))
