"""The one pool of host memory: scratch and pinned blocks are reused, shared ones are accounted for."""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_SMALLEST = 1 << 16  # malloc serves less than this without page faults


def _allocate_scratch(nbytes: int) -> Bytes:
    return np.empty(nbytes, np.uint8)


class _Lease:
    """The base of every view of a block. The block goes back when the last view does."""

    def __init__(self, pool: "Pool", kind: str, block: Bytes) -> None:
        self._return = pool, kind, block
        self.__array_interface__ = block.__array_interface__

    def __del__(self) -> None:
        pool, kind, block = self._return
        pool.give_back(kind, block)


class Pool:
    def __init__(self, limit: int) -> None:
        self.limit = limit  # of idle bytes; the longest-idle blocks go first
        self._lock = threading.RLock()
        self._idle: list[tuple[str, Bytes]] = []
        self._in_use: Counter[str] = Counter()
        self._peak = self._hits = self._misses = 0

    def scratch(self, nbytes: int) -> Bytes:
        if nbytes < _SMALLEST:
            return _allocate_scratch(nbytes)
        return self.take(nbytes, "scratch", _allocate_scratch)

    def take(self, nbytes: int, kind: str, allocate: Callable[[int], Bytes]) -> Bytes:
        """Uninitialised bytes, from an idle block of this kind or else from `allocate`."""
        grain = max(1 << max(nbytes.bit_length() - 4, 0), 4096)  # wastes at most an eighth
        size = max(-(-nbytes // grain), 1) * grain
        with self._lock:
            fits = [i for i, (its, block) in enumerate(self._idle) if its == kind and len(block) == size]
            block = self._idle.pop(fits[-1])[1] if fits else allocate(size)
            self._hits += bool(fits)
            self._misses += not fits
            self._count(kind, size)
        return np.asarray(_Lease(self, kind, block))[:nbytes]

    def give_back(self, kind: str, block: Bytes) -> None:
        with self._lock:
            self._count(kind, -len(block))
            if len(block) <= self.limit:
                self._idle.append((kind, block))
            while self._idle_bytes() > self.limit:
                del self._idle[0]

    def account(self, owner: object, nbytes: int, kind: str) -> None:
        """Count memory that cannot be reused, for as long as `owner` lives."""
        self._count(kind, nbytes)
        weakref.finalize(owner, self._count, kind, -nbytes)

    def empty(self) -> int:
        with self._lock:
            freed = self._idle_bytes()
            self._idle.clear()
        return freed

    def stats(self) -> dict[str, Any]:
        with self._lock:
            requests = self._hits + self._misses
            return {
                "in_use": self._in_use.total(),
                "in_use_by_kind": {kind: self._in_use[kind] for kind in ("scratch", "shared", "pinned")},
                "idle": self._idle_bytes(),
                "peak": self._peak,
                "limit": self.limit,
                "hits": self._hits,
                "misses": self._misses,
                "hit_rate": self._hits / requests if requests else None,
            }

    def _idle_bytes(self) -> int:
        return sum(len(block) for _, block in self._idle)

    def _count(self, kind: str, nbytes: int) -> None:
        with self._lock:
            self._in_use[kind] += nbytes
            self._peak = max(self._peak, self._in_use.total())


POOL = Pool(int(os.environ.get("COLLECTIVES_POOL_BYTES", 256 << 20)))


def empty_pool() -> int:
    """Free this process's idle scratch and pinned buffers; returns the bytes freed."""
    return POOL.empty()
