"""All-reduce across hosts: the planner's choice against MPI's own, each forced algorithm and the prediction.

    python tests/hosts/virtual_hosts.py --hosts 4 --slow 0-1 -- collectives calibrate -o cluster.json
    python tests/hosts/virtual_hosts.py --hosts 4 --slow 0-1 -- python benchmarks/network.py cluster.json

It runs under any mpirun as well. All columns of a row are timed in turns, in one run.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import collectives as cc
from collectives._cli import terminal, timing, units
from collectives.comm._group.communicator import Backend
from collectives.topology import ALGORITHMS, plan


def measure(comm: Backend, nbytes: int, arguments: argparse.Namespace) -> dict[str, Any]:
    from mpi4py import MPI

    pattern = np.arange(max(nbytes // 4, 1), dtype=np.float32) % 1021
    total = pattern * comm.size + sum(range(comm.size))
    x = np.empty_like(pattern)
    calls: dict[str, Callable[[], object]] = {
        "ours": partial(cc.all_reduce, comm, x),
        "mpi": partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, x),
        **{name: partial(cc.all_reduce, comm, x, algorithm=name) for name in arguments.algorithms},
    }
    for name, call in calls.items():
        x[:] = pattern + comm.rank
        call()
        if not np.array_equal(x, total):
            raise RuntimeError(f"{name} gave wrong values at {nbytes} bytes")
    x[:] = 0
    chosen = plan(comm.topology, "all_reduce", x.nbytes)
    return {
        "bytes": x.nbytes,
        "chosen": chosen.algorithm,
        "variant": chosen.variant,
        "predicted": chosen.seconds,
        "seconds": timing.race(comm, calls, arguments.time, arguments.iterations),
    }


def show(rows: list[dict[str, Any]], algorithms: list[str]) -> None:
    headers = [
        "size",
        "ours",
        "mpi",
        "mpi /\nours",
        *algorithms,
        "ours /\nbest",
        "predicted",
        "error",
        "plan",
    ]
    table = terminal.table(*headers)
    for row in rows:
        seconds = row["seconds"]
        ours, forced = seconds["ours"], [seconds[name] for name in algorithms]
        terminal.add_row(
            table,
            units.size(row["bytes"]),
            units.time(ours),
            units.time(seconds["mpi"]),
            f"{seconds['mpi'] / ours:.2f}",
            *map(units.time, forced),
            f"{ours / min(forced):.2f}" if forced else "",
            units.time(row["predicted"]),
            f"{row['predicted'] / ours - 1:+.0%}",
            f"{row['chosen']} ({row['variant']})",
        )
    terminal.show(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("topology", nargs="?", help="a file from `collectives calibrate`")
    add("--sizes", type=units.parse_sizes, default="8,1K,16K,128K,1M,8M,16M", help="default: %(default)s")
    add("--algorithms", nargs="*", choices=ALGORITHMS, default=ALGORITHMS, help="to force (default: all)")
    add("--time", type=units.parse_time, default=0.15, help="for each figure (default: 0.15s)")
    add("--iterations", type=units.parse_count(1), help="timed calls for each figure, in place of --time")
    add("--json", type=Path, metavar="FILE", help="also save the figures")
    arguments = parser.parse_args()
    with cc.init("mpi", topology=arguments.topology) as comm:
        rows = []
        with terminal.progress(len(arguments.sizes)) as step:
            for nbytes in arguments.sizes:
                step(f"timing {units.size(nbytes)}")
                rows.append(measure(comm, nbytes, arguments))
        terminal.say(f"all_reduce of float32: {comm.size} ranks on {len(comm.topology.hosts)} hosts", "bold")
        show(rows, list(arguments.algorithms))
        if arguments.json and comm.rank == 0:
            arguments.json.write_text(json.dumps(rows, indent=2) + "\n")


if __name__ == "__main__":
    main()
