"""The back ends that need no MPI: ranks that are threads, and the one rank that is alone."""

import threading
from typing import TYPE_CHECKING

from collectives.comm._group.communicator import DEFAULT_TIMEOUT, Backend, initial_timeout
from collectives.comm._runtime.progress import Station
from collectives.comm._system.rank_info import Member
from collectives.comm._transport.threads import Bell, Hub, ThreadWire

if TYPE_CHECKING:
    from collectives.comm._group.communicator import TopologySource


class ThreadRank:
    """One rank of a job made of threads. It opens any number of independent communicators."""

    def __init__(self, hub: Hub, rank: int, timeout: float | None) -> None:
        self.station = Station(len(hub.bells))
        self.timeout = timeout  # for communicators that do not choose one
        self.bell = hub.bells[rank]
        self._wire = ThreadWire(hub, rank)

    @classmethod
    def job(cls, size: int, timeout: float | None = DEFAULT_TIMEOUT) -> "list[ThreadRank]":
        hub = Hub([Bell() for _ in range(size)])
        return [cls(hub, rank, timeout) for rank in range(size)]

    def new_wire(self) -> ThreadWire:
        wire = self._wire.split(range(self._wire.size))
        assert wire
        return wire


class _Current(threading.local):
    rank: ThreadRank | None = None


#: The rank that this thread plays inside `testing.run`.
current = _Current()


class ThreadCommunicator(Backend):
    backend = "threads"
    _wire_path = "threads"

    def __init__(
        self, rank: ThreadRank, *, topology: "TopologySource" = None, timeout: float | None = DEFAULT_TIMEOUT
    ) -> None:
        if timeout is DEFAULT_TIMEOUT:
            timeout = rank.timeout
        wire = rank.new_wire()
        members = [Member(number, "localhost") for number in range(wire.size)]
        self._open(wire, rank.station, members, initial_timeout(timeout))
        self._settle(topology, timeout)


class NoOpCommunicator(ThreadCommunicator):
    """Rank 0 of 1, with the checks, shapes and results of any other communicator."""

    backend = "noop"

    def __init__(self, *, topology: "TopologySource" = None, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        super().__init__(ThreadRank.job(1)[0], topology=topology, timeout=timeout)
