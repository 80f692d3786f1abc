"""What the operations share for differentiable=True.

Each gives `apply` its own forward and backward. A backward sums over ranks, and can itself be differentiated.
"""

from collections.abc import Callable
from typing import Any

from collectives._arrays import is_torch
from collectives.comm._api.base import Communicator, ReduceOp, UsageError
from collectives.comm._api.group import queue_of

from . import ops
from .rows import check_has_rows, checked_axis
from .runner import meet, refuse


def check(
    call: str, comm: Communicator, x: Any, op: Any, out: Any, async_op: bool, *axes: Any, **unsupported: bool
) -> list[int]:
    """Refuse, on every rank, a call that cannot be differentiated. `unsupported` says which other options
    were given. It returns the axes counted from the front, since vmap adds one at the back."""
    try:
        if not is_torch(x):
            raise UsageError(f"differentiable=True needs a torch tensor, not {type(x).__name__}")
        if ops.checked(op) not in (ReduceOp.SUM, ReduceOp.MEAN):
            raise UsageError(f'differentiable=True works with "sum" and "mean", not "{ops.checked(op)}"')
        if out is not None or async_op:
            raise UsageError(
                "differentiable=True returns a new tensor at once, so it takes no out or async_op"
            )
        if given := [name for name, is_given in unsupported.items() if is_given]:
            raise UsageError(f"differentiable=True does not work with {given[0]}")
        if call in ("reduce_scatter", "all_to_all"):
            check_has_rows(x.shape)  # later, vmap's batch could pass for rows
        return [checked_axis("axis", axis, x.ndim) for axis in axes]
    except UsageError as error:
        refuse(call, comm, error)


def apply(comm: Communicator, x: Any, forward: Callable[[Any], Any], backward: Callable[[Any], Any]) -> Any:
    """`forward(x)`, as a step of torch's graph whose gradient is `backward`."""
    from collectives._arrays.torch_linear import LinearMap

    def counted_backward(gradient: Any) -> Any:
        queue_of(comm).backward_calls += 1
        return backward(gradient)

    # Without this round, a rank whose x has no tangent would add its next call's data to our tangent.
    return LinearMap(forward, counted_backward, lambda: meet("jvp", comm))(x)
