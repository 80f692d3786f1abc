"""Count primes with a manager that hands each task to whichever worker is free. It needs only NumPy.

mpirun -n 4 python examples/workers.py

Rank 0 is the manager, and does the work itself only if it is alone. Tasks and results are ordinary Python
objects. Later tasks take longer, so equal shares that were fixed beforehand would leave some workers idle.
"""

import argparse
from math import isqrt

import collectives as cc

MANAGER = 0


def cut_into_tasks(below: int, chunk: int) -> list[range]:
    return [range(start, min(start + chunk, below)) for start in range(2, below, chunk)]


def primes_in(numbers: range) -> list[int]:
    return [n for n in numbers if all(n % divisor for divisor in range(2, isqrt(n) + 1))]


def manage(comm: cc.Communicator, tasks: list[range]) -> list[list[int]]:
    """The results, in the order of the tasks. A worker gets None once no task is left."""
    if comm.size == 1:
        return [primes_in(task) for task in tasks]
    waiting = enumerate(tasks)
    for worker in range(1, comm.size):
        cc.send_object(comm, next(waiting, None), worker)
    results: dict[int, list[int]] = {}
    while len(results) < len(tasks):
        (index, result), status = cc.recv_object(comm, source=None, return_status=True)  # from any worker
        cc.send_object(comm, next(waiting, None), status.source)
        results[index] = result
    return [results[index] for index in range(len(tasks))]


def work(comm: cc.Communicator) -> None:
    # An idle worker is not stuck, so it waits with no deadline.
    while (order := cc.recv_object(comm, MANAGER, timeout=None)) is not None:
        index, task = order
        cc.send_object(comm, (index, primes_in(task)), MANAGER)


def main() -> None:
    parser = argparse.ArgumentParser(description="Count primes with a manager and its workers.")
    parser.add_argument("--below", type=int, default=200_000, help="count the primes below this number")
    parser.add_argument("--chunk", type=int, default=500, help="numbers in a task")
    arguments = parser.parse_args()
    if arguments.below < 3 or arguments.chunk < 1:
        parser.error("--below must be at least 3, and --chunk at least 1")

    with cc.init() as comm:
        if comm.rank == MANAGER:
            results = manage(comm, cut_into_tasks(arguments.below, arguments.chunk))
            primes = [prime for result in results for prime in result]
            print(f"Primes below {arguments.below:,}: {len(primes):,}, of which the last is {primes[-1]:,}")
        else:
            work(comm)


if __name__ == "__main__":
    main()
