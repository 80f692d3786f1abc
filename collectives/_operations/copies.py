"""broadcast, all_gather and barrier: every rank ends up with the same data."""

import struct
from typing import Any

from collectives._arrays import try_wrap, wrap
from collectives.comm._base.arguments import checked_algorithm, checked_rank, checked_timeout
from collectives.comm._base.errors import MismatchError, UsageError, name_ranks
from collectives.comm._group.work_queue import WorkItem, WorkQueue
from collectives.comm.protocol import Communicator, Timeout

from . import containers
from .placement import DEVICE, INLINE, apart_from, can_inline, everywhere, placement
from .rows import checked_out, elements, row_signature, rows_of
from .runner import collective, with_fast_path

_LENGTHS = struct.Struct("<cqq")  # placement, the rows of x, the rows of out or -1


@with_fast_path
def broadcast(
    comm: Communicator, x: Any, root: int = 0, *, algorithm: str | None = None, async_op: bool = False
) -> Any:
    """Give `x` the root's values, in place, and return it. Scalars and containers work as in all_reduce."""
    return collective("broadcast", async_op, _broadcast, comm, x, root, algorithm)


def _broadcast(comm: Communicator, queue: WorkQueue, x: Any, root: Any, algorithm: Any) -> WorkItem:
    tensor = try_wrap(x)
    root, algorithm = checked_rank("root", root, comm.size), checked_algorithm(algorithm)
    if tensor is None:
        return containers.broadcast(comm, queue, x, root, algorithm)
    is_root = comm.rank == root
    if not is_root:
        tensor.check_writable("x")
    inlines = is_root and can_inline(queue, tensor, algorithm)
    piggyback = INLINE + tensor.read().owner.tobytes() if inlines else placement(queue, tensor)

    def run(piggybacks: list[bytes]) -> Any:
        on_device = everywhere(piggybacks, DEVICE)
        buffer = tensor.read(on_device) if is_root else tensor.reserve(on_device)
        if not piggybacks[root].startswith(INLINE):
            comm.broadcast(buffer, root, algorithm)
        else:
            queue.counters.took(queue.inline_path, "all_to_all")
            if not is_root:
                buffer.memory().data[:] = piggybacks[root][1:]
        if is_root:
            tensor.mark_written()
        else:
            tensor.commit(buffer)
        return x

    signature = tensor.signature() | {"the root": root, "the algorithm": algorithm}
    return WorkItem(signature, run, piggyback, tensor.nbytes)


@with_fast_path
def all_gather(
    comm: Communicator,
    x: Any,
    *,
    out: Any = None,
    return_counts: bool = False,
    algorithm: str | None = None,
    async_op: bool = False,
    differentiable: bool = False,
) -> Any:
    """All ranks' tensors joined along axis 0; with `return_counts`, also the rows that each rank gave."""
    if differentiable:
        from . import autograd

        return autograd.all_gather(comm, x, out, return_counts, algorithm, async_op)
    return collective("all_gather", async_op, _all_gather, comm, x, out, return_counts, algorithm)


def _all_gather(
    comm: Communicator, queue: WorkQueue, x: Any, out: Any, return_counts: bool, algorithm: Any
) -> WorkItem:
    source, algorithm = wrap(x), checked_algorithm(algorithm)
    source.check_detached()
    given = None if out is None else checked_out(out, source, (rows_of(wrap(out, "out")), *source.shape[1:]))
    place = INLINE if can_inline(queue, source, algorithm) else placement(queue, source, given or source)
    piggyback = _LENGTHS.pack(place, rows_of(source), given.shape[0] if given else -1)
    if place == INLINE:
        piggyback += source.read().owner.tobytes()

    def run(piggybacks: list[bytes]) -> Any:
        told = [_LENGTHS.unpack_from(piggyback) for piggyback in piggybacks]
        rows = [count for _, count, _ in told]
        _check_room(comm.rank, rows, [room for _, _, room in told])
        target = given or source.new((sum(rows), *source.shape[1:]))
        on_device = everywhere(piggybacks, DEVICE)
        result = target.reserve(on_device)
        item.nbytes = result.nbytes
        if everywhere(piggybacks, INLINE):
            queue.counters.took(queue.inline_path, "all_to_all")
            result.memory().data[:] = b"".join([piggyback[_LENGTHS.size :] for piggyback in piggybacks])
        else:
            lengths = elements(source, rows)
            data = apart_from(result, source.read(on_device), sum(lengths[: comm.rank]))
            comm.all_gather(data, result, lengths, algorithm)
        target.commit(result)
        return (target.source, rows) if return_counts else target.source

    item = WorkItem(row_signature(source) | {"the algorithm": algorithm}, run, piggyback)
    return item


def _check_room(rank: int, rows: list[int], rooms: list[int]) -> None:
    """Only now is the result's length known. Every rank sees every `out`, so all of them stop."""
    total = sum(rows)
    if wrong := [peer for peer, room in enumerate(rooms) if room not in (-1, total)]:
        room = rooms[rank if rank in wrong else wrong[0]]
        problem = f"out has {room} rows, but the ranks gave {total} ({rows})"
        if rank in wrong:
            raise UsageError(f"all_gather: {problem}")
        raise MismatchError(f"all_gather: {name_ranks(wrong)} passed invalid arguments: {problem}")


@with_fast_path
def barrier(comm: Communicator, *, timeout: Timeout = ..., async_op: bool = False) -> Any:
    """Wait until every rank has called it."""
    return collective("barrier", async_op, _barrier, comm, timeout)


def _barrier(comm: Communicator, queue: WorkQueue, timeout: Timeout) -> WorkItem:
    def run(piggybacks: list[bytes]) -> None:  # the agreement round was the barrier
        queue.counters.took(queue.inline_path)

    return WorkItem({}, run, timeout=timeout if timeout is ... else checked_timeout(timeout))
