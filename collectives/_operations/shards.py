"""all_gather and reduce_scatter: from each rank's rows to the whole, and back.

Each is the other's backward pass.
"""

import struct
from collections.abc import Sequence
from typing import Any

from collectives._arrays import wrap
from collectives.comm._api.base import (
    Communicator,
    MismatchError,
    ReduceOp,
    UsageError,
    checked_algorithm,
    in_call,
    name_ranks,
)
from collectives.comm._api.group import COUNTS, Pattern, WorkItem, WorkQueue

from . import autograd
from .placement import DEVICE, apart_from, everywhere, placement
from .recipes import with_fast_path
from .rows import checked_out, cut_rows, elements, row_signature, rows_of
from .runner import collective

_LENGTHS = struct.Struct("<cqq")  # placement, the rows of x, the rows of out or -1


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
        return _differentiable_all_gather(comm, x, out, return_counts, algorithm, async_op)
    return collective("all_gather", async_op, _all_gather, comm, x, out, return_counts, algorithm)


def _all_gather(
    comm: Communicator, queue: WorkQueue, x: Any, out: Any, return_counts: bool, algorithm: Any
) -> WorkItem:
    source, algorithm = wrap(x), checked_algorithm(algorithm)
    source.check_detached()
    given = None if out is None else checked_out(out, source, (rows_of(wrap(out, "out")), *source.shape[1:]))
    place = placement(queue, source, given or source)
    piggyback = _LENGTHS.pack(place, rows_of(source), given.shape[0] if given else -1)

    def run(piggybacks: list[bytes]) -> Any:
        told = [_LENGTHS.unpack(piggyback) for piggyback in piggybacks]
        rows = [count for _, count, _ in told]
        _check_room(comm.rank, rows, [room for _, _, room in told])
        target = given or source.new((sum(rows), *source.shape[1:]))
        on_device = everywhere(piggybacks, DEVICE)
        result = target.reserve(on_device)
        job.nbytes = result.nbytes
        lengths = elements(source, rows)
        data = apart_from(result, source.read(on_device), sum(lengths[: comm.rank]))
        comm.all_gather(data, result, lengths, algorithm)
        target.commit(result)
        return (target.source, rows) if return_counts else target.source

    pattern = None if algorithm else Pattern(source.dtype)
    job = WorkItem(row_signature(source) | {"the algorithm": algorithm}, run, piggyback, pattern=pattern)
    return job


def _check_room(rank: int, rows: list[int], rooms: list[int]) -> None:
    """Only now is the result's length known. Every rank sees every `out`, so all of them stop."""
    total = sum(rows)
    if wrong := [peer for peer, room in enumerate(rooms) if room not in (-1, total)]:
        room = rooms[rank if rank in wrong else wrong[0]]
        problem = f"out has {room} rows, but the ranks gave {total} ({rows})"
        if rank in wrong:
            raise in_call("all_gather", UsageError(problem))
        raise in_call("all_gather", MismatchError(f"{name_ranks(wrong)} passed invalid arguments: {problem}"))


def _differentiable_all_gather(
    comm: Communicator, x: Any, out: Any, return_counts: bool, algorithm: Any, async_op: bool
) -> Any:
    autograd.check("all_gather", comm, x, ReduceOp.SUM, out, async_op)
    rows: list[int] = []

    def forward(x: Any) -> Any:
        result, rows[:] = all_gather(comm, x, return_counts=True, algorithm=algorithm)
        return result

    def backward(gradient: Any) -> Any:
        return _differentiable_reduce_scatter(comm, gradient, ReduceOp.SUM, None, rows, algorithm, False)

    result = autograd.apply(comm, x if x.ndim else x.unsqueeze(0), forward, backward)
    return (result, rows[:]) if return_counts else result


def reduce_scatter(
    comm: Communicator,
    x: Any,
    op: ReduceOp | str = "sum",
    *,
    out: Any = None,
    counts: Sequence[int] | None = None,
    algorithm: str | None = None,
    async_op: bool = False,
    differentiable: bool = False,
) -> Any:
    """This rank's rows of `x` combined across ranks: `counts[rank]` of them, or as `array_split` cuts."""
    if differentiable:
        return _differentiable_reduce_scatter(comm, x, op, out, counts, algorithm, async_op)
    return collective("reduce_scatter", async_op, _reduce_scatter, comm, x, op, out, counts, algorithm)


def _reduce_scatter(
    comm: Communicator, queue: WorkQueue, x: Any, op: Any, out: Any, counts: Any, algorithm: Any
) -> WorkItem:
    source = wrap(x)
    op, algorithm = source.checked_op(op), checked_algorithm(algorithm)
    source.check_detached()
    rows = cut_rows(source, counts, comm.size)
    shape = (rows[comm.rank], *source.shape[1:])
    target = source.new(shape) if out is None else checked_out(out, source, shape)

    def run(piggybacks: list[bytes]) -> Any:
        on_device, lengths = everywhere(piggybacks, DEVICE), elements(source, rows)
        result = target.reserve(on_device)
        data = apart_from(result, source.read(on_device), -sum(lengths[: comm.rank]))
        comm.reduce_scatter(data, result, lengths, op, algorithm)
        target.commit(result)
        return target.source

    signature = source.signature() | {"the op": str(op), COUNTS: tuple(rows), "the algorithm": algorithm}
    pattern = None if algorithm else Pattern(source.dtype, op, is_cut=True)
    return WorkItem(signature, run, placement(queue, source, target), source.nbytes, pattern=pattern)


def _differentiable_reduce_scatter(
    comm: Communicator, x: Any, op: Any, out: Any, counts: Any, algorithm: Any, async_op: bool
) -> Any:
    autograd.check("reduce_scatter", comm, x, op, out, async_op)

    def forward(x: Any) -> Any:
        return reduce_scatter(comm, x, op, counts=counts, algorithm=algorithm)

    def backward(gradient: Any) -> Any:
        whole = _differentiable_all_gather(comm, gradient, None, False, algorithm, False)
        return whole / comm.size if op == ReduceOp.MEAN else whole

    return autograd.apply(comm, x, forward, backward)


all_gather = with_fast_path(all_gather, _all_gather)
reduce_scatter = with_fast_path(reduce_scatter, _reduce_scatter)
