"""Solve for the steady heat in a plate that is cut into a block for each rank. It needs only NumPy.

mpirun -n 4 python examples/heat.py

Each sweep sets every cell to the mean of its four neighbours, so a block needs a ring of cells from the
blocks around it: its halo. While that travels, a rank works on the cells that do not touch it. Any number of
ranks gives the same bits.
"""

import argparse
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

import collectives as cc

Cells = NDArray[np.float64]
SHADES = np.array(list(" .:-=+*#%@"))  # from 0 to 1 degree


def first_guess(size: int, shape: Sequence[int], coords: Sequence[int]) -> Cells:
    """One block, with its halo, of a cold plate whose fixed border is warm along the top and the left."""
    plate = np.zeros((size + 2, size + 2))
    plate[0] = np.sin(np.linspace(0, np.pi, size + 2))
    plate[:, 0] = np.linspace(0, 0.5, size + 2)
    cuts = [slice(size * i // n, size * (i + 1) // n + 2) for i, n in zip(coords, shape, strict=True)]
    return plate[tuple(cuts)].copy()


def relax(old: Cells, new: Cells) -> None:
    """Set all but the outermost cells of `new` to the mean of their neighbours in `old`."""
    new[1:-1, 1:-1] = (old[:-2, 1:-1] + old[2:, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:]) / 4


def relax_interior(old: Cells, new: Cells) -> None:
    relax(old[1:-1, 1:-1], new[1:-1, 1:-1])


def relax_rim(old: Cells, new: Cells) -> None:
    """Relax the cells that touch the halo."""
    for side in np.s_[:3, :], np.s_[-3:, :], np.s_[:, :3], np.s_[:, -3:]:
        relax(old[side], new[side])


def largest_change(old: Cells, new: Cells) -> float:
    return float(np.abs(new[1:-1, 1:-1] - old[1:-1, 1:-1]).max())


def solve(grid: cc.Grid, block: Cells, tolerance: float) -> tuple[Cells, int]:
    """This rank's block of the solution, without its halo, and the number of sweeps it took."""
    old, new = block.copy(), block.copy()
    sweeps, change = 0, np.inf
    while change > tolerance:
        halos = cc.exchange_halos(grid, old, async_op=True)  # the plate's own border stays as it is
        relax_interior(old, new)
        halos.wait()
        relax_rim(old, new)
        change = cc.all_reduce(grid.comm, largest_change(old, new), "max")
        old, new, sweeps = new, old, sweeps + 1
    return old[1:-1, 1:-1], sweeps


def picture(plate: Cells) -> str:
    """The plate in shades. A character is about twice as tall as it is wide."""
    rows, columns = (np.arange(count) * len(plate) // count for count in (24, 48))
    levels = np.rint(plate[np.ix_(rows, columns)] * (len(SHADES) - 1)).astype(int)
    return "\n".join(f"|{''.join(row)}|" for row in SHADES[levels])


def main() -> None:
    parser = argparse.ArgumentParser(description="Solve for the steady heat in a square plate.")
    parser.add_argument("--size", type=int, default=64, help="cells along a side")
    parser.add_argument("--tolerance", type=float, default=1e-5, help="stop once no cell changes by more")
    parser.add_argument("--output", help="save the plate in this .npy file")
    parser.add_argument("--no-picture", action="store_true", help="do not draw the plate")
    arguments = parser.parse_args()
    if not 0 < arguments.tolerance < np.inf:
        parser.error("--tolerance must be finite and above 0")

    with cc.init() as comm:
        grid = cc.Grid(comm, (-1, -1))
        if arguments.size < max(grid.shape):
            parser.error(f"--size must be at least {max(grid.shape)}, so that every rank has a cell")
        block, sweeps = solve(grid, first_guess(arguments.size, grid.shape, grid.coords), arguments.tolerance)
        strip = cc.all_gather(grid.along(1), block, axis=1)
        plate = cc.gather(grid.along(0), strip)

    if comm.rank == 0:
        if not arguments.no_picture:
            print(picture(plate))
        print(f"{sweeps} sweeps; mean temperature {plate.mean():.6f}")
        if arguments.output:
            try:
                np.save(arguments.output, plate)
            except OSError as error:
                parser.error(f"--output cannot be written: {error}")


if __name__ == "__main__":
    main()
