"""scan."""

import math
from typing import Any

import numpy as np

from collectives._arrays import is_tensor, wrap
from collectives._arrays.host import buffer_of
from collectives.comm._api.base import Communicator, ReduceOp
from collectives.comm._api.group import WorkItem, WorkQueue

from . import folds, ops, scalars, shortcuts
from .leaf_by_leaf import leaf_by_leaf
from .ops import Op, OpLike
from .outs import target_for
from .recipes import DECLINED
from .reductions import on_numbers
from .runner import collective
from .scalars import PLAIN_NUMBERS


def scan(
    comm: Communicator,
    x: Any,
    op: OpLike = "sum",
    *,
    exclusive: bool = False,
    out: Any = None,
    async_op: bool = False,
) -> Any:
    """A new tensor, number or container that combines the `x` of ranks 0 to this one.

    `exclusive` leaves this rank out. Rank 0 then gets the op's identity, or None if it has none.
    """
    if type(x) in PLAIN_NUMBERS and out is None and not async_op:

        def fold(numbers: list[Any], op: ReduceOp) -> Any:
            earlier = numbers[: comm.rank + (not exclusive)]
            return scalars.reduce(earlier, op) if earlier else _identity_for(x, op)

        if (
            total := shortcuts.fold_number(comm, "scan", x, op, fold, exclusive=bool(exclusive))
        ) is not DECLINED:
            return total
    return collective("scan", async_op, _scan, comm, x, op, bool(exclusive), out)


def _scan(comm: Communicator, queue: WorkQueue, x: Any, op: Any, exclusive: bool, out: Any) -> WorkItem:
    op = ops.checked(op)

    def prepare_leaf(leaf: Any, out: Any) -> WorkItem:
        return (_of_tensors if is_tensor(leaf) else _of_numbers)(comm, queue, leaf, op, exclusive, out)

    return leaf_by_leaf(prepare_leaf, x, out, {"the op": str(op), "exclusive": exclusive})


def _of_tensors(comm: Communicator, queue: WorkQueue, x: Any, op: Op, exclusive: bool, out: Any) -> WorkItem:
    source = wrap(x)
    ops.check_tensor(op, source)
    source.check_detached()
    target = target_for(out, source, source.shape)

    def run(piggybacks: list[bytes]) -> Any:
        shares = folds.Shares(comm, queue, source)
        stack = shares.stack
        if exclusive:  # item 0 is left over, and only keeps rank 0's place
            stack[1:] = folds.accumulate(comm, queue, op, stack[:-1], source)
        else:
            stack = folds.accumulate(comm, queue, op, stack, source)
        result = shares.hand_back(stack)
        if exclusive and comm.rank == 0:
            if (identity := ops.identity(op, source.dtype)) is None:
                return None
            result = buffer_of(np.full(source.count, identity))
        target.commit(result)
        return target.source

    return WorkItem(source.signature(), run, nbytes=source.nbytes)


def _of_numbers(comm: Communicator, queue: WorkQueue, x: Any, op: Op, exclusive: bool, out: Any) -> WorkItem:
    def finish(numbers: list[Any]) -> Any:
        count = comm.rank + (not exclusive)
        total = folds.accumulate_numbers(comm, queue, op, numbers, count)
        return total if count else _identity_for(x, op)

    return on_numbers(queue, x, op, out, finish)


def _identity_for(number: Any, op: Op) -> Any:
    if type(number) is int and op in (ReduceOp.MIN, ReduceOp.MAX):  # Python's integers have no limits
        return math.inf if op is ReduceOp.MIN else -math.inf
    dtype = scalars.dtype_of_number(number)
    identity = ops.identity(op, scalars.widened(dtype, op) if isinstance(op, ReduceOp) else dtype)
    return None if identity is None else identity[()] if isinstance(number, np.generic) else identity.item()
