"""What ranks learn about each other at start-up."""

import fnmatch
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class RankInfo(NamedTuple):
    id: int  # its rank in the whole job
    host: str
    numa: int | None = None
    cores: frozenset[int] = frozenset()
    device: str = "cpu"


def usable_cores() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def numa_node(cores: frozenset[int]) -> int | None:
    """The NUMA node that holds all these cores, if one does."""
    nodes: set[int] = set()
    for core in cores:
        with suppress(FileNotFoundError, PermissionError):
            names = os.listdir(f"/sys/devices/system/cpu/cpu{core}")
            nodes.update(int(name.removeprefix("node")) for name in fnmatch.filter(names, "node[0-9]*"))
    return nodes.pop() if len(nodes) == 1 else None


def cache_bytes(level: int, default: int) -> int:
    """The size of the first core's level-2 or level-3 cache."""
    with suppress(OSError, ValueError):
        return (
            int(Path(f"/sys/devices/system/cpu/cpu0/cache/index{level}/size").read_text().rstrip("K\n")) << 10
        )
    return default


class RankTable:
    """A communicator's ranks, as one of them sees them.

    `core_share` is this rank's share of its cores. A part of a job is given that of the whole, because the
    ranks that are left out still run there.
    """

    def __init__(self, rank: int, infos: Sequence[RankInfo], core_share: float | None = None) -> None:
        self.rank, self.size, self.infos, self.me = rank, len(infos), infos, infos[rank]
        by_host: dict[str, list[int]] = {}
        for peer, info in enumerate(infos):
            by_host.setdefault(info.host, []).append(peer)
        self.hosts = list(by_host.values())  # the ranks of each, in the order of their first ranks
        self.neighbours = by_host[self.me.host]  # this rank is one of them
        self.core_share = cores_per_rank(infos, self.me) if core_share is None else core_share


def cores_per_rank(rank_infos: Sequence[RankInfo], me: RankInfo) -> float:
    """This rank's fair share of the cores that it may run on. Below 1, ranks outnumber cores."""
    neighbours = [info.cores for info in rank_infos if info.host == me.host]
    return sum(1 / sum(core in cores for cores in neighbours) for core in me.cores)


def is_oversubscribed(share: float) -> bool:
    """Whether a share of the cores is less than one, allowing for rounding in its sum."""
    return share < 0.999
