"""Pictures, drawn with matplotlib's object interface, which needs no display."""

import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from collectives.comm._api.base import UsageError
from collectives.topology import Topology

from . import link_tables, outputs, terminal, units

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FORMATS = (".png", ".svg", ".pdf")
_MOST_CELLS, _MOST_LABELLED = 256, 16  # along one side of a matrix
HELP = f"save a picture ({', '.join(_FORMATS)}); needs matplotlib"


def require_drawable(path: str) -> None:
    if os.path.splitext(path)[1].lower() not in _FORMATS:
        raise UsageError(f"cannot draw {path}: its name must end in one of {', '.join(_FORMATS)}.")
    if not find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib: pip install 'tensor-collectives[plot]'.")
    outputs.require_writable(path)


@contextmanager
def _figure(path: str, title: str, rows: int = 1) -> Iterator["Figure"]:
    import matplotlib
    from matplotlib.figure import Figure

    # A host's or a file's name is never a formula. (matplotlib's own wrapping would still read one.)
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure((11, 4.6 * rows), 120, layout="constrained")
        figure.suptitle(textwrap.fill(terminal.printable(title), 100), fontweight="bold")
        yield figure
        with outputs.writing(path):
            figure.savefig(path)


def draw_links(path: str, topology: Topology) -> None:
    views = link_tables.views(topology, _MOST_LABELLED)
    if not views:
        raise UsageError("one rank has no links to draw. Give a file or --hosts, or start under mpirun.")
    with _figure(path, link_tables.summary(topology), len(views)) as figure:
        for view, (left, right) in zip(views, figure.subplots(len(views), 2, squeeze=False), strict=True):
            ranks = view.ranks[:_MOST_CELLS]
            bandwidth = np.array([[topology.bandwidth(a, b) for b in ranks] for a in ranks])
            latency = np.array([[topology.latency(a, b) for b in ranks] for a in ranks])
            _draw_matrix(left, view, "GB/s", np.where(bandwidth, bandwidth / 1e9, np.nan), "viridis")
            _draw_matrix(
                right, view, "Latency in us", np.where(bandwidth, latency * 1e6, np.nan), "viridis_r"
            )


def _draw_matrix(axes: "Axes", view: link_tables.View, what: str, cells: np.ndarray, colours: str) -> None:
    top = float(cells.max(where=~np.isnan(cells), initial=0)) or 1
    image = axes.imshow(cells, cmap=colours, vmin=0, vmax=top)
    part = f"; the first {len(cells)}" if len(cells) < len(view.ranks) else ""
    axes.set_title(terminal.printable(f"{what} {view.title}{part}"), fontsize=10)
    axes.set(xlabel=f"to {view.corner}", ylabel=f"from {view.corner}")
    axes.figure.colorbar(image, shrink=0.8)
    ticks = range(0, len(cells), -(-len(cells) // _MOST_LABELLED))
    names = [view.name(tick) for tick in ticks]
    axes.set_xticks(ticks, names, fontsize=8)
    axes.set_yticks(ticks, names, fontsize=8)
    if len(cells) <= _MOST_LABELLED:
        for row, column in np.argwhere(~np.isnan(cells)):
            value = cells[row, column]
            ink = "black" if image.cmap(value / top)[1] > 0.55 else "white"
            size = min(10, 76 / len(cells))
            axes.text(column, row, units.figure(value), ha="center", va="center", color=ink, fontsize=size)


def draw_sweep(
    path: str,
    title: str,
    sizes: Sequence[int],
    seconds: Mapping[str, Sequence[float]],
    bus_factor: float,
    highlight: str | None = None,
) -> None:
    """Time and bus bandwidth by message size. The curve named `highlight` is a band under the others."""
    with _figure(path, title) as figure:
        left, right = figure.subplots(1, 2)
        for number, (name, times) in enumerate(seconds.items()):
            style = {"marker": "os^Dv"[number % 5], "markersize": 4, "color": f"C{number}"}
            if name == highlight:
                style = {"linewidth": 8, "color": "0.85", "zorder": 1.9}
            left.plot(sizes, times, label=name, **style)
            right.plot(sizes, [bus_factor * n / t / 1e9 for n, t in zip(sizes, times, strict=True)], **style)
        left.set(yscale="log", ylabel="time (lower is better)")
        right.set(ylabel="bus bandwidth in GB/s (higher is better)", ylim=(0, None))
        low, high = left.get_ylim()
        left.yaxis.set_major_formatter(lambda value, _: units.time(value))
        left.yaxis.set_minor_formatter(lambda value, _: units.time(value) if high < 10 * low else "")
        left.legend()
        ticks = sizes[:: -(-len(sizes) // 7)]
        for axes in (left, right):
            axes.set(xscale="log", xlabel="message size")
            axes.set_xticks(ticks, [units.size(tick) for tick in ticks], fontsize=9)
            axes.set_xticks([], minor=True)
            axes.grid(alpha=0.3)
