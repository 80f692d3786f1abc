"""What goes through MPI, and in how many sends.

The sends are counted at mpi4py. `stats` alone would not do: it names the path that was meant to be taken.
"""

import time
from contextlib import contextmanager

import numpy as np
import pytest
from support.paths import expected, over_mpi
from support.values import assert_same, counting

import collectives as cc
from collectives.comm._group.communicator import group_of
from collectives.comm._transport.interface import DATA_TAG

LONG = 5000  # float64 elements: too many to ride with a message's header over a network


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


def each_call(comm, length, dtype):
    """Each call with a tensor, and its answer. Only the general path takes a big-endian one."""
    inputs = [counting(rank, length) for rank in range(comm.size)]
    for call, answer in [
        (cc.all_reduce, sum(inputs)),
        (cc.broadcast, inputs[0]),
        (cc.all_gather, np.concatenate(inputs)),
        (cc.reduce_scatter, np.array_split(sum(inputs), comm.size)[comm.rank]),
    ]:
        yield call, inputs[comm.rank].astype(dtype), answer


def test_the_general_path_keeps_to_shared_memory(watched, sends):
    comm, shared = watched, expected(watched).shared_memory
    usual = "shared_memory" if shared else "fallback" if comm.local_size == comm.size else "mpi"
    planned = "shared_memory" if shared else "mpi"
    for algorithm, path in [(None, usual), ("all_to_all", planned), ("ring", planned)]:
        for call, x, answer in each_call(comm, LONG, ">f8"):
            with counted(comm, sends) as seen:
                assert_same(call(comm, x, algorithm=algorithm).astype("=f8"), answer)
            case = f"{call.__name__} with algorithm={algorithm}"
            assert seen["paths"] == {path: 1}, case
            assert any(cc.all_gather_object(comm, seen["sends"])) == (not shared), case


def test_only_other_hosts_are_reached_through_mpi(watched, sends):
    comm = watched
    if not expected(comm.host).shared_memory and comm.local_size > 1:
        pytest.skip("the host's ranks share no memory")
    neighbours = cc.all_gather_object(comm.host, comm.rank)
    sends.clear()
    x = counting(comm.rank, (comm.size, 20 * LONG))
    cc.all_reduce(comm, x.copy())
    cc.all_reduce(comm, x.copy(), algorithm="ring")
    cc.all_to_all(comm, x)
    for step in range(1, comm.size):
        cc.send_recv(comm, x, (comm.rank + step) % comm.size, (comm.rank - step) % comm.size)
    assert set(sends) == set(range(comm.size)) - set(neighbours)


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
    if not expected(comm).fast:
        pytest.skip("only the fast path puts a tensor in its post")
    with counted(comm, sends) as barrier:
        cc.barrier(comm)
    for call, x, answer in each_call(comm, 12, "=f8"):
        with counted(comm, sends) as seen:
            assert_same(call(comm, x), answer)
        assert seen == barrier, call.__name__
    with counted(comm, sends) as seen:
        assert cc.all_reduce(comm, {"ranks": 1}) == {"ranks": comm.size}
    assert seen["sends"] == barrier["sends"]


def test_the_general_path_fuses_small_tensors(comm):
    tensors = [counting(comm.rank, length) for length in range(1, 21)]
    with counted(comm, []) as seen:
        cc.all_reduce(comm, [*tensors, 1j])
    assert sum(seen["paths"].values()) == 1
    for x in tensors:
        assert_same(x, sum(counting(rank, len(x)) for rank in range(comm.size)))


def test_a_small_message_travels_with_its_header(watched, sends, lib):
    if lib.name not in ("numpy", "torch"):
        pytest.skip("a GPU's data may go through NCCL")
    comm = watched
    dest, source = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    is_near = expected(comm.host).shared_memory and dest in cc.all_gather_object(comm.host, comm.rank)
    for length, packets in [(1, 1), (384, 1), (LONG, 2)]:
        x = lib.tensor(counting(comm.rank, length))
        sends.clear()
        cc.send(comm, x, dest)
        received = [cc.recv(comm, source), cc.send_recv(comm, x, dest, source)]
        assert sends == [dest] * 2 * packets * (not is_near), f"{8 * length} bytes"
        for each in received:
            assert_same(lib.numpy(each), counting(source, length))


def test_testing_a_send_also_moves_the_receives(comm):
    """Each rank's send ends only once the next rank has taken it, so otherwise a ring would stand still."""
    if not expected(comm).shared_memory:
        pytest.skip("the ranks have no queues")
    transport, got = group_of(comm).endpoint.transport, np.zeros(LONG)
    receive = transport.irecv(got, (comm.rank - 1) % comm.size, DATA_TAG)
    send = transport.isend(counting(comm.rank, LONG), (comm.rank + 1) % comm.size, DATA_TAG)
    for transfer in (send, receive):
        deadline = time.monotonic() + 20
        while not transfer.Test():
            assert time.monotonic() < deadline
    assert_same(got, counting((comm.rank - 1) % comm.size, LONG))
