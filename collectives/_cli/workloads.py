"""Inputs for every operation, and the results that they must give.

Values are whole numbers that vary with the position and the rank, and small enough that every partial
result is exact in the dtype. So any order of combining gives the same answer, and no tolerance hides a fault.
"""

from collections.abc import Callable
from functools import cached_property, reduce
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from collectives.comm._api.base import DType

Array = NDArray[Any]

_PERIOD = 10007  # of the values. It is prime, so a misplaced block or piece does not land on its own copy.
_LARGEST = 1000
_MOST_DOUBLINGS = 6
_COMBINE = {"sum": np.add, "mean": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


class Workload(NamedTuple):
    """`bus_factor(ranks)` turns algorithm bandwidth into bus bandwidth, as in nccl-tests."""

    bus_factor: Callable[[int], float]
    reduces: bool = False
    rooted: bool = False
    in_shares: bool = False  # the vector is cut into one equal share for each rank
    in_place: bool = False


WORKLOADS = {
    "all_reduce": Workload(lambda n: 2 * (n - 1) / n, reduces=True, in_place=True),
    "broadcast": Workload(lambda n: 1, rooted=True, in_place=True),
    "reduce_scatter": Workload(lambda n: (n - 1) / n, reduces=True, in_shares=True),
    "all_gather": Workload(lambda n: (n - 1) / n, in_shares=True),
    "all_to_all": Workload(lambda n: (n - 1) / n, in_shares=True),
    "reduce": Workload(lambda n: 1, reduces=True, rooted=True),
    "gather": Workload(lambda n: (n - 1) / n, rooted=True, in_shares=True),
    "scatter": Workload(lambda n: (n - 1) / n, rooted=True, in_shares=True),
    "send_recv": Workload(lambda n: 1),
    "barrier": Workload(lambda n: 0),
}


class Case:
    """One operation, as one rank sees it. `count` is always the length of the full vector."""

    def __init__(
        self, operation: str, dtype: DType, rank: int, size: int, op: str | None = None, root: int = 0
    ) -> None:
        self.operation, self.dtype, self.rank, self.size = operation, dtype, rank, size
        self.op, self.root = op, root
        self.workload = WORKLOADS[operation]
        self.dest, self.source = (rank + 1) % size, (rank - 1) % size

    def count(self, nbytes: int) -> int:
        """The most elements that fit, but at least one, or one for each rank."""
        unit = self.size if self.workload.in_shares else 1
        return 0 if self.operation == "barrier" else max(nbytes // self.dtype.itemsize // unit, 1) * unit

    def input(self, count: int) -> Array:
        gathers = self.operation in ("all_gather", "gather")
        return _stretch(self._values(self.rank), 0, count // self.size if gathers else count)

    def expected(self, count: int) -> Array:
        """Empty on a rank that gets no result."""
        operation, share = self.operation, count // self.size
        mine = (self.rank * share, share)
        if operation in ("reduce", "gather") and self.rank != self.root:
            return np.empty(0, self.dtype.numpy)
        if self.workload.reduces:
            return _stretch(self._reduced, *(mine if self.workload.in_shares else (0, count)))
        if operation in ("all_gather", "gather", "all_to_all"):
            start = mine[0] if operation == "all_to_all" else 0
            return np.concatenate([_stretch(self._values(rank), start, share) for rank in range(self.size)])
        sender = self.source if operation == "send_recv" else self.root
        return _stretch(self._values(sender), *(mine if operation == "scatter" else (0, count)))

    def wrong(self, got: Array | None, expected: Array) -> int:
        """How many elements of the result are not as expected."""
        got = expected[:0] if got is None else got
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            return max(got.size, expected.size)
        if self.op == "mean" and not self.dtype.narrow:  # dividing, or multiplying by 1 / size
            return int(np.count_nonzero(~np.isclose(got, expected, 2 * np.finfo(got.dtype).eps, 0)))
        return int(np.count_nonzero(got != expected))

    @cached_property
    def _reduced(self) -> Array:
        assert self.op
        wide = np.dtype(np.complex128 if self.dtype.kind == "complex" else np.float64)
        total = reduce(_COMBINE[self.op], (self._values(rank).astype(wide) for rank in range(self.size)))
        result: Array = (total / self.size if self.op == "mean" else total).astype(self.dtype.numpy)
        return result

    def _values(self, rank: int) -> Array:
        """One period of a rank's input."""
        dtype, op, rng = self.dtype, self.op, np.random.default_rng(rank)
        if dtype.kind == "bool":  # rare enough that one rank often decides the result
            return (rng.random(_PERIOD) < (1 / (self.size + 1) if op else 0.5)) ^ (op == "min")
        exact = _largest_exact(dtype)
        turn = (np.arange(_PERIOD) + rank) % self.size  # where only some ranks can add or double, they rotate

        def draw() -> Array:
            if op == "prod":
                sizes = np.where(turn < _MOST_DOUBLINGS, rng.integers(1, 3, _PERIOD), 1)
            else:
                adders = min(self.size, exact) if op in ("sum", "mean") else 1
                sizes = rng.integers(1, min(exact // adders, _LARGEST), _PERIOD, endpoint=True)
                sizes *= turn < (adders if op in ("sum", "mean") else self.size)
            return sizes if dtype.numpy.kind == "u" else sizes * rng.choice((-1, 1), _PERIOD)

        values = draw()
        if dtype.kind == "complex":
            values = values * rng.choice((1, 1j), _PERIOD) if op == "prod" else values + 1j * draw()
        return values.astype(dtype.numpy)


def _largest_exact(dtype: DType) -> int:
    """The dtype holds every whole number up to this one."""
    if dtype.kind == "int":
        return int(np.iinfo(dtype.numpy).max)
    return 2 << int(ml_dtypes.finfo(dtype.numpy).nmant)  # type: ignore[no-untyped-call]


def _stretch(period: Array, start: int, count: int) -> Array:
    """Elements [start, start + count) of the period repeated without end."""
    return np.tile(np.roll(period, -start)[:count], -(-count // _PERIOD))[:count]


def spoiled(expected: Array) -> Array:
    """An output buffer in which every element is wrong, until the operation writes it."""
    return np.asarray(expected == 0, expected.dtype)
