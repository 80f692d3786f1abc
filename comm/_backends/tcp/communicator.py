"""The TCP back end: a host's ranks meet in shared memory, and hosts meet over sockets."""

import os
from typing import TYPE_CHECKING

from collectives.comm._base.arguments import DEFAULT_HEARTBEAT_TIMEOUT, initial_timeout, timeout_to_meet
from collectives.comm._bootstrap.interface import Processes
from collectives.comm._bootstrap.seat import Seat
from collectives.comm._engines.engine_set import MakeEngines, SharedMemoryEngineSet
from collectives.comm._group.communicator import Backend
from collectives.comm._group.group import RankGroup
from collectives.comm._runtime.progress import PROGRESS
from collectives.comm._transport.routed import RoutedTransport

from .job import JOBS, Job
from .shutdown import watch_exit

if TYPE_CHECKING:
    from collectives.comm._group.group import TopologySource


class TCPCommunicator(Backend):
    backend = "tcp"


def open_tcp_group(
    job: Job,
    device: str,
    topology: "TopologySource",
    timeout: float | None,
    make_engines: MakeEngines = SharedMemoryEngineSet,
) -> RankGroup:
    """Collective: a new group of all the job's ranks."""
    bootstrap = Processes(range(job.size), job.locate())
    parts = bootstrap, RoutedTransport(job.open_transport()), make_engines
    return RankGroup(*parts, PROGRESS, device=device, topology=topology, timeout=timeout)


def join(seat: Seat, timeout: float | None, heartbeat_timeout: float | None) -> Job:
    """Collective. A seat that a launcher gave leads to the same job each time, and any other to a new one."""
    PROGRESS.check_entry("init")
    PROGRESS.poll()  # closes the jobs that all ranks have left
    job = next((job for job in JOBS if seat.is_launchers and job.is_from(seat)), None)
    if job is None:
        job = Job(seat, (timeout_to_meet if seat.is_launchers else initial_timeout)(timeout))
        watch_exit(os.getpid())
    elif heartbeat_timeout is DEFAULT_HEARTBEAT_TIMEOUT:
        return job
    if job.connector:
        job.connector.heartbeat_timeout = heartbeat_timeout
    return job
