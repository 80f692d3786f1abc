"""A bootstrap tells a new communicator who its ranks are, and where they run."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from collectives.comm._base.gather import AllGather, all_gather_values
from collectives.comm._system.rank_info import RankInfo, numa_node, usable_cores


class Bootstrap(Protocol):
    @property
    def ids(self) -> Sequence[int]:
        """Each rank's number in the whole job."""

    def introduce(self, rank: int, device: str, all_gather: AllGather) -> Sequence[RankInfo]:
        """Collective: every rank's info, in rank order. `device` is this rank's."""


class KnownRanks(NamedTuple):
    """Ranks that have met before, as those of a split have."""

    infos: Sequence[RankInfo]

    @property
    def ids(self) -> Sequence[int]:
        return [info.id for info in self.infos]

    def introduce(self, rank: int, device: str, all_gather: AllGather) -> Sequence[RankInfo]:
        return self.infos


class InProcess(NamedTuple):
    """Ranks that are threads of this process."""

    ids: Sequence[int]

    def introduce(self, rank: int, device: str, all_gather: AllGather) -> Sequence[RankInfo]:
        return [RankInfo(id, "localhost", device=device) for id in self.ids]


class Location(NamedTuple):
    host_name: str
    host_key: int | str  # equal for exactly the ranks that can share memory; several hosts may have one name


class Processes(NamedTuple):
    """Ranks that are processes. `location` is this one's."""

    ids: Sequence[int]
    location: Location

    def introduce(self, rank: int, device: str, all_gather: AllGather) -> Sequence[RankInfo]:
        cores, (host_name, host_key) = usable_cores(), self.location
        me = RankInfo(self.ids[rank], host_name, numa_node(cores), cores, device)
        rows = all_gather_values(all_gather, (host_key, *me))
        infos = [RankInfo(*info) for _, *info in rows]
        names = {key: info.host for (key, *_), info in zip(rows, infos, strict=True)}
        if len(set(names.values())) < len(names):
            names = {key: f"{name}/{number}" for number, (key, name) in enumerate(names.items())}
        return [info._replace(host=names[key]) for (key, *_), info in zip(rows, infos, strict=True)]
