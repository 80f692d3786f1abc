"""Places, and square tables of links: between the ranks of one host, or between hosts."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ._errors import UsageError
from ._estimates import ESTIMATES, KINDS
from ._matrices import ByPlace, submatrix
from ._quoting import quote

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    from ._matrices import Matrix

    Floats = NDArray[np.float64]
    Ints = NDArray[np.intp]
    Bools = NDArray[np.bool_]

MAX_RANKS = 1 << 16
# Planning holds a matrix over the hosts, and one over each host's ranks.
MAX_HOSTS = 1 << 13
MAX_RANKS_PER_HOST = 1 << 12


class Place(NamedTuple):
    """Where a rank runs."""

    host: str
    numa: int | None = None
    device: str = "cpu"


class Links(NamedTuple):
    """Read-only matrices, indexed [source, destination]. The diagonal means nothing."""

    bandwidth: Matrix
    latency: Matrix
    kind: Matrix  # indexes KINDS

    @classmethod
    def build(
        cls, size: int, bandwidth: ArrayLike, latency: ArrayLike, kind: ArrayLike | ByPlace, what: str
    ) -> Links:
        """Check figures that are each a matrix or one number. One number takes no room at any size."""
        speeds = _figures(bandwidth, size, f"{what}bandwidth", 1e-3, 1e18)
        return cls(
            speeds,
            _figures(latency, size, f"{what}latency", 0.0, 1e6, speeds),
            kind if isinstance(kind, ByPlace) else np.broadcast_to(np.asarray(kind, np.uint8), (size, size)),
        )

    def take(self, members: Sequence[int]) -> Links:
        """The links among some members, renumbered."""
        return Links(*(submatrix(matrix, members) for matrix in self))


class Tables(NamedTuple):
    """What a `Topology` is made from, and what its file holds. Hosts are in the order of their first rank."""

    places: tuple[Place, ...]
    within: Sequence[Links]  # among each host's ranks
    between: Links  # among the hosts


def _figures(
    values: ArrayLike, size: int, what: str, least: float, most: float, bandwidth: Floats | None = None
) -> Floats:
    """Entries on the diagonal, or where `bandwidth` has no link, may hold anything: infinity, say."""
    try:
        matrix = np.array(values)
    except ValueError:
        raise UsageError(f"{what} must be a {size} x {size} matrix, but its rows differ in length.") from None
    if matrix.dtype.kind not in "iuf":
        raise UsageError(f"{what} must hold only numbers.")
    if matrix.shape not in ((), (size, size)):
        raise UsageError(f"{what} must be a number or a {size} x {size} matrix, not of shape {matrix.shape}.")
    matrix = matrix.astype(np.float64, copy=False)
    bad = ~((matrix == 0) | ((matrix >= least) & (matrix <= most)))
    if matrix.ndim:
        if bandwidth is not None:
            matrix[bad & (bandwidth == 0)] = 0
        bad &= matrix != 0
        np.fill_diagonal(bad, False)
    if bad.any():
        at = tuple(np.argwhere(bad)[0])
        where = "".join(f"[{index}]" for index in at)
        zero = "0 (no link) or " if least else ""
        raise UsageError(f"{what}{where} is {matrix[at]:g}; it must be {zero}from {least:g} to {most:g}.")
    if matrix.ndim:
        np.fill_diagonal(matrix, matrix[0, 1] if size > 1 else 0)
        if (matrix == matrix[0, 0]).all():
            matrix = matrix[0, 0].copy()
    return np.broadcast_to(matrix, (size, size))


def estimated(size: int, kind: ArrayLike, width: ArrayLike = 1) -> Links:
    """Links with the default figures of their kinds; `width` counts bonded links."""
    figures = np.array(list(ESTIMATES.values()))[np.asarray(kind)]
    return Links.build(size, figures[..., 0] * np.asarray(width), figures[..., 1], kind, "")


def estimated_within(places: Sequence[Place]) -> Links:
    """Default links among one host's ranks: PCIe between two GPUs, shared memory otherwise."""
    numa = np.array([-1 if place.numa is None else place.numa for place in places])
    gpu = np.array([place.device != "cpu" for place in places])
    if len(set(numa.tolist()) - {-1}) < 2 and gpu.all() == gpu.any():
        return estimated(len(places), KINDS.index("pcie" if gpu[0] else "shared_memory"))
    bandwidths, latencies = np.array([ESTIMATES[name] for name in ByPlace.KINDS]).T
    kinds = np.array([KINDS.index(name) for name in ByPlace.KINDS], np.uint8)
    return Links(*(ByPlace(numa, gpu, values) for values in (bandwidths, latencies, kinds)))


def integer(value: object, what: str, least: int, most: int) -> int:
    """`value` as an int, if it is one in the given range."""
    try:
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        number = least - 1
    if isinstance(value, bool) or not least <= number <= most:
        raise UsageError(f"{what} must be an integer from {least} to {most}, not {quote(value)}.")
    return number


def checked_places(places: Iterable[Place]) -> tuple[Place, ...]:
    """Places as a tuple; plain tuples of the same fields are accepted."""
    if not isinstance(places, Iterable):
        raise UsageError(f"places must be a sequence of Place, not {quote(places)}.")
    result = []
    for rank, given in enumerate(places):
        if not isinstance(given, tuple | list) or not 1 <= len(given) <= 3:
            raise UsageError(
                f"the place of rank {rank} must be Place(host, numa, device), not {quote(given)}."
            )
        host, numa, device = given if len(given) == 3 else Place(*given)
        if not (isinstance(host, str) and host):
            raise UsageError(f"the host of rank {rank} must be a name, not {quote(host)}.")
        if not (isinstance(device, str) and _is_device(device)):
            raise UsageError(
                f'the device of rank {rank} must be "cpu" or like "cuda:0", not {quote(device)}.'
            )
        if numa is not None:
            numa = integer(numa, f"the NUMA node of rank {rank}", 0, 1 << 20)
        result.append(Place(host, numa, device))
    integer(len(result), "the number of ranks", 1, MAX_RANKS)
    counts = Counter(place.host for place in result)
    integer(len(counts), "the number of hosts", 1, MAX_HOSTS)
    integer(max(counts.values()), "the number of ranks on one host", 1, MAX_RANKS_PER_HOST)
    return tuple(result)


def _is_device(name: str) -> bool:
    return name in ("cpu", "cuda") or (name.startswith("cuda:") and name[5:].isdecimal())


def ranks_by_host(places: Sequence[Place]) -> dict[str, list[int]]:
    """Each host's ranks, with hosts in the order of their first rank."""
    hosts: dict[str, list[int]] = {}
    for rank, place in enumerate(places):
        hosts.setdefault(place.host, []).append(rank)
    return hosts


def unreachable(linked: Bools) -> int | None:
    """A member that member 0 cannot reach, if there is one."""
    seen = np.zeros(len(linked), bool)
    seen[0] = True
    frontier = seen.copy()
    while frontier.any():
        frontier = linked[frontier].any(axis=0) & ~seen
        seen |= frontier
    return None if seen.all() else int(seen.argmin())
