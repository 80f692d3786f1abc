"""Each of our calls, and its twin in raw mpi4py.

Where we return a new tensor, the twin allocates one too. Where we find out the other ranks' lengths, the twin
exchanges them first. Roots take turns, so that no rank runs ahead.
"""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5

import collectives as cc
from collectives.comm._group.communicator import Backend

Call = Callable[[], object]
Pair = tuple[Call, Call]  # ours, and the twin
Array = Any

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE

#: Each takes a communicator, and a float32 vector whose length the ranks divide.
TWINS: dict[str, Callable[[Backend, Array], Pair]] = {}
SIZELESS: set[str] = set()  # the cases that ignore the vector


def case(name: str, has_size: bool = True) -> Callable[[Callable[[Backend, Array], Pair]], None]:
    if not has_size:
        SIZELESS.add(name)
    return partial(TWINS.__setitem__, name)


def part(x: Array) -> Array:
    return x[: len(x) // SIZE].copy()


def in_turns(ours: Callable[[Any], object], twin: Callable[[Any], object], values: Any = range(SIZE)) -> Pair:
    our_values, its_values = cycle(values), cycle(values)
    return lambda: ours(next(our_values)), lambda: twin(next(its_values))


def at_root(root: int, length: int) -> Array:
    return np.empty(length, np.float32) if root == RANK else None


# Reductions


@case("all_reduce")
def _(comm: Backend, x: Array) -> Pair:
    return lambda: cc.all_reduce(comm, x), lambda: WORLD.Allreduce(MPI.IN_PLACE, x)


@case("all_reduce, shared_zeros")
def _(comm: Backend, x: Array) -> Pair:
    shared = cc.shared_zeros(comm, len(x), np.float32)
    return lambda: cc.all_reduce(comm, shared), lambda: WORLD.Allreduce(MPI.IN_PLACE, x)


@case("all_reduce, torch against NumPy")
def _(comm: Backend, x: Array) -> Pair:
    import torch

    tensor = torch.from_numpy(x)
    return lambda: cc.all_reduce(comm, tensor), lambda: WORLD.Allreduce(MPI.IN_PLACE, x)


@case("all_reduce, a new length each time")
def _(comm: Backend, x: Array) -> Pair:
    views = [x[: len(x) - shorter] for shorter in range(min(len(x) // 2, 1000))]
    return in_turns(lambda v: cc.all_reduce(comm, v), lambda v: WORLD.Allreduce(MPI.IN_PLACE, v), views)


@case("all_reduce, a matrix column")
def _(comm: Backend, x: Array) -> Pair:
    column = x.reshape(-1, SIZE)[:, 0]

    def twin() -> None:
        dense = np.ascontiguousarray(column)
        WORLD.Allreduce(MPI.IN_PLACE, dense)
        column[:] = dense

    return lambda: cc.all_reduce(comm, column), twin


@case("all_reduce, async_op")
def _(comm: Backend, x: Array) -> Pair:
    return lambda: cc.all_reduce(comm, x, async_op=True).wait(), lambda: WORLD.Iallreduce(
        MPI.IN_PLACE, x
    ).Wait()


@case('all_reduce, algorithm="ring"')
def _(comm: Backend, x: Array) -> Pair:
    return lambda: cc.all_reduce(comm, x, algorithm="ring"), lambda: WORLD.Allreduce(MPI.IN_PLACE, x)


@case("all_reduce of a number", has_size=False)
def _(comm: Backend, x: Array) -> Pair:
    return lambda: cc.all_reduce(comm, 0.5), lambda: WORLD.allreduce(0.5)


@case("all_reduce of a dict of 4 numbers", has_size=False)
def _(comm: Backend, x: Array) -> Pair:
    metrics = {"loss": 0.0, "accuracy": np.float32(0), "seen": 0, "steps": 0}

    def twin() -> None:
        values = np.array(list(metrics.values()), np.float64)
        WORLD.Allreduce(MPI.IN_PLACE, values)
        dict(zip(metrics, values.tolist(), strict=True))

    return lambda: cc.all_reduce(comm, metrics), twin


@case("reduce")
def _(comm: Backend, x: Array) -> Pair:
    return in_turns(
        lambda root: cc.reduce(comm, x, root=root),
        lambda root: WORLD.Reduce(x, at_root(root, len(x)), root=root),
    )


@case("reduce_scatter")
def _(comm: Backend, x: Array) -> Pair:
    out = part(x)
    return lambda: cc.reduce_scatter(comm, x, out=out), lambda: WORLD.Reduce_scatter_block(x, out)


# Collectives that only move data


@case("broadcast")
def _(comm: Backend, x: Array) -> Pair:
    return in_turns(lambda root: cc.broadcast(comm, x, root), lambda root: WORLD.Bcast(x, root))


@case("all_gather")
def _(comm: Backend, x: Array) -> Pair:
    mine = part(x)
    return lambda: cc.all_gather(comm, mine, out=x), lambda: WORLD.Allgather(mine, x)


@case("all_gather, uneven")
def _(comm: Backend, x: Array) -> Pair:
    mine, lengths = part(x)[RANK % 2 :], np.empty(SIZE, np.int64)

    def twin() -> None:
        WORLD.Allgather(np.array([len(mine)]), lengths)
        counts = lengths.tolist()
        WORLD.Allgatherv(mine, (np.empty(sum(counts), x.dtype), counts))

    return lambda: cc.all_gather(comm, mine), twin


@case("all_to_all")
def _(comm: Backend, x: Array) -> Pair:
    return lambda: cc.all_to_all(comm, x), lambda: WORLD.Alltoall(x, np.empty_like(x))


@case("all_to_all, uneven")
def _(comm: Backend, x: Array) -> Pair:
    sent = [len(x) // SIZE + (rank == NEXT) - (rank == RANK) for rank in range(SIZE)]
    told, lengths = np.array(sent), np.empty(SIZE, np.int64)

    def twin() -> None:
        WORLD.Alltoall(told, lengths)
        counts = lengths.tolist()
        WORLD.Alltoallv((x, sent), (np.empty(sum(counts), x.dtype), counts))

    return lambda: cc.all_to_all(comm, x, counts=sent), twin


@case("gather")
def _(comm: Backend, x: Array) -> Pair:
    mine = part(x)
    return in_turns(
        lambda root: cc.gather(comm, mine, root), lambda root: WORLD.Gather(mine, at_root(root, len(x)), root)
    )


@case("scatter")
def _(comm: Backend, x: Array) -> Pair:
    return in_turns(
        lambda root: cc.scatter(comm, x if root == RANK else None, root),
        lambda root: WORLD.Scatter(x, np.empty(len(x) // SIZE, x.dtype), root),
    )


@case("barrier", has_size=False)
def _(comm: Backend, x: Array) -> Pair:
    return lambda: cc.barrier(comm), lambda: WORLD.Barrier()


@case("broadcast_object", has_size=False)
def _(comm: Backend, x: Array) -> Pair:
    obj = {"epoch": 3, "name": "run"}
    return in_turns(lambda root: cc.broadcast_object(comm, obj, root), lambda root: WORLD.bcast(obj, root))


@case("all_gather_object", has_size=False)
def _(comm: Backend, x: Array) -> Pair:
    obj = {"epoch": 3, "name": "run"}
    return lambda: cc.all_gather_object(comm, obj), lambda: WORLD.allgather(obj)


# Messages


def there_and_back(send: Callable[[int], object], recv: Callable[[int], object]) -> Call:
    partner = RANK ^ 1
    first, second = (recv, send) if RANK % 2 else (send, recv)
    return (lambda: (first(partner), second(partner))) if partner < SIZE else lambda: None


@case("send_recv")
def _(comm: Backend, x: Array) -> Pair:
    out = x.copy()
    return (
        lambda: cc.send_recv(comm, x, NEXT, PREVIOUS, out=out),
        lambda: WORLD.Sendrecv(x, NEXT, 0, out, PREVIOUS),
    )


@case("send and recv, into a buffer")
def _(comm: Backend, x: Array) -> Pair:
    out = x.copy()
    return (
        there_and_back(lambda peer: cc.send(comm, x, peer), lambda peer: cc.recv(comm, peer, out=out)),
        there_and_back(lambda peer: WORLD.Send(x, peer), lambda peer: WORLD.Recv(out, peer)),
    )


@case("send and recv, against pkl5")
def _(comm: Backend, x: Array) -> Pair:
    pickled = pkl5.Intracomm(WORLD)
    return (
        there_and_back(lambda peer: cc.send(comm, x, peer), lambda peer: cc.recv(comm, peer)),
        there_and_back(lambda peer: pickled.send(x, peer), lambda peer: pickled.recv(source=peer)),
    )


@case("all send, then recv, against Isend")
def _(comm: Backend, x: Array) -> Pair:
    out = x.copy()

    def ours() -> None:
        cc.send(comm, x, NEXT)
        cc.recv(comm, PREVIOUS, out=out)

    def twin() -> None:
        request = WORLD.Isend(x, NEXT)
        WORLD.Recv(out, PREVIOUS)
        request.Wait()

    return ours, twin


@case("recv and send, async_op")
def _(comm: Backend, x: Array) -> Pair:
    out = x.copy()
    return (
        lambda: cc.wait_all(
            [cc.recv(comm, PREVIOUS, out=out, async_op=True), cc.send(comm, x, NEXT, async_op=True)]
        ),
        lambda: MPI.Request.Waitall([WORLD.Irecv(out, PREVIOUS), WORLD.Isend(x, NEXT)]),
    )
