"""all_reduce and reduce."""

import pickle
from collections.abc import Callable
from typing import Any

from collectives._arrays import allocate, is_tensor, wrap
from collectives._arrays.tensor import Tensor
from collectives.comm._api.base import (
    DTYPES,
    Communicator,
    ReduceOp,
    UsageError,
    checked_algorithm,
    checked_rank,
)
from collectives.comm._api.group import Pattern, WorkItem, WorkQueue, move

from . import autograd, folds, in_place, ops, scalars, shortcuts
from .containers import is_container, with_leaves
from .leaf_by_leaf import leaf_by_leaf
from .ops import Op, OpLike
from .outs import checked_out, refuse_for_number, target_for
from .placement import DEVICE, apart_from, everywhere, placement
from .recipes import DECLINED, with_fast_path
from .runner import collective
from .scalars import PLAIN_NUMBERS


def all_reduce(
    comm: Communicator,
    x: Any,
    op: OpLike = "sum",
    *,
    out: Any = None,
    return_ranks: bool = False,
    algorithm: str | None = None,
    async_op: bool = False,
    differentiable: bool = False,
) -> Any:
    """Combine `x` across ranks, in place or into `out`, and return the result.

    With `return_ranks`, for "min" and "max", also the lowest rank that held each element.
    """
    if differentiable:
        autograd.check("all_reduce", comm, x, op, out, async_op, return_ranks=return_ranks)
        return _differentiable_all_reduce(comm, x, op, algorithm)
    is_usual = type(x) in PLAIN_NUMBERS and out is algorithm is None and not async_op
    if return_ranks and is_usual and op in ("min", "max"):
        pair = shortcuts.fold_number(comm, "all_reduce", x, op, scalars.best_and_rank)
        if pair is not DECLINED:
            return pair
    return collective("all_reduce", async_op, prepare_all_reduce, comm, x, op, out, algorithm, return_ranks)


def prepare_all_reduce(
    comm: Communicator, queue: WorkQueue, x: Any, op: Any, out: Any, algorithm: Any, return_ranks: Any = False
) -> WorkItem:
    op, algorithm, is_in_place = ops.checked(op), checked_algorithm(algorithm), out is None or out is x
    if return_ranks and op not in (ReduceOp.MIN, ReduceOp.MAX):
        raise UsageError(f'return_ranks works with "min" and "max", not "{op}"')
    has_engine = isinstance(op, ReduceOp) and not return_ranks
    if has_engine and is_in_place and not is_tensor(x):
        return in_place.all_reduce(comm, queue, x, op, algorithm)

    def finish(numbers: list[Any]) -> Any:
        if return_ranks:
            return scalars.best_and_rank(numbers, ReduceOp(str(op)))
        return folds.accumulate_numbers(comm, queue, op, numbers, len(numbers))

    def prepare_leaf(leaf: Any, out: Any) -> WorkItem:
        if not is_tensor(leaf):
            return on_numbers(queue, leaf, op, out, finish)
        target = source = wrap(leaf)
        ops.check_tensor(op, source)
        if not is_in_place:
            source.check_detached()
        if out is None or out is leaf:
            target.check_writable("x")
        else:
            target = checked_out(out, source, source.shape)
        if has_engine:
            return _by_engine(comm, queue, source, target, op, algorithm)
        return _by_folding(comm, queue, source, target, op, return_ranks)

    options = {"the op": str(op), "the algorithm": algorithm, "return_ranks": bool(return_ranks)}
    return leaf_by_leaf(
        prepare_leaf,
        x,
        x if is_in_place and is_container(x) else out,
        options,
        join_seconds=(lambda ranks: with_leaves(x, ranks)) if return_ranks else None,
    )


def _by_engine(
    comm: Communicator, queue: WorkQueue, source: Tensor, target: Tensor, op: ReduceOp, algorithm: str | None
) -> WorkItem:
    def run(piggybacks: list[bytes]) -> Any:
        on_device = everywhere(piggybacks, DEVICE)
        data = source.read(on_device)
        result = data if target is source else target.reserve(on_device)
        comm.all_reduce(apart_from(result, data), result, op, algorithm)
        target.commit(result)
        return target.source

    pattern = None if algorithm else Pattern(source.dtype, op, in_place=target is source)
    return WorkItem(source.signature(), run, placement(queue, source, target), source.nbytes, pattern=pattern)


def _by_folding(
    comm: Communicator, queue: WorkQueue, source: Tensor, target: Tensor | None, op: Op, return_ranks: bool
) -> WorkItem:
    ranks = None
    if return_ranks:
        ranks = allocate(source.library, source.shape, DTYPES["int64"], source.device)

    def run(piggybacks: list[bytes]) -> Any:
        shares = folds.Shares(comm, queue, source)
        total = folds.accumulate(comm, queue, op, shares.stack.copy() if ranks else shares.stack, source)[-1]
        result = shares.join(total)
        if ranks:
            ranks.commit(shares.join(folds.lowest_ranks_with(total, shares.stack)))
        if target is None:
            return None
        target.commit(result)
        return (target.source, ranks.source) if ranks else target.source

    return WorkItem(source.signature(), run, nbytes=source.nbytes)


def on_numbers(queue: WorkQueue, x: Any, op: Op, out: Any, finish: Callable[[list[Any]], Any]) -> WorkItem:
    """The work item of a reduction whose result is `finish(every rank's number)`."""
    refuse_for_number(out)
    if isinstance(op, ReduceOp):
        scalars.check_reducible(x, op)
    else:
        ops.check_dtype(op, scalars.dtype_of_number(x))

    def run(piggybacks: list[bytes]) -> Any:
        queue.counters.took(queue.inline_path)
        return finish([pickle.loads(piggyback) for piggyback in piggybacks])

    return WorkItem({"x": scalars.A_SCALAR}, run, pickle.dumps(x))


def _differentiable_all_reduce(comm: Communicator, x: Any, op: Any, algorithm: Any) -> Any:
    return autograd.apply(
        comm,
        x,
        lambda x: all_reduce(comm, x, op, out=x.new_empty(x.shape), algorithm=algorithm),
        lambda gradient: _differentiable_all_reduce(comm, gradient, op, algorithm),
    )


def reduce(
    comm: Communicator, x: Any, op: OpLike = "sum", root: int = 0, *, out: Any = None, async_op: bool = False
) -> Any:
    """Every rank's `x` combined, in a new result or in `out`, on `root`; None on the other ranks."""
    if type(x) in PLAIN_NUMBERS and out is None and not async_op:
        total = shortcuts.fold_number(comm, "reduce", x, op, scalars.reduce, root)
        if total is not DECLINED:
            return total if comm.rank == root else None
    return collective("reduce", async_op, _reduce, comm, x, op, root, out)


def _reduce(comm: Communicator, queue: WorkQueue, x: Any, op: Any, root: Any, out: Any) -> WorkItem:
    op, root = ops.checked(op), checked_rank("root", root, comm.size)
    is_root = comm.rank == root

    def finish(numbers: list[Any]) -> Any:
        return folds.accumulate_numbers(comm, queue, op, numbers, len(numbers) * is_root)

    def prepare_leaf(leaf: Any, out: Any) -> WorkItem:
        if not is_tensor(leaf):
            return on_numbers(queue, leaf, op, out, finish)
        source = wrap(leaf)
        ops.check_tensor(op, source)
        source.check_detached()
        target = target_for(out, source, source.shape) if is_root else None
        if isinstance(op, ReduceOp):
            return _to_root_by_engine(comm, queue, source, target, Pattern(source.dtype, op, receiver=root))
        return _by_folding(comm, queue, source, target, op, False)

    return leaf_by_leaf(prepare_leaf, x, out, {"the op": str(op), "the root": root}, gets_result=is_root)


def _to_root_by_engine(
    comm: Communicator, queue: WorkQueue, source: Tensor, target: Tensor | None, pattern: Pattern
) -> WorkItem:
    def run(piggybacks: list[bytes]) -> Any:
        on_device = everywhere(piggybacks, DEVICE)
        data = source.read(on_device)
        result = target.reserve(on_device) if target else data.slice(0, 0)
        move(comm, pattern, apart_from(result, data), result, [], [])
        if target is None:
            return None
        target.commit(result)
        return target.source

    place = placement(queue, source, target or source)
    return WorkItem(source.signature(), run, place, source.nbytes, pattern=pattern)


all_reduce = with_fast_path(all_reduce, prepare_all_reduce)
reduce = with_fast_path(reduce, _reduce)
