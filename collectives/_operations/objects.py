"""Collectives on pickled Python objects."""

import marshal
import pickle
from collections.abc import Callable, Sequence
from io import BytesIO
from typing import Any, Literal, TypeVar, overload

from collectives._arrays import is_tensor
from collectives.comm._api.base import (
    UINT8,
    Bytes,
    Communicator,
    DType,
    UsageError,
    bytes_buffer,
    checked_rank,
    host_scratch,
    is_from_signal_handler,
)
from collectives.comm._api.group import Handle, Pattern, WorkItem, WorkQueue, move, only, queue_of

from . import pickling
from .recipes import DECLINED, Check, fast_path_of
from .runner import collective

T = TypeVar("T")


def broadcast_object(comm: Communicator, obj: Any, root: int = 0, *, async_op: bool = False) -> Any:
    """The root's `obj` on every rank. The other ranks' `obj` is ignored."""
    queue = queue_of(comm, "broadcast_object")
    if not async_op and queue.is_fast_path_free and type(root) is int:
        mine = _pickled_now(queue, obj) if comm.rank == root else None
        if (data := _broadcast_pickle(comm, mine, root)) is not DECLINED:
            return obj if comm.rank == root else pickling.loads(queue, data, root)
    outcome = collective("broadcast_object", async_op, _broadcast_object, comm, obj, root)
    return _then(comm, outcome, lambda data: obj if data is None else pickling.loads(queue, data, root))


@overload
def all_gather_object(comm: Communicator, obj: T, *, async_op: Literal[False] = False) -> list[T]: ...
@overload
def all_gather_object(comm: Communicator, obj: T, *, async_op: Literal[True]) -> Handle[list[T]]: ...
def all_gather_object(comm: Communicator, obj: Any, *, async_op: bool = False) -> Any:
    """A copy of every rank's `obj`, in rank order."""
    queue = queue_of(comm, "all_gather_object")
    tries_fast_path = not async_op and queue.is_fast_path_free
    if tries_fast_path and (gathered := _all_gather_pickles(comm, _pickled_now(queue, obj))) is not DECLINED:
        return pickling.loads_each(queue, *gathered)
    outcome = collective("all_gather_object", async_op, _all_gather_object, comm, obj)
    return _then(comm, outcome, lambda gathered: pickling.loads_each(queue, *gathered))


def gather_object(comm: Communicator, obj: Any, root: int = 0, *, async_op: bool = False) -> Any:
    """A copy of every rank's `obj`, in rank order, on `root`; None on the other ranks."""
    queue = queue_of(comm, "gather_object")
    if not async_op and queue.is_fast_path_free:
        gathered = _gather_pickles(comm, _pickled_now(queue, obj), root)
        if gathered is not DECLINED:
            return pickling.loads_each(queue, *gathered) if comm.rank == root else None
    outcome = collective("gather_object", async_op, _gather_object, comm, obj, root)
    return _then(comm, outcome, lambda gathered: gathered and pickling.loads_each(queue, *gathered))


def scatter_object(comm: Communicator, objs: Any, root: int = 0, *, async_op: bool = False) -> Any:
    """A copy of `objs[rank]`, from the root's sequence of one item for each rank. Only the root's is read."""
    queue = queue_of(comm, "scatter_object")
    if not async_op and queue.is_fast_path_free and type(root) is int:
        joined, lengths = _items_pickled_now(queue, objs, comm.size) if comm.rank == root else (None, None)
        if (data := _scatter_pickles(comm, joined, lengths, root)) is not DECLINED:
            return pickling.loads(queue, data, root)
    outcome = collective("scatter_object", async_op, _scatter_object, comm, objs, root)
    return _then(comm, outcome, lambda data: pickling.loads(queue, data, root))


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


def _pickled(queue: WorkQueue, obj: object, name: str = "obj") -> tuple[bytes, bool]:
    """The pickle, and whether it holds tensors that a queued collective may still write."""
    try:
        if queue.idle:
            return pickle.dumps(obj, pickle.HIGHEST_PROTOCOL), False
        pickler = _Pickler(file := BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.dump(obj)
        return file.getvalue(), pickler.has_read_tensors
    except Exception as error:
        raise pickling.cannot_pickle(name, error) from error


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
    return _join_pickles(comm, queue, obj, None)


def _gather_object(comm: Communicator, queue: WorkQueue, obj: Any, root: Any) -> WorkItem:
    return _join_pickles(comm, queue, obj, checked_rank("root", root, comm.size))


def _join_pickles(comm: Communicator, queue: WorkQueue, obj: Any, root: int | None) -> WorkItem:
    data, may_be_stale = _pickled(queue, obj)
    gets_result = root in (None, comm.rank)

    def run(piggybacks: list[bytes]) -> tuple[Any, list[int]] | None:
        told = [marshal.loads(piggyback) for piggyback in piggybacks]
        lengths = [item if isinstance(item, int) else len(item) for item in told]
        item.nbytes = sum(lengths)
        if not any(isinstance(item, int) for item in told):
            queue.counters.took(queue.inline_path)
            return (b"".join(told), lengths) if gets_result else None
        received = lengths if gets_result else [0] * comm.size
        joined, sent = host_scratch(sum(received), UINT8), only(root or 0, len(data), comm.size)
        move(comm, Pattern(receiver=root), bytes_buffer(data), joined, sent, received)
        return (joined.owner, lengths) if gets_result else None

    item = WorkItem({} if root is None else {"the root": root}, run, _piggyback(queue, data))
    item.may_be_stale = may_be_stale
    return item


def _scatter_object(comm: Communicator, queue: WorkQueue, objs: Any, root: Any) -> WorkItem:
    root, pickles, may_be_stale = checked_rank("root", root, comm.size), [], False
    for rank, obj in enumerate(_checked_items(objs, comm.size) if comm.rank == root else ()):
        data, has_read_tensors = _pickled(queue, obj, f"objs[{rank}]")
        pickles.append(data)
        may_be_stale |= has_read_tensors

    def run(piggybacks: list[bytes]) -> Bytes:
        lengths = marshal.loads(piggybacks[root])
        mine, sent = host_scratch(lengths[comm.rank], UINT8), lengths if pickles else [0] * comm.size
        pattern, received = Pattern(sender=root, is_cut=True), only(root, mine.count, comm.size)
        move(comm, pattern, bytes_buffer(b"".join(pickles)), mine, sent, received)
        return mine.memory()

    lengths = [len(data) for data in pickles]
    item = WorkItem({"the root": root}, run, marshal.dumps(lengths), sum(lengths))
    item.may_be_stale = may_be_stale
    return item


def _checked_items(objs: Any, size: int) -> Any:
    is_sequence = isinstance(objs, Sequence) or (is_tensor(objs) and objs.ndim)
    if not is_sequence or len(objs) != size:
        given = f"{len(objs)} items" if is_sequence else type(objs).__name__
        raise UsageError(
            f"the root's objs must be a list of one item for each of the {size} ranks, not {given}"
        )
    return objs


# On the fast path, a pickle is a tensor of bytes.


def _pickled_now(queue: WorkQueue, obj: object) -> bytes | None:
    """None, which the fast path declines, if `obj` cannot be pickled."""
    try:
        return pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    except BaseException as error:
        if isinstance(error, Exception) and not is_from_signal_handler(error):
            return None
        queue.fail(error)  # the other ranks are making the call
        raise


def _items_pickled_now(queue: WorkQueue, objs: Any, size: int) -> tuple[bytes | None, list[int] | None]:
    """The pickles together, and their lengths."""
    is_valid = type(objs) in (list, tuple) and len(objs) == size
    pickles: list[Any] = [_pickled_now(queue, obj) for obj in objs] if is_valid else [None]
    if any(data is None for data in pickles):
        return None, None
    return b"".join(pickles), [len(data) for data in pickles]


def _from_root(is_cut: bool) -> Check:
    def check(comm: Communicator, queue: WorkQueue, x: bytes | None, root: Any) -> WorkItem:
        dtype = _dtype_of(x) if comm.rank == checked_rank("root", root, comm.size) else None
        return WorkItem({"the root": root}, list, pattern=Pattern(dtype, sender=root, is_cut=is_cut))

    return check


def _to_root(comm: Communicator, queue: WorkQueue, x: bytes | None, root: Any) -> WorkItem:
    root = checked_rank("root", root, comm.size)
    return WorkItem({"the root": root}, list, pattern=Pattern(_dtype_of(x), receiver=root))


def _to_all(comm: Communicator, queue: WorkQueue, x: bytes | None) -> WorkItem:
    return WorkItem({}, list, pattern=Pattern(_dtype_of(x)))


def _dtype_of(x: bytes | None) -> DType:
    if x is None:
        raise UsageError("there is no pickle")
    return UINT8


@fast_path_of("broadcast_object", _from_root(is_cut=False))
def _broadcast_pickle(comm: Communicator, x: bytes | None, root: int) -> Any:
    return DECLINED


@fast_path_of("scatter_object", _from_root(is_cut=True))
def _scatter_pickles(comm: Communicator, x: bytes | None, counts: list[int] | None, root: int) -> Any:
    return DECLINED


@fast_path_of("gather_object", _to_root)
def _gather_pickles(comm: Communicator, x: bytes | None, root: int, return_counts: bool = True) -> Any:
    return DECLINED


@fast_path_of("all_gather_object", _to_all)
def _all_gather_pickles(comm: Communicator, x: bytes | None, return_counts: bool = True) -> Any:
    return DECLINED
