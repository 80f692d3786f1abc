"""The links among one group's members, and the rings and spanning trees found in them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ._parts import Part
from ._patterns import Listed, Move
from ._ring_order import ring_order

if TYPE_CHECKING:
    from ._links import Bools, Floats

# A link counts as fast if it is within this factor of the best floor, so that noise does not exclude it.
_NEARLY = 0.75

# (level, parent, child), parents first.
Tree = list[tuple[int, int, int]]


class Graph:
    """A strongly connected group. `fast` holds the best links that still join all members."""

    def __init__(self, bandwidth: Floats, mirror_of: Graph | None = None) -> None:
        self.size = len(bandwidth)
        self._given = bandwidth
        self._mirror_of = mirror_of
        self._trees: dict[tuple[int, bool], Tree] = {}

    @cached_property
    def bandwidth(self) -> Floats:
        if self._mirror_of:
            return self._mirror_of.bandwidth.T
        matrix = np.array(self._given, order="C")
        np.fill_diagonal(matrix, 0)
        return matrix

    @cached_property
    def mirror(self) -> Graph:
        """Every link turned round. A pattern planned there runs backwards over real links."""
        return self._mirror_of or Graph(self._given.T, self)

    @cached_property
    def linked(self) -> Bools:
        return np.ascontiguousarray(self.bandwidth > 0)

    @cached_property
    def fast(self) -> Bools:
        if self._mirror_of:
            return np.ascontiguousarray(self._mirror_of.fast.T)
        floor = self.bandwidth.max() * _NEARLY
        if self.bandwidth.min(where=self.linked, initial=np.inf) >= floor:
            return self.linked
        return self.bandwidth >= _NEARLY * min(_widest(self.bandwidth), _widest(self.bandwidth.T))

    @cached_property
    def complete(self) -> bool:
        return int(self.linked.sum()) == self.size * (self.size - 1)

    @cached_property
    def even(self) -> bool:
        """Whether all pairs have a fast link, so that no route is worth a detour."""
        return int(self.fast.sum()) == self.size * (self.size - 1)

    @cached_property
    def has_slow_links(self) -> bool:
        return bool((self.fast != self.linked).any())

    @cached_property
    def ring(self) -> list[int] | None:
        if self._mirror_of:
            return self._mirror_of.ring and self._mirror_of.ring[::-1]
        return ring_order(self.bandwidth)

    @cached_property
    def centre(self) -> int:
        """A member near the middle: halfway along a long shortest path."""
        if self.even:
            return 0
        tree = self.breadth_first(self.breadth_first(0)[-1][2])
        parents = {child: parent for _, parent, child in tree}
        depth, _, member = tree[-1]
        for _ in range((depth + 1) // 2):
            member = parents[member]
        return member

    def _unvisited(self, root: int) -> Bools:
        free = np.ones(self.size, bool)
        free[root] = False
        return free

    def _claim(self, links: Bools, member: int, free: Bools) -> int | None:
        """Take the free neighbour with the best link."""
        offers = self.bandwidth[member] * (links[member] & free)
        best = int(offers.argmax())
        if not offers[best]:
            return None
        free[best] = False
        return best

    def binomial(self, root: int, fast_only: bool = True) -> Tree:
        """At each level, every member that has the data passes it to one more neighbour."""
        if (root, fast_only) not in self._trees:
            links, free = self.fast if fast_only else self.linked, self._unvisited(root)
            tree: Tree = []
            holders, level = [root], 0
            while len(tree) < self.size - 1:
                claims = [(member, self._claim(links, member, free)) for member in holders]
                edges = [(level, parent, child) for parent, child in claims if child is not None]
                tree += edges
                holders, level = [member for edge in edges for member in edge[1:]], level + 1
            self._trees[root, fast_only] = tree
        return self._trees[root, fast_only]

    def breadth_first(self, root: int) -> Tree:
        """Shortest routes over fast links, with each level's members shared among the possible parents."""
        free, parents, level = self._unvisited(root), [root], 0
        tree: Tree = []
        while len(tree) < self.size - 1:
            children = []
            while parents:
                claims = [(member, self._claim(self.fast, member, free)) for member in parents]
                edges = [(level, parent, child) for parent, child in claims if child is not None]
                tree += edges
                parents = [parent for _, parent, _ in edges]
                children += [child for _, _, child in edges]
            parents, level = children, level + 1
        return tree

    def depth_first(self, root: int) -> Tree:
        """A walk over fast links that turns back only at a dead end: as near to a chain as it finds."""
        free, path = self._unvisited(root), [root]
        tree: Tree = []
        while len(tree) < self.size - 1:
            child = self._claim(self.fast, path[-1], free)
            if child is None:
                path.pop()
            else:
                tree.append((len(path) - 1, path[-1], child))
                path.append(child)
        return tree


def _widest(bandwidth: Floats) -> float:
    """The highest floor on bandwidth with which member 0 still reaches all the others."""
    offers, free, floor = bandwidth[0].copy(), np.arange(len(bandwidth)) > 0, np.inf
    while free.any():
        floor = min(floor, offers[free].max())
        joined = free & (offers >= floor)
        free &= ~joined
        offers = np.maximum(offers, bandwidth[joined].max(axis=0))
    return float(floor)


class Task(NamedTuple):
    """One collective among one group, as a planner sees it."""

    operation: str
    graph: Graph
    shares: Sequence[Part]  # what each member owns before a gather or after a scatter
    whole: Part
    root: int
    ascending: bool  # whether members are in rank order
    insist: bool  # whether to try variants that are slow to plan at this size


def send_down(tree: Tree, part: Part, pipelined: bool = False) -> Listed:
    """Spread one part along a tree."""
    return Listed([Move(*edge, part) for edge in tree], pipelined)


def relay(route: Callable[[int], Tree], shares: Sequence[Part]) -> Listed:
    """Spread each member's share along that member's own tree."""
    return Listed([Move(*edge, share) for owner, share in enumerate(shares) for edge in route(owner)])
