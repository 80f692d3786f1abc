"""Ranks that an MPI launcher started."""

import os
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import NoReturn

import numpy as np
from mpi4py import MPI

from .interface import Location, ProcessBootstrap


class MPIBootstrap(ProcessBootstrap):
    """Its calls have no deadline, so all ranks must be known to be there."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self.rank, self.size = comm.rank, comm.size

    def all_gather(self, blob: bytes) -> list[bytes]:
        lengths = np.empty(self.size, np.int64)
        self._comm.Allgather(np.array([len(blob)], np.int64), lengths)
        counts: list[int] = lengths.tolist()
        joined = bytearray(sum(counts))
        self._comm.Allgatherv(blob, (joined, counts))
        return [bytes(joined[start:stop]) for start, stop in pairwise(accumulate(counts, initial=0))]

    def locate(self) -> Location:
        host = self._comm.Split_type(MPI.COMM_TYPE_SHARED)
        first_rank = ranks_in(self._comm, host)[0]
        host.Free()
        return Location(MPI.COMM_WORLD.rank, MPI.Get_processor_name(), first_rank)

    def abort(self, status: int) -> NoReturn:
        try:
            with suppress(MPI.Exception):
                self._comm.Abort(status)
        finally:
            os._exit(status)  # MPICH's abort can return, before the launcher has acted on it


def ranks_in(whole: MPI.Comm, part: MPI.Comm) -> list[int]:
    """The numbers that the ranks of `part` have in `whole`."""
    part_group, whole_group = part.Get_group(), whole.Get_group()
    ranks = part_group.Translate_ranks(None, whole_group)
    part_group.Free()
    whole_group.Free()
    return ranks
