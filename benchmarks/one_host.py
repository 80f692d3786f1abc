"""The public operations against raw mpi4py on one host, timed in turns in one run.

    mpirun -n 2 python benchmarks/one_host.py --json mpich.json      # again under each MPI of interest
    python benchmarks/one_host.py --summarise *.json --plot speed.png

A summary takes, for each cell, the run in which the MPI was fastest.
"""

import argparse
import json
import os
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import ml_dtypes
import numpy as np

import collectives as cc
from collectives._cli import terminal, timing, units
from collectives.comm._group.communicator import Backend

Call = Callable[[], object]
Results = dict[str, dict[str, dict[str, float]]]  # case, size, contender: seconds


def contenders(comm: Backend, nbytes: int) -> dict[str, tuple[Call, Call]]:
    """For each case, our call and the one it is compared with. Zeros keep repeated sums finite."""
    import torch
    from mpi4py import MPI
    from mpi4py.util import pkl5

    world, pickled = MPI.COMM_WORLD, pkl5.Intracomm(MPI.COMM_WORLD)
    part = np.full(max(nbytes // 4 // comm.size, 1), 0, np.float32)
    x = np.tile(part, comm.size)
    shared, tensor = cc.shared_zeros(comm, len(x), np.float32), torch.from_numpy(x)
    our_roots, their_roots = cycle(range(comm.size)), cycle(range(comm.size))
    raw = partial(world.Allreduce, MPI.IN_PLACE, x)

    def there_and_back(send: Callable[[int], object], recv: Callable[[int], object]) -> None:
        if comm.rank < 2:
            for step in (recv, send) if comm.rank else (send, recv):
                step(1 - comm.rank)

    return {
        "all_reduce": (partial(cc.all_reduce, comm, x), raw),
        "all_reduce, shared_zeros": (partial(cc.all_reduce, comm, shared), raw),
        "all_reduce, torch": (partial(cc.all_reduce, comm, tensor), raw),
        "reduce_scatter": (
            partial(cc.reduce_scatter, comm, x, out=part),
            partial(world.Reduce_scatter_block, x, part),
        ),
        "broadcast": (
            lambda: cc.broadcast(comm, x, next(our_roots)),
            lambda: world.Bcast(x, next(their_roots)),
        ),
        "all_gather": (partial(cc.all_gather, comm, part, out=x), partial(world.Allgather, part, x)),
        "send and recv": (
            partial(there_and_back, partial(cc.send, comm, x), partial(cc.recv, comm)),
            partial(there_and_back, partial(pickled.send, x), partial(pickled.recv, None)),
        ),
    }


def general_contenders(comm: Backend, nbytes: int) -> dict[str, tuple[Call, Call]]:
    """The same for calls that have no fast path. MPI also allocates its result where we do."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    part = np.full(max(nbytes // 4 // comm.size, 1), 0, np.float32)
    x = np.tile(part, comm.size)
    out, our_roots, their_roots = x.copy(), cycle(range(comm.size)), cycle(range(comm.size))
    dest, source = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size

    def rooted(ours: Any, mpi: Any, given: Any, result: Any) -> tuple[Call, Call]:
        return (
            lambda: ours(comm, given, root=next(our_roots)),
            lambda: mpi(given, np.empty_like(result), root=next(their_roots)),
        )

    return {
        "all_to_all": (partial(cc.all_to_all, comm, x), lambda: world.Alltoall(x, np.empty_like(x))),
        "reduce": rooted(cc.reduce, world.Reduce, x, x),
        "gather": rooted(cc.gather, world.Gather, part, x),
        "scatter": rooted(cc.scatter, world.Scatter, x, part),
        "send_recv": (
            partial(cc.send_recv, comm, x, dest, source, out=out),
            partial(world.Sendrecv, x, dest, 0, out, source),
        ),
        "all_reduce, async_op": (
            lambda: cc.all_reduce(comm, x, async_op=True).wait(),
            lambda: world.Iallreduce(MPI.IN_PLACE, x).Wait(),
        ),
    }


def measure(comm: Backend, sizes: list[int], seconds: float) -> Results:
    results: Results = {}
    for nbytes in sizes:
        for case, (ours, mpi) in (contenders(comm, nbytes) | general_contenders(comm, nbytes)).items():
            results.setdefault(case, {})[units.size(nbytes)] = timing.race(
                comm, {"ours": ours, "mpi": mpi}, seconds
            )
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
        calls: dict[str, Call] = {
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


def show(results: Results) -> None:
    table = terminal.table("MPI's time / ours", *next(iter(results.values())), "geometric mean")
    for case, row in results.items():
        ratios = [cell["mpi"] / cell["ours"] for cell in row.values()]
        terminal.add_row(table, case, *(f"{ratio:.2f}" for ratio in [*ratios, geometric_mean(ratios)]))
    terminal.add_row(
        table, "our all_reduce", *(units.time(c["ours"]) for c in results["all_reduce"].values()), ""
    )
    terminal.show(table)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.6), dpi=110, layout="constrained")
    axes, cases = figure.subplots(), list(results)[:4]
    for number, case in enumerate(cases):
        ratios = [cell["mpi"] / cell["ours"] for cell in results[case].values()]
        bars = axes.bar(np.arange(len(ratios)) + (number - 1.5) * 0.21, ratios, 0.2, label=case)
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.axhline(1, color="black", linewidth=1, linestyle="--", label="the fastest MPI")
    axes.set_xticks(range(len(results[cases[0]])), list(results[cases[0]]))
    axes.set(xlabel="tensor size", ylabel="times as fast", title="With every check on, against raw mpi4py")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=5, frameon=False, fontsize=8)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--sizes", type=units.parse_sizes, default="8,1K,64K,1M,16M,128M", help="default: %(default)s")
    add("--time", type=units.parse_time, default=0.15, help="for each figure (default: 0.15s)")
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
        comm = cc.init("mpi")
        if arguments.extras:
            return show_extras(comm, arguments.sizes, arguments.time)
        results = measure(comm, arguments.sizes, arguments.time)
        if comm.rank:
            return
    show(results)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
