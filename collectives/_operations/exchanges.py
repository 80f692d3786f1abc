"""all_to_all, gather and scatter: each is one `exchange` of rows."""

import marshal
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from collectives._arrays import current_streams, wrap
from collectives._arrays.tensor import Tensor
from collectives.comm._api.base import (
    Buffer,
    Communicator,
    DistributedError,
    ReduceOp,
    UsageError,
    checked_rank,
    even_counts,
)
from collectives.comm._api.group import WorkItem, WorkQueue

from . import autograd
from .header import Header, device_of
from .placement import DEVICE, HOST, everywhere, placement
from .rows import cut_rows, elements, row_signature, rows_of
from .runner import collective


def _cut(buffer: Buffer, tensor: Tensor, rows: list[int]) -> list[Buffer]:
    return [buffer.slice(*ends) for ends in pairwise(accumulate(elements(tensor, rows), initial=0))]


def _exchange_rows(
    comm: Communicator,
    on_device: bool,
    source: Tensor | None,
    sent: list[int],
    target: Tensor | None,
    received: list[int],
) -> Any:
    """Send `sent[r]` rows of `source` to each rank r, and fill `target` with `received[r]` rows from each."""
    outgoing = _cut(source.read(on_device), source, sent) if source else []
    result = target.reserve(on_device) if target else None
    incoming = _cut(result, target, received) if target and result else []
    if outgoing and incoming:
        incoming[comm.rank].assign(outgoing[comm.rank])
    # Starting with the next rank keeps all ranks from sending to one at the same moment.
    peers = [(comm.rank + step) % comm.size for step in range(1, comm.size)]
    comm.exchange(
        [(peer, outgoing[peer]) for peer in peers if outgoing and outgoing[peer].count],
        [(peer, incoming[peer]) for peer in reversed(peers) if incoming and incoming[peer].count],
    )
    if target is None or result is None:
        return None
    target.commit(result)
    return target.source


def _only(rank: int, rows: int, size: int) -> list[int]:
    return [rows if peer == rank else 0 for peer in range(size)]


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
    sent = cut_rows(source, counts, comm.size)

    def run(piggybacks: list[bytes]) -> Any:
        received = [marshal.loads(piggyback[1:])[comm.rank] for piggyback in piggybacks]
        target = source.new((sum(received), *source.shape[1:]))
        result = _exchange_rows(comm, everywhere(piggybacks, DEVICE), source, sent, target, received)
        return (result, received) if return_counts else result

    return WorkItem(row_signature(source), run, placement(queue, source) + marshal.dumps(sent), source.nbytes)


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

    def run(piggybacks: list[bytes]) -> Any:
        received = [marshal.loads(piggyback[1:]) for piggyback in piggybacks]
        target = source.new((sum(received), *source.shape[1:])) if comm.rank == root else None
        sent = _only(root, rows_of(source), comm.size)
        return _exchange_rows(comm, everywhere(piggybacks, DEVICE), source, sent, target, received)

    piggyback = placement(queue, source) + marshal.dumps(rows_of(source))
    return WorkItem(row_signature(source) | {"the root": root}, run, piggyback, source.nbytes)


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

    def run(piggybacks: list[bytes]) -> Any:
        header = Header.unpack(piggybacks[root][1:])
        rows = even_counts(header.shape[0], comm.size)
        shape = (rows[comm.rank], *header.shape[1:])
        try:
            target = source.new(shape) if source else header._replace(shape=shape).allocate(comm, streams)
        except UsageError as error:  # the other ranks go on, so this one must give up
            raise DistributedError(f"scatter: {error}") from error
        received = _only(root, shape[0], comm.size)
        return _exchange_rows(comm, piggybacks[root].startswith(DEVICE), source, rows, target, received)

    return WorkItem({"the root": root}, run, piggyback, source.nbytes if source else 0)
