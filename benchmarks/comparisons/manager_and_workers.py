"""The twin of examples/workers.py."""

from functools import partial

import workers
from mpi4py import MPI
from workers import MANAGER, primes_in

import collectives as cc

from . import Program, Run

TASKS = 500


def manage(comm: MPI.Intracomm, tasks: list[range]) -> list[list[int]]:
    if comm.size == 1:
        return [primes_in(task) for task in tasks]
    waiting = enumerate(tasks)
    for worker in range(1, comm.size):
        comm.send(next(waiting, None), worker)
    results: dict[int, list[int]] = {}
    status = MPI.Status()
    while len(results) < len(tasks):
        index, result = comm.recv(source=MPI.ANY_SOURCE, status=status)
        comm.send(next(waiting, None), status.source)
        results[index] = result
    return [results[index] for index in range(len(tasks))]


def work(comm: MPI.Intracomm) -> None:
    while (order := comm.recv(source=MANAGER)) is not None:
        index, task = order
        comm.send((index, primes_in(task)), MANAGER)


def prepare(comm: cc.Communicator, size: int) -> tuple[Run, Run]:
    if comm.rank != MANAGER:
        return partial(workers.work, comm), partial(work, MPI.COMM_WORLD)
    tasks = workers.cut_into_tasks(2 + TASKS * size, size)
    return partial(workers.manage, comm, tasks), partial(manage, MPI.COMM_WORLD, tasks)


PROGRAM = Program(prepare, (2, 100), "numbers a task", [workers.manage, workers.work], [manage, work])
