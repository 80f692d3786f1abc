"""all_gather and reduce_scatter: from each rank's rows to the whole, and back.

Each is the other's backward pass.
"""

from collections.abc import Sequence
from typing import Any

from collectives._arrays import wrap
from collectives._arrays.host import buffer_of
from collectives.comm._api.base import Communicator, ReduceOp, checked_algorithm
from collectives.comm._api.group import COUNTS, Pattern, WorkItem, WorkQueue

from . import autograd, folds, joins, ops, shortcuts
from .joins import Join
from .leaf_by_leaf import leaf_by_leaf
from .ops import OpLike
from .outs import target_for
from .placement import DEVICE, apart_from, everywhere, placement
from .recipes import DECLINED, with_fast_path
from .rows import AXIS, checked_axis, cut_rows, elements, read_parts, with_length
from .runner import collective
from .scalars import PLAIN_NUMBERS


def all_gather(
    comm: Communicator,
    x: Any,
    *,
    out: Any = None,
    axis: int = 0,
    pad: Any = None,
    return_counts: bool = False,
    algorithm: str | None = None,
    async_op: bool = False,
    differentiable: bool = False,
) -> Any:
    """All ranks' tensors joined along `axis`; with `return_counts`, also the rows that each rank gave.

    With `pad`, the other axes may differ too, and are filled up with that value at their ends.
    """
    if differentiable:
        [axis] = autograd.check("all_gather", comm, x, ReduceOp.SUM, out, async_op, axis, pad=pad is not None)
        result, rows = _differentiable_all_gather(comm, x, axis, algorithm)
        return (result, rows[:]) if return_counts else result
    if pad is None and algorithm is None and not (return_counts or async_op):
        result = DECLINED
        if axis:
            result = shortcuts.join(comm, "all_gather", x, out, 0, axis)
        elif type(x) in PLAIN_NUMBERS and out is None:
            result = shortcuts.gather_number(comm, "all_gather", x)
        if result is not DECLINED:
            return result
    return collective("all_gather", async_op, _all_gather, comm, x, out, axis, pad, return_counts, algorithm)


def _all_gather(
    comm: Communicator,
    queue: WorkQueue,
    x: Any,
    out: Any,
    axis: Any,
    pad: Any,
    return_counts: bool,
    algorithm: Any,
) -> WorkItem:
    join = Join(axis, return_counts, pad=pad, algorithm=checked_algorithm(algorithm))
    return joins.prepare(comm, queue, x, out, join)


def _differentiable_all_gather(
    comm: Communicator, x: Any, axis: int, algorithm: Any
) -> tuple[Any, list[int]]:
    rows: list[int] = []

    def forward(x: Any) -> Any:
        result, rows[:] = all_gather(comm, x, axis=axis, return_counts=True, algorithm=algorithm)
        return result

    def backward(gradient: Any) -> Any:
        return _differentiable_reduce_scatter(comm, gradient, ReduceOp.SUM, rows, axis, algorithm)

    return autograd.apply(comm, x if x.ndim else x.unsqueeze(0), forward, backward), rows


def reduce_scatter(
    comm: Communicator,
    x: Any,
    op: OpLike = "sum",
    *,
    out: Any = None,
    counts: Sequence[int] | None = None,
    axis: int = 0,
    algorithm: str | None = None,
    async_op: bool = False,
    differentiable: bool = False,
) -> Any:
    """This rank's rows of `x` combined across ranks: `counts[rank]` of them, or as `array_split` cuts."""
    if differentiable:
        [axis] = autograd.check("reduce_scatter", comm, x, op, out, async_op, axis)
        return _differentiable_reduce_scatter(comm, x, op, counts, axis, algorithm)
    return collective("reduce_scatter", async_op, _reduce_scatter, comm, x, op, out, counts, axis, algorithm)


def _reduce_scatter(
    comm: Communicator, queue: WorkQueue, x: Any, op: Any, out: Any, counts: Any, axis: Any, algorithm: Any
) -> WorkItem:
    op, algorithm = ops.checked(op), checked_algorithm(algorithm)

    def prepare_leaf(leaf: Any, out: Any) -> WorkItem:
        source = wrap(leaf)
        ops.check_tensor(op, source)
        source.check_detached()
        along = checked_axis("axis", axis, len(source.shape))
        rows = cut_rows(source, counts, comm.size, along)
        target = target_for(out, source, with_length(source.shape, along, rows[comm.rank]))

        def run(piggybacks: list[bytes]) -> Any:
            lengths = elements(source, rows, along)
            if isinstance(op, ReduceOp):
                on_device = everywhere(piggybacks, DEVICE)
                result, data = target.reserve(on_device), read_parts(source, rows, along, on_device)
                data = apart_from(result, data, -sum(lengths[: comm.rank]))
                comm.reduce_scatter(data, result, lengths, op, algorithm)
            else:
                stack = folds.stack_of_parts(comm, source, read_parts(source, rows, along), lengths)
                result = buffer_of(folds.accumulate(comm, queue, op, stack, source)[-1])
            target.commit(result)
            return target.source

        signature = {AXIS: along} | source.signature() | {"the op": str(op), COUNTS: tuple(rows)}
        is_plain = isinstance(op, ReduceOp) and not (along or algorithm)
        pattern = Pattern(source.dtype, op, is_cut=True) if is_plain else None
        return WorkItem(signature, run, placement(queue, source, target), source.nbytes, pattern=pattern)

    return leaf_by_leaf(prepare_leaf, x, out, {"the algorithm": algorithm})


def _differentiable_reduce_scatter(
    comm: Communicator, x: Any, op: Any, counts: Any, axis: int, algorithm: Any
) -> Any:
    def forward(x: Any) -> Any:
        return reduce_scatter(comm, x, op, counts=counts, axis=axis, algorithm=algorithm)

    def backward(gradient: Any) -> Any:
        whole, _ = _differentiable_all_gather(comm, gradient, axis, algorithm)
        return whole / comm.size if op == ReduceOp.MEAN else whole

    return autograd.apply(comm, x, forward, backward)


all_gather = with_fast_path(all_gather, _all_gather)
reduce_scatter = with_fast_path(reduce_scatter, _reduce_scatter)
