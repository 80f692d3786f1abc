"""The TCP back end: a host's ranks meet in shared memory, and hosts meet over sockets."""

import os
from typing import TYPE_CHECKING

from collectives.comm._base.arguments import (
    DEFAULT_HEARTBEAT_TIMEOUT,
    checked_timeout,
    initial_timeout,
    timeout_to_meet,
)
from collectives.comm._base.errors import UsageError, named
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

_HEARTBEAT_TIMEOUT = "COLLECTIVES_HEARTBEAT_TIMEOUT"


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
    is_given = heartbeat_timeout is not DEFAULT_HEARTBEAT_TIMEOUT
    seconds = heartbeat_timeout if is_given else _usual_heartbeat_timeout()
    job = next(
        (job for job in JOBS if seat.from_launcher and job.launchers_place == seat.launchers_place), None
    )
    if job and not is_given:
        return job
    # Whoever starts ranks by hand knows how far apart they start, so that timeout is taken as it is.
    job = job or Job(seat, timeout_to_meet(timeout) if seat.from_launcher else initial_timeout(timeout))
    if job.connector:
        job.connector.heartbeat_timeout = seconds
        watch_exit(os.getpid()).rank = job.rank
    return job


def _usual_heartbeat_timeout() -> float | None:
    text = os.environ.get(_HEARTBEAT_TIMEOUT)
    try:
        return checked_timeout(float(text or DEFAULT_HEARTBEAT_TIMEOUT))
    except ValueError:
        raise named(
            "init", UsageError(f"{_HEARTBEAT_TIMEOUT} must be a number of seconds, not {text!r}")
        ) from None
