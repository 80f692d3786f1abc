"""Collectives on pickled Python objects."""

import marshal
import pickle
from collections.abc import Callable
from io import BytesIO
from itertools import accumulate, pairwise
from typing import Any, Literal, TypeVar, overload

import numpy as np

from collectives._arrays import is_tensor, wrap
from collectives.comm._api.base import (
    UINT8,
    Bytes,
    Communicator,
    UsageError,
    bytes_buffer,
    checked_rank,
    host_scratch,
    is_from_signal_handler,
)
from collectives.comm._api.group import Handle, Pattern, WorkItem, WorkQueue, queue_of

from .recipes import fast_path_of
from .runner import collective

T = TypeVar("T")


def broadcast_object(comm: Communicator, obj: Any, root: int = 0, *, async_op: bool = False) -> Any:
    """The root's `obj` on every rank. The other ranks' `obj` is ignored."""
    queue = queue_of(comm, "broadcast_object")
    if not async_op and queue.is_fast_path_free and type(root) is int:
        mine = _pickled_now(queue, obj) if comm.rank == root else None
        if (data := _broadcast_pickle(comm, mine, root)) is not None:
            return obj if comm.rank == root else pickle.loads(data.data)
    outcome = collective("broadcast_object", async_op, _broadcast_object, comm, obj, root)
    return _then(comm, outcome, lambda data: obj if data is None else pickle.loads(data))


@overload
def all_gather_object(comm: Communicator, obj: T, *, async_op: Literal[False] = False) -> list[T]: ...
@overload
def all_gather_object(comm: Communicator, obj: T, *, async_op: Literal[True]) -> Handle[list[T]]: ...
def all_gather_object(comm: Communicator, obj: Any, *, async_op: bool = False) -> Any:
    """A copy of every rank's `obj`, in rank order."""
    queue = queue_of(comm, "all_gather_object")
    tries_fast_path = not async_op and queue.is_fast_path_free
    if tries_fast_path and (gathered := _all_gather_pickles(comm, _pickled_now(queue, obj))):
        joined, ends = gathered[0].data, pairwise(accumulate(gathered[1], initial=0))
        return [pickle.loads(joined[start:stop]) for start, stop in ends]
    outcome = collective("all_gather_object", async_op, _all_gather_object, comm, obj)
    return _then(comm, outcome, lambda pickles: [pickle.loads(data) for data in pickles])


def _then(comm: Communicator, outcome: Any, unpickle: Callable[[Any], Any]) -> Any:
    """Unpickling comes after the collective, so that one rank's failure in it leaves the others in step."""
    if isinstance(outcome, Handle):
        return Handle(queue_of(comm).submit_watched(lambda: unpickle(outcome.wait())))
    return unpickle(outcome)


class _Pickler(pickle.Pickler):
    has_read_tensors = False

    def reducer_override(self, obj: object) -> Any:
        self.has_read_tensors |= is_tensor(obj)
        return NotImplemented


def _pickled(queue: WorkQueue, obj: object) -> tuple[bytes, bool]:
    """The pickle, and whether it holds tensors that a queued collective may still write."""
    try:
        if queue.idle:
            return pickle.dumps(obj, pickle.HIGHEST_PROTOCOL), False
        pickler = _Pickler(file := BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.dump(obj)
        return file.getvalue(), pickler.has_read_tensors
    except Exception as error:
        raise UsageError(f"obj cannot be pickled: {error}") from error


def _piggyback(queue: WorkQueue, data: bytes) -> bytes:
    """A short pickle itself, or a long one's length."""
    return marshal.dumps(data if len(data) <= queue.inline_bytes else len(data))


def _broadcast_object(comm: Communicator, queue: WorkQueue, obj: Any, root: Any) -> WorkItem:
    root = checked_rank("root", root, comm.size)
    data, may_be_stale = _pickled(queue, obj) if comm.rank == root else (b"", False)

    def run(piggybacks: list[bytes]) -> Any:
        told = marshal.loads(piggybacks[root])
        if isinstance(told, int):
            buffer = bytes_buffer(data) if data else host_scratch(told, UINT8)
            comm.broadcast(buffer, root, None)
            told = buffer.owner
        else:
            queue.counters.took(queue.inline_path)
        item.nbytes = len(told)
        return None if data else told

    item = WorkItem({"the root": root}, run, _piggyback(queue, data))
    item.may_be_stale = may_be_stale
    return item


def _all_gather_object(comm: Communicator, queue: WorkQueue, obj: Any) -> WorkItem:
    data, may_be_stale = _pickled(queue, obj)

    def run(piggybacks: list[bytes]) -> list[Any]:
        told = [marshal.loads(piggyback) for piggyback in piggybacks]
        lengths = [item if isinstance(item, int) else len(item) for item in told]
        item.nbytes = sum(lengths)
        if not any(isinstance(item, int) for item in told):
            queue.counters.took(queue.inline_path)
            return told
        joined = host_scratch(sum(lengths), UINT8)
        comm.all_gather(bytes_buffer(data), joined, lengths, None)
        return [joined.owner[start:stop] for start, stop in pairwise(accumulate(lengths, initial=0))]

    item = WorkItem({}, run, _piggyback(queue, data))
    item.may_be_stale = may_be_stale
    return item


# On the fast path, a pickle is a tensor of bytes.


def _pickled_now(queue: WorkQueue, obj: object) -> Bytes | None:
    """None, which the fast path declines, if `obj` cannot be pickled."""
    try:
        return np.frombuffer(pickle.dumps(obj, pickle.HIGHEST_PROTOCOL), np.uint8)
    except BaseException as error:
        if isinstance(error, Exception) and not is_from_signal_handler(error):
            return None
        queue.fail(error)  # the other ranks are making the call
        raise


def _check_broadcast(comm: Communicator, queue: WorkQueue, x: Any, root: Any) -> WorkItem:
    dtype = wrap(x).dtype if comm.rank == checked_rank("root", root, comm.size) else None
    return WorkItem({"the root": root}, list, pattern=Pattern(dtype, sender=root))


@fast_path_of("broadcast_object", _check_broadcast)
def _broadcast_pickle(comm: Communicator, x: Bytes | None, root: int) -> Bytes | None:
    return None


def _check_all_gather(comm: Communicator, queue: WorkQueue, x: Any) -> WorkItem:
    return WorkItem({}, list, pattern=Pattern(wrap(x).dtype))


@fast_path_of("all_gather_object", _check_all_gather)
def _all_gather_pickles(
    comm: Communicator, x: Bytes | None, return_counts: bool = True
) -> tuple[Bytes, list[int]] | None:
    return None
