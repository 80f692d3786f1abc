"""The engine of algorithm="native": the MPI library's own collectives."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from collectives.comm._base.buffer import Buffer
from collectives.comm._base.counters import Counters
from collectives.comm._base.dtypes import FLOAT32, ReduceOp
from collectives.comm._engines.interface import reduce_as, share_of
from collectives.comm._transport.interface import Transport
from collectives.comm._transport.mpi import mpi_comm_of

_OPS = {ReduceOp.SUM: MPI.SUM, ReduceOp.PROD: MPI.PROD, ReduceOp.MIN: MPI.MIN, ReduceOp.MAX: MPI.MAX}
_MOST = 1 << 30  # bytes in one call: before MPI 4, counts and displacements are 32-bit


def _pieces(buffer: Buffer) -> Iterator[Buffer]:
    step = _MOST // buffer.dtype.itemsize
    return (buffer.slice(at, at + step) for at in range(0, buffer.count, step))


def _numbers(buffer: Buffer) -> Any:
    """mpi4py knows no MPI type for a dtype that spells out its byte order, even the native one."""
    return buffer.owner.view(np.uint8 if buffer.dtype.kind == "bool" else buffer.dtype.numpy)


class MPIEngine:
    def __init__(self, transport: Transport, counters: Counters) -> None:
        self._comm, self._counters = mpi_comm_of(transport), counters

    def all_reduce(self, source: Buffer, target: Buffer, op: ReduceOp) -> None:
        def reduce(work: Buffer, op: ReduceOp) -> Buffer:
            for piece in _pieces(work):
                self._comm.Allreduce(MPI.IN_PLACE, _numbers(piece), _OPS[op])
            return work

        self._counters.took("mpi", "native")
        reduce_as(
            FLOAT32 if source.dtype.narrow else source.dtype, source, target, op, self._comm.size, reduce
        )

    def reduce_scatter(self, source: Buffer, target: Buffer, counts: Sequence[int], op: ReduceOp) -> None:
        comm = self._comm

        def reduce(work: Buffer, op: ReduceOp) -> Buffer:
            if work.nbytes <= _MOST:
                result = work.scratch(target.count)
                comm.Reduce_scatter(_numbers(work), _numbers(result), counts, _OPS[op])
                return result
            for root in range(comm.size):
                for piece in map(_numbers, _pieces(share_of(work, counts, root))):
                    mine = root == comm.rank
                    comm.Reduce(MPI.IN_PLACE if mine else piece, piece if mine else None, _OPS[op], root)
            return share_of(work, counts, comm.rank)

        self._counters.took("mpi", "native")
        reduce_as(FLOAT32 if source.dtype.narrow else source.dtype, source, target, op, comm.size, reduce)

    def broadcast(self, buffer: Buffer, root: int) -> None:
        self._counters.took("mpi", "native")
        self._broadcast(buffer, root)

    def all_gather(self, source: Buffer, target: Buffer, counts: Sequence[int]) -> None:
        self._counters.took("mpi", "native")
        share_of(target, counts, self._comm.rank).assign(source)
        if target.nbytes <= _MOST:
            self._comm.Allgatherv(
                MPI.IN_PLACE, (target.memory(), [n * target.dtype.itemsize for n in counts])
            )
        else:
            for root in range(self._comm.size):
                self._broadcast(share_of(target, counts, root), root)

    def _broadcast(self, buffer: Buffer, root: int) -> None:
        for piece in _pieces(buffer):
            self._comm.Bcast(piece.memory(), root)
