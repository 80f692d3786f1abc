"""Every collective on tensors is an exchange: each sender gives each receiver a part of its tensor, and the
receiver joins the parts or reduces them. A pattern says which exchange."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from collectives.comm._base.buffer import Buffer, bytes_buffer
from collectives.comm._base.dtypes import DType, ReduceOp
from collectives.comm.protocol import Communicator

NOTHING = bytes_buffer(b"")


class Pattern(NamedTuple):
    dtype: DType | None = None  # None if this rank does not know it yet
    op: ReduceOp | None = None  # None joins
    sender: int | None = None  # None is every rank
    receiver: int | None = None
    is_cut: bool = False  # each receiver's part is its own rows, and not the whole
    in_place: bool = False


def move(
    comm: Communicator, pattern: Pattern, source: Buffer, target: Buffer, sent: list[int], received: list[int]
) -> None:
    """Run an exchange that the ranks have agreed on, with that many elements for and from each rank.
    A buffer is empty on a rank that does not send, or does not receive."""
    _, op, sender, receiver, is_cut, in_place = pattern
    if op and is_cut:
        comm.reduce_scatter(source, target, sent, op, None)
    elif op:
        gets_result = receiver in (None, comm.rank)
        result = source if in_place else target if gets_result else source.scratch(source.count)
        comm.all_reduce(source, result, op, None)
    elif is_cut or receiver is not None:
        _exchange(comm, _cut(source, sent), _cut(target, received))
    elif sender is None:
        comm.all_gather(source, target, received, None)
    else:
        if comm.rank == sender and not in_place:
            target.assign(source)
        comm.broadcast(target, sender, None)


def only(rank: int, count: int, size: int) -> list[int]:
    return [count if peer == rank else 0 for peer in range(size)]


def _cut(buffer: Buffer, counts: list[int]) -> list[Buffer]:
    return [buffer.slice(*ends) for ends in pairwise(accumulate(counts, initial=0))]


def _exchange(comm: Communicator, outgoing: Sequence[Buffer], incoming: Sequence[Buffer]) -> None:
    if incoming[comm.rank].count:
        incoming[comm.rank].assign(outgoing[comm.rank])
    # Starting with the next rank keeps all ranks from sending to one at the same moment.
    peers = [(comm.rank + step) % comm.size for step in range(1, comm.size)]
    comm.exchange(
        [(peer, outgoing[peer]) for peer in peers if outgoing[peer].count],
        [(peer, incoming[peer]) for peer in reversed(peers) if incoming[peer].count],
    )
