"""all_reduce and reduce."""

from typing import Any

from collectives._arrays import try_wrap, wrap
from collectives.comm._api.base import (
    Communicator,
    ReduceOp,
    UsageError,
    checked_algorithm,
    checked_op,
    checked_rank,
)
from collectives.comm._api.group import Pattern, WorkItem, WorkQueue, move

from . import autograd, containers
from .placement import DEVICE, apart_from, everywhere, placement
from .recipes import with_fast_path
from .rows import checked_out
from .runner import collective


def all_reduce(
    comm: Communicator,
    x: Any,
    op: ReduceOp | str = "sum",
    *,
    out: Any = None,
    algorithm: str | None = None,
    async_op: bool = False,
    differentiable: bool = False,
) -> Any:
    """Combine `x` across ranks, in place or into `out`, and return the result.

    `x` may also be a scalar, or nested lists, tuples and dicts of tensors and scalars.
    """
    if differentiable:
        return _differentiable_all_reduce(comm, x, op, out, algorithm, async_op)
    return collective("all_reduce", async_op, prepare_all_reduce, comm, x, op, out, algorithm)


def prepare_all_reduce(
    comm: Communicator, queue: WorkQueue, x: Any, op: Any, out: Any, algorithm: Any
) -> WorkItem:
    source = try_wrap(x)
    algorithm = checked_algorithm(algorithm)
    if source is None:
        if out is not None:
            raise UsageError(f"out= needs x to be one tensor, not {type(x).__name__}")
        return containers.all_reduce(comm, queue, x, checked_op(op), algorithm)
    op = source.checked_op(op)
    if out is None or out is x:
        target = source
        target.check_writable("x")
    else:
        source.check_detached()
        target = checked_out(out, source, source.shape)

    def run(piggybacks: list[bytes]) -> Any:
        on_device = everywhere(piggybacks, DEVICE)
        data = source.read(on_device)
        result = data if target is source else target.reserve(on_device)
        comm.all_reduce(apart_from(result, data), result, op, algorithm)
        target.commit(result)
        return target.source

    signature = source.signature() | {"the op": str(op), "the algorithm": algorithm}
    pattern = None if algorithm else Pattern(source.dtype, op, in_place=target is source)
    return WorkItem(signature, run, placement(queue, source, target), source.nbytes, pattern=pattern)


def _differentiable_all_reduce(
    comm: Communicator, x: Any, op: Any, out: Any, algorithm: Any, async_op: bool
) -> Any:
    autograd.check("all_reduce", comm, x, op, out, async_op)
    return autograd.apply(
        comm,
        x,
        lambda x: all_reduce(comm, x, op, out=x.new_empty(x.shape), algorithm=algorithm),
        lambda gradient: _differentiable_all_reduce(comm, gradient, op, None, algorithm, False),
    )


def reduce(
    comm: Communicator, x: Any, op: ReduceOp | str = "sum", root: int = 0, *, async_op: bool = False
) -> Any:
    """A new tensor on `root` that combines every rank's `x`; None on the other ranks."""
    return collective("reduce", async_op, _reduce, comm, x, op, root)


def _reduce(comm: Communicator, queue: WorkQueue, x: Any, op: Any, root: Any) -> WorkItem:
    source = wrap(x)
    op, root = source.checked_op(op), checked_rank("root", root, comm.size)
    source.check_detached()
    target = source.new(source.shape) if comm.rank == root else None
    pattern = Pattern(source.dtype, op, receiver=root)

    def run(piggybacks: list[bytes]) -> Any:
        on_device = everywhere(piggybacks, DEVICE)
        data = source.read(on_device)
        result = target.reserve(on_device) if target else data.slice(0, 0)
        move(comm, pattern, data, result, [], [])
        if target is None:
            return None
        target.commit(result)
        return target.source

    signature = source.signature() | {"the op": str(op), "the root": root}
    return WorkItem(signature, run, placement(queue, source), source.nbytes, pattern=pattern)


all_reduce = with_fast_path(all_reduce, prepare_all_reduce)
reduce = with_fast_path(reduce, _reduce)
