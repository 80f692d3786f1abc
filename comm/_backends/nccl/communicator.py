"""The NCCL back end: GPU buffers go through NCCL, and everything else as on the MPI or the TCP back end."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Self

from collectives.comm._backends.mpi.communicator import MPICommunicator, open_mpi_group
from collectives.comm._base.arguments import DEFAULT_TIMEOUT
from collectives.comm._base.device import Device
from collectives.comm._base.errors import BackendUnavailableError, UsageError
from collectives.comm._engines.engine_set import Context, EngineSet, MakeEngines, NativeEngine
from collectives.comm._group.communicator import Backend
from collectives.comm._group.group import RankGroup, TopologySource
from collectives.comm._system.inventory import make_current, require, settle_local_rank

from . import startup

if TYPE_CHECKING:
    from mpi4py import MPI

#: Takes the device, the topology, the timeout and the engines.
OpenGroup = Callable[[str, TopologySource, float | None, MakeEngines], RankGroup]


class NCCLCommunicator(MPICommunicator):
    """The ranks of an mpi4py communicator, each on a GPU of its own: by default, its local rank's."""

    backend = "nccl"

    def __init__(
        self,
        mpi_comm: "MPI.Intracomm | None" = None,
        *,
        device: str | Device | None = None,
        topology: TopologySource = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        open_group = partial(open_mpi_group, type(self).__name__, mpi_comm)
        with closing(open_group("cpu", None, timeout)) as meeting, meeting.starting():
            settle_local_rank(meeting.control.all_gather, meeting.ranks)
        Backend.__init__(self, open_nccl_group(open_group, device, topology, timeout))

    def shrink(self) -> Self:
        from collectives.comm._backends.membership.shrink import shrink

        return shrink(self)


def open_nccl_group(
    open_group: OpenGroup, device: str | Device | None, topology: TopologySource, timeout: float | None
) -> RankGroup:
    """Collective: a group with NCCL's engines, whose bootstrap and transport are those of `open_group`."""
    try:
        report = startup.examine(None if device is None else require(device))
    except (UsageError, BackendUnavailableError) as error:  # the other ranks must hear of it
        report = startup.Report(False, str(error).rstrip("."))
    make_current(Device(report.device))

    def make_engines(context: Context, *, native: NativeEngine | None = None) -> EngineSet:
        links = startup.survey(context.control.all_gather, context.ranks, report)
        from .engine_set import NCCLEngineSet  # it imports CuPy, which all ranks are now known to have

        return NCCLEngineSet(context, None, links, native)

    return open_group(report.device, topology, timeout, make_engines)
