"""A transport over one MPI communicator, which it owns."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mpi4py import MPI

from collectives.comm._base.errors import BackendUnavailableError

from .interface import PACKET_TAG, SUBGROUP_TAG, Post, Transport
from .routed import RoutedTransport

_TESTS_PER_LOOK = 16


class MPITransport(Transport):
    name = "mpi"
    spins = 64  # enough for a round trip on a local network

    def __init__(self, comm: MPI.Intracomm) -> None:
        comm.Set_errhandler(MPI.ERRORS_RETURN)
        self.comm = comm
        self.rank, self.size = comm.rank, comm.size
        self.thread_safe = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        self._status = MPI.Status()
        self.isend: Post = comm.Isend
        self.irecv: Post = comm.Irecv

    def poll(self, memory: memoryview) -> bool:
        # Not a standing Irecv: MPICH 5.0 loses messages when shared memory and UCX race to match one.
        if not self.comm.Iprobe(MPI.ANY_SOURCE, PACKET_TAG, self._status):
            return False
        self.comm.Recv(memory, self._status.source, PACKET_TAG)
        return True

    def pause(self, seconds: float) -> None:
        time.sleep(seconds)

    def split(self, members: Sequence[int]) -> "MPITransport | None":
        color, key = (members[0], members.index(self.rank)) if members else (MPI.UNDEFINED, 0)
        with making_a_communicator():
            comm = self.comm.Split(color, key)
        return MPITransport(MPI.Intracomm(comm)) if members else None

    def subgroup(self, members: Sequence[int]) -> "MPITransport":
        everyone = self.comm.Get_group()
        group = everyone.Incl(members)
        try:
            with making_a_communicator():
                return MPITransport(MPI.Intracomm(self.comm.Create_group(group, SUBGROUP_TAG)))
        finally:
            group.Free()
            everyone.Free()

    def discard(self) -> None:
        # Not Improbe: an interrupt would lose the matched message, and its sender would wait for ever.
        status = MPI.Status()
        while self.comm.Iprobe(status=status):
            self.comm.Recv(bytearray(status.Get_count()), status.source, status.tag)

    def free(self) -> None:
        self.comm.Free()


def mpi_comm_of(transport: Transport) -> MPI.Intracomm:
    """The MPI communicator under the transport of an MPI or NCCL back end."""
    assert isinstance(transport, RoutedTransport) and isinstance(transport.network, MPITransport)
    return transport.network.comm


def has_completed(request: MPI.Request) -> bool:
    """MPI moves a collective on only a little in each test, so one look makes several."""
    return any(request.Test() for _ in range(_TESTS_PER_LOOK))


@contextmanager
def making_a_communicator() -> Iterator[None]:
    """MPI has a limited number of communicators, and no error class for having run out."""
    try:
        yield
    except MPI.Exception as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise BackendUnavailableError(
            f"MPI could not make another communicator ({cause}). It allows only so many at a time, and each "
            "of ours takes two: close those that are no longer needed, on all their ranks"
        ) from None
