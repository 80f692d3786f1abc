"""The back ends that need no MPI: ranks that are threads, and the one rank that is alone."""

import threading
from typing import TYPE_CHECKING

from collectives.comm._base.arguments import DEFAULT_TIMEOUT
from collectives.comm._base.wakeup import Wakeup
from collectives.comm._bootstrap.interface import InProcess
from collectives.comm._engines.engine_set import EngineSet
from collectives.comm._group.communicator import Backend
from collectives.comm._group.group import RankGroup
from collectives.comm._runtime.endpoint import endpoints_of
from collectives.comm._runtime.progress import ProgressEngine
from collectives.comm._transport.threads import Hub, ThreadTransport

if TYPE_CHECKING:
    from collectives.comm._group.group import TopologySource


class ThreadRank:
    """One rank of a job made of threads. It opens any number of independent communicators."""

    def __init__(self, hub: Hub, rank: int, timeout: float | None) -> None:
        self.progress = ProgressEngine(len(hub.wakeups))
        self.timeout = timeout  # for communicators that do not choose one
        self._wakeup = hub.wakeups[rank]
        self._transport = ThreadTransport(hub, rank)

    @classmethod
    def job(cls, size: int, timeout: float | None = DEFAULT_TIMEOUT) -> "list[ThreadRank]":
        hub = Hub([Wakeup() for _ in range(size)])
        return [cls(hub, rank, timeout) for rank in range(size)]

    def open_group(
        self, device: str = "cpu", topology: "TopologySource" = None, timeout: float | None = DEFAULT_TIMEOUT
    ) -> RankGroup:
        """Collective: a new group of all the job's ranks."""
        self.progress.check_entry("init")
        size = self._transport.size
        return RankGroup(
            InProcess(range(size)),
            self._transport.subgroup(range(size)),
            EngineSet,
            self.progress,
            device=device,
            topology=topology,
            timeout=self.timeout if timeout is DEFAULT_TIMEOUT else timeout,
        )

    def finish(self) -> None:
        """Wait for its communicators' background calls, and raise an error that nobody has taken."""
        for group in list(self.progress.communicators):
            group.finish_background_calls()

    def leave(self, reason: str, error: BaseException | None = None) -> None:
        """Close its communicators. `error` is what ended the rank."""
        if error:
            for group in list(self.progress.communicators):
                group.drop_background_calls(error)
        self.progress.leave(reason)

    def activity(self) -> list[int]:
        """Something that changes whenever the rank communicates, even if it is alone."""
        return [self._wakeup.count, *(endpoint.steps for endpoint in endpoints_of(self.progress))]


class _Current(threading.local):
    rank: ThreadRank | None = None


#: The rank that this thread plays inside `testing.run`.
current = _Current()


class ThreadCommunicator(Backend):
    """What a rank of `testing.run` gets."""

    backend = "threads"


class NoOpCommunicator(ThreadCommunicator):
    """Rank 0 of 1, with the checks, shapes and results of any other communicator."""

    backend = "noop"

    def __init__(self, *, topology: "TopologySource" = None, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        super().__init__(ThreadRank.job(1)[0].open_group("cpu", topology, timeout))
