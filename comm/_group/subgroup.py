"""A communicator that only its own members help to make. `split` needs every rank of the parent."""

import marshal
from collections.abc import Sequence

from collectives.comm._base.buffer import host_scratch
from collectives.comm._base.dtypes import UINT8
from collectives.comm._base.errors import MismatchError, name_ranks
from collectives.comm._runtime.endpoint import Endpoint
from collectives.comm._transport.interface import SUBGROUP_TAG, Transport

from .communicator import Backend

_TAG = (1 << 31) - 1  # beyond those of users and of GPU messages


def subgroup(parent: Backend, ranks: Sequence[int], timeout: float | None) -> Backend:
    """The communicator of `ranks`, in that order. They all call this, and the other ranks need not."""
    parent.sync()
    _meet(parent, list(ranks))
    child = parent._adopt(_transport_among(parent._endpoint, ranks), ranks, timeout)
    child._open_host()
    return child


def _meet(parent: Backend, ranks: list[int]) -> None:
    """Making a transport cannot be interrupted, so first learn that all members are here and agree."""
    parent._endpoint.check("new_group")
    nothing, peers = host_scratch(0, UINT8), [rank for rank in ranks if rank != parent.rank]
    for peer in peers:
        parent.send(marshal.dumps(ranks), nothing, peer, _TAG)
    lists = {parent.rank: ranks}
    for peer in peers:
        if all(peer in listed for listed in lists.values()):  # a disputed member may never come
            try:
                lists[peer] = marshal.loads(parent.recv(peer, _TAG, lambda _: nothing).header)
            except Exception as error:
                error.add_note(f"This was in new_group({ranks}), which every member must call.")
                raise
    if others := sorted(peer for peer, listed in lists.items() if listed != ranks):
        raise MismatchError(
            f"new_group: rank {parent.rank} asked for the ranks {ranks}, but {name_ranks(others[:1])} asked "
            f"for {lists[others[0]]}. Members must make their groups in the same order"
        )


def _transport_among(endpoint: Endpoint, ranks: Sequence[int]) -> Transport:
    if len(ranks) == endpoint.transport.size:
        transport = endpoint.transport.split(ranks)
        assert transport
        return transport
    from mpi4py import MPI

    from collectives.comm._transport.mpi import MPITransport

    assert isinstance(endpoint.transport, MPITransport)
    everyone = endpoint.transport.comm.Get_group()
    group = everyone.Incl(ranks)
    comm = endpoint.transport.comm.Create_group(group, SUBGROUP_TAG)
    group.Free()
    everyone.Free()
    return MPITransport(MPI.Intracomm(comm))
