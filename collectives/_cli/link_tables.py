"""A topology as tables: where the ranks are, and the links between them."""

from collections.abc import Callable, Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np

from collectives.comm._api.base import name_ranks
from collectives.topology import Topology
from collectives.topology._matrices import is_constant
from collectives.topology._quoting import clip, clip_path

from . import terminal, units

_MOST_ROWS = 16
_WIDEST_LIST = 200  # characters
_SLOW = 0.5  # of the upper quartile of the links between hosts
_STYLES = {"nvlink": "green", "nvswitch": "green", "shared_memory": "cyan", "cross_numa": "cyan"}


class View(NamedTuple):
    """The ranks that stand for the rows and columns of one matrix."""

    title: str
    corner: str
    ranks: Sequence[int]

    def name(self, row: int) -> str:
        return str(row if self.corner == "host" else self.ranks[row])


def views(topology: Topology, most: int = _MOST_ROWS) -> list[View]:
    """All ranks if they are few. Otherwise the hosts, then each host that differs from those before it."""
    if topology.size <= most:
        return [View("between ranks", "rank", range(topology.size))] * (topology.size > 1)
    found = [View("between hosts", "host", [ranks[0] for ranks in topology._members])]
    alike: dict[bytes, list[int]] = {}
    for host, links in enumerate(topology._within):
        corner = links.take(range(min(most, len(links.kind))))
        alike.setdefault(b"".join(np.asarray(table).tobytes() for table in corner), []).append(host)
    for first, *others in list(alike.values())[:4]:
        also = f" (and {units.count(len(others), 'host')} like it)" if others else ""
        found.append(View(f"within {clip(topology.hosts[first])}{also}", "rank", topology._members[first]))
    return [view for view in found if len(view.ranks) > 1]


def summary(topology: Topology) -> str:
    where = f"{units.count(topology.size, 'rank')} on {units.count(len(topology.hosts), 'host')}"
    return f"{clip_path(topology.source)}: {where}" if topology.source else where


def show(topology: Topology) -> None:
    if not terminal.speaks():
        return
    terminal.say(summary(topology), "bold")
    _show_places(topology)
    for view in views(topology):
        _show_links(topology, view)
    _show_slow_links(topology)
    terminal.say()


def _show_places(topology: Topology) -> None:
    table = terminal.table("", "host", "ranks", "NUMA nodes", "devices", left=5)
    for number, (host, ranks) in enumerate(zip(topology.hosts[:_MOST_ROWS], topology._members, strict=False)):
        places = [topology.places[rank] for rank in ranks]
        nodes = dict.fromkeys("?" if place.numa is None else str(place.numa) for place in places)
        devices = dict.fromkeys(place.device for place in places)
        listed = name_ranks(ranks).partition(" ")[2]
        lists = (clip(text, _WIDEST_LIST) for text in (listed, ", ".join(nodes), ", ".join(devices)))
        terminal.add_row(table, str(number), clip(host), *lists)
    terminal.show(table)
    if len(topology.hosts) > _MOST_ROWS:
        terminal.say(f"and {units.count(len(topology.hosts) - _MOST_ROWS, 'more host')}")


def _show_links(topology: Topology, view: View) -> None:
    ranks = view.ranks[: min(_MOST_ROWS, max(2, terminal.console().width // 7 - 1))]
    part = f"; the first {len(ranks)} of {len(view.ranks)}" if len(ranks) < len(view.ranks) else ""
    names = [view.name(row) for row in range(len(ranks))]

    def matrix(title: str, cell: Callable[[int, int], float]) -> None:
        terminal.say()
        terminal.say(f"{title} {view.title}, from row to column{part}", "bold")
        table = terminal.table(view.corner, *names)
        for name, a in zip(names, ranks, strict=True):
            kinds = [topology.kind(a, b) for b in ranks]
            cells = [
                terminal.plain(units.figure(cell(a, b)), _STYLES.get(kind, ""))
                if kind
                else terminal.plain("." if a == b else "none", "dim")
                for b, kind in zip(ranks, kinds, strict=True)
            ]
            terminal.add_row(table, name, *cells)
        terminal.show(table)

    matrix("GB/s", lambda a, b: topology.bandwidth(a, b) / 1e9)
    matrix("Latency in us", lambda a, b: topology.latency(a, b) * 1e6)
    rates: dict[str, list[float]] = {}
    for a, b in permutations(ranks, 2):
        if kind := topology.kind(a, b):
            rates.setdefault(kind, []).append(topology.bandwidth(a, b))
    terminal.say()
    for kind, found in rates.items():
        span = " to ".join(dict.fromkeys(map(units.rate, (min(found), max(found)))))
        terminal.say(f"{kind}: {units.count(len(found), 'link')} at {span}", _STYLES.get(kind, ""))


def _show_slow_links(topology: Topology) -> None:
    bandwidth = np.asarray(topology._between.bandwidth)
    if is_constant(bandwidth) or len(bandwidth) < 2:
        return
    linked = (bandwidth > 0) & ~np.eye(len(bandwidth), dtype=bool)
    usual = float(np.quantile(bandwidth[linked], 0.75, method="higher"))
    slow = np.argwhere(linked & (bandwidth < _SLOW * usual))
    for a, b in slow[:_MOST_ROWS]:
        link = f"{clip(topology.hosts[a])} to {clip(topology.hosts[b])} at {units.rate(bandwidth[a, b])}"
        terminal.say(f"Slow link: {link}, where others reach {units.rate(usual)}.", "yellow")
    if len(slow) > _MOST_ROWS:
        terminal.say(f"and {units.count(len(slow) - _MOST_ROWS, 'more slow link')}", "yellow")
