"""What goes through MPI, and in how many sends.

The sends are counted at mpi4py. `stats` alone would not do: it names the path that was meant to be taken.
"""

from contextlib import contextmanager

import numpy as np
import pytest
from support.paths import expected, over_mpi
from support.values import assert_same, counting

import collectives as cc

LONG = 5000  # float64 elements: too many to ride in the agreement round, or with a message's header


@pytest.fixture
def sends():
    return []


@pytest.fixture
def watched(comm, sends, monkeypatch):
    """A communicator of the same ranks that adds the destination of each of its MPI sends to `sends`."""
    if not over_mpi(comm) or comm.size == 1:
        pytest.skip("nothing goes through MPI")
    from mpi4py import MPI

    class Watched(MPI.Intracomm):
        def Isend(self, memory, dest, tag=0):
            sends.append(dest)
            return super().Isend(memory, dest, tag)

    with monkeypatch.context() as patch:
        patch.setattr(MPI, "Intracomm", Watched)
        child = comm.split(0, comm.rank)
    with child:
        sends.clear()
        yield child


@contextmanager
def counted(comm, sends):
    """Gives a dict that gets the block's number of MPI sends, and what it added to the paths in `stats`."""
    sends.clear()
    before, seen = comm.stats()["paths"], {}
    yield seen
    seen["sends"] = len(sends)
    seen["paths"] = {path: n - before[path] for path, n in comm.stats()["paths"].items() if n > before[path]}


def strided_calls(comm, length):
    """Each call with a tensor that only the general path takes, and its answer."""
    inputs = [counting(rank, 2 * length)[::2] for rank in range(comm.size)]
    for call, answer in [
        (cc.all_reduce, sum(inputs)),
        (cc.broadcast, inputs[0]),
        (cc.all_gather, np.concatenate(inputs)),
        (cc.reduce_scatter, np.array_split(sum(inputs), comm.size)[comm.rank]),
    ]:
        yield call, counting(comm.rank, 2 * length)[::2], answer


def test_the_general_path_keeps_to_shared_memory(watched, sends):
    comm, shared = watched, expected(watched).shared_memory
    usual = "shared_memory" if shared else "fallback" if comm.local_size == comm.size else "mpi"
    for algorithm, path in [(None, usual), ("all_to_all", usual if shared else "mpi"), ("ring", "mpi")]:
        for call, x, answer in strided_calls(comm, LONG):
            with counted(comm, sends) as seen:
                assert_same(call(comm, x, algorithm=algorithm), answer)
            case = f"{call.__name__} with algorithm={algorithm}"
            assert seen["paths"] == {path: 1}, case
            assert any(cc.all_gather_object(comm, seen["sends"])) == (path != "shared_memory"), case


def test_reduce_and_background_calls_keep_to_shared_memory(watched, sends):
    comm, shared = watched, expected(watched).shared_memory
    x, total = counting(comm.rank, LONG), sum(counting(rank, LONG) for rank in range(comm.size))
    with counted(comm, sends) as seen:
        at_root = cc.reduce(comm, x)
        cc.all_reduce(comm, x, async_op=True).wait()
    assert_same(x, total)
    if comm.rank == 0:
        assert_same(at_root, total)
    assert (seen == {"sends": 0, "paths": {"shared_memory": 2}}) == shared


def test_a_small_tensor_costs_no_more_sends_than_a_barrier(watched, sends):
    comm = watched
    with counted(comm, sends) as barrier:
        cc.barrier(comm)
    for call, x, answer in strided_calls(comm, 12):
        if call is not cc.reduce_scatter:
            with counted(comm, sends) as seen:
                assert_same(call(comm, x), answer)
            assert seen == barrier, call.__name__
    with counted(comm, sends) as seen:
        assert cc.all_reduce(comm, {"ranks": 1}) == {"ranks": comm.size}
    assert seen["sends"] == barrier["sends"]


def test_the_general_path_fuses_small_tensors(comm):
    tensors = [counting(comm.rank, length) for length in range(1, 21)]
    with counted(comm, []) as seen:
        cc.all_reduce(comm, [*tensors, 1])
    assert sum(seen["paths"].values()) == 1
    for x in tensors:
        assert_same(x, sum(counting(rank, len(x)) for rank in range(comm.size)))


def test_a_small_message_travels_with_its_header(watched, sends, lib):
    if lib.name not in ("numpy", "torch"):
        pytest.skip("a GPU's data may go through NCCL")
    comm = watched
    dest, source = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    for length, packets in [(1, 1), (384, 1), (LONG, 2)]:
        x = lib.tensor(counting(comm.rank, length))
        sends.clear()
        cc.send(comm, x, dest)
        received = [cc.recv(comm, source), cc.send_recv(comm, x, dest, source)]
        assert sends == [dest] * 2 * packets, f"{8 * length} bytes"
        for each in received:
            assert_same(lib.numpy(each), counting(source, length))
