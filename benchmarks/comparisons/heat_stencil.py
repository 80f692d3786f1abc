"""The twin of examples/heat.py."""

from functools import partial

import heat
import numpy as np
from mpi4py import MPI

import collectives as cc

from . import Program, Run

TOLERANCE = 4e-3  # about 60 sweeps, whatever the size


def solve(cart: MPI.Cartcomm, block: heat.Cells, tolerance: float) -> tuple[heat.Cells, int]:
    old, new = block.copy(), block.copy()
    height, width = block.shape
    row = MPI.DOUBLE.Create_contiguous(width - 2).Commit()
    column = MPI.DOUBLE.Create_vector(height - 2, 1, width).Commit()
    (above, below), (left, right) = cart.Shift(0, 1), cart.Shift(1, 1)
    sides = [  # the neighbour, the type, and the flat indices at which the edge and the halo begin
        (above, row, width + 1, 1),
        (below, row, (height - 2) * width + 1, (height - 1) * width + 1),
        (left, column, width + 1, width),
        (right, column, 2 * width - 2, 2 * width - 1),
    ]
    sweeps, change = 0, np.full(1, np.inf)
    while change[0] > tolerance:
        flat = old.reshape(-1)
        requests = [cart.Irecv((flat[halo:], 1, kind), peer) for peer, kind, _, halo in sides]
        requests += [cart.Isend((flat[edge:], 1, kind), peer) for peer, kind, edge, _ in sides]
        heat.relax_interior(old, new)
        MPI.Request.Waitall(requests)
        heat.relax_rim(old, new)
        change[0] = heat.largest_change(old, new)
        cart.Allreduce(MPI.IN_PLACE, change, MPI.MAX)
        old, new, sweeps = new, old, sweeps + 1
    row.Free()
    column.Free()
    return old[1:-1, 1:-1], sweeps


def prepare(comm: cc.Communicator, size: int) -> tuple[Run, Run]:
    grid = cc.Grid(comm, (-1, -1))
    cart = MPI.COMM_WORLD.Create_cart(grid.shape, reorder=False)  # so that both cut the plate alike
    block = heat.first_guess(max(size, *grid.shape), grid.shape, grid.coords)
    return partial(heat.solve, grid, block, TOLERANCE), partial(solve, cart, block, TOLERANCE)


PROGRAM = Program(prepare, (32, 512), "cells a side", [heat.solve], [solve])
