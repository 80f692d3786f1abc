"""shard and batches: which rows of a data set are this rank's."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from numbers import Real
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from collectives._operations.runner import collective
from collectives.comm._api.base import Communicator, UsageError, checked_int, even_counts, named
from collectives.comm._api.group import WorkItem, WorkQueue, queue_of

Shares = tuple[float, ...] | None
Rows = NDArray[np.int64]


def shard(comm: Communicator, n: int, *, shares: Sequence[float] | None = None) -> range:
    """This rank's part of `range(n)`, cut as reduce_scatter cuts, or in proportion to `shares`.

    It does not communicate.
    """
    if not hasattr(comm, "rank"):
        queue_of(comm, "shard")  # says what is wrong with it
    try:
        return _part(checked_int("n", n, 0), _checked_shares(shares, comm.size), comm.rank, comm.size)
    except UsageError as error:
        raise named("shard", error) from None


def batches(
    comm: Communicator,
    n: int,
    global_batch_size: int,
    *,
    seed: int | None = None,
    drop_last: bool = False,
    shares: Sequence[float] | None = None,
) -> Sequence[Rows]:
    """Collective: this rank's indices for each step of one pass over `n` items, shuffled if `seed` is given.

    A step's global batch is the same on any number of ranks. Nothing is padded or repeated, so a rank's
    part of a small batch may be empty.
    """
    steps: Batches = collective(
        "batches", False, _batches, comm, n, global_batch_size, seed, drop_last, shares
    )
    return steps


def _batches(
    comm: Communicator, queue: WorkQueue, n: Any, width: Any, seed: Any, drop_last: Any, shares: Any
) -> WorkItem:
    n, width = checked_int("n", n, 0), checked_int("global_batch_size", width, 1)
    seed = None if seed is None else checked_int("seed", seed, 0)
    shares = _checked_shares(shares, comm.size)
    if not isinstance(drop_last, bool | np.bool_):
        raise UsageError(f"drop_last must be True or False, not {drop_last!r}")
    # Unlike Generator's, RandomState's permutation is the same in every version of NumPy.
    order = np.arange(n) if seed is None else np.random.RandomState(np.random.PCG64(seed)).permutation(n)
    whole, rest = divmod(n, width)
    usual, last = (_part(length, shares, comm.rank, comm.size) for length in (min(width, n), rest))
    full = order[: whole * width].reshape(whole, min(width, n))[:, usual.start : usual.stop].copy()
    short = order[whole * width :][last.start : last.stop].copy() if rest and not drop_last else None
    signature = {"n": n, "global_batch_size": width, "the seed": seed, "drop_last": bool(drop_last)}
    return WorkItem(signature | {"the shares": shares}, lambda piggybacks: Batches(full, short))


class Batches(Sequence[Rows]):
    """The rows of `full`, and then `short` if there is one."""

    def __init__(self, full: Rows, short: Rows | None) -> None:
        self._full, self._short = full, short

    def __len__(self) -> int:
        return len(self._full) + (self._short is not None)

    @overload
    def __getitem__(self, index: int) -> Rows: ...
    @overload
    def __getitem__(self, index: slice) -> list[Rows]: ...
    def __getitem__(self, index: int | slice) -> Rows | list[Rows]:
        step = range(len(self))[index]
        if isinstance(step, range):
            return [self[each] for each in step]
        return self._short if step == len(self._full) and self._short is not None else self._full[step]

    def __iter__(self) -> Iterator[Rows]:
        yield from self._full
        if self._short is not None:
            yield self._short

    def __repr__(self) -> str:
        return f"<{len(self)} batches, with {sum(map(len, self))} rows for this rank>"


def _checked_shares(shares: Any, size: int) -> Shares:
    if shares is None:
        return None
    given = shares.tolist() if hasattr(shares, "tolist") else shares
    if not isinstance(given, list | tuple | range) or len(given) != size:
        raise UsageError(f"shares must hold one number for each of the {size} ranks, not {shares!r}")
    if not all(isinstance(share, Real) and 0 <= float(share) < math.inf for share in given) or not any(given):
        raise UsageError(f"shares must be finite, at least 0 and not all 0, not {shares!r}")
    return tuple(map(float, given))


def _part(n: int, shares: Shares, rank: int, size: int) -> range:
    counts = even_counts(n, size) if shares is None else _apportion(n, shares)
    start = sum(counts[:rank])
    return range(start, start + counts[rank])


def _apportion(n: int, shares: Sequence[float]) -> list[int]:
    """Round each exact part down, and give what is left to the largest remainders, low ranks first."""
    total = sum(map(Fraction, shares))
    exact = [n * Fraction(share) / total for share in shares]
    counts = [math.floor(part) for part in exact]
    by_remainder = sorted(range(len(shares)), key=lambda rank: counts[rank] - exact[rank])
    for rank in by_remainder[: n - sum(counts)]:
        counts[rank] += 1
    return counts
