"""The reductions that no engine has: scans, functions, and finding the rank that holds a minimum.

Each rank collects every rank's values for a share of the tensor, and folds them in rank order, on the host.
No plan takes part in the arithmetic, so none can reorder it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collectives._arrays import try_wrap
from collectives._arrays.host import buffer_of, elements_of
from collectives._arrays.tensor import NUMPY, Tensor
from collectives.comm._api.base import (
    FLOAT32,
    Buffer,
    Communicator,
    ReduceOp,
    all_gather_values,
    dtype_of,
    even_counts,
    format_error,
    host_scratch,
    is_from_signal_handler,
    reduce_into,
)
from collectives.comm._api.group import Pattern, WorkQueue, move

from . import scalars
from .ops import Function, Op
from .rows import elements
from .runner import raise_on_all_ranks

#: Item r holds rank r's values, flat.
Stack = NDArray[Any]
_ALL_TO_ALL = Pattern(is_cut=True)


def stack_of_parts(comm: Communicator, source: Tensor, parts: Buffer, lengths: list[int]) -> Stack:
    """Collective: every rank's part for this one. All ranks cut their buffers into those lengths."""
    mine = lengths[comm.rank]
    stack = host_scratch(mine * comm.size, parts.dtype)
    move(comm, _ALL_TO_ALL, parts, stack, lengths, [mine] * comm.size)
    return elements_of(stack, source.dtype).reshape(comm.size, mine // source.width)


class Shares:
    """Divides a tensor's rows among the ranks. Making it is collective, and so is each method.

    A short tensor is not divided: each rank's share is all of it, so that no result has to travel.
    """

    def __init__(self, comm: Communicator, queue: WorkQueue, source: Tensor) -> None:
        self._comm, data = comm, source.read()
        self._lengths: list[int] | None = None
        if data.nbytes <= queue.inline_bytes:
            queue.counters.took(queue.inline_path)
            joined = bytearray().join(queue.all_gather(data.owner.tobytes()))
            self.stack: Stack = np.frombuffer(joined, source.dtype.numpy).reshape(comm.size, source.count)
        else:
            self._lengths = elements(source, even_counts(source.shape[0] if source.shape else 1, comm.size))
            self.stack = stack_of_parts(comm, source, data, self._lengths)

    def join(self, share: NDArray[Any]) -> Buffer:
        """A whole tensor, from each rank's result for its share."""
        mine = buffer_of(share)
        if self._lengths is None:
            return mine
        whole = host_scratch(sum(self._lengths), mine.dtype)
        self._comm.all_gather(mine, whole, self._lengths, None)
        return whole

    def hand_back(self, stack: Stack) -> Buffer:
        """This rank's whole tensor, from the stacks in which each rank has a result for each."""
        comm = self._comm
        if self._lengths is None:
            return buffer_of(stack[comm.rank])
        results = buffer_of(stack)
        whole = host_scratch(sum(self._lengths), results.dtype)
        move(comm, _ALL_TO_ALL, results, whole, [self._lengths[comm.rank]] * comm.size, self._lengths)
        return whole


def accumulate(comm: Communicator, queue: WorkQueue, op: Op, stack: Stack, like: Tensor | None) -> Stack:
    """Collective: item r of the result combines items 0 to r. It may be `stack` itself.

    A user's function gets tensors such as `like`. If it fails on any rank, all ranks raise.
    """
    if isinstance(op, ReduceOp):
        return _accumulate_by_kernels(op, stack)
    if not op.is_users:
        for rank in range(1, len(stack)):
            op.combine(stack[rank - 1], stack[rank], out=stack[rank])  # type: ignore[call-arg]
        return stack
    cause = None
    try:
        for rank in range(1, len(stack) if stack.size else 0):
            _apply(op, stack[rank - 1].copy(), stack[rank], like)
    except Exception as error:
        if is_from_signal_handler(error):
            raise
        cause = error
    mine = "" if cause is None else f"{op} failed with {format_error(cause)}"
    problems = all_gather_values(queue.all_gather, mine)
    failed = {rank: problem for rank, problem in enumerate(problems) if problem}
    raise_on_all_ranks(comm, queue, failed, "could not reduce", cause)
    return stack


def _accumulate_by_kernels(op: ReduceOp, stack: Stack) -> Stack:
    """With the arithmetic of `all_reduce`, in which narrow floats are rounded once."""
    dtype = dtype_of(stack.dtype)
    wide = FLOAT32 if dtype.narrow else dtype
    totals = stack.astype(wide.numpy, copy=False)
    for rank in range(1, len(totals)):
        reduce_into(totals[rank], [totals[rank - 1], totals[rank]], wide, op)
    for rank in range(1, len(totals) if op is ReduceOp.MEAN else 0):
        reduce_into(totals[rank], [totals[rank]], wide, op, rank + 1)
    with np.errstate(all="ignore"):
        return totals.astype(stack.dtype, copy=False)


def _apply(op: Function, a: NDArray[Any], b: NDArray[Any], like: Tensor | None) -> None:
    """Leaves the result in `b`."""
    if like is None or like.library == NUMPY:
        values = _as_array(op.combine(a, b), b.shape)
    else:
        with like.on_its_stream():
            operands = [like.new(a.shape), like.new(b.shape)]
            for tensor, array in zip(operands, (a, b), strict=True):
                tensor.commit(buffer_of(array))
            values = _as_array(op.combine(*(tensor.source for tensor in operands)), b.shape)
    np.copyto(b, values, casting="unsafe" if dtype_of(b.dtype).narrow else "same_kind")


def _as_array(result: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    tensor = try_wrap(result)
    if tensor is None or tensor.shape != shape:
        raise ValueError(
            f"it returned {tensor or type(result).__name__}, not an array of {shape[0]} elements"
        )
    return elements_of(tensor.read(), tensor.dtype)


def lowest_ranks_with(best: NDArray[Any], stack: Stack) -> NDArray[np.int64]:
    """For each position, the first rank that holds the minimum or maximum. Any NaN is that."""
    ranks = np.zeros(len(best), np.int64)
    for rank, values in reversed(list(enumerate(stack))):
        ranks[(values == best) | (values != values)] = rank
    return ranks


def accumulate_numbers(
    comm: Communicator, queue: WorkQueue, op: Op, numbers: Sequence[Any], count: int
) -> Any:
    """Collective: the first `count` of all ranks' numbers combined, or None if that is 0."""
    if isinstance(op, ReduceOp):
        total = scalars.reduce(numbers, op)  # so that all ranks raise, if any does
        return total if count == len(numbers) else scalars.reduce(numbers[:count], op) if count else None
    are_pythons = not any(isinstance(number, np.generic) for number in numbers)
    is_exact = are_pythons and not op.is_users
    column = np.array(numbers, object) if is_exact else scalars.as_array(numbers)
    totals = accumulate(comm, queue, op, column[:, None], None)[:, 0]
    return (totals.tolist() if are_pythons else totals)[count - 1] if count else None
