"""Gives a user's own `Communicator` a work queue, as the built-in ones have."""

import weakref
from collections.abc import Callable
from itertools import accumulate, pairwise

import numpy as np

from collectives.comm._base.buffer import Buffer, bytes_buffer, host_scratch
from collectives.comm._base.counters import Counters
from collectives.comm._base.dtypes import DTYPES, UINT8
from collectives.comm._base.errors import UsageError, in_call
from collectives.comm._runtime.progress import ProgressEngine
from collectives.comm.protocol import Communicator, Timeout

from .communicator import Backend
from .work_queue import WorkQueue

_MEMBERS = [name for name in vars(Communicator) if not name.startswith("_")]


class _ForeignControl:
    """The agreement round of a user's own communicator, over its `all_gather`."""

    def __init__(self, rank: int, comm: Callable[[], Communicator | None]) -> None:
        self.rank, self._comm = rank, comm
        self.progress = ProgressEngine()  # it has nothing to poll, and only its lock is used
        self.call: str | None = None
        self.calls_made = 0
        self.timeout: Timeout = ...

    def all_gather(self, blob: bytes) -> list[bytes]:
        comm, int64 = self._comm(), DTYPES["int64"]
        assert comm is not None
        if self.timeout is not ...:
            comm.barrier(self.timeout)
        lengths = host_scratch(comm.size, int64)
        comm.all_gather(Buffer(np.array([len(blob)], np.int64), int64), lengths, [1] * comm.size, None)
        counts = lengths.owner.tolist()
        joined = host_scratch(sum(counts), UINT8)
        comm.all_gather(bytes_buffer(blob), joined, counts, None)
        return [joined.owner[start:stop].tobytes() for start, stop in pairwise(accumulate(counts, initial=0))]

    def describe(self) -> str:
        return f"{self.call} (collective #{self.calls_made + 1})"

    def check(self, call: str) -> None:
        """Whether it is usable is the communicator's own business."""

    def fail(self, error: BaseException) -> None:
        """So is what a failure does to it."""


_queues: dict[int, WorkQueue] = {}


def queue_of(comm: Communicator, call: str = "collective") -> WorkQueue:
    """The work queue of any communicator."""
    if isinstance(comm, Backend):
        return comm._group.queue
    if id(comm) not in _queues:
        _check_members(comm, call)
        try:
            control = _ForeignControl(comm.rank, weakref.ref(comm))
            weakref.finalize(comm, _queues.pop, id(comm))
        except TypeError:  # a class with __slots__; it then lives as long as the process
            control = _ForeignControl(comm.rank, lambda: comm)
        _queues[id(comm)] = WorkQueue(control, Counters())
    return _queues[id(comm)]


def _check_members(comm: object, call: str) -> None:
    if missing := [name for name in _MEMBERS if not hasattr(comm, name)]:
        if type(comm).__module__.startswith("mpi4py"):
            problem = "wrap the mpi4py communicator in collectives.MPICommunicator(...) first"
        else:
            problem = (
                "the first argument must be a communicator, such as collectives.init() returns; "
                f"{type(comm).__name__} lacks {', '.join(missing)}"
            )
        raise in_call(call, UsageError(problem))
