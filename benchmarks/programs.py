"""Five whole programs against their twins in mpi4py, timed in turns in one run. They are in comparisons/.

    mpirun -n 2 python benchmarks/programs.py
    mpirun -n 4 python benchmarks/programs.py --only heat --small --seconds 0.2

A ratio is the median of mpi4py's time over ours, so above 1 we are faster. Set-up, such as making a grid of
ranks, is not timed. The lines of code leave out that set-up, and the numerical code that both call.
"""

import argparse
import ast
import inspect
import math
from collections.abc import Callable, Sequence
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
from comparisons import (
    Run,
    conjugate_gradients,
    heat_stencil,
    manager_and_workers,
    particle_migration,
    slab_fft,
)

import collectives as cc
from collectives._cli import units
from collectives.comm._api.group import Backend

PROGRAMS = {
    "cg": conjugate_gradients.PROGRAM,
    "heat": heat_stencil.PROGRAM,
    "fft": slab_fft.PROGRAM,
    "particles": particle_migration.PROGRAM,
    "workers": manager_and_workers.PROGRAM,
}
ROW = "{:10} {:>20} {:>10} {:>10} {:>6} {:>10} {:>13}"


def lines_of_code(functions: Sequence[Callable[..., object]]) -> int:
    """Their lines, but for blank ones, comments and docstrings."""
    count = 0
    for source in map(inspect.getsource, functions):
        lines = dict(enumerate(map(str.strip, source.splitlines()), 1))
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                lines |= dict.fromkeys(range(node.lineno, (node.end_lineno or node.lineno) + 1), "")
        count += sum(1 for line in lines.values() if line and not line.startswith("#"))
    return count


def same(ours: Any, twin: Any, tolerance: float) -> bool:
    if isinstance(ours, tuple):
        return all(same(a, b, tolerance) for a, b in zip(ours, twin, strict=True))
    if not isinstance(ours, np.ndarray):
        return bool(ours == twin)
    if tolerance and ours.shape == twin.shape:
        return bool(np.abs(ours - twin).max() <= tolerance * np.abs(twin).max())
    return np.array_equal(ours, twin)


def time_in_pairs(comm: Backend, ours: Run, twin: Run, seconds: float) -> list[tuple[float, float]]:
    """Collective: both times on the slowest rank, from runs that follow each other. The machine's speed
    drifts by more than the two differ, so only such neighbours can be compared."""

    def time(run: Run) -> float:
        cc.barrier(comm)
        start = perf_counter()
        run()
        return float(cc.all_reduce(comm, perf_counter() - start, "max"))

    pairs: list[tuple[float, float]] = []
    while sum(map(min, pairs)) <= seconds:
        pairs.append((time(ours), time(twin)))
        pairs.append((time(twin), time(ours))[::-1])
    return pairs


def compare(comm: Backend, name: str, size: int, seconds: float) -> str:
    """Collective: one row of the table."""
    program = PROGRAMS[name]
    ours, twin = program.prepare(comm, size)
    our_result = ours()
    cc.barrier(comm)  # neither library moves the other's messages while it waits
    if not cc.all_reduce(comm, same(our_result, twin(), program.tolerance), "min"):
        raise SystemExit(f"The two versions of {name} give different results with {size:,} {program.unit}.")
    pairs = time_in_pairs(comm, ours, twin, seconds)
    return ROW.format(
        name,
        f"{size:,} {program.unit}",
        units.time(median(ours for ours, _ in pairs)),
        units.time(median(twin for _, twin in pairs)),
        f"{median(twin / ours for ours, twin in pairs):.2f}",
        lines_of_code(program.ours),
        lines_of_code(program.twin),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Time whole programs against their twins in mpi4py.")
    parser.add_argument("--only", action="append", choices=PROGRAMS, help="run this one; may be repeated")
    parser.add_argument("--small", action="store_true", help="leave out the larger sizes")
    parser.add_argument("--seconds", type=float, default=2.0, help="time each version for about this long")
    arguments = parser.parse_args()
    if not 0 <= arguments.seconds < math.inf:
        parser.error("--seconds must be finite, and at least 0")

    with cc.init(bind=True) as comm:
        if comm.size < 2 or comm.backend == "tcp":
            parser.error("run this under mpirun, on 2 ranks or more")
        if comm.rank == 0:
            print(ROW.format("program", "size", "ours", "mpi4py", "ratio", "our lines", "mpi4py lines"))
        for name in arguments.only or PROGRAMS:
            for size in PROGRAMS[name].sizes[: 1 if arguments.small else None]:
                row = compare(comm, name, size, arguments.seconds)
                if comm.rank == 0:
                    print(row, flush=True)


if __name__ == "__main__":
    main()
