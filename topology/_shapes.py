"""The tables of links behind the constructors of `Topology`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ._errors import UsageError
from ._estimates import ESTIMATES, KINDS
from ._links import MAX_HOSTS, MAX_RANKS, Links, Place, estimated, estimated_within, integer, ranks_by_host
from ._quoting import clip, quote

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from ._links import Floats

_MOST_NVLINKS = 18  # on one GPU. A row of labels that adds up to more counts the same links again.
_PCIE_LABELS = {"PIX": "pcie", "PXB": "pcie", "PHB": "pcie", "NODE": "pcie"}
_PCIE_LABELS |= {"SYS": "cross_pcie", "SOC": "cross_pcie"}  # SOC is the older spelling


def places(hosts: int, ranks_per_host: int) -> list[Place]:
    """Made-up hosts with consecutive ranks."""
    hosts = integer(hosts, "the number of hosts", 1, MAX_HOSTS)
    ranks_per_host = integer(ranks_per_host, "the number of ranks per host", 1, MAX_RANKS // hosts)
    return [Place(f"host{host}") for host in range(hosts) for _ in range(ranks_per_host)]


def network(hosts: int, bandwidth: ArrayLike | None, latency: ArrayLike | None) -> Links:
    """Links between hosts, with the default for a figure that is None."""
    default = ESTIMATES["network"]
    bandwidth = default.bandwidth if bandwidth is None else bandwidth
    latency = default.latency if latency is None else latency
    return Links.build(hosts, bandwidth, latency, KINDS.index("network"), "")


def sparse(size: int, neighbour: Callable[[int], int], bandwidth: float | None) -> Floats:
    """A bandwidth matrix that links each rank both ways to `neighbour(rank)`."""
    ranks = range(integer(size, "size", 1, MAX_HOSTS))
    others = [neighbour(rank) for rank in ranks]
    matrix = np.zeros((size, size))
    matrix[ranks, others] = matrix[others, ranks] = network(2, bandwidth, None).bandwidth[0, 1]
    return matrix


def labelled(labels: Sequence[Sequence[str]], size: int) -> Links:
    """Links among GPUs from nvidia-smi's labels. `X` off the diagonal is two ranks on one GPU."""
    if len(labels) != size or any(len(row) != size for row in labels):
        raise UsageError(f"the GPU link labels must form a {size} x {size} matrix, one row per rank.")
    kind, width = np.zeros((size, size), np.uint8), np.ones((size, size))
    for a, row in enumerate(labels):
        for b, label in enumerate(str(cell).strip() for cell in row):
            if label in _PCIE_LABELS:
                kind[a, b] = KINDS.index(_PCIE_LABELS[label])
            elif label.startswith("NV") and label[2:].isdecimal() and len(label) < 6 and int(label[2:]):
                kind[a, b], width[a, b] = KINDS.index("nvlink"), int(label[2:])
            elif label != "X" and a != b:
                known = ", ".join(["NV1, NV2, ...", *_PCIE_LABELS])
                raise UsageError(
                    f"the link from GPU {a} to GPU {b} is {quote(label)}; expected one of {known}."
                )
    nvlink = kind == KINDS.index("nvlink")
    if (width * nvlink).sum(axis=1).max() > _MOST_NVLINKS:
        kind[nvlink] = KINDS.index("nvswitch")
    return estimated(size, kind, width)


def within_hosts(
    places: Sequence[Place],
    measured: Mapping[str, tuple[ArrayLike, ArrayLike]],
    labels: Mapping[str, Sequence[Sequence[str]]],
) -> list[Links]:
    """Each host's own links. Hosts that are alike share one table."""
    hosts = ranks_by_host(places)
    for what, given in (("within", measured), ("gpu_links", labels)):
        if not isinstance(given, Mapping):
            raise UsageError(f"{what} must be a mapping from host names, not a {type(given).__name__}.")
        for name in given:
            if name not in hosts:
                raise UsageError(f"{what} names the host {quote(name)}, where no rank is placed.")
    defaults: dict[object, Links] = {}
    tables = []
    for name, ranks in hosts.items():
        if name in labels:
            links = labelled(labels[name], len(ranks))
        else:
            layout = tuple(places[rank][1:] for rank in ranks)
            if layout not in defaults:
                defaults[layout] = estimated_within([places[rank] for rank in ranks])
            links = defaults[layout]
        if name in measured:
            if not isinstance(measured[name], tuple | list) or len(measured[name]) != 2:
                raise UsageError(f"within[{quote(name)}] must be a pair: (bandwidth, latency).")
            links = Links.build(len(ranks), *measured[name], links.kind, f"host {clip(name)}: ")
        tables.append(links)
    return tables
