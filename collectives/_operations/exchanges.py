"""all_to_all and gather."""

from collections.abc import Sequence
from typing import Any

from collectives.comm._api.base import Communicator, ReduceOp, checked_rank
from collectives.comm._api.group import WorkItem, WorkQueue

from . import autograd, joins, shortcuts
from .joins import Join
from .recipes import DECLINED, with_fast_path
from .runner import collective
from .scalars import PLAIN_NUMBERS


def all_to_all(
    comm: Communicator,
    x: Any,
    *,
    out: Any = None,
    counts: Sequence[int] | None = None,
    split_axis: int = 0,
    concat_axis: int = 0,
    return_counts: bool = False,
    async_op: bool = False,
    differentiable: bool = False,
) -> Any:
    """Cut `x` along `split_axis` and send `counts[i]` rows to rank i. Return the parts received, joined
    along `concat_axis` in rank order."""
    if differentiable:
        axes = autograd.check("all_to_all", comm, x, ReduceOp.SUM, out, async_op, split_axis, concat_axis)
        result, received = _differentiable_all_to_all(comm, x, counts, *axes)
        return (result, received[:]) if return_counts else result
    if (split_axis or concat_axis) and counts is None and not (return_counts or async_op):
        result = shortcuts.join(comm, "all_to_all", x, out, split_axis, concat_axis)
        if result is not DECLINED:
            return result
    return collective(
        "all_to_all", async_op, _all_to_all, comm, x, out, counts, split_axis, concat_axis, return_counts
    )


def _all_to_all(
    comm: Communicator,
    queue: WorkQueue,
    x: Any,
    out: Any,
    counts: Any,
    split_axis: Any,
    concat_axis: Any,
    return_counts: bool,
) -> WorkItem:
    join = Join(concat_axis, return_counts, is_cut=True, split_axis=split_axis, counts=counts)
    return joins.prepare(comm, queue, x, out, join)


def _differentiable_all_to_all(
    comm: Communicator, x: Any, counts: Any, split_axis: int, concat_axis: int
) -> tuple[Any, list[int]]:
    received: list[int] = []

    def forward(x: Any) -> Any:
        result, received[:] = all_to_all(
            comm, x, counts=counts, split_axis=split_axis, concat_axis=concat_axis, return_counts=True
        )
        return result

    def backward(gradient: Any) -> Any:
        return _differentiable_all_to_all(comm, gradient, received, concat_axis, split_axis)[0]

    return autograd.apply(comm, x, forward, backward), received


def gather(
    comm: Communicator,
    x: Any,
    root: int = 0,
    *,
    out: Any = None,
    axis: int = 0,
    pad: Any = None,
    return_counts: bool = False,
    async_op: bool = False,
) -> Any:
    """What `all_gather` gives, on `root`; None on the other ranks, or `(None, None)` with `return_counts`."""
    has_shortcut = type(x) in PLAIN_NUMBERS and out is None and not (axis or return_counts or async_op)
    if has_shortcut and (numbers := shortcuts.gather_number(comm, "gather", x, root)) is not DECLINED:
        return numbers if comm.rank == root else None
    return collective("gather", async_op, _gather, comm, x, root, out, axis, pad, return_counts)


def _gather(
    comm: Communicator,
    queue: WorkQueue,
    x: Any,
    root: Any,
    out: Any,
    axis: Any,
    pad: Any,
    return_counts: bool,
) -> WorkItem:
    join = Join(axis, return_counts, checked_rank("root", root, comm.size), pad)
    return joins.prepare(comm, queue, x, out, join)


all_to_all = with_fast_path(all_to_all, _all_to_all)
gather = with_fast_path(gather, _gather)
