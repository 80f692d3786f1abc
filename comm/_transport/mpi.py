"""A transport over one MPI communicator, which it owns."""

import os
import time
from collections.abc import Sequence

from mpi4py import MPI

from .interface import PACKET_TAG, Post

_IDLE_POLL = 3e-5  # seconds; a poll that takes longer has moved data
_IDLE_SLEEP = 5e-4


class MPITransport:
    spins = 64  # enough for a round trip on a local network
    #: Set while another thread computes, so that idle polls sleep. A yield would hand over the core for
    #: a whole time slice, and leave the network idle; a sleeper gets it back when it wakes.
    shares_core = False
    _resumed = 0.0

    def __init__(self, comm: MPI.Intracomm) -> None:
        comm.Set_errhandler(MPI.ERRORS_RETURN)
        self.comm = comm
        self.rank, self.size = comm.rank, comm.size
        self.isend: Post = comm.Isend
        self.irecv: Post = comm.Irecv

    def poll(self, memory: memoryview) -> bool:
        # Not a standing Irecv: MPICH 5.0 loses messages when shared memory and UCX race to match one.
        message = self.comm.Improbe(MPI.ANY_SOURCE, PACKET_TAG)
        if message is None:
            return False
        message.Recv(memory)
        return True

    def pause(self, seconds: float) -> None:
        if seconds:
            time.sleep(seconds)
        elif self.shares_core:
            if time.perf_counter() - self._resumed < _IDLE_POLL:
                time.sleep(_IDLE_SLEEP)
            self._resumed = time.perf_counter()
        else:
            os.sched_yield()

    def split(self, members: Sequence[int]) -> "MPITransport | None":
        if not members:
            self.comm.Split(MPI.UNDEFINED)
            return None
        return MPITransport(MPI.Intracomm(self.comm.Split(members[0], members.index(self.rank))))

    def discard(self) -> None:
        status = MPI.Status()
        while message := self.comm.Improbe(status=status):
            message.Recv(bytearray(status.Get_count()))

    def free(self) -> None:
        self.comm.Free()
