"""The twin of examples/particles.py."""

from functools import partial

import numpy as np
from mpi4py import MPI
from particles import PARTICLE, Particles, move, release, simulate, slice_of, sort_by_owner

import collectives as cc

from . import Program, Run

STEPS = 20


def with_mpi4py(comm: MPI.Intracomm, particles: Particles, steps: int) -> Particles:
    record = MPI.BYTE.Create_contiguous(PARTICLE.itemsize).Commit()
    sent, received = np.empty((2, comm.size), np.intc)
    particles = particles.copy()
    for _ in range(steps):
        move(particles)
        leaving, counts = sort_by_owner(particles, comm.size)
        sent[:] = counts
        comm.Alltoall(sent, received)
        arriving = received.tolist()
        particles = np.empty(sum(arriving), PARTICLE)
        comm.Alltoallv((leaving, counts, record), (particles, arriving, record))
    record.Free()
    return particles


def prepare(comm: cc.Communicator, size: int) -> tuple[Run, Run]:
    gas = release(size, reach=1.0)  # it fills the box, so the ranks have equal work
    mine = gas[slice_of(gas, comm.size) == comm.rank]
    return partial(simulate, comm, mine, STEPS), partial(with_mpi4py, MPI.COMM_WORLD, mine, STEPS)


PROGRAM = Program(prepare, (200, 200_000), "particles", [simulate], [with_mpi4py])
