"""The one pool of host memory: scratch and pinned blocks are reused, shared ones are accounted for."""

import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_SMALLEST = 1 << 16  # malloc serves less than this without page faults


def sparse_memory(nbytes: int) -> memoryview:
    """For a long buffer of which most is never used. From malloc, many of those would leave the heap spread
    over pages that are never given back."""
    return memoryview(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY))


def _allocate_scratch(nbytes: int) -> Bytes:
    return np.empty(nbytes, np.uint8)


class _Lease:
    """The base of every view of a block. The block goes back when the last view does."""

    _return: "tuple[Pool, str, Bytes] | None" = None  # stays so if the constructor is interrupted

    def __init__(self, pool: "Pool", kind: str, block: Bytes) -> None:
        self._return = pool, kind, block
        self.__array_interface__ = block.__array_interface__

    def __del__(self) -> None:
        if self._return:
            pool, kind, block = self._return
            pool.give_back(kind, block)


class Pool:
    """It has no lock, because a destructor can give a block back at any moment. A block belongs to whoever
    pops it from `_idle`, which is one step."""

    def __init__(self, limit: int) -> None:
        self.limit = limit  # of idle bytes; the longest-idle blocks go first
        self._idle: dict[int, tuple[str, Bytes]] = {}  # by the block's id, oldest first
        self._in_use = dict.fromkeys(("scratch", "shared", "pinned"), 0)
        self._peak = self._hits = self._misses = 0

    def scratch(self, nbytes: int) -> Bytes:
        if nbytes < _SMALLEST:
            return _allocate_scratch(nbytes)
        return self.take(nbytes, "scratch", _allocate_scratch)

    def take(self, nbytes: int, kind: str, allocate: Callable[[int], Bytes]) -> Bytes:
        """Uninitialised bytes, from an idle block of this kind or else from `allocate`."""
        grain = max(1 << max(nbytes.bit_length() - 4, 0), 4096)  # wastes at most an eighth
        size = max(-(-nbytes // grain), 1) * grain
        for its_kind, block in reversed(self._idle.copy().values()):
            if its_kind == kind and len(block) == size and self._idle.pop(id(block), None) is not None:
                self._hits += 1
                break
        else:
            block = allocate(size)
            self._misses += 1
        self._count(kind, size)
        return np.asarray(_Lease(self, kind, block))[:nbytes]

    def give_back(self, kind: str, block: Bytes) -> None:
        self._count(kind, -len(block))
        if len(block) <= self.limit:
            self._idle[id(block)] = kind, block
        self._trim()

    def account(self, owner: object, nbytes: int, kind: str) -> None:
        """Count memory that cannot be reused, for as long as `owner` lives."""
        self._count(kind, nbytes)
        weakref.finalize(owner, self._count, kind, -nbytes)

    def empty(self) -> int:
        freed = self._idle_bytes()
        self._idle.clear()
        return freed

    def stats(self) -> dict[str, Any]:
        in_use, requests = self._in_use.copy(), self._hits + self._misses
        return {
            "in_use": sum(in_use.values()),
            "in_use_by_kind": in_use,
            "idle": self._idle_bytes(),
            "peak": self._peak,
            "limit": self.limit,
            "hits": self._hits,
            "misses": self._misses,
            "hit_rate": self._hits / requests if requests else None,
        }

    def _trim(self) -> None:
        excess = self._idle_bytes() - self.limit
        for key, (_, block) in self._idle.copy().items():
            if excess <= 0:
                return
            self._idle.pop(key, None)
            excess -= len(block)

    def _idle_bytes(self) -> int:
        return sum(len(block) for _, block in self._idle.copy().values())

    def _count(self, kind: str, nbytes: int) -> None:
        self._in_use[kind] += nbytes
        self._peak = max(self._peak, sum(self._in_use.values()))


POOL = Pool(int(os.environ.get("COLLECTIVES_POOL_BYTES", 256 << 20)))


def empty_pool() -> int:
    """Free this process's idle scratch and pinned buffers; returns the bytes freed."""
    return POOL.empty()
