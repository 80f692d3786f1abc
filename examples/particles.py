"""Release a gas at one end of a box that is cut into a slice for each rank. It needs only NumPy.

mpirun -n 4 python examples/particles.py

A particle is one record of a structured array. After each step, one all_to_all hands every particle to the
rank whose slice it is now in; no rank knows beforehand how many it will get. Any number of ranks gives the
same bits.
"""

import argparse

import numpy as np
from numpy.typing import NDArray

import collectives as cc

PARTICLE = np.dtype([("id", np.int64), ("position", np.float64, 3), ("velocity", np.float64, 3)])
Particles = NDArray[np.void]
TIME_STEP = 0.005


def release(count: int, reach: float) -> Particles:
    """Particles with random velocities, in the part of the unit cube where x is below `reach`."""
    random = np.random.default_rng(0)
    particles = np.empty(count, PARTICLE)
    particles["id"] = np.arange(count)
    particles["position"] = random.random((count, 3)) * [reach, 1, 1]
    particles["velocity"] = random.normal(size=(count, 3))
    return particles


def move(particles: Particles) -> None:
    """Fly straight on for one step, and bounce off the walls."""
    position, velocity = particles["position"], particles["velocity"]
    position += TIME_STEP * velocity
    outside = np.nonzero((position < 0) | (position > 1))
    position[outside] = 2 * position[outside].clip(0, 1) - position[outside]
    velocity[outside] *= -1


def slice_of(particles: Particles, slices: int) -> NDArray[np.intp]:
    """Which of that many slices along x each particle is in."""
    x = particles["position"][:, 0]
    return np.asarray(np.minimum(x * slices, slices - 1), np.intp)


def sort_by_owner(particles: Particles, ranks: int) -> tuple[Particles, list[int]]:
    """The particles in the order of the ranks that should have them, and how many there are for each."""
    owners = slice_of(particles, ranks)
    return particles.take(owners.argsort(kind="stable")), np.bincount(owners, minlength=ranks).tolist()


def simulate(comm: cc.Communicator, particles: Particles, steps: int) -> Particles:
    """The particles that are in this rank's slice after that many steps."""
    particles = particles.copy()
    for _ in range(steps):
        move(particles)
        leaving, counts = sort_by_owner(particles, comm.size)
        particles = cc.all_to_all(comm, leaving, counts=counts)
    return particles


def histogram(particles: Particles, bars: int = 10) -> str:
    counts = np.bincount(slice_of(particles, bars), minlength=bars)
    return "\n".join(
        f"x from {bar / bars:.1f} {count:8} {'#' * (50 * count // counts.max())}"
        for bar, count in enumerate(counts)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Let a gas spread through a box.")
    parser.add_argument("--count", type=int, default=20_000, help="particles in all")
    parser.add_argument("--steps", type=int, default=80, help=f"steps of {TIME_STEP} units of time")
    parser.add_argument("--output", help="save the particles, in the order of their ids, in this .npy file")
    arguments = parser.parse_args()
    if arguments.count < 1 or arguments.steps < 0:
        parser.error("--count must be at least 1, and --steps at least 0")

    with cc.init() as comm:
        gas = release(arguments.count, reach=0.25)
        mine = simulate(comm, gas[slice_of(gas, comm.size) == comm.rank], arguments.steps)
        gas = cc.gather(comm, mine)

    if comm.rank == 0:
        print(histogram(gas))
        if arguments.output:
            try:
                np.save(arguments.output, gas[gas["id"].argsort()])
            except OSError as error:
                parser.error(f"--output cannot be written: {error}")


if __name__ == "__main__":
    main()
