"""A bootstrap tells a new communicator who its ranks are, and where they run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn, Protocol

from collectives.comm._base.errors import PeerLostError, could_not_start, in_call
from collectives.comm._base.gather import all_gather_or_raise
from collectives.comm._system.rank_info import RankInfo, numa_node, usable_cores


class Bootstrap(Protocol):
    def introduce(self, device: str) -> Sequence[RankInfo]:
        """Collective: every rank's info, in rank order. `device` is this rank's."""


class KnownRanks(NamedTuple):
    """Ranks that have met before, as those of a split have."""

    infos: Sequence[RankInfo]

    def introduce(self, device: str) -> Sequence[RankInfo]:
        return self.infos


class InProcess(NamedTuple):
    """Ranks that are threads of this process."""

    size: int

    def introduce(self, device: str) -> Sequence[RankInfo]:
        return [RankInfo(rank, "localhost", device=device) for rank in range(self.size)]


class Location(NamedTuple):
    id: int  # the rank in the whole job
    host_name: str
    host_key: int  # equal for exactly the ranks that can share memory; several hosts may have one name


class ProcessBootstrap(ABC):
    """Ranks that are processes. A subclass says how they reach each other before they have a transport."""

    rank: int
    size: int

    @abstractmethod
    def all_gather(self, blob: bytes) -> list[bytes]: ...

    @abstractmethod
    def locate(self) -> Location:
        """Collective: where this rank runs."""

    @abstractmethod
    def abort(self, status: int) -> NoReturn:
        """End every rank, and the job, with that status."""

    def introduce(self, device: str) -> Sequence[RankInfo]:
        location = self.locate()
        try:
            cores = usable_cores()
            me = RankInfo(location.id, location.host_name, numa_node(cores), cores, device)
        except BaseException as error:  # the other ranks are waiting for this one's info
            with suppress(PeerLostError):
                all_gather_or_raise(self.all_gather, None, could_not_start(error), _peer_lost)
            raise
        rows = all_gather_or_raise(self.all_gather, (location.host_key, *me), "", _peer_lost)
        infos = [RankInfo(*info) for _, *info in rows]
        names = {key: info.host for (key, *_), info in zip(rows, infos, strict=True)}
        if len(set(names.values())) < len(names):
            names = {key: f"{name}/{number}" for number, (key, name) in enumerate(names.items())}
        return [info._replace(host=names[key]) for (key, *_), info in zip(rows, infos, strict=True)]


def _peer_lost(ranks: str, reason: str) -> PeerLostError:
    return in_call("init", PeerLostError(f"{ranks} {reason}"))
