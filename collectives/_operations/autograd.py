"""differentiable=True. Each backward sums over ranks, and can itself be differentiated."""

from collections.abc import Callable
from typing import Any

from collectives._arrays import is_torch
from collectives.comm._base.dtypes import ReduceOp, checked_op
from collectives.comm._base.errors import UsageError
from collectives.comm.protocol import Communicator

from . import copies, exchanges, reductions
from .rows import check_has_rows
from .runner import meet, queue_of, refuse


def _check(call: str, comm: Communicator, x: Any, op: Any, out: Any, async_op: bool) -> None:
    try:
        if not is_torch(x):
            raise UsageError(f"differentiable=True needs a torch tensor, not {type(x).__name__}")
        if checked_op(op) not in (ReduceOp.SUM, ReduceOp.MEAN):
            raise UsageError(f'differentiable=True works with "sum" and "mean", not "{op}"')
        if out is not None or async_op:
            raise UsageError(
                "differentiable=True returns a new tensor at once, so it takes no out or async_op"
            )
        if call in ("reduce_scatter", "all_to_all"):
            check_has_rows(x.shape)  # later, vmap's batch could pass for rows
    except UsageError as error:
        refuse(call, comm, error)


def _apply(comm: Communicator, x: Any, forward: Callable[[Any], Any], backward: Callable[[Any], Any]) -> Any:
    from collectives._arrays.torch_linear import LinearMap

    def counted_backward(gradient: Any) -> Any:
        queue_of(comm).backward_calls += 1
        return backward(gradient)

    # Without this round, a rank whose x has no tangent would add its next call's data to our tangent.
    return LinearMap(forward, counted_backward, lambda: meet("jvp", comm))(x)


def all_reduce(comm: Communicator, x: Any, op: Any, out: Any, algorithm: Any, async_op: bool) -> Any:
    _check("all_reduce", comm, x, op, out, async_op)
    return _apply(
        comm,
        x,
        lambda x: reductions.all_reduce(comm, x, op, out=x.new_empty(x.shape), algorithm=algorithm),
        lambda gradient: all_reduce(comm, gradient, op, None, algorithm, False),
    )


def reduce_scatter(
    comm: Communicator, x: Any, op: Any, out: Any, counts: Any, algorithm: Any, async_op: bool
) -> Any:
    _check("reduce_scatter", comm, x, op, out, async_op)

    def forward(x: Any) -> Any:
        return reductions.reduce_scatter(comm, x, op, counts=counts, algorithm=algorithm)

    def backward(gradient: Any) -> Any:
        whole = all_gather(comm, gradient, None, False, algorithm, False)
        return whole / comm.size if op == ReduceOp.MEAN else whole

    return _apply(comm, x, forward, backward)


def all_gather(
    comm: Communicator, x: Any, out: Any, return_counts: bool, algorithm: Any, async_op: bool
) -> Any:
    _check("all_gather", comm, x, ReduceOp.SUM, out, async_op)
    rows: list[int] = []

    def forward(x: Any) -> Any:
        result, rows[:] = copies.all_gather(comm, x, return_counts=True, algorithm=algorithm)
        return result

    def backward(gradient: Any) -> Any:
        return reduce_scatter(comm, gradient, ReduceOp.SUM, None, rows, algorithm, False)

    result = _apply(comm, x if x.ndim else x.unsqueeze(0), forward, backward)
    return (result, rows[:]) if return_counts else result


def all_to_all(comm: Communicator, x: Any, counts: Any, return_counts: bool, async_op: bool) -> Any:
    _check("all_to_all", comm, x, ReduceOp.SUM, None, async_op)
    received: list[int] = []

    def forward(x: Any) -> Any:
        result, received[:] = exchanges.all_to_all(comm, x, counts=counts, return_counts=True)
        return result

    result = _apply(comm, x, forward, lambda gradient: all_to_all(comm, gradient, received, False, False))
    return (result, received[:]) if return_counts else result
