"""The topology: a table of links within each host, and one between hosts."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _shapes
from ._errors import UsageError
from ._estimates import KINDS
from ._links import Links, Place, Tables, checked_places, integer, ranks_by_host, unreachable
from ._matrices import ByPlace, is_constant
from ._quoting import clip, clip_path, quote

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class Topology:
    """Ranks, and the links between them. Immutable; build one with a class method or `load`.

    Ranks of one host are all linked. The ranks of two hosts share the link between those hosts, and a
    host's links share its NIC, which is as fast as the best of them.
    """

    def __init__(
        self, places: tuple[Place, ...], within: Sequence[Links], between: Links, source: str | None = None
    ) -> None:
        hosts = ranks_by_host(places)
        self.places = places
        self.size = len(places)
        self.hosts = tuple(hosts)
        self.source = source
        self._members = tuple(hosts.values())
        self._within = tuple(within)
        self._between = between
        self._seats = {r: (h, i) for h, ranks in enumerate(self._members) for i, r in enumerate(ranks)}
        self._cache: dict[object, Any] = {}  # the planners' work that does not depend on message size
        self._require_connected()

    @classmethod
    def from_places(
        cls,
        places: Iterable[Place],
        *,
        bandwidth: ArrayLike | None = None,
        latency: ArrayLike | None = None,
        within: Mapping[str, tuple[ArrayLike, ArrayLike]] | None = None,
        gpu_links: Mapping[str, Sequence[Sequence[str]]] | None = None,
    ) -> Topology:
        """Ranks at these places, with default estimates for whatever is not given.

        `bandwidth` and `latency` are between hosts, in the order of their first ranks. By host name,
        `within` gives (bandwidth, latency) and `gpu_links` gives nvidia-smi's labels, among that host's
        ranks in rank order. Each figure is a matrix or one number.
        """
        checked = checked_places(places)
        tables = _shapes.within_hosts(checked, within or {}, gpu_links or {})
        return cls(checked, tables, _shapes.network(len(tables), bandwidth, latency))

    @classmethod
    def from_matrix(cls, bandwidth: ArrayLike, latency: ArrayLike) -> Topology:
        """One rank per host. Bytes per second and seconds, [source][destination]; bandwidth 0 is no link."""
        if not isinstance(bandwidth, Sequence | np.ndarray) or getattr(bandwidth, "ndim", 2) == 0:
            raise UsageError(f"bandwidth must be a square matrix, not {quote(bandwidth)}.")
        return cls.from_places(_shapes.places(len(bandwidth), 1), bandwidth=bandwidth, latency=latency)

    @classmethod
    def cluster(
        cls, hosts: int, ranks_per_host: int, bandwidth: float | None = None, latency: float | None = None
    ) -> Topology:
        """Equal hosts on one switch, with consecutive ranks on each."""
        return cls.from_places(_shapes.places(hosts, ranks_per_host), bandwidth=bandwidth, latency=latency)

    @classmethod
    def fully_connected(
        cls, size: int, bandwidth: float | None = None, latency: float | None = None
    ) -> Topology:
        """One rank per host, each linked to all the others."""
        return cls.cluster(size, 1, bandwidth, latency)

    @classmethod
    def ring(cls, size: int, bandwidth: float | None = None, latency: float | None = None) -> Topology:
        """One rank per host, each linked both ways to the next."""
        matrix = _shapes.sparse(size, lambda rank: (rank - 1) % size, bandwidth)
        return cls.from_places(_shapes.places(size, 1), bandwidth=matrix, latency=latency)

    @classmethod
    def tree(
        cls, size: int, bandwidth: float | None = None, latency: float | None = None, *, arity: int = 2
    ) -> Topology:
        """One rank per host, each linked both ways to rank (r - 1) // arity. Arity 1 is a line."""
        arity = integer(arity, "arity", 1, 1 << 30)
        matrix = _shapes.sparse(size, lambda rank: max(rank - 1, 0) // arity, bandwidth)
        return cls.from_places(_shapes.places(size, 1), bandwidth=matrix, latency=latency)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Topology:
        """Read a file that `save` wrote, or the saved output of `nvidia-smi topo -m`."""
        from ._files import load

        return load(path, Topology)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON. A reader sees the old file or the new one, never part of either."""
        from ._files import save

        save(self._tables(), path)

    def bandwidth(self, a: int, b: int) -> float:
        """Bytes per second from rank `a` to rank `b`; 0 if there is no link, as from a rank to itself."""
        links, at = self._link(a, b)
        return float(links.bandwidth[at]) if a != b else 0.0

    def latency(self, a: int, b: int) -> float:
        """Seconds from rank `a` to rank `b`."""
        links, at = self._link(a, b)
        return float(links.latency[at]) if a != b else 0.0

    def kind(self, a: int, b: int) -> str | None:
        """The link's key in `ESTIMATES`, or None if there is no link."""
        links, at = self._link(a, b)
        return KINDS[links.kind[at]] if a != b and links.bandwidth[at] else None

    def subset(self, ranks: Iterable[int]) -> Topology:
        """The topology of these ranks, renumbered in the order given."""
        chosen = [integer(rank, "a rank", 0, self.size - 1) for rank in ranks]
        if not chosen or len(set(chosen)) < len(chosen):
            raise UsageError(f"a subset needs one or more distinct ranks, not {clip(str(chosen))}.")
        seats: dict[int, list[int]] = {}
        for host, seat in map(self._seats.__getitem__, chosen):
            seats.setdefault(host, []).append(seat)
        within = [self._within[host].take(taken) for host, taken in seats.items()]
        try:
            return Topology(tuple(self.places[r] for r in chosen), within, self._between.take(list(seats)))
        except UsageError as error:
            raise UsageError(f"ranks {clip(str(chosen))}, renumbered from 0: {error}") from None

    def require_size(self, size: int) -> None:
        """Refuse a job with another number of ranks."""
        if size != self.size:
            name = f"the topology in {clip_path(self.source)}" if self.source else "the topology"
            raise UsageError(
                f"{name} describes {self.size} ranks, but this job has {size}. "
                f"Start {self.size} ranks, or make a topology for {size} with `collectives calibrate`."
            )

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the places and links."""
        from ._fingerprint import fingerprint

        return fingerprint(self._tables())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Topology) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __repr__(self) -> str:
        return f"<Topology: {self.size} rank(s) on {len(self.hosts)} host(s)>"

    def _tables(self) -> Tables:
        return Tables(self.places, self._within, self._between)

    def _link(self, a: int, b: int) -> tuple[Links, tuple[int, int]]:
        (host_a, seat_a), (host_b, seat_b) = (
            self._seats[integer(rank, "a rank", 0, self.size - 1)] for rank in (a, b)
        )
        if host_a == host_b:
            return self._within[host_a], (seat_a, seat_b)
        return self._between, (host_a, host_b)

    def _require_connected(self) -> None:
        for name, links in zip(self.hosts, self._within, strict=True):
            matrix = links.bandwidth
            if isinstance(matrix, ByPlace) or len(matrix) == 1:
                continue
            if not (matrix[0, 0] if is_constant(matrix) else matrix.all()):
                raise UsageError(
                    f"the ranks of host {clip(name)} must all be linked, but a bandwidth there is 0."
                )
        bandwidth = np.asarray(self._between.bandwidth)
        if is_constant(bandwidth) and bandwidth[0, 0]:
            return
        for outward in (True, False):
            lost = unreachable(bandwidth > 0 if outward else bandwidth.T > 0)
            if lost is not None:
                a, b = (0, self._members[lost][0])[:: 1 if outward else -1]
                raise UsageError(f"the topology is disconnected: no path leads from rank {a} to rank {b}.")
