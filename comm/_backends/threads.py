"""The back ends that need no MPI: ranks that are threads, and the one rank that is alone."""

import threading
from typing import TYPE_CHECKING

from collectives.comm._group.communicator import DEFAULT_TIMEOUT, Backend, initial_timeout
from collectives.comm._runtime.progress import ProgressEngine
from collectives.comm._system.rank_info import RankInfo
from collectives.comm._transport.threads import Hub, ThreadTransport, Wakeup

if TYPE_CHECKING:
    from collectives.comm._group.communicator import TopologySource


class ThreadRank:
    """One rank of a job made of threads. It opens any number of independent communicators."""

    def __init__(self, hub: Hub, rank: int, timeout: float | None) -> None:
        self.progress = ProgressEngine(len(hub.wakeups))
        self.timeout = timeout  # for communicators that do not choose one
        self.wakeup = hub.wakeups[rank]
        self._transport = ThreadTransport(hub, rank)

    @classmethod
    def job(cls, size: int, timeout: float | None = DEFAULT_TIMEOUT) -> "list[ThreadRank]":
        hub = Hub([Wakeup() for _ in range(size)])
        return [cls(hub, rank, timeout) for rank in range(size)]

    def new_transport(self) -> ThreadTransport:
        transport = self._transport.split(range(self._transport.size))
        assert transport
        return transport


class _Current(threading.local):
    rank: ThreadRank | None = None


#: The rank that this thread plays inside `testing.run`.
current = _Current()


class ThreadCommunicator(Backend):
    backend = "threads"
    _transport_path = "threads"

    def __init__(
        self, rank: ThreadRank, *, topology: "TopologySource" = None, timeout: float | None = DEFAULT_TIMEOUT
    ) -> None:
        if timeout is DEFAULT_TIMEOUT:
            timeout = rank.timeout
        transport = rank.new_transport()
        rank_infos = [RankInfo(number, "localhost") for number in range(transport.size)]
        self._open(transport, rank.progress, rank_infos, initial_timeout(timeout))
        self._settle(topology, timeout)


class NoOpCommunicator(ThreadCommunicator):
    """Rank 0 of 1, with the checks, shapes and results of any other communicator."""

    backend = "noop"

    def __init__(self, *, topology: "TopologySource" = None, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        super().__init__(ThreadRank.job(1)[0], topology=topology, timeout=timeout)
