"""An engine runs the four bulk collectives one way: in shared memory, by a plan, or in a library."""

from collections.abc import Callable, Sequence
from typing import Protocol

from collectives.comm._base.buffer import Buffer
from collectives.comm._base.dtypes import DType, ReduceOp

#: Enqueues one kind of exchange from a source to a target, which are not empty and on one stream.
Direct = Callable[[Buffer, Buffer], None]


class Engine(Protocol):
    """The arguments are those of `Communicator`."""

    def all_reduce(self, source: Buffer, target: Buffer, op: ReduceOp) -> None: ...
    def broadcast(self, buffer: Buffer, root: int) -> None: ...
    def reduce_scatter(self, source: Buffer, target: Buffer, counts: Sequence[int], op: ReduceOp) -> None: ...
    def all_gather(self, source: Buffer, target: Buffer, counts: Sequence[int]) -> None: ...


def share_of(buffer: Buffer, counts: Sequence[int], rank: int) -> Buffer:
    start = sum(counts[:rank])
    return buffer.slice(start, start + counts[rank])


def reduce_as(
    dtype: DType,
    source: Buffer,
    target: Buffer,
    op: ReduceOp,
    size: int,
    reduce: Callable[[Buffer, ReduceOp], Buffer],
) -> None:
    """Reduce in `dtype`, which may be wider than the data's, and round once.

    `reduce(work, op)` never gets "mean". It may overwrite `work`, and returns the part meant for `target`.
    """
    in_target = dtype is source.dtype and target.count == source.count
    work = target if in_target else source.scratch(source.count, dtype)
    work.assign(source)
    result = reduce(work, ReduceOp.SUM if op is ReduceOp.MEAN else op)
    if op is ReduceOp.MEAN:
        result.fold([result], op, size)
    target.assign(result)
