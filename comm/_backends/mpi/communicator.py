"""The MPI back end: a host's ranks meet in shared memory, and hosts meet over MPI."""

from functools import partial
from typing import TYPE_CHECKING

from collectives.comm._backends.threads import current
from collectives.comm._base.arguments import DEFAULT_TIMEOUT, initial_timeout, timeout_to_meet
from collectives.comm._base.errors import UsageError
from collectives.comm._engines.engine_set import MakeEngines, SharedMemoryEngineSet
from collectives.comm._group.communicator import Backend
from collectives.comm._group.group import RankGroup
from collectives.comm._runtime.progress import PROGRESS
from collectives.comm._system.launchers import warn_if_not_alone
from collectives.comm._transport.routed import RoutedTransport

from .process import start_mpi

if TYPE_CHECKING:
    from mpi4py import MPI

    from collectives.comm._group.group import TopologySource


class MPICommunicator(Backend):
    """The ranks of an mpi4py communicator, by default the world. It works on a duplicate."""

    backend = "mpi"

    def __init__(
        self,
        mpi_comm: "MPI.Intracomm | None" = None,
        *,
        topology: "TopologySource" = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        super().__init__(open_mpi_group(type(self).__name__, mpi_comm, "cpu", topology, timeout))


def open_mpi_group(
    call: str,
    mpi_comm: "MPI.Intracomm | None",
    device: str,
    topology: "TopologySource",
    timeout: float | None,
    make_engines: MakeEngines = SharedMemoryEngineSet,
) -> RankGroup:
    """Collective: start MPI if need be, and make a group whose bootstrap and transport are MPI's."""
    if current.rank and current.rank.progress.job_size > 1:
        raise UsageError(
            f"{call}: the ranks of testing.run are threads, which MPI cannot tell apart. "
            "Use the communicator that testing.run passes in, or collectives.init()"
        )
    PROGRESS.check_entry("init")
    world = start_mpi(initial_timeout(timeout))
    from mpi4py import MPI

    from collectives.comm._bootstrap.mpi import find_ranks
    from collectives.comm._transport.mpi import MPITransport

    from .connect import duplicate
    from .engine import MPIEngine

    if mpi_comm is None:
        mpi_comm = world
    if not isinstance(mpi_comm, MPI.Comm) or not mpi_comm or mpi_comm.Is_inter():
        raise UsageError(f"MPICommunicator needs a live mpi4py intracommunicator, not {mpi_comm!r}")
    if world.size == 1 and mpi_comm != MPI.COMM_SELF:
        warn_if_not_alone()
    comm = duplicate(mpi_comm, timeout_to_meet(timeout))
    parts = find_ranks(comm), RoutedTransport(MPITransport(comm)), partial(make_engines, native=MPIEngine)
    return RankGroup(*parts, PROGRESS, device=device, topology=topology, timeout=timeout)
