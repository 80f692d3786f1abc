"""Conjugate gradients for Poisson's equation on a square, whose rows are divided among the ranks."""

from collections.abc import Callable
from functools import partial

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import collectives as cc

from . import Program, Run

Rows = NDArray[np.float64]
ITERATIONS = 50


def poisson(p: Rows) -> Rows:
    """The five-point operator times `p`, which has a row of halo above and below. The border is zero."""
    product = 4 * p[1:-1] - p[:-2] - p[2:]
    product[:, 1:] -= p[1:-1, :-1]
    product[:, :-1] -= p[1:-1, 1:]
    return product


def solve(b: Rows, fill_halo: Callable[[Rows], None], total: Callable[[float], float]) -> Rows:
    x, residual, padded = np.zeros_like(b), b.copy(), np.zeros((len(b) + 2, b.shape[1]))
    direction = padded[1:-1]
    direction += residual
    squares = total(float(np.vdot(residual, residual)))
    for _ in range(ITERATIONS):
        fill_halo(padded)
        product = poisson(padded)
        step = squares / total(float(np.vdot(direction, product)))
        x += step * direction
        residual -= step * product
        before, squares = squares, total(float(np.vdot(residual, residual)))
        direction *= squares / before
        direction += residual
    return x


def with_collectives(grid: cc.Grid, b: Rows) -> Rows:
    above, below = grid.shift(0)

    def fill_halo(p: Rows) -> None:
        cc.send_recv(grid.comm, p[-2], below, above, out=p[0])
        cc.send_recv(grid.comm, p[1], above, below, out=p[-1])

    def total(part: float) -> float:
        return float(cc.all_reduce(grid.comm, part))

    return solve(b, fill_halo, total)


def with_mpi4py(cart: MPI.Cartcomm, b: Rows) -> Rows:
    above, below = cart.Shift(0, 1)
    number = np.empty(1)

    def fill_halo(p: Rows) -> None:
        cart.Sendrecv(p[-2], below, recvbuf=p[0], source=above)
        cart.Sendrecv(p[1], above, recvbuf=p[-1], source=below)

    def total(part: float) -> float:
        number[0] = part
        cart.Allreduce(MPI.IN_PLACE, number)
        return number.item()

    return solve(b, fill_halo, total)


def prepare(comm: cc.Communicator, size: int) -> tuple[Run, Run]:
    rows = max(len(cc.shard(comm, size)), 1)
    b = np.random.default_rng(comm.rank).normal(size=(rows, size))
    grid, cart = cc.Grid(comm, (comm.size,)), MPI.COMM_WORLD.Create_cart([comm.size])
    return partial(with_collectives, grid, b), partial(with_mpi4py, cart, b)


# The two may add the ranks' parts of a dot product in different orders.
PROGRAM = Program(prepare, (32, 512), "cells a side", [with_collectives], [with_mpi4py], tolerance=1e-9)
