"""Applies a planner to a topology: flat over all ranks, or across hosts with local phases around it.

Across hosts the vector is shared among *lanes*. A lane has one rank on every host, and only lanes use the
network, so each byte enters a host once. One lane (of *leaders*) needs the fewest messages; as many lanes
as the smallest host has ranks spread the local work.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from . import _all_to_all, _ring, _tree
from ._estimates import KINDS
from ._graph import Graph, Task, send_down
from ._links import Links
from ._model import Topology
from ._parts import UNITS, block, cut, join
from ._patterns import Direct, Listed, Move, Pattern, Ring
from ._schedule import Phase

PLANNERS = {"ring": _ring.variants, "tree": _tree.variants, "all_to_all": _all_to_all.variants}

_FLAT_UP_TO = 64  # ranks; beyond it, ignoring hosts is not tried
_STAR_UP_TO = 6  # ranks that a leader serves in one step; beyond it, a binomial tree


class Layout(NamedTuple):
    """The lanes that a planner runs on, and the phases before and after it."""

    name: str
    lanes: list[tuple[Sequence[int], Task]]
    before: list[Phase]
    after: list[Phase]

    def recipes(self, algorithm: str, insist: bool) -> Iterator[tuple[str, list[Phase]]]:
        """Each variant's name and phases."""
        by_lane = [dict(PLANNERS[algorithm](task._replace(insist=insist))) for _, task in self.lanes]
        for name, stages in by_lane[0].items():
            if all(name in lane for lane in by_lane):
                across = [
                    Phase(
                        [
                            (ranks, lane[name][i].pattern)
                            for (ranks, _), lane in zip(self.lanes, by_lane, strict=True)
                        ],
                        stage.backward,
                        stage.reduce,
                    )
                    for i, stage in enumerate(stages)
                ]
                phases = [phase for phase in (*self.before, *across, *self.after) if phase.levels]
                yield f"{name} across {self.name}" if self.name else name, phases


def layouts(topology: Topology, operation: str, root: int) -> list[Layout]:
    """The ways worth trying to arrange this topology's ranks."""
    sizes = [len(ranks) for ranks in topology._members]
    found = []
    nested = 1 < len(sizes) < topology.size
    if nested:
        found += [
            _nested(topology, operation, root, lanes) for lanes in sorted({min(sizes), 1}, reverse=True)
        ]
    if not nested or topology.size <= _FLAT_UP_TO:
        ranks = range(topology.size)
        shares = [block(rank) for rank in ranks]
        task = Task(operation, _flat_graph(topology), shares, join(shares), root, True, False)
        found.append(Layout("", [(ranks, task)], [], []))
    return found


def _graph(topology: Topology, links: Links) -> Graph:
    key = ("graph", id(links))  # the topology keeps its tables alive
    if key not in topology._cache:
        topology._cache[key] = Graph(np.asarray(links.bandwidth))
    graph: Graph = topology._cache[key]
    return graph


def _flat_graph(topology: Topology) -> Graph:
    if len(topology.hosts) == 1:
        return _graph(topology, topology._within[0])
    if len(topology.hosts) == topology.size:
        return _graph(topology, topology._between)
    if "flat graph" not in topology._cache:
        hosts = [topology._seats[rank][0] for rank in range(topology.size)]
        bandwidth = topology._between.bandwidth[np.ix_(hosts, hosts)]
        for ranks, links in zip(topology._members, topology._within, strict=True):
            bandwidth[np.ix_(ranks, ranks)] = links.bandwidth
        topology._cache["flat graph"] = Graph(bandwidth)
    graph: Graph = topology._cache["flat graph"]
    return graph


def _nested(topology: Topology, operation: str, root: int, count: int) -> Layout:
    """`count` lanes. On the root's host they start at the root, and elsewhere at the first rank."""
    hosts = topology._members
    root_host, root_seat = topology._seats[root]
    firsts = [root_seat if host == root_host else 0 for host in range(len(hosts))]
    turned = [ranks[first:] + ranks[:first] for ranks, first in zip(hosts, firsts, strict=True)]
    owned = operation in ("reduce_scatter", "all_gather")
    if owned:  # a lane carries the blocks of its own ranks, and of the ranks that no lane reaches
        shares = [[join(map(block, ranks[lane::count])) for ranks in hosts] for lane in range(count)]
    else:
        shares = [list(cut(part, len(hosts))) for part in cut(((0, topology.size * UNITS),), count)]
    wholes = [join(lane) for lane in shares]
    graph = _graph(topology, topology._between)
    lanes: list[tuple[Sequence[int], Task]] = []
    for lane in range(count):
        members = [ranks[lane] for ranks in turned]
        task = Task(
            operation, graph, shares[lane], wholes[lane], root_host, members == sorted(members), False
        )
        lanes.append((members, task))

    def local(build: Callable[[int], Pattern], backward: bool = False, reduce: bool = False) -> Phase:
        return Phase([(ranks, build(h)) for h, ranks in enumerate(hosts) if len(ranks) > 1], backward, reduce)

    # Rings suit GPUs wired in pairs. A broadcast avoids them, as they would write to the root.
    wired = operation != "broadcast" and all(map(_wired_in_pairs, topology._within))

    def spread(host: int, mirrored: bool = False) -> Pattern:
        size, first, links = len(hosts[host]), firsts[host], _graph(topology, topology._within[host])
        links = links.mirror if mirrored else links
        if count == 1 and (size > _STAR_UP_TO or not links.even):
            return send_down(links.binomial(first), wholes[0])
        held = [wholes[lane] if (lane := (seat - first) % size) < count else () for seat in range(size)]
        if wired and count > 1:
            return Ring(links.ring or (), held)
        return Direct(held, informed=first if operation == "broadcast" and host == root_host else -1)

    def deal(host: int) -> Pattern:
        ranks = hosts[host]
        return Listed([Move(0, seat % count, seat, block(ranks[seat])) for seat in range(count, len(ranks))])

    if operation == "broadcast":
        dealt = Listed([Move(0, 0, lane, wholes[lane]) for lane in range(1, count)])
        before = Phase([(turned[root_host], dealt)], backward=False, reduce=False)
    elif operation == "all_gather":
        before = local(deal, backward=True)
    else:
        before = local(lambda host: spread(host, mirrored=True), backward=True, reduce=True)
    after = local(deal if operation == "reduce_scatter" else spread)
    return Layout(f"hosts in {count} lanes" if count > 1 else "host leaders", lanes, [before], [after])


def _wired_in_pairs(links: Links) -> bool:
    return bool((np.asarray(links.kind) == KINDS.index("nvlink")).any())
