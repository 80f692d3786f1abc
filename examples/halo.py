"""Solve for the steady heat in a plate, with its rows divided among the ranks. It needs only NumPy.

mpirun -n 4 python examples/halo.py

Each sweep sets every cell to the mean of its four neighbours, so a rank needs one row from the rank
above and one from the rank below: its halo. Any number of ranks gives the same bits.
"""

import argparse

import numpy as np
from numpy.typing import NDArray

import collectives as cc

Grid = NDArray[np.float64]


def first_guess(size: int) -> Grid:
    """A cold plate inside a fixed border, which is warm along the top and the left."""
    plate = np.zeros((size + 2, size + 2))
    plate[0] = np.sin(np.linspace(0, np.pi, size + 2))
    plate[:, 0] = np.linspace(0, 0.5, size + 2)
    return plate


def exchange_halos(comm: cc.Communicator, strip: Grid) -> None:
    above, below = comm.rank - 1, comm.rank + 1
    if above >= 0:
        cc.send(comm, strip[1], above)
    if below < comm.size:
        cc.send(comm, strip[-2], below)
        cc.recv(comm, below, out=strip[-1])
    if above >= 0:
        cc.recv(comm, above, out=strip[0])


def solve(comm: cc.Communicator, size: int, tolerance: float) -> tuple[Grid | None, int]:
    """The plate (on rank 0), and the number of sweeps it took."""
    rows = cc.shard(comm, size)
    strip = first_guess(size)[rows.start : rows.stop + 2].copy()  # with a row of halo on each side
    sweeps, change = 0, np.inf
    while change > tolerance:
        exchange_halos(comm, strip)
        means = (strip[:-2, 1:-1] + strip[2:, 1:-1] + strip[1:-1, :-2] + strip[1:-1, 2:]) / 4
        change = cc.all_reduce(comm, np.abs(means - strip[1:-1, 1:-1]).max(), "max")
        strip[1:-1, 1:-1] = means
        sweeps += 1
    return cc.gather(comm, strip[1:-1, 1:-1]), sweeps


def main() -> None:
    parser = argparse.ArgumentParser(description="Solve for the steady heat in a square plate.")
    parser.add_argument("--size", type=int, default=64, help="cells along a side")
    parser.add_argument("--tolerance", type=float, default=1e-5, help="stop once no cell changes by more")
    parser.add_argument("--output", help="save the plate in this .npy file")
    arguments = parser.parse_args()
    with cc.init() as comm:
        if arguments.size < comm.size or not arguments.tolerance > 0:
            parser.error(f"--size must be at least {comm.size} (a row a rank), and --tolerance above 0")
        plate, sweeps = solve(comm, arguments.size, arguments.tolerance)
    if plate is not None:
        print(f"{sweeps} sweeps; mean temperature {plate.mean():.6f}")
        if arguments.output:
            np.save(arguments.output, plate)


if __name__ == "__main__":
    main()
