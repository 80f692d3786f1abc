"""Times the patterns of messages in which a runtime tends to fall off a cliff.

mpirun -n 2 python benchmarks/messages.py
"""

from collections.abc import Callable
from functools import partial

import numpy as np

import collectives as cc
from collectives._cli import timing

comm = cc.init(bind=True)
peer = 1 - comm.rank


def backlog(count: int, any_source: bool) -> None:
    """All the messages arrive first, on two tags, and are then received one tag at a time."""
    x = np.zeros(1)
    for number in range(count if comm.rank == 0 else 0):
        cc.send(comm, x, 1, number % 2)
    cc.barrier(comm)
    for number in range(count if comm.rank == 1 else 0):
        cc.recv(comm, None if any_source else 0, int(number < count // 2))


def stream(count: int, into_barrier: bool) -> None:
    """The receiver takes the messages as they come, or only after a barrier."""
    x = np.zeros(1)
    for _ in range(count if comm.rank == 0 else 0):
        cc.send(comm, x, 1)
    if into_barrier:
        cc.barrier(comm)
    for _ in range(count if comm.rank == 1 else 0):
        cc.recv(comm, 0)


def head_to_head(nbytes: int, count: int) -> None:
    x = np.zeros(nbytes, np.uint8)
    for _ in range(count):
        cc.send(comm, x, peer)
        cc.recv(comm, peer)


def show(name: str, pattern: Callable[[int], None], count: int) -> None:
    seconds = timing.race(comm, {name: partial(pattern, count)}, seconds=0, iterations=5)[name]
    if comm.rank == 0:
        print(f"{name:60} {1e6 * seconds / count:7.1f} µs each")


if comm.size != 2:
    raise SystemExit("Run this on 2 ranks.")
for count in (4_000, 16_000):
    for any_source in (False, True):
        name = f"A backlog of {count:,} on two tags" + ", from any source" * any_source
        show(name, partial(backlog, any_source=any_source), count)
for into_barrier in (False, True):
    name = f"8 B to a rank that is in {'barrier' if into_barrier else 'recv'}"
    show(name, partial(stream, into_barrier=into_barrier), 2000)
for nbytes in (2048, 8000, 8192, 16384, 65536):
    show(f"Both send {nbytes:,} B, then receive", partial(head_to_head, nbytes), 500)
