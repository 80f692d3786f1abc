"""How hard a phase works the links, ports, NICs and ranks. None of it depends on the message size."""

from __future__ import annotations

from math import fsum
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ._estimates import CPU, DRIFT, GPU, INCAST, KINDS
from ._matrices import is_constant
from ._model import Topology
from ._patterns import Traffic
from ._schedule import Phase

if TYPE_CHECKING:
    from ._links import Bools, Floats, Ints
    from ._matrices import Matrix


class Load(NamedTuple):
    """Seconds, summed over levels, that the slowest rank or link of each level needs."""

    start: float  # per slice: latency, and the host's time for a step and its messages
    extra: float  # once: further messages for parts that are not contiguous
    wire: float  # per byte of a unit
    fold: float  # per byte of a unit
    folded_units: float  # the most that one rank receives for reduction in one level


class Profile(NamedTuple):
    """All that the cost model needs to know about a phase."""

    phase: Phase
    levels: int
    load: Load
    steady: Load | None  # for a pipeline: all levels at once
    largest: int  # units in the largest move
    grain: int  # the largest power of two that divides the units of every move
    remote: bool  # whether it uses the network
    slowest: tuple[float, int, int]  # bandwidth, source, destination


class Fabric:
    """A topology's links and shared capacities, as arrays to look up many moves at once."""

    def __init__(self, topology: Topology) -> None:
        self.size, self.hosts = topology.size, len(topology.hosts)
        self.host, self.seat = np.array(
            [topology._seats[rank] for rank in range(self.size)], np.intp
        ).T.copy()
        self.between = topology._between
        self.nic_out, self.nic_in = _best_links(np.asarray(self.between.bandwidth))
        self.overheads = GPU if all(place.device != "cpu" for place in topology.places) else CPU

        # The distinct tables of links within hosts, end to end. `row` is where each rank's row starts.
        tables = {id(links): links for links in topology._within}
        sizes = [len(links.kind) ** 2 for links in tables.values()]
        offsets = dict(zip(tables, np.cumsum([0, *sizes]).tolist(), strict=False))
        self.bandwidth = np.concatenate([np.ravel(links.bandwidth) for links in tables.values()])
        self.latency = np.concatenate([np.ravel(links.latency) for links in tables.values()])
        # NVLinks wired to one peer are independent. A rank's other links share its port.
        shared = {key: np.asarray(links.kind) != KINDS.index("nvlink") for key, links in tables.items()}
        self.shared = np.concatenate([mask.ravel() for mask in shared.values()])
        ports = {key: _best_links(np.asarray(tables[key].bandwidth) * mask) for key, mask in shared.items()}
        self.row = np.zeros(self.size, np.intp)
        self.port_out, self.port_in = np.ones((2, self.size))
        for ranks, links in zip(topology._members, topology._within, strict=True):
            self.row[ranks] = offsets[id(links)] + len(ranks) * np.arange(len(ranks))
            self.port_out[ranks], self.port_in[ranks] = ports[id(links)]

    def profile(self, phase: Phase) -> Profile | None:
        """None if the phase needs a link that is missing."""
        traffic = phase.traffic()
        _, source, target, units, _ = traffic
        remote = self.host[source] != self.host[target]
        bandwidth = _look_up(self.between.bandwidth, self.host[source], self.host[target])
        bandwidth[~remote] = self.bandwidth[self.row[source[~remote]] + self.seat[target[~remote]]]
        at = bandwidth.argmin()
        if not bandwidth[at]:
            return None
        slowest = (float(bandwidth[at]), int(source[at]), int(target[at]))
        load = self._load(traffic, phase.reduce, max(pattern.repeats for _, pattern in phase.groups))
        steady = None
        if phase.pipelined:
            steady = self._load(traffic._replace(level=np.zeros_like(traffic.level)), phase.reduce, 1)
        bits = int(np.bitwise_or.reduce(units))
        grain = bits & -bits
        return Profile(
            phase, phase.levels, load, steady, int(units.max()), grain, bool(remote.any()), slowest
        )

    def _load(self, traffic: Traffic, reduce: bool, repeats: int) -> Load:
        levels = int(traffic.level.max()) + 1
        wire, latency = np.zeros((2, levels))

        def peak(level: Ints, resource: Ints, count: int, amount: Floats | Ints) -> Floats:
            return _peak(level, levels, resource, count, amount)

        remote = self.host[traffic.source] != self.host[traffic.target]
        if remote.any():
            level, source, target, units, _ = traffic if remote.all() else (c[remote] for c in traffic)
            source, target = self.host[source], self.host[target]
            bandwidth = _look_up(self.between.bandwidth, source, target)
            crowding = np.where(_has_rivals(source, target), DRIFT, 1.0)
            crowding[_has_rivals(source, level * self.hosts + target)] = INCAST
            incoming = units / self.nic_in[target] * crowding
            wire = np.maximum.reduce(
                [
                    peak(level, source * self.hosts + target, self.hosts**2, units / bandwidth),
                    peak(level, source, self.hosts, units / self.nic_out[source]),
                    peak(level, target, self.hosts, incoming),
                ]
            )
            np.maximum.at(latency, level, _look_up(self.between.latency, source, target))
        if not remote.all():
            level, source, target, units, _ = (column[~remote] for column in traffic)
            link = self.row[source] + self.seat[target]
            shared = units * self.shared[link]
            wire = np.maximum.reduce(
                [
                    wire,
                    peak(level, source * self.size + target, self.size**2, units / self.bandwidth[link]),
                    peak(level, source, self.size, shared / self.port_out[source]),
                    peak(level, target, self.size, shared / self.port_in[target]),
                ]
            )
            np.maximum.at(latency, level, self.latency[link])

        level, ends = np.tile(traffic.level, 2), np.concatenate([traffic.source, traffic.target])
        moves = peak(level, ends, self.size, np.ones(len(ends)))
        messages = peak(level, ends, self.size, np.tile(traffic.runs, 2)) if traffic.runs.max() > 1 else moves
        folded = peak(traffic.level, traffic.target, self.size, traffic.units) if reduce else np.zeros(1)
        _, step, message, fold = self.overheads
        columns = (latency + step + message * moves, message * (messages - moves), wire, fold * folded)
        start, extra, transfer, folding = (repeats * fsum(column.tolist()) for column in columns)
        return Load(start, extra, transfer, folding, float(folded.max()))


def _look_up(matrix: Matrix, rows: Ints, columns: Ints) -> Floats:
    return np.full(len(rows), matrix[0, 0]) if is_constant(matrix) else matrix[rows, columns]


def _has_rivals(sender: Ints, receiver: Ints) -> Bools:
    """For each move, whether its receiver also hears from another sender."""
    one_sender = np.zeros(receiver.max() + 1, np.intp)
    one_sender[receiver] = sender
    crowded = np.zeros(len(one_sender), bool)
    crowded[receiver[one_sender[receiver] != sender]] = True
    return crowded[receiver]


def _best_links(bandwidth: Floats) -> tuple[Floats, Floats]:
    """Each member's best link out and in, or 1 if it has none."""
    if is_constant(bandwidth):
        out = into = np.array(bandwidth[0])
    else:
        others = ~np.eye(len(bandwidth), dtype=bool)
        out, into = (bandwidth.max(axis=axis, where=others, initial=0) for axis in (1, 0))
    return np.where(out > 0, out, 1.0), np.where(into > 0, into, 1.0)


def _peak(level: Ints, levels: int, resource: Ints, count: int, amount: Floats | Ints) -> Floats:
    """For each level, the largest total that falls on one of `count` resources."""
    keys = level * count + resource if levels > 1 else resource
    if levels * count <= 16 * len(keys) + 4096:
        totals = np.bincount(keys, amount, levels * count)
        return np.asarray(totals.reshape(levels, count).max(axis=1), np.float64)
    used, index = np.unique(keys, return_inverse=True)
    peaks = np.zeros(levels)
    np.maximum.at(peaks, used // count, np.bincount(index, amount))
    return peaks
