"""From a public call to its communicator's work queue, for built-in communicators and users' own."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper
from itertools import accumulate, pairwise
from typing import Any, NoReturn, TypeVar, cast

import numpy as np

from collectives.comm._base.buffer import Buffer, bytes_buffer, host_scratch
from collectives.comm._base.dtypes import DTYPES, OP_CODES, UINT8
from collectives.comm._base.errors import DistributedError, UsageError
from collectives.comm._base.extension import CORE_CALLS, HAVE_CORE, core
from collectives.comm._group.communicator import Backend
from collectives.comm._group.work_queue import WorkItem, WorkQueue
from collectives.comm.protocol import Communicator

F = TypeVar("F", bound=Callable[..., Any])

_MEMBERS = [name for name in vars(Communicator) if not name.startswith("_")]


class _ForeignControl:
    """The agreement round of a user's own communicator, over its `all_gather`."""

    def __init__(self, comm: Callable[[], Communicator | None]) -> None:
        self._comm = comm
        self.call: str | None = None
        self.calls_made = 0
        self.timeout: Any = ...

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


_foreign: dict[int, WorkQueue] = {}


def queue_of(comm: Communicator, call: str = "collective") -> WorkQueue:
    if isinstance(comm, Backend):
        return comm._queue
    if id(comm) not in _foreign:
        if missing := [name for name in _MEMBERS if not hasattr(comm, name)]:
            if type(comm).__module__.startswith("mpi4py"):
                raise UsageError(
                    f"{call}: wrap the mpi4py communicator in collectives.MPICommunicator(...) first"
                )
            raise UsageError(
                f"{call}: the first argument must be a communicator, such as collectives.init() returns; "
                f"{type(comm).__name__} lacks {', '.join(missing)}"
            )
        try:
            _foreign[id(comm)] = WorkQueue(_ForeignControl(weakref.ref(comm)))
            weakref.finalize(comm, _foreign.pop, id(comm))
        except TypeError:  # a class with __slots__; it then lives as long as the process
            _foreign[id(comm)] = WorkQueue(_ForeignControl(lambda: comm))
    return _foreign[id(comm)]


def collective(
    call: str, async_op: bool, prepare: Callable[..., WorkItem], comm: Communicator, *args: Any
) -> Any:
    """Run the work item that `prepare(comm, queue, *args)` returns, now or in the background."""
    queue = comm._queue if isinstance(comm, Backend) else queue_of(comm, call)
    return (queue.start if async_op else queue.run)(call, prepare, comm, queue, *args)


def meet(call: str, comm: Communicator) -> None:
    """A collective that only checks that every rank has come to it."""
    queue_of(comm, call).run(call, WorkItem, {}, lambda piggybacks: None)


def refuse(call: str, comm: Communicator, error: UsageError) -> NoReturn:
    """Raise `error` here, and a MismatchError that quotes it on the ranks that make the call properly."""
    queue_of(comm, call).run(call, _raise, error)
    raise AssertionError("unreachable")


def refuse_in_background(call: str, comm: Communicator, error: UsageError) -> None:
    """The same for the other ranks, while this one neither waits for them nor raises."""
    with suppress(DistributedError):
        queue_of(comm, call).start(call, _raise, UsageError(str(error)))


def _raise(error: UsageError) -> NoReturn:
    raise error


def with_fast_path(function: F) -> F:
    """Put the C fast path of the same name in front of a public function."""
    function.__module__ = "collectives"
    if not HAVE_CORE:
        return function
    entry = core.FastPathFunction(
        function, function.__name__, CORE_CALLS.index(function.__name__), Backend, OP_CODES
    )
    return cast(F, update_wrapper(entry, function))
