"""all_to_all, gather and scatter: each is one `exchange` of rows."""

import marshal
from collections.abc import Sequence
from typing import Any

from collectives._arrays import current_streams, wrap
from collectives._arrays.tensor import Tensor
from collectives.comm._api.base import (
    Communicator,
    DistributedError,
    ReduceOp,
    UsageError,
    bytes_buffer,
    checked_rank,
    even_counts,
)
from collectives.comm._api.group import Pattern, WorkItem, WorkQueue, move, only

from . import autograd
from .header import Header, device_of
from .placement import DEVICE, HOST, everywhere, placement
from .recipes import with_fast_path
from .rows import cut_rows, elements, row_signature, rows_of
from .runner import collective

_NOTHING = bytes_buffer(b"")


def _exchange_rows(
    comm: Communicator,
    pattern: Pattern,
    on_device: bool,
    source: Tensor | None,
    sent: list[int],
    target: Tensor | None,
    received: list[int],
) -> Any:
    """Send `sent[r]` rows of `source` to each rank r, and fill `target` with `received[r]` rows from each."""
    data, sent = (source.read(on_device), elements(source, sent)) if source else (_NOTHING, [0] * comm.size)
    if target is None:
        return move(comm, pattern, data, _NOTHING, sent, [0] * comm.size)
    result = target.reserve(on_device)
    move(comm, pattern, data, result, sent, elements(target, received))
    target.commit(result)
    return target.source


def all_to_all(
    comm: Communicator,
    x: Any,
    *,
    counts: Sequence[int] | None = None,
    return_counts: bool = False,
    async_op: bool = False,
    differentiable: bool = False,
) -> Any:
    """Send `counts[i]` rows to rank i, and return the rows received, in rank order."""
    if differentiable:
        return _differentiable_all_to_all(comm, x, counts, return_counts, async_op)
    return collective("all_to_all", async_op, _all_to_all, comm, x, counts, return_counts)


def _all_to_all(comm: Communicator, queue: WorkQueue, x: Any, counts: Any, return_counts: bool) -> WorkItem:
    source = wrap(x)
    source.check_detached()
    sent, pattern = cut_rows(source, counts, comm.size), Pattern(source.dtype, is_cut=True)

    def run(piggybacks: list[bytes]) -> Any:
        received = [marshal.loads(piggyback[1:])[comm.rank] for piggyback in piggybacks]
        target = source.new((sum(received), *source.shape[1:]))
        result = _exchange_rows(comm, pattern, everywhere(piggybacks, DEVICE), source, sent, target, received)
        return (result, received) if return_counts else result

    piggyback = placement(queue, source) + marshal.dumps(sent)
    return WorkItem(row_signature(source), run, piggyback, source.nbytes, pattern=pattern)


def _differentiable_all_to_all(
    comm: Communicator, x: Any, counts: Any, return_counts: bool, async_op: bool
) -> Any:
    autograd.check("all_to_all", comm, x, ReduceOp.SUM, None, async_op)
    received: list[int] = []

    def forward(x: Any) -> Any:
        result, received[:] = all_to_all(comm, x, counts=counts, return_counts=True)
        return result

    result = autograd.apply(
        comm, x, forward, lambda gradient: _differentiable_all_to_all(comm, gradient, received, False, False)
    )
    return (result, received[:]) if return_counts else result


def gather(comm: Communicator, x: Any, root: int = 0, *, async_op: bool = False) -> Any:
    """All ranks' tensors joined along axis 0 on `root`; None on the other ranks."""
    return collective("gather", async_op, _gather, comm, x, root)


def _gather(comm: Communicator, queue: WorkQueue, x: Any, root: Any) -> WorkItem:
    source, root = wrap(x), checked_rank("root", root, comm.size)
    source.check_detached()
    pattern = Pattern(source.dtype, receiver=root)

    def run(piggybacks: list[bytes]) -> Any:
        received = [marshal.loads(piggyback[1:]) for piggyback in piggybacks]
        target = source.new((sum(received), *source.shape[1:])) if comm.rank == root else None
        sent = only(root, rows_of(source), comm.size)
        return _exchange_rows(comm, pattern, everywhere(piggybacks, DEVICE), source, sent, target, received)

    piggyback = placement(queue, source) + marshal.dumps(rows_of(source))
    return WorkItem(
        row_signature(source) | {"the root": root}, run, piggyback, source.nbytes, pattern=pattern
    )


def scatter(comm: Communicator, x: Any, root: int = 0, *, async_op: bool = False) -> Any:
    """This rank's rows of the root's `x`, cut as `array_split` cuts. The other ranks pass None."""
    return collective("scatter", async_op, _scatter, comm, x, root)


def _scatter(comm: Communicator, queue: WorkQueue, x: Any, root: Any) -> WorkItem:
    root = checked_rank("root", root, comm.size)
    source, piggyback = None, HOST
    if comm.rank == root:
        source = wrap(x, "the root's x")
        source.check_detached()
        cut_rows(source, None, comm.size)
        piggyback = placement(queue, source) + Header.pack(source)
    streams = None if source else current_streams(device_of(comm))
    pattern = Pattern(source.dtype if source else None, sender=root, is_cut=True)

    def run(piggybacks: list[bytes]) -> Any:
        header = Header.unpack(piggybacks[root][1:])
        rows = even_counts(header.shape[0], comm.size)
        shape = (rows[comm.rank], *header.shape[1:])
        try:
            target = source.new(shape) if source else header._replace(shape=shape).allocate(comm, streams)
        except UsageError as error:  # the other ranks go on, so this one must give up
            raise DistributedError(f"scatter: {error}") from error
        received = only(root, shape[0], comm.size)
        return _exchange_rows(
            comm, pattern, piggybacks[root].startswith(DEVICE), source, rows, target, received
        )

    return WorkItem({"the root": root}, run, piggyback, source.nbytes if source else 0, pattern=pattern)


all_to_all = with_fast_path(all_to_all, _all_to_all)
gather = with_fast_path(gather, _gather)
scatter = with_fast_path(scatter, _scatter)
