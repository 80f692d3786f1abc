"""The TCP back end: a host's ranks meet in shared memory, and hosts meet over sockets."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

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
from collectives.comm._transport.tcp import TCPTransport

from .job import JOBS, Job, locate, start_job
from .shutdown import watch_exit

if TYPE_CHECKING:
    from collectives.comm._group.group import TopologySource

_HEARTBEAT_TIMEOUT = "COLLECTIVES_HEARTBEAT_TIMEOUT"


class TCPCommunicator(Backend):
    backend = "tcp"

    def shrink(self) -> Self:
        from collectives.comm._backends.membership.shrink import shrink

        return shrink(self)


def open_tcp_group(
    open_transport: Callable[[], TCPTransport],
    device: str,
    topology: "TopologySource",
    timeout: float | None,
    make_engines: MakeEngines = SharedMemoryEngineSet,
) -> RankGroup:
    """Collective: a new group of all a job's ranks."""
    transport = open_transport()
    parts = Processes(transport.ids, locate()), RoutedTransport(transport), make_engines
    return RankGroup(*parts, PROGRESS, device=device, topology=topology, timeout=timeout)


def join(seat: Seat, timeout: float | None, heartbeat_timeout: float | None) -> Job:
    """Collective. A seat that a launcher gave leads to the same job each time, and any other to a new one."""
    PROGRESS.check_entry("init")
    PROGRESS.poll()  # closes the jobs that all ranks have left
    seconds = heartbeat_seconds(heartbeat_timeout)
    job = next(
        (job for job in JOBS if seat.from_launcher and job.launchers_place == seat.launchers_place), None
    )
    if job and heartbeat_timeout is DEFAULT_HEARTBEAT_TIMEOUT:
        return job
    # Whoever starts ranks by hand knows how far apart they start, so that timeout is taken as it is.
    job = job or start_job(seat, timeout_to_meet(timeout) if seat.from_launcher else initial_timeout(timeout))
    if job.connector:
        job.connector.heartbeat_timeout = seconds
        watch_exit(os.getpid()).rank = job.rank
    return job


def heartbeat_seconds(given: float | None) -> float | None:
    if given is not DEFAULT_HEARTBEAT_TIMEOUT:
        return given
    text = os.environ.get(_HEARTBEAT_TIMEOUT)
    try:
        return checked_timeout(float(text or DEFAULT_HEARTBEAT_TIMEOUT))
    except ValueError:
        raise named(
            "init", UsageError(f"{_HEARTBEAT_TIMEOUT} must be a number of seconds, not {text!r}")
        ) from None
