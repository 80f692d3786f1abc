"""Every call against raw mpi4py, timed in turns in one run. The pairs are in twins.py.

    mpirun -n 2 python benchmarks/one_host.py --json mpich.json    # again under each MPI of interest
    MPI4PY_RC_THREAD_LEVEL=single mpirun ...                       # and again without threads
    python benchmarks/one_host.py --summarise *.json --plot speed.png

A summary takes, for each cell, the run in which the MPI was fastest. It also runs across hosts.
"""

import argparse
import json
import os
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import ml_dtypes
import numpy as np

import collectives as cc
from collectives._cli import terminal, timing, units
from collectives.comm._group.communicator import Backend

Results = dict[str, dict[str, dict[str, float]]]  # case, size, contender: seconds


def measure(comm: Backend, sizes: list[int], seconds: float, wanted: list[str]) -> Results:
    from twins import SIZELESS, TWINS

    results: Results = {}
    for case, make in TWINS.items():
        if wanted and not any(word in case for word in wanted):
            continue
        for nbytes in sizes[:1] if case in SIZELESS else sizes:
            x = np.full(max(nbytes // 4 // comm.size, 2) * comm.size, 0, np.float32)  # sums of it stay finite
            ours, mpi = make(comm, x)
            times = timing.race(comm, {"ours": ours, "mpi": mpi}, seconds)
            results.setdefault(case, {})[units.size(nbytes)] = times
    return results


def show_extras(comm: Backend, sizes: list[int], seconds: float) -> None:
    """16-bit floats against float32, and a fused list against one MPI call for each tensor."""
    from mpi4py import MPI

    for nbytes in sizes:
        memory = np.full(max(nbytes // 4, 1), 0, np.float32)
        dtypes: dict[str, Any] = {
            "float32": np.float32,
            "float16": np.float16,
            "bfloat16": ml_dtypes.bfloat16,
        }
        calls: dict[str, Any] = {
            name: partial(cc.all_reduce, comm, memory.view(d)) for name, d in dtypes.items()
        }
        times = timing.race(comm, calls, seconds)
        ratios = ", ".join(f"{name} {times[name] / times['float32']:.2f}" for name in list(times)[1:])
        terminal.say(
            f"{units.size(nbytes)}: float32 takes {units.time(times['float32'])}; relative to it, {ratios}"
        )
    tensors = [np.zeros(64, np.float32) for _ in range(200)]
    one_each = [partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, tensor) for tensor in tensors]
    calls = {"ours": partial(cc.all_reduce, comm, tensors), "mpi": lambda: [call() for call in one_each]}
    times = timing.race(comm, calls, seconds)
    terminal.say(f"200 tensors of 256 B: {units.time(times['ours'])}, against {units.time(times['mpi'])}")


def ratios_of(row: dict[str, dict[str, float]]) -> list[float]:
    return [cell["mpi"] / cell["ours"] for cell in row.values()]


def sizes_of(results: Results) -> list[str]:
    return list(dict.fromkeys(size for row in results.values() for size in row))


def show(results: Results) -> None:
    sizes = sizes_of(results)
    table = terminal.table("MPI's time / ours", *sizes, "geometric mean", "ours, smallest")
    for case, row in results.items():
        ratios, first = ratios_of(row), next(iter(row.values()))
        cells = [f"{ratio:.2f}" for ratio in ratios] + [""] * (len(sizes) - len(row))
        terminal.add_row(table, case, *cells, f"{geometric_mean(ratios):.2f}", units.time(first["ours"]))
    terminal.show(table)


def plot(results: Results, path: Path) -> None:
    """A grid of the ratios: blue where we lead, and red where we trail."""
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    sizes = sizes_of(results)
    grid = np.full((len(results), len(sizes) + 1), np.nan)
    for line, row in zip(grid, results.values(), strict=True):
        line[: len(row)], line[-1] = ratios_of(row), geometric_mean(ratios_of(row))
    figure = Figure(figsize=(8, 1 + 0.24 * len(results)), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.imshow(grid, cmap="RdBu", norm=LogNorm(1 / 8, 8), aspect="auto")
    for (top, left), ratio in np.ndenumerate(grid):
        if not np.isnan(ratio):
            text, color = f"{ratio:.{1 + (ratio < 1)}f}", "black" if 1 / 4 < ratio < 4 else "white"
            weight = "bold" if left == len(sizes) else "normal"
            axes.text(left, top, text, ha="center", va="center", color=color, fontsize=8, weight=weight)
    axes.set_xticks(range(len(sizes) + 1), [*sizes, "mean"], fontsize=9)
    axes.set_yticks(range(len(results)), list(results), fontsize=9)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    axes.set_title("Times as fast as the fastest MPI, with every check on", fontsize=11)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add(
        "--backend", choices=("mpi", "tcp"), default="mpi", help="ours; tcp needs MASTER_ADDR and MASTER_PORT"
    )
    add("--sizes", type=units.parse_sizes, default="16,1K,64K,1M,16M,128M", help="default: %(default)s")
    add("--time", type=units.parse_time, default=0.15, help="for each figure (default: 0.15s)")
    add("--cases", nargs="+", default=[], metavar="WORD", help="only those with one of these in their name")
    add("--extras", action="store_true", help="time 16-bit floats and a fused list instead")
    add("--json", type=Path, metavar="FILE", help="also save the figures")
    add("--summarise", type=Path, nargs="+", metavar="FILE", help="show saved figures instead")
    add("--plot", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if arguments.summarise:
        runs: list[Results] = [json.loads(path.read_text()) for path in arguments.summarise]
        results = {
            case: {size: min((run[case][size] for run in runs), key=lambda cell: cell["mpi"]) for size in row}
            for case, row in runs[0].items()
        }
    else:
        from mpi4py import MPI

        cores = range(os.cpu_count() or 1)  # launchers differ in how they pin, so do it here
        os.sched_setaffinity(0, {cores[MPI.COMM_WORLD.rank % len(cores)]})
        comm = cc.init(arguments.backend)
        if arguments.extras:
            return show_extras(comm, arguments.sizes, arguments.time)
        results = measure(comm, arguments.sizes, arguments.time, arguments.cases)
        if comm.rank:
            return
    show(results)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
