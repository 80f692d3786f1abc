"""The MPI back end: a host's ranks meet in shared memory, and hosts meet over MPI."""

import os
from typing import TYPE_CHECKING, Self

import numpy as np

from collectives.comm._backends.threads import current
from collectives.comm._base.errors import UsageError
from collectives.comm._base.extension import HAVE_CORE, core
from collectives.comm._base.pool import POOL, Bytes
from collectives.comm._engines.interface import Engine
from collectives.comm._engines.shared_memory import (
    SegmentEngine,
    SharingError,
    join_segments,
    map_blocks,
    warn_of_fallback,
)
from collectives.comm._group.communicator import DEFAULT_TIMEOUT, Backend, initial_timeout
from collectives.comm._runtime.progress import PROGRESS
from collectives.comm._system.launchers import warn_if_not_alone
from collectives.comm._system.rank_info import cores_per_rank, is_oversubscribed

from .connect import duplicate, introduce
from .process import start_mpi

if TYPE_CHECKING:
    from mpi4py import MPI

    from collectives.comm._group.communicator import TopologySource


class MPICommunicator(Backend):
    """The ranks of an mpi4py communicator, by default the world. It works on a duplicate."""

    backend = "mpi"
    _transport_path = "mpi"

    def __init__(
        self,
        mpi_comm: "MPI.Intracomm | None" = None,
        *,
        topology: "TopologySource" = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        self._start(mpi_comm, topology, timeout, "cpu")

    def _start(
        self, mpi_comm: "MPI.Intracomm | None", topology: "TopologySource", timeout: float | None, device: str
    ) -> None:
        if current.rank and current.rank.progress.job_size > 1:
            raise UsageError(
                f"{type(self).__name__}: the ranks of testing.run are threads, which MPI cannot tell apart. "
                "Use the communicator that testing.run passes in, or collectives.init()"
            )
        world = start_mpi(initial_timeout(timeout))
        from mpi4py import MPI

        from collectives.comm._transport.mpi import MPITransport

        if mpi_comm is None:
            mpi_comm = world
        if not isinstance(mpi_comm, MPI.Comm) or not mpi_comm or mpi_comm.Is_inter():
            raise UsageError(f"MPICommunicator needs a live mpi4py intracommunicator, not {mpi_comm!r}")
        if world.size == 1 and mpi_comm != MPI.COMM_SELF:
            warn_if_not_alone()
        comm = duplicate(mpi_comm, initial_timeout(timeout))
        self._threads_allowed = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        self._open(MPITransport(comm), PROGRESS, introduce(comm, device), initial_timeout(timeout))
        self._settle(topology, timeout)

    def _connect(self, parent: Self | None) -> None:
        self._core_share: float = (
            parent._core_share if parent else cores_per_rank(self._rank_infos, self._rank_infos[self.rank])
        )
        self._sharing_error: SharingError | None = parent._sharing_error if parent else None
        segment = None
        if len(self._hosts) < self.size and not self._sharing_error:
            try:
                segment = join_segments(
                    self._control, self.rank, self._hosts, is_oversubscribed(self._core_share)
                )
            except SharingError as error:
                self._sharing_error = error.with_traceback(None)
                if self.rank == 0:
                    warn_of_fallback(error)
        self._segment = segment if len(self._hosts) == 1 else None
        if self._segment:
            self._queue.fast_path, self._queue.inline_path = self._segment, "shared_memory"
        elif len(self._hosts) == 1 < self.size:
            self._queue.inline_path = "fallback"
        if os.environ.get("COLLECTIVES_FAST_PATH") != "0" and HAVE_CORE and self.size <= core.MOST_INPUTS:
            self._fast_path = self._segment or self._queue.agree_on_fast_path

    def _make_engine(self, algorithm: str | None) -> Engine:
        if algorithm == "native":
            from collectives.comm._transport.mpi import MPITransport

            from .engine import NativeEngine

            assert isinstance(self._endpoint.transport, MPITransport)
            return NativeEngine(self._endpoint.transport.comm, self._queue.counters)
        if self._segment and algorithm in (None, "all_to_all"):
            return SegmentEngine(self._segment, self._queue.counters)
        return super()._make_engine(algorithm)

    def _shared_bytes(self, nbytes: int) -> Bytes | None:
        if not self._segment or not nbytes:
            return None
        try:
            mappings = map_blocks(self._control.all_gather, nbytes, range(self.size))
        except SharingError as error:
            if self.rank == 0:
                warn_of_fallback(error)
            return None
        memory: Bytes = np.frombuffer(self._segment.region(tuple(mappings)), np.uint8)
        POOL.account(memory, nbytes, "shared")
        return memory
